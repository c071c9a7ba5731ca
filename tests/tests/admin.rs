//! Operators' commands neither crash the server nor strand a waiter, and never lower a token.
//! Servers here have a replica or an AOF, because only then does a write at the wrong time crash.

use std::thread;
use std::time::Duration;

use fencepost_tests::{
    Client, Deployment, Flavor, Holds, Link, Server, each_flavor, eventually, module_path,
};

const SHORT_LEASE: Duration = Duration::from_secs(2);

fn pair(flavor: Flavor) -> Deployment {
    let setup = Server::builder(flavor).args("--appendonly yes --fencepost.sync-timeout 30000");
    Deployment::pair(setup.clone(), setup)
}

/// Gives Alice's token for a long lease of `job`, and Bob, who waits for it.
fn contend(server: &Server) -> (i64, Client) {
    let token = server.call("LOCK.ACQUIRE job alice TTL 600000").token();
    (token, server.queue("LOCK.ACQUIRE job bob"))
}

/// Queues Bob behind a short lease, stops writes with `command`, and lets the lease run out.
/// Gives Bob, and the operator, who has the command's reply still to read.
fn expire_during(server: &Server, command: &str) -> (Client, Client) {
    let (mut bob, mut operator) = (server.client(), server.client());
    let lease_ms = SHORT_LEASE.as_millis();
    server
        .call(format!("LOCK.ACQUIRE job alice TTL {lease_ms}"))
        .token();
    bob.send("LOCK.ACQUIRE job bob WAIT 600000");
    server.await_waiters(1);
    operator.send(command);
    thread::sleep(SHORT_LEASE + Duration::from_millis(300));
    assert_eq!(server.call("PING"), "PONG");
    assert!(!bob.has_reply(), "answered during {command}");
    (bob, operator)
}

#[track_caller]
fn assert_sent_away(mut waiter: Client) {
    let reply = waiter.read();
    assert!(
        reply.is_error("TRYAGAIN") || reply.is_error("UNBLOCKED"),
        "{reply:?}"
    );
}

#[test]
fn a_lease_that_ends_during_a_pause_is_handed_on_after_it() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let (mut bob, _operator) = expire_during(&pair.nodes[0], "CLIENT PAUSE 600000 WRITE");
        pair.nodes[0].ok("CLIENT UNPAUSE");
        bob.read().token();
    });
}

#[test]
fn a_lease_that_ends_during_an_aborted_failover_is_handed_on_after_it() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let primary = &pair.nodes[0];
        primary.ok("CONFIG SET fencepost.sync-replicas 0");
        primary.feed.set(Link::Stalled);
        let (mut bob, _operator) = expire_during(primary, "FAILOVER");
        primary.ok("FAILOVER ABORT");
        bob.read().token();
    });
}

#[test]
fn a_lease_may_end_while_shutdown_waits_for_a_replica() {
    each_flavor(|flavor| {
        let mut pair = pair(flavor);
        let primary = &mut pair.nodes[0];
        primary.ok("CONFIG SET fencepost.sync-replicas 0 shutdown-timeout 600");
        primary.feed.set(Link::Stalled);
        let (mut bob, _operator) = expire_during(primary, "SHUTDOWN");
        primary.feed.set(Link::Open);
        eventually("the server exits", || {
            primary.exit_status().is_some_and(|s| s.success())
        });
        if let Ok(reply) = bob.try_read() {
            reply.error("TRYAGAIN");
        }
    });
}

#[test]
fn no_lease_is_handed_on_below_min_replicas_to_write() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let (mut bob, _operator) =
            expire_during(&pair.nodes[0], "CONFIG SET min-replicas-to-write 2");
        pair.nodes[0].ok("CONFIG SET min-replicas-to-write 1");
        bob.read().token();
    });
}

#[test]
fn failover_keeps_holds_and_sends_waiters_away() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let holds = Holds::take(&pair.nodes[0], "");
        for (old, new) in [(0, 1), (1, 0)] {
            let waiter = pair.nodes[old].queue("LOCK.ACQUIRE one waiter");
            pair.switch_over(old, new);
            assert_sent_away(waiter);
            pair.nodes[old].await_waiters(0);
            pair.settle();
            holds.assert_intact(&pair.nodes[new]);
        }
        holds.assert_carry_on(&pair.nodes[0]);
    });
}

#[test]
fn reloading_keeps_holds_and_waiters() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let primary = &pair.nodes[0];
        for (prefix, command) in [("rdb:", "DEBUG RELOAD"), ("aof:", "DEBUG LOADAOF")] {
            let holds = Holds::take(primary, prefix);
            let (old, mut bob) = contend(primary);
            primary.ok(command);
            holds.assert_carry_on(primary);
            assert!(!bob.has_reply(), "{command} answered the waiter");
            assert_eq!(primary.call(format!("LOCK.RELEASE job alice {old}")), 1);
            let new = bob.read().token();
            assert_eq!(primary.call(format!("LOCK.RELEASE job bob {new}")), 1);
        }
    });
}

