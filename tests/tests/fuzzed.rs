//! What `make fuzz` has found.

#[path = "../../core/tests/support/mod.rs"]
mod support;

use std::fs;

use fencepost_core::bounds::TOKENS;
use fencepost_core::node::{Node, NodeRecord};
use fencepost_core::policy::NoPolicy;
use fencepost_core::recovery::Ledger;
use fencepost_core::slots::Titles;
use fencepost_core::{Millis, Token};
use fencepost_tests::{each_server, target_dir};
use support::{BOOT, START, acquire, clocks};

/// Otherwise one record leaves a server unable to load its own snapshots, for good.
#[test]
fn the_token_after_the_largest_that_can_be_read_can_be_read() {
    let read = |now, token| {
        let record = NodeRecord::encode(clocks(now), token, &[], &Titles::default());
        NodeRecord::decode(&record, clocks(now))
    };
    let is_read = |now, token| read(now, token).is_ok();
    let bits = (0..TOKENS.ilog2()).rev().map(|place| 1 << place);
    let largest = bits.fold(0, |found, bit| match is_read(START, Token(found | bit)) {
        true => found | bit,
        false => found,
    });
    let mut node = Node::<_, ()>::new(NoPolicy, Ledger::new(BOOT));
    node.follow(START, read(START, Token(largest)).unwrap(), true);
    let later = START + Millis(1);
    assert!(is_read(
        later,
        acquire(&mut node.engine, later, "job", 1).unwrap()
    ));
}

/// A hold's length in milliseconds fills 32 bits after 49 days, which a leader's lock can reach.
#[test]
fn the_stock_policy_renews_an_old_lease_whose_rule_has_no_longest_hold() {
    let policy = fs::read(target_dir().join("policies/rules.wasm")).unwrap();
    let config = br#"{"rules": [{"prefix": "", "ttl_max_ms": 5000}]}"#;
    each_server(|_, mut client| {
        client.ok([&b"LOCK.POLICY"[..], b"LOAD", b"CONFIG", config, &policy]);
        let [young, old] = [0, u32::MAX].map(|held_ms| {
            let case = format!("LOCK.POLICY TEST RENEW leader alice HELD {held_ms}");
            client.ok(case).field("decision").clone()
        });
        assert_eq!(old, young);
    });
}

/// The integer parser overflows on this if it is built with overflow checks.
#[test]
fn the_least_integer_with_a_byte_after_it_is_an_ordinary_error() {
    each_server(|_, mut client| {
        let reply = client.call("LOCK.ACQUIRE job alice PRIORITY -9223372036854775808x");
        assert!(reply.error("ERR").contains("PRIORITY must be an integer"));
        client.take("job alice");
    });
}
