//! State that Redis's own lock protects.

use std::cell::{RefCell, RefMut};

/// A `RefCell` that may be static. A mutex would add 2% to every command, and never be contended.
///
/// Only code that Redis has called with its global lock held may use it: not the data type's
/// `free`, and no thread of the module's own.
pub struct Serial<T>(RefCell<T>);

// SAFETY: Redis's lock lets one thread in at a time, and orders each one's accesses after the last's.
unsafe impl<T: Send> Sync for Serial<T> {}

impl<T> Serial<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    /// `None` while it is in use further up the stack.
    #[inline(always)]
    pub fn enter(&self) -> Option<RefMut<'_, T>> {
        self.0.try_borrow_mut().ok()
    }
}
