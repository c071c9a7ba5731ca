//! The host on its own. Some tests read the modules that `policies/build.sh` builds.

mod abi;
mod bounds;
mod examples;
mod hostile;
mod stock;
mod swaps;

use fencepost_core::policy::Facts;
use fencepost_core::{Instant, Millis};
use fencepost_host::{Backend, Case, LoadError, Loaded, OnFault, Setting, Source};

const INTERPRETED: &str = "FENCEPOST_TEST_INTERPRETED";

/// A process has one backend, so this runs the other tests again in a new one.
#[test]
fn all_of_this_holds_on_the_interpreter() {
    assert_eq!(load("").backend(), backend());
    if backend() == Backend::Native {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let output = again.env(INTERPRETED, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{report}");
    }
}

/// Selects it too, so whatever supplies a module calls this first.
fn backend() -> Backend {
    let backend = match std::env::var_os(INTERPRETED) {
        Some(_) => Backend::Interpreter,
        None => Backend::Native,
    };
    assert!(backend.select());
    backend
}

/// A module with its frame at address 0, and `items`.
fn wat(items: &str) -> String {
    format!(
        r#"(module (memory (export "memory") 1)
             (func (export "fencepost_abi_1") (result i32) i32.const 0) {items})"#
    )
}

fn hook(name: &str, body: &str) -> String {
    format!(r#"(func (export "{name}") (result i64) {body})"#)
}

fn source(module: impl AsRef<[u8]>, config: impl AsRef<[u8]>) -> Source {
    backend();
    Source {
        module: module.as_ref().into(),
        config: config.as_ref().into(),
        on_fault: OnFault::Deny,
    }
}

fn load(items: &str) -> Loaded {
    Loaded::compile(source(wat(items), "")).unwrap()
}

#[track_caller]
fn assert_refused(outcome: Result<Loaded, LoadError>, why: &str) {
    let error = outcome.err().expect("it was accepted").to_string();
    assert!(error.contains(why), "expected {why:?} in {error:?}");
    assert!(!error.contains(char::is_control), "{error:?}");
}

fn built(file: &str) -> Vec<u8> {
    backend();
    let target = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("..");
    std::fs::read(target.join("policies").join(file)).expect("run `make build` first")
}

const SETTING: Setting = Setting {
    now: Instant(1_000_000_000),
    default_ttl: Millis(30_000),
    max_ttl: Millis(86_400_000),
};

fn case(words: &str) -> Case<'_> {
    let words: Vec<_> = words.split(' ').map(str::as_bytes).collect();
    Case::parse(&words, SETTING).unwrap()
}

fn facts(words: &str) -> Facts<'_> {
    case(words).facts
}

fn ask(policy: &mut Loaded, words: &str) -> String {
    let Case { question, facts } = case(words);
    policy.answer(question, &facts).decision.to_string()
}

/// Each line is `case => decision`.
#[track_caller]
fn assert_decides(policy: &mut Loaded, table: &str) {
    for line in table.lines().map(str::trim).filter(|it| !it.is_empty()) {
        let (words, expected) = line.split_once(" => ").unwrap();
        assert_eq!(ask(policy, words.trim()), expected, "{words}");
    }
}
