//! Two things at once in a cluster: slot moves and recovery meet crashes, failovers and flushes.
//! Nodes 0 and 1 start with the tags `{b}` and `{c}`, and nodes 3 and 4 are their replicas.

use std::fs;

use fencepost_tests::{
    Deployment, Flavor, Holds, Link, Migration, Reply, Server, each_flavor, eventually,
};

fn cluster(flavor: Flavor, replicated: bool) -> Deployment {
    Deployment::cluster(replicated, |_| Server::builder(flavor))
}

/// Asks for Alice's lock, at `first` and wherever that leads.
fn rival(cluster: &Deployment, first: usize) -> Reply {
    cluster.route(first, "LOCK.ACQUIRE {b}job bob")
}

/// Asserts that Alice keeps her lock, and that the slot's other names are open.
#[track_caller]
fn assert_kept(cluster: &Deployment, first: usize, token: i64) {
    assert_eq!(rival(cluster, first), Reply::Nil);
    let renew = format!("LOCK.RENEW {{b}}job alice {token}");
    assert!(cluster.route(first, &renew).int() > 500_000);
    cluster.route(first, "LOCK.ACQUIRE {b}free carol").token();
}

#[track_caller]
fn assert_nothing_held_back(cluster: &Deployment) {
    for primary in cluster.primaries() {
        let node = &cluster.nodes[primary];
        assert_eq!(node.info_int("fencepost_recovery_remaining_ms"), 0);
    }
}

/// Alice takes a lock on node 0, and its slot begins to move to node 1.
fn hold_and_begin_move(cluster: &Deployment) -> i64 {
    let source = &cluster.nodes[0];
    let token = source.call("LOCK.ACQUIRE {b}job alice TTL 600000").token();
    source.begin_move(source.slot("{b}"), &cluster.nodes[1]);
    token
}

/// The same, and a command then makes node 1 fetch the slot's locks.
fn hold_and_hand_over(cluster: &Deployment) -> i64 {
    let token = hold_and_begin_move(cluster);
    assert_kept(cluster, 0, token);
    token
}

#[test]
fn the_source_crashes_before_the_locks_have_moved() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, false);
        hold_and_begin_move(&cluster);
        cluster.nodes[0].restart();
        assert_eq!(rival(&cluster, 0), Reply::Nil);
        cluster.route(0, "LOCK.ACQUIRE {b}free carol").token();
    });
}

#[test]
fn the_source_reloads_an_older_snapshot_while_the_target_has_the_lock() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, false);
        let slot = cluster.nodes[0].slot("{b}");
        cluster.nodes[0].ok("SAVE");
        cluster.nodes[0].begin_move(slot, &cluster.nodes[1]);
        let acquire = "LOCK.ACQUIRE {b}job alice TTL 600000";
        let token = cluster.route(0, acquire).token();
        cluster.nodes[0].restart();
        assert_kept(&cluster, 0, token);

        cluster.nodes[0].ok(format!("CLUSTER SETSLOT {slot} STABLE"));
        assert_kept(&cluster, 0, token);
    });
}

#[test]
fn the_source_fails_over_after_the_locks_have_moved() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, true);
        let token = hold_and_hand_over(&cluster);
        cluster.switch_over(0, 3);
        assert_kept(&cluster, 3, token);
    });
}

#[test]
fn the_source_fails_over_and_restarts_cleanly_before_the_move_is_finished() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, true);
        let staying = Holds::take(&cluster.nodes[0], "{f}");
        let token = hold_and_hand_over(&cluster);
        cluster.fail_over(0, 3);
        cluster.nodes[3].shutdown("SAVE");
        cluster.nodes[3].restart();
        cluster.move_slot("{b}", 1, Migration::Legacy);
        assert_kept(&cluster, 1, token);
        staying.assert_carry_on(&cluster.nodes[3]);
        assert_nothing_held_back(&cluster);
    });
}

#[test]
fn the_target_crashes_and_the_slot_later_moves_back() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, false);
        hold_and_hand_over(&cluster);
        cluster.nodes[1].restart();
        cluster.primary_of("{c}");
        for node in [1, 0] {
            cluster.move_slot("{b}", node, Migration::Legacy);
            assert_eq!(rival(&cluster, node), Reply::Nil);
        }
        cluster.nodes[0].client().take("{b}other owner");
    });
}