#[test]
fn every_kind_of_full_sync_replaces_the_locks_and_sends_waiters_away() {
    each_flavor(|flavor| {
        let mut kinds = vec![
            ("no", "disabled"),
            ("no", "swapdb"),
            ("yes", "disabled"),
            ("yes", "on-empty-db"),
            ("yes", "swapdb"),
        ];
        kinds.extend(match flavor {
            Flavor::Redis70 => &[][..],
            Flavor::Redis88 => &[("yes", "flushdb"), ("yes --repl-rdb-channel no", "swapdb")],
            Flavor::Valkey91 => &[
                ("yes", "flush-before-load"),
                ("yes --dual-channel-replication-enabled yes", "disabled"),
                ("yes --dual-channel-replication-enabled yes", "swapdb"),
            ],
        });
        for (sync, load) in kinds {
            let settings = format!("--repl-diskless-sync {sync} --repl-diskless-load {load}");
            println!("{flavor}: {settings}");
            let setup = Server::builder(flavor).args(&settings);
            let (primary, replica) = (setup.clone().start(), setup.start());
            let (kept, dropped) = (
                Holds::take(&primary, "kept:"),
                Holds::take(&replica, "dropped:"),
            );
            let waiter = replica.queue("LOCK.ACQUIRE dropped:one waiter");
            replica.follow(&primary);
            assert_sent_away(waiter);
            replica.ok("REPLICAOF NO ONE");
            kept.assert_carry_on(&replica);
            dropped.assert_succeeded(&replica);
        }
    });
}

#[test]
fn a_diskless_sync_that_breaks_off_keeps_the_locks_from_before() {
    each_flavor(|flavor| {
        let slow = "--repl-diskless-load swapdb --rdbcompression no";
        let mut pair = Deployment::pair(
            Server::builder(flavor).args(slow),
            Server::builder(flavor).args(slow),
        );
        let (primary, replica) = (&pair.nodes[0], &pair.nodes[1]);
        let holds = Holds::take(primary, "");
        primary.feed.set(Link::Cut);
        primary.ok("DEBUG POPULATE 2000 filler 20000");
        primary.ok("DEBUG CHANGE-REPL-ID");
        primary.ok("CONFIG SET rdb-key-save-delay 20000");
        replica.ok("CONFIG SET loading-process-events-interval-bytes 1024");
        primary.feed.set(Link::Open);
        eventually("the replica is loading", || {
            replica.info_int("async_loading") + replica.info_int("loading") > 0
        });
        primary.feed.set(Link::Cut);
        eventually("the load is given up", || {
            replica.info_int("async_loading") + replica.info_int("loading") == 0
        });
        pair.fail_over(0, 1);
        holds.assert_carry_on(&pair.nodes[1]);
    });
}

#[test]
fn with_io_threads_every_waiter_is_served_in_token_order() {
    each_flavor(|flavor| {
        let threads = match flavor {
            Flavor::Redis70 => "--io-threads 2 --io-threads-do-reads yes",
            Flavor::Redis88 => "--io-threads 2",
            Flavor::Valkey91 => "--io-threads 2 --io-threads-always-active yes",
        };
        let setup = Server::builder(flavor).args("--fencepost.sync-timeout 30000");
        let pair = Deployment::pair(setup.clone().args(threads), setup);
        let primary = &pair.nodes[0];
        let work = |worker: usize| {
            let mut client = primary.client();
            for round in 0..25 {
                let owner = format!("{worker}:{round}");
                // A waiter that hangs up, among those that stay.
                primary
                    .client()
                    .send(format!("LOCK.ACQUIRE job gone-{owner} TTL 1 WAIT 60000"));
                let token = client
                    .call(format!("LOCK.ACQUIRE job {owner} WAIT 60000"))
                    .token();
                let last = client.call(format!("GETSET last {token}"));
                assert!(last.is_nil() || last.text().parse::<i64>().unwrap() < token);
                assert_eq!(client.call(format!("LOCK.RELEASE job {owner} {token}")), 1);
            }
        };
        thread::scope(|scope| {
            for worker in 0..12 {
                scope.spawn(move || work(worker));
            }
        });
    });
}

#[test]
fn after_the_removal_steps_plain_redis_starts_with_all_other_data() {
    each_flavor(|flavor| {
        for settings in [
            "",
            "--appendonly yes",
            "--appendonly yes --aof-use-rdb-preamble no",
        ] {
            let mut server = Server::builder(flavor).args(settings).stopped();
            let without_acl = server.setup.clone();
            let category = if flavor == Flavor::Redis70 {
                ""
            } else {
                "+@lock"
            };
            let acl = format!("--user app on nopass ~* +lock.acquire +lock.policy|info {category}");
            server.setup = without_acl.clone().args(&acl);
            server.restart();
            Holds::take(&server, "");
            server.ok("MSET order 1 stock 2");
            let policy = r#"(module (memory (export "memory") 1)
                (func (export "fencepost_abi_1") (result i32) (i32.const 0)))"#;
            server.ok(["LOCK.POLICY", "LOAD", policy]);
            server.shutdown("SAVE");

            let plain = without_acl.without_module();
            server.setup = (plain.clone().args(&acl))
                .arg("--loadmodule")
                .arg(module_path())
                .arg("uninstall");
            server.restart();
            let refusal = server.call("LOCK.ACQUIRE job late").error("ERR");
            assert!(refusal.contains("uninstall"), "{refusal}");
            server.ok("SAVE");
            if !settings.is_empty() {
                server.ok("BGREWRITEAOF");
                server.await_info("aof_rewrite_in_progress", 0);
            }
            server.shutdown("");

            server.setup = plain;
            server.restart();
            assert_eq!(server.ok("DBSIZE"), 2, "{settings}");
            assert_eq!(server.ok("GET stock"), "2");
        }
    });
}
