//! The rest of the module, as this layer calls it.

use std::ffi::CStr;
use std::sync::OnceLock;

use anyhow::Result;
use fencepost_core::Db;

use super::{Ctx, Event, Input, Locked};

/// Writes one string to a snapshot.
pub type Save<'a> = &'a mut dyn FnMut(&[u8]);
/// Writes one command to an AOF.
pub type Emit<'a> = &'a mut dyn FnMut(&CStr, &[&[u8]]);

pub struct Callbacks {
    pub handle: fn(Ctx<'_>, Event<'_>),
    pub info_fields: fn(Locked<'_>) -> Vec<(&'static str, String)>,
    pub load_state: fn(&Input<'_>) -> Result<()>,
    pub save_state: fn(Locked<'_>, Save<'_>),
    /// For a key of the module's type.
    pub load_key: fn(&Input<'_>) -> Result<()>,
    pub save_key: fn(Save<'_>),
    pub rewrite_key: fn(Locked<'_>, Db, Emit<'_>),
}

pub(super) static CALLBACKS: OnceLock<&Callbacks> = OnceLock::new();

#[inline]
pub(super) fn callbacks() -> &'static Callbacks {
    CALLBACKS
        .get()
        .expect("they are set before Redis is told of any")
}
