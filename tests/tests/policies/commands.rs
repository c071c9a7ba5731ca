//! Each `LOCK.POLICY` subcommand.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::thread;

use crate::*;

#[test]
fn loading_the_example_changes_ttls_and_order_and_earlier_waiters_go_first() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        let token = client.take("job holder");
        let mut early = server.waiter("job early");

        let id = server.ok(load("", built("priority.wasm"))).text();
        assert_eq!(server.info("fencepost_policy"), Some(id));
        assert_eq!(default_ttl(&server), 10_000);
        let _low = server.waiter("job low PRIORITY 1");
        let _high = server.waiter("job high PRIORITY 5");
        assert_eq!(client.waiters("job"), ["early", "high", "low"]);
        client.release("job holder", token);
        assert!(early.read().token() > token);

        assert_eq!(server.call("LOCK.POLICY UNLOAD"), "OK");
        assert_eq!(default_ttl(&server), 30_000);
    });
}

#[test]
fn a_refused_command_leaves_the_policy_as_it_was() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        for (command, cause) in [
            ("LOCK.POLICY CONFIG {}", "no active policy"),
            ("LOCK.POLICY TEST ACQUIRE a me", "no active policy"),
            ("LOCK.POLICY PROMOTE", "no shadow policy"),
            ("LOCK.POLICY ROLLBACK", "no previous policy"),
        ] {
            assert_error(server.call(command), "ERR", cause);
        }
        server.ok(load("", granting(70_000)));
        let before = slots(&server);
        let typo = wat(&[("on_aquire", "i64.const 1")]);
        let spin = wat(&[("fencepost_configure", "(loop br 0) i64.const 0")]);
        for (command, cause) in [
            (load("", "\0asm\r\n+OK"), "not valid"),
            (load("", vec![b' '; 2 << 20]), "the limit is"),
            (load("", typo), "unknown hook on_aquire"),
            (load("", spin), "ran out of fuel"),
            (load("CONFIG {}", granting(1)), "takes no config"),
            (
                ["LOCK.POLICY", "CONFIG", ""].map(Vec::from).into(),
                "is empty",
            ),
            (load("ONFAULT MAYBE", granting(1)), "DENY or BUILTIN"),
            (load("SHADDOW", granting(1)), "SHADDOW"),
            (load("CONFIG", granting(1)), "the module comes last"),
            (stock(r#"{"prefix": "", "tll": 1}"#), "line 1 column"),
        ] {
            assert_error(server.call(command), "ERR", cause);
        }
        for command in [
            "LOCK.POLICY",
            "LOCK.POLICY LOAD",
            "LOCK.POLICY NOPE",
            "LOCK.POLICY UNLOAD NOPE",
            "LOCK.POLICY DUMP NOPE",
            "LOCK.POLICY CONFIG a b",
            "LOCK.POLICY TEST ACQUIRE a me TTL x",
        ] {
            server.call(command).error("ERR");
        }
        assert_eq!(slots(&server), before);
        assert_eq!(default_ttl(&server), 70_000);
    });
}

#[test]
fn a_change_is_shadowed_promoted_and_rolled_back() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let rule = |ttl| format!(r#"{{"prefix": "probe:", "ttl_default_ms": {ttl}}}"#);
        let first = server.ok(stock(&rule(50_000))).text();
        let configure = ["LOCK.POLICY", "CONFIG", &config(&rule(60_000))];
        let second = server.ok(configure).text();
        assert_eq!(slots(&server), [&second, "-", &first]);

        let configure = ["LOCK.POLICY", "CONFIG", "SHADOW", &config(&rule(70_000))];
        let third = server.ok(configure).text();
        assert_eq!(default_ttl(&server), 60_000);
        server.client().take("unruled me");
        let info = server.ok("LOCK.POLICY INFO");
        let shadow = info.field("shadow");
        assert_eq!(shadow.field("decisions").int(), 2);
        assert_eq!(shadow.field("differences").int(), 1);
        let samples = shadow.field("samples");
        assert_eq!(samples.column("active"), ["grant ttl_ms=60000"]);
        assert_eq!(samples.column("shadow"), ["grant ttl_ms=70000"]);

        assert_eq!(server.ok("LOCK.POLICY PROMOTE").text(), third);
        assert_eq!(slots(&server), [&third, "-", &second]);
        assert_eq!(default_ttl(&server), 70_000);
        assert_eq!(server.ok("LOCK.POLICY ROLLBACK").text(), second);
        assert_eq!(default_ttl(&server), 60_000);
    });
}

#[test]
fn a_shadow_that_denies_or_faults_changes_nothing() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        let hooks = [("on_acquire", "unreachable"), ("on_renew", "i64.const -1")];
        server.ok(load("SHADOW", wat(&hooks)));
        let token = client.take("a me");
        assert!(client.call(format!("LOCK.RENEW a me {token}")).int() > 0);
        assert_eq!(counter(&server, "shadow", "differences"), 2);
        assert_eq!(server.info_int("fencepost_faults"), 0);
        server.ok("LOCK.POLICY UNLOAD SHADOW");
        assert_eq!(slots(&server), ["-"; 3]);
    });
}

