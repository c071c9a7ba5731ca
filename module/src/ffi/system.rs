//! What the module asks of the operating system, beyond the standard library.

/// About a tenth of a contested core. Any lower, and a busy machine would starve the worker.
const NICENESS: libc::c_int = 10;

/// Lets the server's threads go ahead of this one. On Linux each thread has its own niceness.
pub fn lower_thread_priority() {
    // SAFETY: it takes no pointer and touches no memory. If it fails, the priority is as it was.
    unsafe { libc::nice(NICENESS) };
}

/// The monotonic clock. `std::time::Instant` reads the same one, with 100 instructions more.
#[inline]
pub fn monotonic_us() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it writes only `time`, and this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000 + u64::from(time.tv_nsec as u32 / 1000)
}
