//! A server's disk, which can be made to hang, fail or fill up.

use std::fs;

use tempfile::TempDir;

use crate::ServerBuilder;
use crate::shim::compile_shim;

#[derive(Clone, Copy, Debug)]
pub enum DiskState {
    Working,
    /// Syncs wait.
    Stalled,
    /// Syncs fail.
    Failing,
    /// The module's writes fail.
    OutOfSpace,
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

    pub fn set(&self, state: DiskState) {
        let draft = self.0.path().join("draft");
        fs::write(&draft, format!("{state:?}").to_lowercase()).expect("write the order");
        fs::rename(draft, self.0.path().join("order")).expect("publish the order");
    }
}
