//! Policies on real servers.

mod commands;
mod durability;
mod hostile;
mod rules;

use fencepost_tests::{Reply, Server, each_flavor, eventually, target_dir};

fn built(file: &str) -> Vec<u8> {
    std::fs::read(target_dir().join("policies").join(file)).expect("run `make build` first")
}

/// A module whose hooks have these bodies.
fn wat(hooks: &[(&str, &str)]) -> String {
    let hooks: String = (hooks.iter())
        .map(|(name, body)| format!(r#"(func (export "{name}") (result i64) {body})"#))
        .collect();
    format!(
        r#"(module (memory (export "memory") 1)
             (func (export "fencepost_abi_1") (result i32) i32.const 0) {hooks})"#
    )
}

/// A module that gives every request this TTL.
fn granting(ttl: i64) -> String {
    wat(&[("on_acquire", &format!("i64.const {ttl}"))])
}

/// `LOCK.POLICY LOAD`, with `options` split at white space.
fn load(options: &str, module: impl AsRef<[u8]>) -> Vec<Vec<u8>> {
    let words = format!("LOCK.POLICY LOAD {options}");
    let words = words.split_ascii_whitespace().map(str::as_bytes);
    words.chain([module.as_ref()]).map(Vec::from).collect()
}

fn config(rules: &str) -> String {
    format!(r#"{{"rules": [{rules}]}}"#)
}

/// `LOCK.POLICY LOAD` of the stock policy.
fn stock(rules: &str) -> Vec<Vec<u8>> {
    let mut command = load("CONFIG", config(rules));
    command.push(built("rules.wasm"));
    command
}

/// The id in each slot, or "-".
fn slots(server: &Server) -> [String; 3] {
    let info = server.ok("LOCK.POLICY INFO");
    ["active", "shadow", "previous"].map(|slot| match info.field(slot) {
        Reply::Nil => "-".to_owned(),
        policy => policy.field("id").text(),
    })
}

fn counter(server: &Server, slot: &str, name: &str) -> i64 {
    server.ok("LOCK.POLICY INFO").field(slot).field(name).int()
}

/// The TTL that a request with none of its own gets.
#[track_caller]
fn default_ttl(server: &Server) -> i64 {
    let name = format!("probe:{}", rand::random::<u64>());
    server.call(["LOCK.ACQUIRE", &name, "me"]).grant().1
}

#[track_caller]
fn assert_error(reply: Reply, code: &str, cause: &str) {
    let error = reply.error(code);
    assert!(error.contains(cause), "expected {cause:?} in {error:?}");
}