#[test]
fn dump_test_info_and_help_only_look() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let rule = r#"{"prefix": "é", "freeze": "later"}"#;
        let id = server.ok(stock(rule)).text();
        let dump = server.ok("LOCK.POLICY DUMP");
        assert_eq!(dump.field("id").text(), id);
        assert_eq!(dump.field("module").bytes(), built("rules.wasm"));
        assert_eq!(dump.field("config").text(), config(rule));
        assert!(server.ok("LOCK.POLICY DUMP previous").is_nil());

        let trial = server.ok("LOCK.POLICY TEST acquire é1 me");
        let denial = r#"POLICYDENIED rule "é": frozen: later"#;
        assert_eq!(trial.field("decision").text(), denial);
        assert!(trial.field("fuel").int() > 0);
        assert_eq!(counter(&server, "active", "calls"), 0);

        server.call("LOCK.ACQUIRE é1 me").error("POLICYDENIED");
        server.client().take("other me");
        let counters = ["calls", "denials", "faults"].map(|it| counter(&server, "active", it));
        assert_eq!(counters, [2, 1, 0]);
        assert!(counter(&server, "active", "fuel") > 0);
        let info = server.ok("LOCK.POLICY INFO");
        assert_eq!(info.field("active").field("backend").text(), "native");
        assert!(info.field("active").field("backend_note").is_nil());

        let help = server.ok("LOCK.POLICY HELP");
        let help: String = help.items().iter().map(Reply::text).collect();
        for word in "LOAD CONFIG PROMOTE ROLLBACK UNLOAD INFO DUMP TEST HELP".split(' ') {
            assert!(help.contains(word), "{word}");
        }
    });
}

#[test]
fn a_load_that_cannot_block_is_refused() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        client.ok("MULTI");
        client.call(load("", granting(1)));
        assert_error(client.ok("EXEC").items()[0].clone(), "ERR", "MULTI");
        let script = "return redis.call('LOCK.POLICY', 'LOAD', ARGV[1])";
        let reply = client.call(["EVAL", script, "0", &granting(1)]);
        assert!(matches!(reply, Reply::Error(_)), "{reply:?}");
        assert_eq!(slots(&server), ["-"; 3]);
    });
}

#[test]
fn swapping_under_load_loses_no_lock_and_no_waiter() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let last_first = wat(&[(
            "on_queue",
            "(i64.sub (i64.const 0) (i64.load (i32.const 0)))",
        )]);
        let (swapping, inside) = (AtomicBool::new(true), AtomicBool::new(false));
        let latest = AtomicI64::new(0);
        let contend = |owner: usize| {
            let mut client = server.client();
            while swapping.load(SeqCst) {
                let token = client.take(&format!("hot {owner} WAIT 600000"));
                assert!(!inside.swap(true, SeqCst), "two holders");
                assert!(latest.swap(token, SeqCst) < token);
                assert!(client.call(format!("LOCK.CHECK hot {token}")).int() > 0);
                inside.store(false, SeqCst);
                client.release(&format!("hot {owner}"), token);
            }
        };
        thread::scope(|scope| {
            for owner in 0..6 {
                scope.spawn(move || contend(owner));
            }
            let swapper = scope.spawn(|| {
                let mut admin = server.client();
                for round in 0..20 {
                    let seen = latest.load(SeqCst);
                    admin.ok(load("", &last_first));
                    admin.ok(load("SHADOW", granting(600_000 + round)));
                    for step in ["PROMOTE", "ROLLBACK", "UNLOAD"] {
                        admin.ok(["LOCK.POLICY", step]);
                    }
                    eventually("a grant is made", || latest.load(SeqCst) > seen);
                }
            });
            let outcome = swapper.join();
            swapping.store(false, SeqCst);
            outcome.unwrap();
        });
        assert_eq!(server.info_int("fencepost_waiters"), 0);
        assert_eq!(server.info_int("fencepost_locks"), 0);
    });
}

#[test]
fn loads_that_arrive_together_are_all_answered_and_one_ends_up_active() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut loaders: Vec<_> = (0..8).map(|_| server.client()).collect();
        for (ttl, loader) in (60_000..).zip(&mut loaders) {
            loader.send(load("", granting(ttl)));
        }
        let ids: Vec<_> = loaders.iter_mut().map(|it| it.read().text()).collect();
        let winner = (default_ttl(&server) - 60_000) as usize;
        let [active, _, previous] = slots(&server);
        assert_eq!(active, ids[winner]);
        assert!(ids.contains(&previous) && previous != active);
    });
}