#[test]
fn the_target_fails_over_and_the_move_is_fixed_before_a_planned_failover() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, true);
        let token = hold_and_hand_over(&cluster);
        cluster.fail_over(1, 4);
        cluster.rejoin(1, 4);
        eventually("the move is fixed", || {
            cluster.nodes[0].manage("fix", "").is_ok() && cluster.agrees()
        });
        cluster.settle();
        let owner = cluster.primary_of("{b}");
        let heir = cluster.replica_of(owner);
        cluster.switch_over(owner, heir);
        assert_kept(&cluster, heir, token);
        assert_nothing_held_back(&cluster);
    });
}

#[test]
fn tokens_rise_through_three_failovers_a_move_and_a_crash_of_all_nodes() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, true);
        for (primary, replica) in [(0, 3), (3, 0), (0, 3)] {
            cluster.fail_over(primary, replica);
            cluster.rejoin(primary, replica);
            cluster.settle();
        }
        let holds = Holds::take(&cluster.nodes[3], "{b}");
        holds.release(&cluster.nodes[3]);
        cluster.move_slot("{b}", 1, Migration::Legacy);
        cluster.nodes.iter_mut().for_each(|node| node.kill());
        cluster.nodes.iter_mut().for_each(|node| node.restart());
        cluster.await_agreement();
        holds.assert_succeeded(&cluster.nodes[1]);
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
            cluster.reassign_slot("{b}", 1, how);
            let target = &cluster.nodes[1];
            target.await_info("fencepost_locks", 5);
            target.call("LOCK.ACQUIRE {b}job bob").error("TRYAGAIN");

            cluster.fail_over(1, 4);
            cluster.await_agreement();
            holds.assert_intact(&cluster.nodes[4]);
            assert_nothing_held_back(&cluster);
            cluster.move_slot("{b}", 2, Migration::Legacy);
            holds.assert_carry_on(&cluster.nodes[2]);
        }
    });
}

#[test]
fn a_move_resumes_after_the_target_fails_over_without_the_locks() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, true);
        let token = hold_and_begin_move(&cluster);
        let target = &cluster.nodes[1];
        target.feed.set(Link::Stalled);
        eventually("the target has a copy", || {
            target.asking("LOCK.ACQUIRE {b}job bob").error("TRYAGAIN");
            target.info_int("fencepost_locks") == 1
        });
        cluster.fail_over(1, 4);
        let (source, heir) = (&cluster.nodes[0], &cluster.nodes[4]);
        eventually("the source knows of the heir", || {
            source
                .call("EXISTS {c}")
                .error("MOVED")
                .ends_with(&format!(":{}", heir.feed.port()))
        });
        source.begin_move(source.slot("{b}"), heir);
        assert_kept(&cluster, 0, token);
        source.finish_move(source.slot("{b}"), heir);
        assert_kept(&cluster, 4, token);
        cluster.await_agreement();
        cluster.move_slot("{b}", 0, Migration::Legacy);
        assert_kept(&cluster, 0, token);
    });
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
            cluster.switch_over(1, 4);
            holds.assert_carry_on(&cluster.nodes[4]);
        }
    });
}

#[test]
fn both_ends_are_flushed_in_the_middle_of_a_move() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false);
        let flush = || (cluster.nodes.iter()).for_each(|node| _ = node.ok("FLUSHALL"));
        let token = hold_and_begin_move(&cluster);
        flush();
        assert_kept(&cluster, 0, token);
        flush();
        cluster.move_slot("{b}", 1, Migration::Legacy);
        assert_kept(&cluster, 1, token);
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
        cluster.settle();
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
        let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
        source.begin_move(source.slot("{b}"), target);
        assert!(cluster.route(0, "LOCK.ACQUIRE {b}one rival").is_nil());
        target.ok("LOCK.RECOVERY END");
        source.finish_move(source.slot("{b}"), target);
        cluster.await_agreement();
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
        cluster.move_slot("{b}", 1, Migration::Legacy);
        eventually("the new owner is under recovery", || {
            cluster.nodes[1].info_int("fencepost_recovery_remaining_ms") > 0
        });
        cluster.nodes[1].ok("LOCK.RECOVERY END");
        let fresh = Holds::take(&cluster.nodes[1], "{b}");
        for node in [2, 0] {
            cluster.move_slot("{b}", node, Migration::Legacy);
            fresh.assert_intact(&cluster.nodes[node]);
        }
        unmoved.assert_exclude(&cluster.nodes[0]);
    });
}
