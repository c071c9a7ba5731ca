//! Libraries that a server preloads, to change what its module sees of the system.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::repo_root;

/// Compiles these files of `tests/src` into `dir`, with one that lets them reach a module on Valkey.
pub(crate) fn compile_shim(dir: &Path, sources: &[&str]) -> PathBuf {
    let library = dir.join("shim.so");
    let status = Command::new("cc")
        .current_dir(repo_root().join("tests/src"))
        .args(["-O2", "-shared", "-fPIC", "-o"])
        .arg(&library)
        .arg("no_deepbind.c")
        .args(sources)
        .arg("-ldl")
        .status()
        .expect("run cc (`make setup` installs it)");
    assert!(status.success(), "cc ended with {status}");
    library
}
