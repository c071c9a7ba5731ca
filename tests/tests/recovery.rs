//! After a restart that may have lost leases, a name that may still be held counts as held.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use fencepost_core::recovery::Ledger;
use fencepost_tests::{Client, Deployment, Holds, Link, Server, each_flavor, eventually, wait_for};
use rand::prelude::*;

fn is_recovering(server: &Server) -> bool {
    *server.ok("LOCK.RECOVERY STATUS").field("active") == 1
}

#[test]
fn a_crash_frees_nothing_under_any_persistence() {
    each_flavor(|flavor| {
        for settings in [
            "",
            "--save 3600 1",
            "--appendonly yes --appendfsync no",
            "--appendonly yes --appendfsync always",
            "--appendonly yes --aof-use-rdb-preamble no",
        ] {
            let mut server = Server::builder(flavor).args(settings).start();
            assert!(!is_recovering(&server), "a first boot");
            let holds = Holds::take(&server, "");
            // The second crash comes while the first is still being waited out.
            for _ in 0..2 {
                server.restart();
                holds.assert_exclude(&server);
            }
        }
    });
}

#[test]
fn a_shutdown_that_saved_nothing_frees_nothing() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let holds = Holds::take(&server, "");
        // What the second shutdown saves still lacks the leases.
        for options in ["NOSAVE", "SAVE"] {
            server.shutdown(options);
            server.restart();
            holds.assert_exclude(&server);
        }
    });
}

#[test]
fn data_that_holds_every_lease_needs_no_recovery() {
    each_flavor(|flavor| {
        let mut saved = Server::start(flavor);
        let holds = Holds::take(&saved, "");
        saved.shutdown("SAVE");
        saved.restart();
        assert!(!is_recovering(&saved));
        holds.assert_carry_on(&saved);

        let mut logged = Server::builder(flavor)
            .args("--appendonly yes --appendfsync always")
            .start();
        let holds = Holds::take(&logged, "");
        holds.renew(&logged);
        logged.restart();
        assert!(!is_recovering(&logged));
        holds.assert_carry_on(&logged);
    });
}

#[test]
fn a_waiter_is_served_once_the_renewed_lease_must_be_over() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let token = server.call("LOCK.ACQUIRE job alice TTL 2000").token();
        let renewed = Instant::now();
        server.ok(format!("LOCK.RENEW job alice {token} TTL 8000"));
        server.restart();
        assert!(server.call("LOCK.ACQUIRE job bob WAIT 30000").token() > token);
        assert!(renewed.elapsed() >= Duration::from_secs(8));
        server.await_info("fencepost_recovery_remaining_ms", 0);
    });
}

#[test]
fn recovery_says_why_and_for_how_long_and_can_be_ended() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let token = server.call("LOCK.ACQUIRE job alice TTL 600000").token();
        let logged = server.log().len();
        server.restart();
        let mut bob = server.queue("LOCK.ACQUIRE job bob");

        let (status, info) = (
            server.ok("LOCK.RECOVERY STATUS"),
            server.ok("LOCK.INFO job"),
        );
        for left in [
            status.field("remaining_ms").int(),
            info.field("recovery_ms").int(),
            server.info_int("fencepost_recovery_remaining_ms"),
        ] {
            assert!((500_000..=606_000).contains(&left), "{left} ms");
        }
        let blocker = &info.field("waiters").items()[0].field("blocked_by").items()[0];
        assert_eq!(*blocker.field("reason"), "recovery");
        let reason = status.field("reason").text();
        assert_eq!(
            server.info("fencepost_recovery_reason"),
            Some(reason.clone())
        );
        assert!(
            server.log()[logged..].contains(&reason),
            "{reason} is not in the log"
        );

        assert_eq!(server.call("LOCK.RECOVERY END"), "OK");
        assert!(bob.read().token() > token);
        assert!(!is_recovering(&server));
    });
}

#[test]
fn recovery_holds_back_few_other_names() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let grants = |server: &Server, prefix: &str, owner: &str| {
            let requests =
                (0..1000).map(|n| format!("LOCK.ACQUIRE {prefix}:{n} {owner} TTL 600000"));
            let replies = server.client().pipeline(requests);
            replies
                .iter()
                .filter(|reply| !reply.is_nil() && reply.token() > 0)
                .count()
        };
        assert_eq!(grants(&server, "held", "alice"), 1000);
        server.restart();
        assert_eq!(grants(&server, "held", "bob"), 0);
        let others = grants(&server, "other", "bob");
        assert!(others >= 900, "{others} of 1000");
    });
}

