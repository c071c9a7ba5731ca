//! Keeping names closed after a restart that may have lost their leases.
//!
//! The [`Ledger`] outlives the process. At the next start it is read as [`Evidence`] and compared
//! with the data that was loaded. Where they differ, a [`Holdback`] keeps the names closed.

mod disk;
mod evidence;
pub mod gossip;
mod holdback;
mod in_force;
mod ledger;
mod slots;
mod words;

pub use disk::{Disk, SyncId};
pub use evidence::Evidence;
pub use holdback::{Cause, Holdback};
pub use in_force::{Recovery, Status};
pub use ledger::Ledger;
pub use slots::Slots;
