//! Two things at once in a cluster: slot moves and recovery meet crashes, failovers and eviction.
//! Nodes 0 and 1 start with the tags `{b}` and `{c}`, and nodes 3 and 4 are their replicas.

use std::{fs, thread};

use fencepost_tests::{
    Deployment, Flavor, Holds, Link, Migration, Reply, Server, each_flavor, eventually,
};

fn cluster(flavor: Flavor, replicated: bool) -> Deployment {
    Deployment::cluster(replicated, |_| Server::builder(flavor))
}

/// Asks `first` for Alice's lock, and follows an `ASK` to `importer`.
fn rival(first: &Server, importer: &Server) -> Reply {
    const ACQUIRE: &str = "LOCK.ACQUIRE {b}job bob";
    let reply = first.call(ACQUIRE);
    if reply.is_error("ASK") {
        importer.client().pipeline(["ASKING", ACQUIRE]).remove(1)
    } else {
        reply
    }
}

/// Alice takes a lock on node 0, and its slot begins to move to node 1.
fn hold_and_begin_move(cluster: &Deployment) -> i64 {
    let source = &cluster.nodes[0];
    let token = source.call("LOCK.ACQUIRE {b}job alice TTL 600000").token();
    source.begin_move(source.slot("{b}"), &cluster.nodes[1]);
    token
}

#[test]
fn the_source_crashes_before_the_key_has_moved() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, false);
        hold_and_begin_move(&cluster);
        cluster.nodes[0].restart();
        // A restarted primary serves nothing for two seconds, which is time enough to gossip.
        eventually("the source serves again", || {
            !cluster.nodes[0].call("EXISTS {b}").is_error("CLUSTERDOWN")
        });
        assert_eq!(rival(&cluster.nodes[0], &cluster.nodes[1]), Reply::Nil);
    });
}

#[test]
fn the_source_fails_over_after_the_key_has_moved() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, true);
        let token = hold_and_begin_move(&cluster);
        let target = &cluster.nodes[1];
        cluster.nodes[0].migrate(&["{b}job"], target);
        let renew = format!("LOCK.RENEW {{b}}job alice {token}");
        assert!(target.client().pipeline(["ASKING", &renew])[1].int() > 0);
        cluster.await_gossip();
        cluster.switch_over(0, 3);
        assert_eq!(rival(&cluster.nodes[3], target), Reply::Nil);
    });
}

#[test]
fn the_target_crashes_after_the_move() {
    each_flavor(|flavor| {
        for &how in Migration::all_on(flavor) {
            let mut cluster = cluster(flavor, false);
            let holds = Holds::take(&cluster.nodes[0], "{b}");
            cluster.move_slot("{b}", 1, how);
            cluster.nodes[1].restart();
            cluster.settle();
            holds.assert_exclude(&cluster.nodes[1]);
        }
    });
}

#[test]
fn the_target_fails_over_to_a_replica_that_lacks_the_locks() {
    each_flavor(|flavor| {
        // Valkey refuses a legacy move while a replica lags.
        let hows = Migration::all_on(flavor).iter();
        for &how in hows.filter(|&&how| (flavor, how) != (Flavor::Valkey91, Migration::Legacy)) {
            let mut cluster = cluster(flavor, true);
            let holds = Holds::take(&cluster.nodes[0], "{b}");
            // An atomic move may reach the target through the same proxy as its replica.
            cluster.nodes[1].feed.set(Link::Congested);
            cluster.move_slot("{b}", 1, how);
            cluster.await_gossip();
            cluster.fail_over(1, 4);
            let heir = &cluster.nodes[cluster.primary_of("{b}")];
            holds.assert_exclude(heir);
            heir.call("LOCK.ACQUIRE {c}unmoved owner").token();

            cluster.await_gossip();
            cluster.move_slot("{b}", 2, Migration::Legacy);
            holds.assert_exclude(&cluster.nodes[2]);
        }
    });
}

#[test]
fn a_move_resumes_after_the_target_fails_over_without_the_key() {
    // Valkey refuses a legacy move while a replica lags.
    for flavor in [Flavor::Redis70, Flavor::Redis88] {
        let mut cluster = cluster(flavor, true);
        hold_and_begin_move(&cluster);
        cluster.nodes[1].feed.set(Link::Congested);
        cluster.nodes[0].migrate(&["{b}job"], &cluster.nodes[1]);
        cluster.await_gossip();
        cluster.fail_over(1, 4);
        cluster.await_gossip();
        let (source, heir) = (&cluster.nodes[0], &cluster.nodes[4]);
        source.begin_move(source.slot("{b}"), heir);
        assert_eq!(rival(source, heir), Reply::Nil);
        source.finish_move(source.slot("{b}"), heir);
        assert_eq!(rival(heir, heir), Reply::Nil);
        cluster.move_slot("{b}", 0, Migration::Legacy);
        assert_eq!(rival(source, source), Reply::Nil);
    }
}

#[test]
fn an_heir_passes_recovery_on_to_a_node_that_missed_it() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, true);
        let holds = Holds::take(&cluster.nodes[0], "{b}");
        cluster.nodes[2].shutdown("SAVE");
        cluster.nodes[0].restart();
        cluster.settle();
        cluster.switch_over(0, 3);
        cluster.nodes[2].restart();
        cluster.settle();
        cluster.await_gossip();
        cluster.move_slot("{b}", 2, Migration::Legacy);
        holds.assert_exclude(&cluster.nodes[2]);
    });
}

