//! What an operator can see and do: `LOCK.INFO`, `TOP`, `LOG`, `REVOKE`, `DOCTOR` and `INFO`.

use std::time::UNIX_EPOCH;

use fencepost_tests::{Client, LONG, Reply, Server, each_flavor, each_server, eventually};

/// What a waiter is blocked by, as `name reason owner` for each link.
fn chain(waiter: &Reply) -> Vec<String> {
    let link = |link: &Reply| {
        ["name", "reason", "owner"]
            .map(|key| link.field(key).text())
            .join(" ")
    };
    waiter
        .field("blocked_by")
        .items()
        .iter()
        .map(link)
        .collect()
}

#[test]
fn one_command_shows_who_holds_who_waits_and_why() {
    each_server(|server, mut client| {
        let token = client.take("order alice");
        client.take("stock bob");
        client.take("ledger carol");
        let _blocked = [
            server.waiter("stock alice"),
            server.waiter("ledger bob"),
            server.waiter("order dave"),
        ];
        client.ok("LOCK.MACQUIRE 2 order spare erin SHARED QUEUE 600000");
        client.assert_refused("order clock WAIT 100");

        for protocol in [2, 3] {
            client.ok(format!("HELLO {protocol}"));
            let info = client.ok("LOCK.INFO order");
            assert_eq!(*info.field("mode"), "exclusive");
            let counts =
                ["holder_count", "waiter_count", "recovery_ms"].map(|key| info.field(key).int());
            assert_eq!(counts, [1, 2, 0]);

            let holder = &info.field("holders").items()[0];
            assert_eq!(*holder.field("owner"), "alice");
            assert_eq!(*holder.field("token"), token);
            let (held, left) = (holder.field("held_ms").int(), holder.field("ttl_ms").int());
            assert!(held >= 99 && (held + left - LONG).abs() <= 2, "{holder:?}");

            let waiters = info.field("waiters");
            assert_eq!(waiters.column("owner"), ["dave", "erin"]);
            assert_eq!(waiters.column("state"), ["blocked", "queued"]);
            assert_eq!(waiters.column("mode"), ["exclusive", "shared"]);
            let [dave, erin] = waiters.items() else {
                unreachable!()
            };
            assert!(dave.field("waited_ms").int() >= 99);
            assert_eq!(*erin.field("names"), 2);
            assert_eq!(
                chain(dave),
                [
                    "order holder alice",
                    "stock holder bob",
                    "ledger holder carol"
                ]
            );
        }
    });
}

#[test]
fn info_shows_a_wait_behind_another_waiter() {
    each_server(|server, mut client| {
        client.take("doc alice SHARED");
        let _blocked = [server.waiter("doc bob"), server.waiter("doc carol SHARED")];
        let info = client.ok("LOCK.INFO doc");
        assert_eq!(
            chain(&info.field("waiters").items()[1]),
            ["doc waiter bob", "doc holder alice"]
        );
    });
}

#[test]
fn info_names_each_mode_and_bounds_its_lists() {
    each_server(|_, mut client| {
        client.take("doc alice SHARED");
        client.take("pool alice LIMIT 7");
        for (name, mode) in [("nothing", "free"), ("doc", "shared"), ("pool", "limit 7")] {
            assert_eq!(*client.ok(["LOCK.INFO", name]).field("mode"), mode);
        }
        client.pipeline((0..1000).map(|n| format!("LOCK.ACQUIRE doc w{n} QUEUE 600000")));
        assert_eq!(*client.ok("LOCK.INFO doc").field("waiter_count"), 1000);
        assert_eq!(
            client.waiters("doc"),
            (0..100).map(|n| format!("w{n}")).collect::<Vec<_>>()
        );
    });
}

#[test]
fn top_ranks_by_waiters_wait_and_hold() {
    each_server(|_, mut client| {
        assert_eq!(client.call("LOCK.TOP"), Reply::Array(Vec::new()));
        let pause = |client: &mut Client| drop(client.ok("DEBUG SLEEP 0.05"));

        client.take("oldest alice");
        pause(&mut client);
        client.take("slowest bob");
        client.ok("LOCK.ACQUIRE slowest patient QUEUE 600000");
        pause(&mut client);
        client.ok("SELECT 3");
        client.take("busiest carol");
        client.pipeline((0..3).map(|n| format!("LOCK.ACQUIRE busiest w{n} QUEUE 600000")));

        for (by, name, owner) in [
            ("", "busiest", "carol"),
            ("BY waiters", "busiest", "carol"),
            ("by WAIT", "slowest", "bob"),
            ("BY hold", "oldest", "alice"),
        ] {
            let top = client.ok(format!("LOCK.TOP COUNT 1 {by}"));
            assert_eq!(top.column("name"), [name], "{by}");
            assert_eq!(top.column("owner"), [owner]);
        }
        let top = client.ok("LOCK.TOP");
        let [busiest, slowest, ..] = top.items() else {
            panic!("{top:?}")
        };
        assert_eq!(
            [busiest.field("db").int(), busiest.field("waiters").int()],
            [3, 3]
        );
        assert!(slowest.field("wait_ms").int() >= 49 && slowest.field("hold_ms").int() >= 49);
    });
}

#[test]
fn revoke_ends_one_grant_and_its_holder_is_told() {
    each_server(|server, mut client| {
        let alice = client.take("pool alice LIMIT 2");
        let bob = client.take("pool bob LIMIT 2");
        let mut carol = server.waiter("pool carol LIMIT 2");

        assert_eq!(client.call(format!("LOCK.REVOKE other {alice}")), 0);
        assert_eq!(client.call(format!("LOCK.REVOKE pool {alice}")), 1);
        assert_eq!(client.call(format!("LOCK.REVOKE pool {alice}")), 0);
        assert!(carol.read().token() > bob);
        assert_eq!(client.holders("pool"), ["bob", "carol"]);
        for command in ["RENEW pool alice", "CHECK pool", "RELEASE pool alice"] {
            client
                .call(format!("LOCK.{command} {alice}"))
                .assert_not_held("revoked");
        }
    });
}