#[test]
fn a_long_lease_that_was_released_holds_up_nothing() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let holds = Holds::take(&server, "");
        holds.release(&server);
        server.restart();
        assert!(!is_recovering(&server));
        holds.assert_succeeded(&server);
    });
}

#[test]
fn a_grant_from_an_old_snapshot_is_not_trusted() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let stale = server.call("LOCK.ACQUIRE job alice TTL 600000").token();
        server.ok("SAVE");
        server.ok(format!("LOCK.RELEASE job alice {stale}"));
        let lost = server.call("LOCK.ACQUIRE job bob TTL 600000").token();
        server.restart();

        for request in [
            format!("LOCK.RENEW job alice {stale}"),
            format!("LOCK.CHECK job {stale}"),
        ] {
            assert!(server.call(request).error("NOTHELD").contains("recovery"));
        }
        assert!(
            server.call("LOCK.ACQUIRE job alice").is_nil(),
            "a late resend"
        );
        server.call(format!("LOCK.RELEASE job alice {stale}"));
        assert!(server.call("LOCK.ACQUIRE job carol").is_nil());
        server.ok("LOCK.RECOVERY END");
        assert!(server.call("LOCK.ACQUIRE job carol").token() > lost);
    });
}

#[test]
fn recovery_reaches_a_replica_and_outlives_a_failover() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let holds = Holds::take(&pair.nodes[0], "");
        // The primary comes back empty, and the replica copies that.
        pair.nodes[0].restart();
        pair.nodes[0].await_info("sync_full", 1);
        pair.settle();
        pair.fail_over(0, 1);
        holds.assert_exclude(&pair.nodes[1]);
        pair.nodes[1].restart();
        holds.assert_exclude(&pair.nodes[1]);
    });
}

#[test]
fn a_promoted_replica_that_crashes_frees_nothing() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        let synced = Holds::take(&primary, "synced:");
        let mut replica = primary.replica();
        let streamed = Holds::take(&primary, "streamed:");
        replica.catch_up(&primary);
        drop(primary);
        replica.restart();
        synced.assert_exclude(&replica);
        streamed.assert_exclude(&replica);
    });
}

#[test]
fn a_replica_that_crashed_and_caught_up_costs_no_holder_its_lock() {
    each_flavor(|flavor| {
        for operator_ends_recovery in [false, true] {
            let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
            pair.nodes[1].ok("SAVE");
            let holds = Holds::take(&pair.nodes[0], "");
            pair.rejoin(1, 0);
            if operator_ends_recovery {
                pair.nodes[0].ok("LOCK.RECOVERY END");
            }
            pair.settle();
            assert_eq!(pair.nodes[0].info_int("sync_partial_ok"), 1);
            pair.switch_over(0, 1);
            holds.assert_carry_on(&pair.nodes[1]);
        }
    });
}

/// Takes a long lease on each of `count` new names, and gives the command that renews each.
fn take_many(server: &Server, prefix: &str, count: usize) -> Vec<String> {
    let mut client = server.client();
    let renewal = |index| {
        let holder = format!("{prefix}:{index} alice");
        format!("LOCK.RENEW {holder} {}", client.take(&holder))
    };
    (0..count).map(renewal).collect()
}

#[track_caller]
fn assert_all_renew(server: &Server, renewals: &[String]) {
    let mut client = server.client();
    let failed = (renewals.iter()).filter(|renewal| client.call(renewal).is_error("NOTHELD"));
    assert_eq!(failed.count(), 0, "of {}", renewals.len());
}

#[test]
fn a_replica_that_crashed_keeps_saved_leases_whose_cells_had_changed() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let saved = take_many(&pair.nodes[0], "saved", 200);
        pair.nodes[1].ok("SAVE");
        take_many(&pair.nodes[0], "later", 2000);
        pair.rejoin(1, 0);
        pair.settle();
        assert_eq!(pair.nodes[0].info_int("sync_partial_ok"), 1);
        pair.switch_over(0, 1);
        assert_all_renew(&pair.nodes[1], &saved);
    });
}

#[test]
fn a_replica_that_was_stopped_while_it_loaded_a_full_sync_keeps_every_lease() {
    each_flavor(|flavor| {
        for is_killed in [false, true] {
            let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
            let [primary, replica] = &mut pair.nodes[..] else {
                unreachable!()
            };
            primary.feed.set(Link::Cut);
            primary.await_info("connected_slaves", 0);
            primary.ok("DEBUG CHANGE-REPL-ID");
            let held = take_many(primary, "held", 50);
            primary.ok("DEBUG POPULATE 2000 filler 1000");
            replica
                .ok("CONFIG SET key-load-delay 10000 loading-process-events-interval-bytes 1024");
            primary.feed.set(Link::Open);
            eventually("it has begun to load the keys", || {
                replica
                    .info("loading_loaded_bytes")
                    .is_some_and(|bytes| bytes != "0")
            });
            if !is_killed {
                replica.shutdown("");
            }
            pair.rejoin(1, 0);
            pair.settle();
            pair.switch_over(0, 1);
            pair.nodes[1].client().assert_refused("held:0 bob");
            assert_all_renew(&pair.nodes[1], &held);
        }
    });
}

