//! A policy that means harm fails one request, and nothing else.

use crate::*;

const SPIN: &str = "(loop br 0) i64.const 1";

/// Runs `harm` for a request with a priority, and otherwise gives 600 s.
fn harmful(harm: &str) -> String {
    const PRIORITY: &str = "(i32.load (i32.const 28))";
    let body = format!("(if (result i64) {PRIORITY} (then {harm}) (else i64.const 600000))");
    wat(&[("on_acquire", &body)])
}

fn resident_bytes(server: &Server) -> i64 {
    let statm = std::fs::read_to_string(format!("/proc/{}/statm", server.pid())).unwrap();
    statm.split(' ').nth(1).unwrap().parse::<i64>().unwrap() * 4096
}

#[test]
fn each_kind_of_fault_fails_only_its_request() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        let token = client.take("kept me");
        for (harm, cause) in [
            (SPIN, "fuel"),
            ("unreachable", "unreachable"),
            ("call 1", "ran out of"),
            ("(i64.load (i32.const -8))", "out of bounds"),
            (
                "(loop (drop (memory.grow (i32.const 9))) br 0) i64.const 1",
                "fuel",
            ),
            ("i64.const 0", "TTL of 0"),
        ] {
            server.ok(load("", harmful(harm)));
            // This replaces the process's signal handlers, which traps must not depend on.
            server.ok("CONFIG SET crash-log-enabled no");
            server.ok("CONFIG SET crash-log-enabled yes");
            let reply = client.call("LOCK.ACQUIRE a me PRIORITY 1");
            assert_error(reply, "POLICYFAULT", cause);
            assert_eq!(default_ttl(&server), 600_000);
            assert_eq!(counter(&server, "active", "faults"), 1);
        }
        assert_eq!(server.ok("LOCK.LOG").column("event"), ["fault"; 6]);
        client.release("kept me", token);
    });
}

#[test]
fn builtin_lets_a_faulting_request_through_and_counts_it() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        server.ok(load("ONFAULT BUILTIN", harmful(SPIN)));
        assert_eq!(
            server.call("LOCK.ACQUIRE a me PRIORITY 1").grant().1,
            30_000
        );
        assert_eq!(counter(&server, "active", "faults"), 1);
    });
}

#[test]
fn faults_in_the_other_hooks_cost_no_lease_release_or_turn() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        let queue = format!("(if (i32.load (i32.const 28)) (then {SPIN} drop)) i64.const 5");
        let hooks = [("on_renew", SPIN), ("on_end", SPIN), ("on_queue", &queue)];
        server.ok(load("", wat(&hooks)));
        let token = client.take("job a");
        let left = client.call(format!("LOCK.RENEW job a {token} TTL 9000000"));
        assert!((590_000..=600_000).contains(&left.int()), "{left:?}");

        let mut faulted = server.waiter("job b PRIORITY 1");
        let mut later = server.waiter("job c");
        client.release("job a", token);
        client.release("job c", later.read().token());
        faulted.read().token();
    });
}

#[test]
fn a_flood_of_faults_fails_no_other_request_and_leaks_nothing() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        let dirty =
            "(drop (memory.grow (i32.const 99))) (i32.store (i32.const 999999) (i32.const 1))";
        server.ok(load("", harmful(&format!("{dirty} unreachable"))));
        client.take("b me");
        let mut flood = |batches: usize| {
            for _ in 0..batches {
                let pair = ["LOCK.ACQUIRE a me PRIORITY 1", "LOCK.ACQUIRE b rival"];
                for replies in client.pipeline(pair.repeat(100)).chunks(2) {
                    replies[0].error("POLICYFAULT");
                    assert_eq!(replies[1], Reply::Nil);
                }
                let token = client.take("fresh me");
                client.release("fresh me", token);
            }
            (server.info_int("used_memory"), resident_bytes(&server))
        };
        let (before, after) = (flood(5), flood(100));
        assert_eq!(counter(&server, "active", "faults"), 10_500);
        assert!(counter(&server, "active", "calls") > 21_000);
        assert!(after.0 - before.0 < 300_000, "{before:?} {after:?}");
        assert!(after.1 - before.1 < 8 << 20, "{before:?} {after:?}");
    });
}

#[test]
fn a_thousand_swaps_leak_nothing() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        let maps = format!("/proc/{}/maps", server.pid());
        let mut swap = |ttls: std::ops::Range<i64>| {
            for ttl in ttls {
                client.ok(load("", granting(ttl)));
            }
            let mappings = std::fs::read_to_string(&maps).unwrap().lines().count() as i64;
            (server.info_int("used_memory"), mappings)
        };
        let (before, after) = (swap(1..50), swap(50..1050));
        assert!(after.0 - before.0 < 300_000, "{before:?} {after:?}");
        assert!(after.1 - before.1 < 50, "{before:?} {after:?}");
    });
}