#[test]
fn the_log_keeps_what_went_wrong_newest_first() {
    each_server(|_, mut client| {
        client.ok("SELECT 4");
        let token = client.take("fine alice");
        client.release("fine alice", token);
        assert!(client.call("LOCK.LOG").items().is_empty());

        client.ok("LOCK.ACQUIRE slow sleeper TTL 10");
        eventually("the expiry is logged", || {
            !client.call("LOCK.LOG").items().is_empty()
        });
        let token = client.take("stuck runaway");
        client.ok(format!("LOCK.REVOKE stuck {token}"));
        client.take("x alice");
        client.take("y bob");
        client.ok("LOCK.ACQUIRE y alice QUEUE 600000");
        client
            .call("LOCK.ACQUIRE x bob WAIT 600000")
            .error("DEADLOCK");

        let log = client.ok("LOCK.LOG");
        assert_eq!(log.column("event"), ["deadlock", "revoked", "expired"]);
        assert_eq!(log.column("name"), ["x", "stuck", "slow"]);
        assert_eq!(log.column("owner"), ["bob", "runaway", "sleeper"]);
        assert!(log.column("detail")[0].contains("alice"));
        assert!(
            log.items()
                .is_sorted_by(|a, b| a.field("id").int() > b.field("id").int())
        );
        let now_ms = UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        for entry in log.items() {
            assert_eq!(*entry.field("db"), 4);
            assert!(
                (now_ms - entry.field("time_ms").int()).abs() < 120_000,
                "{entry:?}"
            );
        }
        assert_eq!(client.ok("LOCK.LOG COUNT 1").column("event"), ["deadlock"]);
    });
}

#[test]
fn the_log_and_the_rankings_are_bounded() {
    each_server(|server, mut client| {
        client.pipeline((0..5000).map(|n| format!("LOCK.ACQUIRE job:{n} alice TTL 5")));
        server.await_info("fencepost_expiries", 5000);
        assert_eq!(client.ok("LOCK.LOG COUNT 1000").items().len(), 256);
        assert!(client.ok("LOCK.TOP BY hold COUNT 1000").items().len() <= 256);
    });
}

#[test]
fn info_counts_events_and_measures_waits_and_holds() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        let mut bob = server.waiter("job bob");
        client.ok(format!("LOCK.RENEW job alice {token}"));
        client.assert_refused("job carol WAIT 450");
        client.release("job alice", token);
        client.ok(format!("LOCK.REVOKE job {}", bob.read().token()));
        client.ok("LOCK.ACQUIRE job dave TTL 10");
        server.await_info("fencepost_expiries", 1);
        client.take("job erin");
        let _frank = server.waiter("job frank");

        let section = client.ok("INFO fencepost").text();
        for line in
            "locks:1 waiters:1 grants:4 renewals:1 releases:1 expiries:1 revocations:1 timeouts:1 \
                     deadlocks:0 denials:0 faults:0 unconfirmed:0 policy:none"
                .split(' ')
        {
            assert!(
                section.contains(&format!("\nfencepost_{line}\r")),
                "no {line} in {section}"
            );
        }
        // No command failed, and yet the slow operation shows.
        for what in ["wait", "hold"] {
            let [p50, p99, max] = ["p50", "p99", "max"]
                .map(|at| client.info_int(&format!("fencepost_{what}_{at}_us")));
            assert!(
                p50 <= p99 && p99 <= max && p99 >= 440_000,
                "{what}: {p50}, {p99}, {max}"
            );
        }
    });
}

#[test]
fn the_doctor_names_each_setting_that_weakens_a_promise() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor).args("--appendonly yes").start();
        let _replica = server.replica();
        let mentions = |setting: &str| {
            let findings = server.ok("LOCK.DOCTOR");
            findings
                .items()
                .iter()
                .any(|finding| finding.text().contains(setting))
        };
        for (setting, weak, sound) in [
            ("fencepost.recovery", "no", "yes"),
            ("fencepost.sync-replicas", "0", "1"),
        ] {
            server.ok(["CONFIG", "SET", setting, weak]);
            assert!(mentions(setting), "nothing on {setting} {weak}");
            server.ok(["CONFIG", "SET", setting, sound]);
            eventually(&format!("the finding on {setting} goes"), || {
                !mentions(setting)
            });
        }
    });
}

#[test]
fn hostile_names_stay_data_in_replies_and_out_of_the_servers_log() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor).args("--loglevel verbose").start();
        let mut client = server.client();
        let hostile = "x\r\nfencepost_forged:1\r\n\x1b[2J%n";
        let token = client
            .call(["LOCK.ACQUIRE", hostile, hostile])
            .token()
            .to_string();
        assert_eq!(client.ok("LOCK.TOP BY hold").column("name"), [hostile]);
        let error = client
            .call(["LOCK.RELEASE", hostile, "bob", &token])
            .error("NOTHELD");
        assert!(!error.contains(char::is_control), "{error:?}");

        client.ok(["LOCK.REVOKE", hostile, &token]);
        assert_eq!(client.ok("LOCK.LOG").column("owner"), [hostile]);
        assert_eq!(client.info("fencepost_forged"), None);
        assert!(!server.log().contains(['\x1b', '\r']), "{}", server.log());
    });
}
