//! The recovery file's words, as memory.
//!
//! Touching a mapped file raises SIGBUS if it has been truncated, if the disk fails, or if a
//! copy-on-write file system is full. That would kill the server. So a handler puts zeros in the
//! file's place, and the ledger notices that they are not its words.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use fencepost_core::recovery::Ledger;

use super::Locked;

/// Every file is mapped here in turn, and it is never unmapped.
static REGION: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
/// What else handles SIGBUS. It is never freed, since the handler may be reading it.
static OTHER_HANDLER: AtomicPtr<libc::sigaction> = AtomicPtr::new(null_mut());

/// Maps a file in place of the last. Any other process may write it, hence the atomics.
pub fn map_file(locked: Locked<'_>, file: &File) -> io::Result<&'static [AtomicU64]> {
    if REGION.load(Acquire).is_null() {
        REGION.store(map(None)?, Release);
    }
    guard_mapping(locked);
    // A failure may have unmapped the region.
    let region = map(Some(file)).inspect_err(|_| _ = map(None))?;
    // SAFETY: the region has that many aligned words, and always will.
    Ok(unsafe { std::slice::from_raw_parts(region.cast(), Ledger::WORDS) })
}

/// Fills the region from a file, or with zeros. It is safe in a signal handler.
fn map(file: Option<&File>) -> io::Result<*mut c_void> {
    let region = REGION.load(Acquire);
    let (kind, descriptor) = match file {
        Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
        None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
    };
    let flags = kind | if region.is_null() { 0 } else { libc::MAP_FIXED };
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: it replaces only the region, whose words are atomics and so may change at any time.
    match unsafe { libc::mmap(region, Ledger::BYTES, access, flags, descriptor, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        mapped => Ok(mapped),
    }
}

/// Sets the handler. `CONFIG SET crash-log-enabled` replaces it, so call this again after any.
pub fn guard_mapping(_: Locked<'_>) {
    let handler = on_bus_error as *const () as usize;
    // SAFETY: zero is valid for every field, and the handler has the signature that its flag implies.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, null_mut(), &mut current);
        if current.sa_sigaction != handler {
            OTHER_HANDLER.store(Box::into_raw(Box::new(current)), Release);
            let mut own: libc::sigaction = std::mem::zeroed();
            (own.sa_sigaction, own.sa_flags) = (handler, libc::SA_SIGINFO);
            libc::sigaction(libc::SIGBUS, &own, null_mut());
        }
    }
}

unsafe extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel lends `info`, and the other handler was stored before this one was set.
    unsafe {
        let is_fault = (*info).si_code > 0;
        let offset = (*info)
            .si_addr()
            .addr()
            .wrapping_sub(REGION.load(Acquire).addr());
        if is_fault && offset < Ledger::BYTES && map(None).is_ok() {
            return;
        }
        // It is not ours. A fault happens again on return, but a signal that was sent does not.
        libc::sigaction(signal, OTHER_HANDLER.load(Acquire), null_mut());
        if !is_fault {
            libc::raise(signal);
        }
    }
}
