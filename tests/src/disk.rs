//! A server's disk, whose syncs can be made to hang or fail.

use std::fs;

use tempfile::TempDir;

use crate::ServerBuilder;
use crate::shim::compile_shim;

#[derive(Clone, Copy, Debug)]
pub enum Syncs {
    Work,
    Stall,
    Fail,
}

pub struct Disk(TempDir);

impl Disk {
    /// Gives the disk, and the set-up of a server that uses it.
    pub fn under(setup: ServerBuilder) -> (Self, ServerBuilder) {
        let dir = TempDir::with_prefix("fencepost-disk-").expect("make a temporary directory");
        let setup = setup
            .env("LD_PRELOAD", compile_shim(dir.path(), &["slow_disk.c"]))
            .env("SLOW_DISK", dir.path().join("order"));
        (Self(dir), setup)
    }

    pub fn set(&self, syncs: Syncs) {
        let draft = self.0.path().join("draft");
        fs::write(&draft, format!("{syncs:?}").to_lowercase()).expect("write the order");
        fs::rename(draft, self.0.path().join("order")).expect("publish the order");
    }
}
