//! The supported servers, and where they and the built module are.

use std::path::{Path, PathBuf};
use std::{env, fmt, thread};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    Redis70,
    Redis88,
    Valkey91,
}

impl Flavor {
    pub const ALL: [Self; 3] = [Self::Redis70, Self::Redis88, Self::Valkey91];

    /// Also the server's directory under `.tools/`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Redis70 => "redis-7.0",
            Self::Redis88 => "redis-8.8",
            Self::Valkey91 => "valkey-9.1",
        }
    }

    /// The path of one of the flavor's programs: `server`, `cli` or `benchmark`.
    /// `FENCEPOST_SERVER` names another build of the server.
    pub fn program(self, role: &str) -> PathBuf {
        if let Some(path) = env::var_os("FENCEPOST_SERVER").filter(|_| role == "server") {
            return path.into();
        }
        let family = if self == Self::Valkey91 {
            "valkey"
        } else {
            "redis"
        };
        repo_root().join(format!(".tools/{self}/bin/{family}-{role}"))
    }

    /// Server arguments that have an I/O thread read and parse commands as often as it can.
    pub fn io_threads(self) -> &'static str {
        match self {
            // No setting keeps its thread awake: it runs while four or more clients await replies.
            Self::Redis70 => "--io-threads 2 --io-threads-do-reads yes",
            Self::Redis88 => "--io-threads 2",
            Self::Valkey91 => "--io-threads 2 --io-threads-always-active yes",
        }
    }

    /// With `FENCEPOST_IO_THREADS=1`, every server is started with I/O threads.
    pub(crate) fn args_from_env(self) -> impl Iterator<Item = &'static str> {
        let is_on = env::var_os("FENCEPOST_IO_THREADS").is_some_and(|value| value == "1");
        let args = if is_on { self.io_threads() } else { "" };
        args.split_ascii_whitespace()
    }
}

impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Runs `test` on every server at once, each in a thread that bears the server's name.
/// `FENCEPOST_FLAVOR=valkey-9.1` narrows that to one.
pub fn each_flavor(test: impl Fn(Flavor) + Sync) {
    let only = env::var("FENCEPOST_FLAVOR").ok();
    let mut flavors = Flavor::ALL.to_vec();
    flavors.retain(|flavor| only.as_deref().is_none_or(|only| only == flavor.name()));
    assert!(
        !flavors.is_empty(),
        "FENCEPOST_FLAVOR names no known server"
    );

    let test = &test;
    let test_name = thread::current().name().unwrap_or("test").to_owned();
    thread::scope(|scope| {
        for flavor in flavors {
            thread::Builder::new()
                .name(format!("{test_name} on {flavor}"))
                .spawn_scoped(scope, move || test(flavor))
                .expect("spawn a test thread");
        }
    });
}

pub fn repo_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("tests/ has a parent")
}

pub fn target_dir() -> PathBuf {
    repo_root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The module under test. `FENCEPOST_MODULE` names another build of it.
pub fn module_path() -> PathBuf {
    env::var_os("FENCEPOST_MODULE").map_or_else(
        || target_dir().join("release/libfencepost.so"),
        PathBuf::from,
    )
}
