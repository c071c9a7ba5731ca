//! A server's own wall clock, set through libfaketime. Its monotonic clock stays true.

use std::cell::Cell;
use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::TempDir;

use crate::shim::compile_shim;
use crate::{Client, LONG, Server, ServerBuilder, eventually};

pub struct WallClock {
    dir: TempDir,
    shim: PathBuf,
    ahead_s: Cell<i64>,
}

impl WallClock {
    /// A clock that is this many seconds ahead of the machine's.
    pub fn ahead(seconds: i64) -> Self {
        let dir = TempDir::with_prefix("fencepost-clock-").expect("make a temporary directory");
        let clock = Self {
            shim: compile_shim(dir.path(), &[]),
            dir,
            ahead_s: Cell::default(),
        };
        clock.set(seconds);
        clock
    }

    /// Steps the clock at once, to this many seconds ahead of the machine's.
    pub fn set(&self, seconds: i64) {
        // Renamed into place, because the server reads the file each time it asks the time.
        let draft = self.dir.path().join("draft");
        fs::write(&draft, format!("{seconds:+}\n")).expect("write the clock's offset");
        fs::rename(draft, self.file()).expect("publish the clock's offset");
        self.ahead_s.set(seconds);
    }

    /// Makes a server and its module read this clock.
    pub fn drive(&self, setup: ServerBuilder) -> ServerBuilder {
        let library = format!("/usr/lib/{ARCH}-linux-gnu/faketime/libfaketimeMT.so.1");
        assert!(
            Path::new(&library).exists(),
            "{library} is missing (`make setup` installs libfaketime)"
        );
        setup
            .env("LD_PRELOAD", format!("{}:{library}", self.shim.display()))
            .env("FAKETIME_TIMESTAMP_FILE", self.file())
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .env("FAKETIME_DISABLE_SHM", "1")
    }

    /// Asserts that a primary reads this clock, and that its module does too: a test whose fault
    /// stops at the server cannot fail. In a cluster, `tag` is one that the primary serves.
    #[track_caller]
    pub fn assert_reached(&self, primary: &Server, tag: &str) {
        let mut client = primary.client();
        // Valkey asks the system for the time only now and then.
        eventually("the server reads the clock", || {
            self.compare(|| server_time_ms(&mut client)).is_ok()
        });
        if primary.setup.module.is_some()
            && let Err(error_ms) = self.compare(|| module_time_ms(&mut client, tag))
        {
            panic!("the module does not read the clock: it is off by {error_ms} ms");
        }
    }

    /// Takes a reading, and says by how much it differs from this clock if it does.
    fn compare(&self, read_ms: impl FnOnce() -> i64) -> Result<(), i64> {
        let now_ms = || machine_time_ms() + self.ahead_s.get() * 1000;
        let (before, shown, after) = (now_ms(), read_ms(), now_ms());
        let agrees = (before - 2..=after + 2).contains(&shown);
        agrees.then_some(()).ok_or(shown - after)
    }

    fn file(&self) -> PathBuf {
        self.dir.path().join("offset")
    }
}

fn machine_time_ms() -> i64 {
    let since = SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970");
    since.as_millis() as i64
}

fn server_time_ms(client: &mut Client) -> i64 {
    let time = client.ok("TIME");
    let part = |index: usize| time.items()[index].text().parse::<i64>().expect("a number");
    part(0) * 1000 + part(1) / 1000
}

/// `LOCK.LOG` dates its entries by the module's wall clock, so this makes one.
fn module_time_ms(client: &mut Client, tag: &str) -> i64 {
    let name = format!("{tag}clock:{}", rand::random::<u64>());
    // After a crash, recovery may hold the name back for a while.
    let request = format!("LOCK.ACQUIRE {name} probe TTL 1000 WAIT {LONG}");
    let token = client.call(request).token();
    // If the lease has expired first, that is logged instead.
    client.call(format!("LOCK.REVOKE {name} {token}"));
    let log = client.ok("LOCK.LOG COUNT 1000");
    let entry = (log.items().iter()).find(|entry| *entry.field("name") == name.as_str());
    entry.expect("the probe is logged").field("time_ms").int()
}
