//! The stock rules, as clients meet them.

use std::time::{Duration, Instant};

use fencepost_tests::{Flavor, wait_for};

use crate::*;

fn with_rules(flavor: Flavor, rules: &str) -> Server {
    let server = Server::start(flavor);
    server.ok(stock(rules));
    server
}

#[test]
fn a_runaway_watchdog_is_stopped_and_told_why_even_after_an_unload() {
    each_flavor(|flavor| {
        let server = with_rules(flavor, r#"{"prefix": "", "hold_max_ms": 5000}"#);
        let mut watchdog = server.client();
        let token = watchdog.call("LOCK.ACQUIRE job a TTL 3000").token();
        let mut next = server.waiter("job b");
        server.ok("LOCK.POLICY UNLOAD");

        let refusal = wait_for("a renewal is refused", || {
            let reply = watchdog.call(format!("LOCK.RENEW job a {token}"));
            matches!(reply, Reply::Error(_)).then_some(reply)
        });
        assert_error(refusal, "POLICYDENIED", "5000 ms");
        let (_, _, waited) = next.read().grant();
        let log = server.ok("LOCK.LOG");
        assert!(log.column("event").contains(&"expired".to_owned()));
        // A loaded machine may run the server's timer late, but not by a whole lease.
        assert!(waited < 8000, "{waited}");
    });
}

#[test]
fn a_new_hold_cap_reaches_a_watchdog_that_is_already_running() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let token = server.client().take("job a");
        server.ok(stock(r#"{"prefix": "j", "hold_max_ms": 1}"#));
        let renew = format!("LOCK.RENEW job a {token}");
        assert_error(server.call(renew), "POLICYDENIED", r#"rule "j""#);
        assert!(server.call(format!("LOCK.CHECK job {token}")).int() > 500_000);
    });
}

#[test]
fn a_short_scheduled_job_runs_once_under_a_shortest_hold() {
    each_flavor(|flavor| {
        let rules = r#"{"prefix": "cron", "hold_min_ms": 600000},
                       {"prefix": "brief", "hold_min_ms": 300}"#;
        let server = with_rules(flavor, rules);
        let mut client = server.client();
        let token = client.take("cron host1");
        client.release("cron host1", token);
        client.assert_refused("cron host2");
        client.assert_refused("cron host1");
        assert_eq!(client.call(format!("LOCK.REVOKE cron {token}")), 1);
        client.take("cron host2");

        let start = Instant::now();
        let token = client.take("brief host1");
        client.release("brief host1", token);
        client.take("brief host2 WAIT 600000");
        assert!(start.elapsed() >= Duration::from_millis(299));
    });
}

#[test]
fn a_name_stays_closed_after_an_expiry_but_not_after_a_release() {
    each_flavor(|flavor| {
        let server = with_rules(flavor, r#"{"prefix": "", "expiry_delay_ms": 600000}"#);
        let mut client = server.client();
        let token = client.take("job a");
        client.release("job a", token);
        client.take_and_lose("job", "b");
        client.assert_refused("job c");
    });
}

#[test]
fn a_queue_is_capped_and_the_holder_yields_to_it() {
    each_flavor(|flavor| {
        let rule = r#"{"prefix": "", "queue_max": 1, "yield_to_waiters": true}"#;
        let server = with_rules(flavor, rule);
        let mut client = server.client();
        let token = client.take("job a");
        let renew = format!("LOCK.RENEW job a {token}");
        client.ok(&renew);
        let mut waiter = server.waiter("job b");
        let third = client.call("LOCK.ACQUIRE job c WAIT 600000");
        assert_error(third, "QUEUEFULL", "at most 1");
        assert_error(client.call(&renew), "POLICYDENIED", "others wait");
        client.release("job a", token);
        assert!(waiter.read().token() > token);
    });
}

#[test]
fn a_freeze_drains_a_prefix() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        let token = client.take("old:1 a");
        server.ok(stock(r#"{"prefix": "old:", "freeze": "moving\r\n+OK"}"#));
        for request in ["LOCK.ACQUIRE old:2 b", "LOCK.MACQUIRE 2 new old:2 b"] {
            assert_error(client.call(request), "POLICYDENIED", r"moving\r\n+OK");
        }
        assert_eq!(
            client.take("old:1 a"),
            token,
            "a resend is not a new request"
        );
        client.ok(format!("LOCK.RENEW old:1 a {token}"));
        client.release("old:1 a", token);
        assert_eq!(server.info_int("fencepost_locks"), 0);
    });
}

#[test]
fn locks_are_taken_in_rank_order() {
    each_flavor(|flavor| {
        let rules = r#"{"prefix": "order:", "rank": 1}, {"prefix": "stock:", "rank": 2}"#;
        let server = with_rules(flavor, rules);
        let mut client = server.client();
        client.take("order:1 good");
        client.take("stock:1 good");
        client.take_set("2 stock:3 order:3 together");

        let token = client.take("stock:2 bad");
        for request in ["LOCK.ACQUIRE order:2 bad", "LOCK.MACQUIRE 2 x order:2 bad"] {
            assert_error(
                client.call(request),
                "POLICYDENIED",
                r#""stock:2", of rank 2"#,
            );
        }
        client.release("stock:2 bad", token);
        client.take("order:2 bad");
    });
}

#[test]
fn tenants_share_a_queue_by_weight() {
    each_flavor(|flavor| {
        let rule = r#"{"prefix": "", "order": "shares",
                       "shares": [{"owner_prefix": "gold", "weight": 3}]}"#;
        let server = with_rules(flavor, rule);
        let mut client = server.client();
        client.take("job holder");
        for owner in ["tin", "gold"] {
            for n in 0..20 {
                client.assert_refused(&format!("job {owner}{n} QUEUE 600000"));
            }
        }
        let first = &client.waiters("job")[..16];
        let gold = first.iter().filter(|it| it.starts_with("gold")).count();
        assert_eq!(gold, 12, "{first:?}");
    });
}

#[test]
fn an_expiry_raises_an_adaptive_ttl() {
    each_flavor(|flavor| {
        let rule = r#"{"prefix": "", "ttl_adaptive": true, "ttl_default_ms": 50,
                       "ttl_min_ms": 10, "ttl_max_ms": 60000}"#;
        let server = with_rules(flavor, rule);
        assert_eq!(default_ttl(&server), 50);
        server.await_info("fencepost_expiries", 1);
        assert!(default_ttl(&server) >= 100);
    });
}
