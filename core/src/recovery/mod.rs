//! Keeping names closed after a restart that may have lost their leases.
//!
//! The [`Ledger`] outlives the process. At the next start it is read as [`Evidence`] and compared
//! with the data that was loaded. Where they differ, a [`Holdback`] keeps the names closed.

mod disk;
mod evidence;
mod holdback;
mod in_force;
mod ledger;
mod words;

pub use self::disk::{Disk, SyncId};
pub use self::evidence::Evidence;
pub(crate) use self::holdback::StoredHoldback;
pub use self::holdback::{Cause, Holdback};
pub(crate) use self::in_force::Recovery;
pub use self::in_force::Status;
pub use self::ledger::Ledger;
