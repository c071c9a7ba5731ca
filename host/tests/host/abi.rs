//! What a well-behaved policy is told, and what its answers mean.

use fencepost_abi::FIELDS;
use fencepost_host::{Admission, Case, Loaded};

use crate::*;

pub fn offset(field: &str) -> usize {
    FIELDS.iter().find(|it| it.name == field).unwrap().offset
}

pub fn set(field: &str, value: i64) -> String {
    let offset = offset(field);
    format!("(i32.store (i32.const {offset}) (i32.const {value}))")
}

fn get(field: &str) -> String {
    format!("(i32.load (i32.const {}))", offset(field))
}

#[test]
fn each_fact_reaches_its_field() {
    let words =
        "QUEUE abcde wxyz TTL 11 WAIT 12 HELD 13 PRIORITY -14 LIMIT 15 HOLDERS 16 WAITERS 17";
    for (field, value) in [
        ("now_ms", 1_000_000),
        ("requested_ttl_ms", 11),
        ("default_ttl_ms", 30_000),
        ("max_ttl_ms", 86_400_000),
        ("wait_ms", 12),
        ("held_ms", 13),
        ("priority", -14),
        ("limit", 15),
        ("holders", 16),
        ("waiters", 17),
        ("will_wait", 1),
        ("name_len", 5),
        ("owner_len", 4),
        ("name", i32::from_le_bytes(*b"abcd")),
        ("owner", i32::from_le_bytes(*b"wxyz")),
    ] {
        let mut policy = load(&hook("on_queue", &(get(field) + "i64.extend_i32_s")));
        assert_eq!(ask(&mut policy, words), format!("place {value}"), "{field}");
    }
}

#[test]
fn a_missing_hook_is_the_builtin_behaviour_and_is_not_called() {
    let mut policy = load("");
    assert_decides(
        &mut policy,
        "ACQUIRE a o => grant ttl_ms=30000
         RENEW a o TTL 5 => renew ttl_ms=5
         QUEUE a o PRIORITY 9 => place 0
         NEST a o HOLDING b => ok
         END a o => ok",
    );
    assert_eq!(policy.stats().calls, 0);
}

#[test]
fn terms_do_not_leak_into_the_next_request() {
    let body = format!(
        "(if {} (then {} {} {})) i64.const 7",
        get("priority"),
        set("hold_max_ms", 100),
        set("hold_min_ms", 50),
        set("expiry_delay_ms", 9)
    );
    assert_decides(
        &mut load(&hook("on_acquire", &body)),
        "ACQUIRE a o PRIORITY 1 => grant ttl_ms=7 hold_max_ms=100 hold_min_ms=50 expiry_delay_ms=9
         ACQUIRE a o => grant ttl_ms=7",
    );
}

/// Keeps the config's first byte in a global and its length in memory, counts requests, and traps
/// on a request with a priority.
fn configured(config: &[u8]) -> Result<Loaded, LoadError> {
    let configure = format!(
        "(global.set $first (i64.load8_u {})) (i32.store (i32.const 9000) {}) i64.const 2",
        get("config_addr"),
        get("config_len")
    );
    let acquire = format!(
        "(global.set $first (i64.add (global.get $first) (i64.const 1000)))
         (if {} (then (i32.store (i32.const 9000) (i32.const 0)) unreachable))
         (i64.add (global.get $first) (i64.load32_u (i32.const 9000)))",
        get("priority")
    );
    let items = [
        "(global $first (mut i64) (i64.const 0))",
        &hook("fencepost_configure", &configure),
        &hook("on_acquire", &acquire),
        &hook("on_renew", "unreachable"),
    ];
    Loaded::compile(source(wat(&items.concat()), config))
}

#[test]
fn a_fault_forgets_what_was_learned_and_keeps_the_config() {
    let mut policy = configured("\u{feff}dog".as_bytes()).unwrap();
    assert_eq!(policy.hooks().to_string(), "on_acquire");
    assert_decides(
        &mut policy,
        "ACQUIRE a o => grant ttl_ms=1103
         ACQUIRE a o => grant ttl_ms=2103
         ACQUIRE a o PRIORITY 1 => POLICYFAULT on_acquire failed: wasm trap: wasm `unreachable` instruction executed
         ACQUIRE a o => grant ttl_ms=1103
         RENEW a o => renew ttl_ms=30000",
    );
    assert_eq!(ask(&mut policy.fresh(), "ACQUIRE a o"), "grant ttl_ms=1103");
    assert_eq!(ask(&mut policy, "ACQUIRE a o"), "grant ttl_ms=2103");
}

#[test]
fn a_config_that_cannot_be_used_is_refused() {
    assert_refused(configured(b"\xff\xfe{\0}\0"), "must be saved as UTF-8");
    assert_refused(configured(&[b' '; Admission::NEW.bytes]), "the limit is");
    assert_refused(Loaded::compile(source(wat(""), "{}")), "takes no config");
}

#[test]
fn a_mistaken_case_is_explained() {
    for (words, why) in [
        ("ACQUIRE a", "a case is"),
        ("GRAB a o", "unknown hook \"GRAB\""),
        ("ACQUIRE a o TTL", "TTL needs a whole number from 1 to"),
        ("ACQUIRE a o ttl -1", "TTL needs a whole number from 1 to"),
        ("ACQUIRE a o \n", r#"unknown option "\n""#),
        ("ACQUIRE a ", "the owner must have 1 to 256 bytes"),
        ("ACQUIRE a o HOLDING b", "HOLDING goes with NEST"),
        ("NEST a o", "NEST needs HOLDING"),
    ] {
        let words: Vec<_> = words.split(' ').map(str::as_bytes).collect();
        let error = Case::parse(&words, SETTING).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}
