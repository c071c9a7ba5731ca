//! The example in each language, as built.

use crate::*;

fn example(file: &str) -> Loaded {
    Loaded::compile(source(built(file), "")).unwrap()
}

#[test]
fn rust() {
    assert_decides(
        &mut example("priority.wasm"),
        "ACQUIRE a o TTL 60000 => grant ttl_ms=10000
         ACQUIRE a o TTL 500 => grant ttl_ms=500
         RENEW a o TTL 60000 => renew ttl_ms=10000
         QUEUE a o => place 1000000
         QUEUE a o PRIORITY 2 => place 880000",
    );
}

#[test]
fn c() {
    assert_decides(
        &mut example("readers.wasm"),
        "ACQUIRE report:1 o => POLICYDENIED reports are locked SHARED only
         ACQUIRE report:1 o SHARED TTL 70 => grant ttl_ms=70
         ACQUIRE report o => grant ttl_ms=30000",
    );
}

#[test]
fn text() {
    assert_decides(
        &mut example("short.wat"),
        "ACQUIRE a o TTL 60000 => grant ttl_ms=2000 hold_max_ms=10000
         RENEW a o => renew ttl_ms=2000",
    );
}