#[test]
fn a_replica_that_crashed_and_is_promoted_before_it_catches_up_trusts_no_stale_grant() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let mut client = pair.nodes[0].client();
        let stale = client.take("job alice");
        pair.nodes[1].ok("SAVE");
        client.release("job alice", stale);
        let later = client.take("job bob");
        client.release("job bob", later);
        pair.nodes[1].catch_up(&pair.nodes[0]);
        pair.nodes[0].kill();
        let feed = pair.nodes[0].feed.port();
        pair.nodes[1].restart_behind(feed);
        pair.nodes[1].ok("REPLICAOF NO ONE");

        let mut client = pair.nodes[1].client();
        client
            .call(format!("LOCK.CHECK job {stale}"))
            .error("NOTHELD");
        let resent = client.call("LOCK.ACQUIRE job alice");
        assert!(resent.is_nil() || resent.token() > later);
    });
}

#[test]
fn a_replica_that_restarts_twice_before_it_catches_up_trusts_just_what_it_should() {
    each_flavor(|flavor| {
        for catches_up in [true, false] {
            let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
            let mut client = pair.nodes[0].client();
            let stale = client.take("job alice");
            let saved = take_many(&pair.nodes[0], "saved", 200);
            pair.nodes[1].ok("SAVE");
            client.release("job alice", stale);
            take_many(&pair.nodes[0], "later", 2000);
            pair.nodes[0].feed.set(Link::Cut);
            let feed = pair.nodes[0].feed.port();
            pair.nodes[1].restart_behind(feed);
            pair.nodes[1].ok("SAVE");
            pair.nodes[1].restart_behind(feed);
            if catches_up {
                pair.nodes[0].feed.set(Link::Open);
                pair.settle();
                pair.switch_over(0, 1);
                assert_all_renew(&pair.nodes[1], &saved);
            } else {
                pair.nodes[1].ok("REPLICAOF NO ONE");
            }
            (pair.nodes[1].call(format!("LOCK.CHECK job {stale}"))).error("NOTHELD");
        }
    });
}

#[test]
fn a_pause_that_begins_during_the_load_only_delays_grants() {
    each_flavor(|flavor| {
        let slow = "--key-load-delay 1000 --loading-process-events-interval-bytes 1024";
        let mut server = Server::builder(flavor).args(slow).start();
        let stale = server.client().take("job alice");
        server.ok("DEBUG POPULATE 1000 filler 100");
        server.ok("SAVE");
        server.client().release("job alice", stale);
        server.kill();
        server.launch();
        let mut client = wait_for("it listens", || Client::try_connect(server.port()).ok());
        client.ok("CLIENT PAUSE 600000 WRITE");
        server.await_info("loading", 0);
        client.ok("LOCK.INFO job");
        client.ok("CLIENT UNPAUSE");
        assert!(client.take("job bob WAIT 600000") > stale);
        assert_eq!(server.info_int("fencepost_internal_errors"), 0);
    });
}

#[test]
fn a_released_grant_stays_dead_when_both_nodes_restart_from_before_its_release() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let mut client = pair.nodes[0].client();
        let stale = client.take("job alice");
        // A sync that comes between them would part the two snapshots.
        client.ok("CLIENT PAUSE 600000 WRITE");
        pair.nodes[1].catch_up(&pair.nodes[0]);
        for node in &pair.nodes {
            node.ok("SAVE");
        }
        client.ok("CLIENT UNPAUSE");
        client.release("job alice", stale);
        client.call("LOCK.ACQUIRE job bob TTL 20000").token();
        pair.nodes[1].kill();
        pair.nodes[0].restart();
        pair.rejoin(1, 0);
        pair.settle();
        assert_eq!(pair.nodes[0].info_int("sync_partial_ok"), 1);
        pair.switch_over(0, 1);

        let info = pair.nodes[1].ok("LOCK.INFO job");
        let left = info.field("holders").items()[0].field("ttl_ms").int();
        assert!(left <= 26_000, "it outlasts the holdback by {left} ms");
    });
}

