//! The scheduling priority of a worker thread.

/// About a tenth of a contested core. Any lower, and a busy machine would starve the worker.
const NICENESS: libc::c_int = 10;

/// Lets the server's threads go ahead of this one. On Linux each thread has its own niceness.
pub fn lower_thread_priority() {
    // SAFETY: it takes no pointer and touches no memory. If it fails, the priority is as it was.
    unsafe { libc::nice(NICENESS) };
}
