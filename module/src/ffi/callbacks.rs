//! The rest of the module, as this layer calls it.

use std::ffi::CStr;
use std::sync::OnceLock;

use anyhow::Result;
use fencepost_core::{Clocks, Key};

use super::{Ctx, Event, Input, Locked};

/// A lock as it was read from a snapshot or a `RESTORE`, which may yet fail or be thrown away.
#[derive(Clone)]
pub struct LoadedLock {
    pub record: Vec<u8>,
    pub read_at: Clocks,
}

pub struct Callbacks {
    pub handle: fn(Ctx<'_>, Event<'_>),
    pub info_fields: fn(Locked<'_>) -> Vec<(&'static str, String)>,
    pub load_lock: fn(&Input<'_>) -> Result<LoadedLock>,
    pub load_state: fn(&Input<'_>) -> Result<()>,
    pub copy_lock: fn(Locked<'_>, Option<Key<'_>>, Option<&LoadedLock>) -> Vec<u8>,
    pub copy_state: fn(Locked<'_>) -> Vec<Vec<u8>>,
    /// The command that takes a name and a copy of its lock.
    pub apply_command: &'static CStr,
    pub memory_bytes: fn(Locked<'_>, Key<'_>) -> usize,
    pub unlinked: fn(Locked<'_>, Key<'_>, Option<&LoadedLock>),
}

pub(super) static CALLBACKS: OnceLock<&Callbacks> = OnceLock::new();

#[inline]
pub(super) fn callbacks() -> &'static Callbacks {
    CALLBACKS
        .get()
        .expect("they are set before Redis is told of any")
}