#[test]
fn a_snapshot_from_another_server_keeps_its_leases() {
    each_flavor(|flavor| {
        let (mut old, mut new) = (Server::start(flavor), Server::start(flavor));
        new.shutdown("");
        let holds = Holds::take(&old, "");
        old.shutdown("SAVE");
        fs::copy(old.dir().join("dump.rdb"), new.dir().join("dump.rdb")).unwrap();
        new.restart();
        holds.assert_exclude(&new);
    });
}

#[test]
fn ending_recovery_reaches_the_replica_and_the_next_boot() {
    each_flavor(|flavor| {
        let mut primary = Server::start(flavor);
        let holds = Holds::take(&primary, "");
        primary.restart();
        let replica = primary.replica();
        primary.ok("LOCK.RECOVERY END");
        replica.catch_up(&primary);
        replica.ok("REPLICAOF NO ONE");
        holds.assert_succeeded(&replica);
        primary.restart();
        holds.assert_succeeded(&primary);
    });
}

#[test]
fn a_damaged_recovery_file_frees_nothing() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage); 8] = [
        ("emptied", Vec::clear),
        ("halved", |file| file.truncate(file.len() / 2)),
        ("lengthened", |file| file.push(0)),
        ("zeroed", |file| file.fill(0)),
        ("a flipped bit at the start", |file| file[9] ^= 1),
        ("zeroed past the first page", |file| file[4096..].fill(0)),
        ("noise past the first page", |file| {
            StdRng::seed_from_u64(1).fill(&mut file[4096..])
        }),
        ("a flipped bit in every word past the first page", |file| {
            file[4096..]
                .iter_mut()
                .step_by(8)
                .for_each(|byte| *byte ^= 1);
        }),
    ];
    each_flavor(|flavor| {
        for (what, damage) in damages {
            println!("{flavor}: {what}");
            let mut server = Server::start(flavor);
            let holds = Holds::take(&server, "");
            server.kill();
            let mut file = fs::read(server.recovery_file()).unwrap();
            damage(&mut file);
            fs::write(server.recovery_file(), file).unwrap();
            for _ in 0..2 {
                server.restart();
                holds.assert_exclude(&server);
                let left = server.ok("LOCK.INFO one").field("recovery_ms").int();
                assert!(left > 500_000, "{what}: held back for only {left} ms");
            }
            server.ok("LOCK.RECOVERY END");
            holds.assert_succeeded(&server);
        }
    });
}

/// Makes a recovery file say that another boot of the machine wrote it.
fn from_another_boot(mut file: Vec<u8>) -> Vec<u8> {
    const BOOT_WORD: Range<usize> = 8..16;
    let other = Ledger::new(b"another boot");
    file[BOOT_WORD].copy_from_slice(&other.bytes()[BOOT_WORD]);
    file
}

#[test]
fn a_power_loss_holds_back_every_name_for_the_longest_recent_lease() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        server.call("LOCK.ACQUIRE earlier alice TTL 700000").token();
        let on_disk = fs::read(server.recovery_file()).unwrap();
        let unwritten = Holds::take(&server, "");
        server.kill();
        fs::write(server.recovery_file(), from_another_boot(on_disk)).unwrap();
        server.restart();

        unwritten.assert_exclude(&server);
        assert_eq!(
            *server.ok("LOCK.RECOVERY STATUS").field("held_back_percent"),
            100
        );
        assert!(server.ok("LOCK.INFO one").field("recovery_ms").int() > 600_000);
        server.ok("LOCK.RECOVERY END");
        unwritten.assert_succeeded(&server);
    });
}

#[test]
fn a_reboot_after_a_clean_shutdown_needs_no_recovery() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let holds = Holds::take(&server, "");
        server.shutdown("SAVE");
        let file = fs::read(server.recovery_file()).unwrap();
        fs::write(server.recovery_file(), from_another_boot(file)).unwrap();
        server.restart();
        holds.assert_carry_on(&server);
    });
}

#[test]
fn without_recovery_names_are_free_at_once_and_tokens_still_rise() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor)
            .args("--fencepost.recovery no")
            .start();
        let holds = Holds::take(&server, "");
        server.restart();
        holds.assert_succeeded(&server);
    });
}

#[test]
fn recovery_outlasts_a_switch_to_a_replica_that_copied_the_loss_and_back() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let holds = Holds::take(&pair.nodes[0], "");
        pair.nodes[0].restart();
        for (primary, replica) in [(0, 1), (1, 0)] {
            pair.settle();
            pair.switch_over(primary, replica);
            holds.assert_exclude(&pair.nodes[replica]);
        }
    });
}
