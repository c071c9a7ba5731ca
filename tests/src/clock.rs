//! A server's own wall clock, set through libfaketime. Its monotonic clock stays true.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::ServerBuilder;

pub struct WallClock {
    dir: TempDir,
}

impl WallClock {
    /// A clock that is this many seconds ahead of the machine's.
    pub fn ahead(seconds: i64) -> Self {
        let dir = TempDir::with_prefix("fencepost-clock-").expect("make a temporary directory");
        let clock = Self { dir };
        clock.set(seconds);
        clock
    }

    /// Steps the clock at once, to this many seconds ahead of the machine's.
    pub fn set(&self, seconds: i64) {
        // Renamed into place, because the server reads the file each time it asks the time.
        let draft = self.dir.path().join("draft");
        fs::write(&draft, format!("{seconds:+}\n")).expect("write the clock's offset");
        fs::rename(draft, self.file()).expect("publish the clock's offset");
    }

    /// Makes a server read this clock.
    pub fn drive(&self, setup: ServerBuilder) -> ServerBuilder {
        let library = format!("/usr/lib/{ARCH}-linux-gnu/faketime/libfaketimeMT.so.1");
        assert!(
            Path::new(&library).exists(),
            "{library} is missing (`make setup` installs libfaketime)"
        );
        setup
            .env("LD_PRELOAD", library)
            .env("FAKETIME_TIMESTAMP_FILE", self.file())
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .env("FAKETIME_DISABLE_SHM", "1")
    }

    fn file(&self) -> PathBuf {
        self.dir.path().join("offset")
    }
}
