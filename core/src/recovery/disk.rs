//! What of the ledger is known to be on disk.
//!
//! After a power loss no cell is believed, and every name is held back for the longest recent lease
//! that the file states. Say that it states 30 s, an hour's lease is granted, and the power fails
//! before the next sync: the name would open after 30 s. So that grant is told only after a sync.

use std::num::NonZeroU64;

use crate::Millis;

/// One sync of the file. They are numbered as they begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SyncId(NonZeroU64);

#[derive(Default)]
pub struct Disk {
    /// The least that the file on disk can state.
    covered: Millis,
    /// What will be covered once the sync under way has ended. `None` if that one does not count.
    covering: Option<Millis>,
    begun: u64,
    ended: u64,
    is_wanted: bool,
}

impl Disk {
    #[inline]
    pub(super) fn covers(&self, length: Millis) -> bool {
        length <= self.covered
    }

    /// The first sync that will store all that has been written so far.
    pub fn request(&mut self) -> SyncId {
        self.is_wanted = true;
        SyncId(NonZeroU64::MIN.saturating_add(self.begun))
    }

    /// A lower figure counts at once, since the kernel may write the page at any time.
    pub(super) fn stated(&mut self, longest: Millis) {
        self.covered = self.covered.min(longest);
        self.covering = self.covering.map(|covering| covering.min(longest));
        self.request();
    }

    pub(super) fn begin(&mut self, longest: Millis) {
        (self.is_wanted, self.covering) = (false, Some(longest));
        self.begun += 1;
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.is_wanted && self.covering.is_none()
    }

    #[inline]
    pub fn wants_sync(&self) -> bool {
        self.is_wanted
    }

    /// The sync that began last has stored the file.
    pub fn synced(&mut self) {
        if let Some(covered) = self.covering.take() {
            (self.covered, self.ended) = (covered, self.begun);
        }
    }

    pub fn has_ended(&self, sync: SyncId) -> bool {
        sync.0.get() <= self.ended
    }

    /// The file is gone, or is not the one that was synced. Every grant waits for the next sync.
    pub fn lose(&mut self) {
        (self.covered, self.covering) = (Millis::ZERO, None);
        self.request();
    }
}
