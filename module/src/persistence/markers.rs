//! The keys that 0.1.0 stored locks in. Each is deleted once its lock has been read.

use std::collections::BTreeSet;

use fencepost_core::{Key, KeyBuf};

use crate::ffi::{Content, Ctx, Target};

#[derive(Default)]
pub struct Markers(BTreeSet<KeyBuf>);

impl Markers {
    pub(super) fn note(&mut self, key: Key<'_>) {
        self.0.insert(key.into());
    }

    /// Before a record about the name is replayed. In 0.1.0 that record may have deleted the key, and
    /// a later command that puts data there would now fail.
    #[inline]
    pub fn delete(&mut self, ctx: Ctx<'_>, key: Key<'_>) {
        if !self.0.is_empty() && self.0.remove(&key.into()) {
            delete_if_marker(ctx, key);
        }
    }

    /// Once the data is loaded. The AOF hears of it, for the same reason.
    #[inline]
    pub fn delete_all(&mut self, ctx: Ctx<'_>) {
        if self.0.is_empty() || ctx.flags().is_loading() || ctx.is_paused() {
            return;
        }
        for key in std::mem::take(&mut self.0) {
            if ctx.select(key.db) && delete_if_marker(ctx, key.as_key()) && ctx.flags().has_aof() {
                ctx.replicate_words(Target::Aof, c"DEL", &[&key.name]);
            }
        }
    }
}

fn delete_if_marker(ctx: Ctx<'_>, key: Key<'_>) -> bool {
    let name = ctx.string(key.name);
    let is_marker = ctx.compare_key(name.as_str(), b"") == Content::Marker;
    if is_marker {
        ctx.delete_key(name.as_str());
    }
    is_marker
}
