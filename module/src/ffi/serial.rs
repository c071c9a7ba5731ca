//! State that Redis's own lock protects.

use std::cell::{RefCell, RefMut};
use std::marker::PhantomData;

/// Proof that this thread has Redis's global lock for `'a`. It cannot be sent to another.
#[derive(Clone, Copy)]
pub struct Locked<'a>(PhantomData<*const &'a ()>);

impl Locked<'_> {
    /// # Safety
    /// Redis must have made the running callback with its lock held, or in a forked child, and the
    /// proof must not outlive the callback.
    pub(super) unsafe fn assume() -> Self {
        Self(PhantomData)
    }
}

/// A `RefCell` that may be static. A mutex would add 2% to every command, and never be contended.
pub struct Serial<T>(RefCell<T>);

// SAFETY: every access needs `Locked`. Redis's lock lets one thread in at a time, and orders each
// one's accesses after the last's.
unsafe impl<T: Send> Sync for Serial<T> {}

impl<T> Serial<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    /// `None` while it is in use further up the stack.
    #[inline(always)]
    pub fn enter<'a>(&'a self, _: Locked<'a>) -> Option<RefMut<'a, T>> {
        self.0.try_borrow_mut().ok()
    }
}