#[test]
fn a_failover_after_a_confirmed_move_holds_nothing_back() {
    each_flavor(|flavor| {
        for &how in Migration::all_on(flavor) {
            let cluster = cluster(flavor, true);
            let holds = Holds::take(&cluster.nodes[0], "{b}");
            cluster.move_slot("{b}", 1, how);
            cluster.settle();
            cluster.await_gossip();
            cluster.switch_over(1, 4);
            holds.assert_carry_on(&cluster.nodes[4]);
        }
    });
}

#[test]
fn the_source_is_evicting_more_locks_than_it_can_put_back() {
    each_flavor(|flavor| {
        for &how in Migration::all_on(flavor) {
            let cluster = cluster(flavor, false);
            let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
            let acquire = |server: &Server, tag: &str, count: usize, owner: &str| {
                let request = |n| format!("LOCK.ACQUIRE {tag}{n} {owner} TTL 600000");
                let replies = server.client().pipeline((0..count).map(request));
                replies
                    .iter()
                    .filter(|r| !r.is_nil() && r.token() > 0)
                    .count()
            };
            let empty = source.info_int("used_memory");
            assert_eq!(acquire(source, "{b}", 200, "alice"), 200);
            assert_eq!(acquire(source, "{f}", 20_000, "alice"), 20_000);
            let limit = empty + (source.info_int("used_memory") - empty) * 3 / 4;
            source.ok(format!(
                "CONFIG SET maxmemory-policy allkeys-lru maxmemory {limit}"
            ));

            // Redis evicts ahead of each command.
            let mut reader = source.client();
            thread::scope(|scope| {
                let mover = scope.spawn(|| cluster.move_slot("{b}", 1, how));
                while !mover.is_finished() {
                    reader.pipeline(["GET {f}nothing"; 20]);
                }
            });
            assert!(source.info_int("fencepost_evictions") > 0);
            assert_eq!(acquire(target, "{b}", 200, "bob"), 0, "{how:?}");
        }
    });
}

#[test]
fn a_replica_that_resumes_from_a_crashed_primary_honours_its_recovery() {
    each_flavor(|flavor| {
        let quiet = |_| Server::builder(flavor).args("--repl-ping-replica-period 3600");
        let mut cluster = Deployment::cluster(true, quiet);
        cluster.nodes[0].ok("SET {b}data 1");
        cluster.settle();
        cluster.nodes[0].ok("SAVE");
        cluster.nodes[3].shutdown("SAVE");
        let holds = Holds::take(&cluster.nodes[0], "{b}");
        cluster.nodes[0].kill();
        cluster.nodes[3].restart();
        cluster.nodes[0].restart();
        cluster.settle();
        cluster.switch_over(0, 3);
        holds.assert_exclude(&cluster.nodes[3]);
    });
}

#[test]
fn a_replica_crash_puts_no_primary_under_recovery() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, true);
        let holds = Holds::take(&cluster.nodes[0], "{b}");
        cluster.rejoin(3, 0);
        cluster.await_gossip();
        cluster.nodes[0].shutdown("SAVE");
        cluster.nodes[0].restart();
        cluster.settle();
        holds.assert_intact(&cluster.nodes[0]);
        cluster.move_slot("{b}", 1, Migration::Legacy);
        holds.assert_carry_on(&cluster.nodes[1]);
    });
}

#[test]
fn one_nodes_damaged_file_closes_no_other_shard() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, false);
        let holds = Holds::take(&cluster.nodes[1], "{c}");
        cluster.nodes[0].kill();
        fs::write(cluster.nodes[0].recovery_file(), "damaged").unwrap();
        cluster.nodes[0].restart();
        cluster.settle();
        cluster.nodes[1].shutdown("SAVE");
        cluster.nodes[1].restart();
        cluster.settle();
        holds.assert_carry_on(&cluster.nodes[1]);
        assert!(cluster.nodes[0].call("LOCK.ACQUIRE {b}job bob").is_nil());
    });
}

#[test]
fn ending_recovery_on_one_node_opens_only_its_own_slots() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, false);
        let holds = Holds::take(&cluster.nodes[0], "{b}");
        let ended = Holds::take(&cluster.nodes[1], "{c}");
        cluster.nodes[0].restart();
        cluster.nodes[1].restart();
        cluster.settle();
        cluster.await_gossip();
        let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
        source.begin_move(source.slot("{b}"), target);
        cluster.await_gossip();
        target.ok("LOCK.RECOVERY END");
        source.finish_move(source.slot("{b}"), target);
        holds.assert_exclude(target);
        ended.assert_succeeded(&cluster.nodes[1]);
    });
}

#[test]
fn the_end_of_recovery_follows_a_slot_and_spares_the_rest() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, false);
        Holds::take(&cluster.nodes[0], "{b}");
        let unmoved = Holds::take(&cluster.nodes[0], "{f}");
        cluster.nodes[0].restart();
        cluster.settle();
        cluster.await_gossip();
        cluster.move_slot("{b}", 1, Migration::Legacy);
        eventually("the new owner is under recovery", || {
            cluster.nodes[1].info_int("fencepost_recovery_remaining_ms") > 0
        });
        cluster.nodes[1].ok("LOCK.RECOVERY END");
        let fresh = Holds::take(&cluster.nodes[1], "{b}");
        cluster.await_gossip();
        for node in [2, 0] {
            cluster.move_slot("{b}", node, Migration::Legacy);
            fresh.assert_intact(&cluster.nodes[node]);
        }
        unmoved.assert_exclude(&cluster.nodes[0]);
    });
}
