//! What users install, by tarball or from a git URL, does the main job away from this checkout.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use fencepost_tests::{Flavor, Server, each_flavor, repo_root, target_dir};
use tempfile::TempDir;

/// Runs a command to success and returns its output.
#[track_caller]
fn run(command: &mut Command) -> String {
    // The make that runs these tests must not pass its variables and job slots on.
    let output = command
        .env_remove("MAKEFLAGS")
        .output()
        .expect("start a command");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}:\n{stdout}{stderr}");
    stdout
}

/// Runs make on what is built already, which the other tests are using.
#[track_caller]
fn make(target: &str, variables: &[(&str, &Path)]) {
    let mut make = Command::new("make");
    make.current_dir(repo_root())
        .env("CARGO_TARGET_DIR", target_dir());
    make.arg("--assume-old")
        .arg(target_dir().join("built"))
        .arg(target);
    run(make.args(
        variables
            .iter()
            .map(|(name, path)| format!("{name}={}", path.display())),
    ));
}

fn scratch() -> TempDir {
    TempDir::with_prefix("fencepost package ").unwrap()
}

fn files_under(directory: &Path) -> Vec<String> {
    let listing = run(Command::new("find")
        .arg(directory)
        .args(["-type", "f", "-printf", "%P\n"]));
    listing.lines().map(str::to_owned).collect()
}

fn assert_does_the_main_job(prefix: &Path, flavor: Flavor) {
    let server = Server::builder(flavor)
        .module(prefix.join("lib/fencepost/libfencepost.so"))
        .start();
    let mut client = server.client();
    let token = client.take("job alice");
    let mut bob = server.waiter("job bob");
    client.release("job alice", token);
    let token = bob.read().token();

    let rules = fs::read(prefix.join("share/fencepost/rules.wasm")).unwrap();
    let config = br#"{"rules": [{"prefix": "order:", "ttl_max_ms": 10000}]}"#;
    client.ok([
        b"LOCK.POLICY".as_slice(),
        b"LOAD",
        b"CONFIG",
        config,
        &rules,
    ]);
    let (_, ttl, _) = client.call("LOCK.ACQUIRE order:1 alice TTL 60000").grant();
    assert!((9_000..=10_000).contains(&ttl), "ttl {ttl}");

    let printed = run(Command::new(prefix.join("bin/fencepost"))
        .current_dir(server.dir())
        .args(["--url", &server.url()])
        .args("run nightly -- printenv FENCEPOST_TOKEN".split(' ')));
    assert!(printed.trim().parse::<i64>().unwrap() > token);
}

#[test]
fn the_tarball_works_wherever_it_is_unpacked() {
    let (dist, elsewhere) = (scratch(), scratch());
    make("dist", &[("DIST_DIR", dist.path())]);
    let tarball = format!(
        "fencepost-{}-linux-{}.tar.gz",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::ARCH
    );
    run(Command::new("sha256sum")
        .current_dir(&dist)
        .args(["--check", &format!("{tarball}.sha256")]));
    run(Command::new("tar")
        .current_dir(&elsewhere)
        .args(["--strip-components=1", "-xf"])
        .arg(dist.path().join(tarball)));

    for page in ["README.md", "LICENSE", "CHANGELOG.md", "docs/operations.md"] {
        assert!(
            elsewhere
                .path()
                .join("share/doc/fencepost")
                .join(page)
                .is_file(),
            "no {page}"
        );
    }
    each_flavor(|flavor| assert_does_the_main_job(elsewhere.path(), flavor));
}

#[test]
fn install_keeps_to_its_prefix_and_uninstall_takes_only_its_own() {
    let stage = scratch();
    let variables = [
        ("DESTDIR", stage.path()),
        ("PREFIX", Path::new("/opt/locks")),
    ];
    make("install", &variables);
    let files = files_under(stage.path());
    assert!(
        files.iter().all(|file| file.starts_with("opt/locks/")),
        "{files:?}"
    );
    assert!(
        files.contains(&"opt/locks/share/fencepost/fencepost.h".into()),
        "{files:?}"
    );

    fs::write(stage.path().join("opt/locks/bin/other"), "").unwrap();
    make("uninstall", &variables);
    assert_eq!(files_under(stage.path()), ["opt/locks/bin/other"]);
}

#[test]
fn installing_again_does_not_disturb_a_running_server() {
    let prefix = scratch();
    let install = || make("install", &[("PREFIX", prefix.path())]);
    install();
    let module = prefix.path().join("lib/fencepost/libfencepost.so");
    let server = Server::builder(Flavor::Redis88).module(module).start();
    let token = server.client().take("job alice");
    install();
    server.client().release("job alice", token);
}

#[test]
fn a_clone_builds_installs_and_works() {
    let (clone, prefix) = (scratch(), scratch());
    let url = format!("file://{}", repo_root().display());
    run(Command::new("git")
        .args(["clone", "--quiet", &url])
        .arg(clone.path()));
    symlink(repo_root().join(".tools"), clone.path().join(".tools")).unwrap();

    // Reusing compiled dependencies saves minutes. They are copied, because a build in our own
    // target directory would replace the working tree's module with the last commit's.
    let release = clone.path().join("target/release");
    fs::create_dir_all(&release).unwrap();
    let pack = "tar -C \"$0\" -c --format=posix --exclude='*fencepost*' .fingerprint build deps | tar -C \"$1\" -x";
    run(Command::new("sh")
        .args(["-c", pack])
        .args([target_dir().join("release"), release]));

    run(Command::new("make")
        .current_dir(&clone)
        .env_remove("CARGO_TARGET_DIR")
        .args(["install", &format!("PREFIX={}", prefix.path().display())]));
    drop(clone);
    each_flavor(|flavor| assert_does_the_main_job(prefix.path(), flavor));
}
