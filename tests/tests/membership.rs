//! Nodes join and leave a cluster, in good order with `redis-cli --cluster`, or by dying.
//! Nodes 0 and 1 start with the tags `{b}` and `{c}`, and node 0 with the lowest slots.

use std::time::{Duration, Instant};

use fencepost_core::slots::slot_of;
use fencepost_tests::{
    Deployment, Flavor, Holds, LONG, Migration, Node, Reply, Server, each_flavor, eventually,
};

/// Gives a cluster with no replicas, and the index of a fourth primary that has no slot.
fn cluster_with_spare(flavor: Flavor) -> (Deployment, usize) {
    let mut cluster = Deployment::cluster(false, |_| Server::builder(flavor));
    let spare = cluster.add_node(Server::builder(flavor));
    (cluster, spare)
}

#[track_caller]
fn manage(node: &Node, verb: &str, options: &str) {
    if let Err(output) = node.manage(verb, options) {
        panic!("--cluster {verb} {options}: {output}");
    }
}

#[test]
fn a_primary_that_loses_its_last_slot_still_hands_over_its_locks() {
    each_flavor(|flavor| {
        for &how in Migration::all_on(flavor) {
            let (cluster, spare) = cluster_with_spare(flavor);
            cluster.move_slot("{b}", spare, how);
            let (source, target) = (&cluster.nodes[spare], &cluster.nodes[1]);
            // The server's default, by which a primary that loses its last slot becomes a replica.
            source.ok("CONFIG SET cluster-allow-replica-migration yes");
            let holds = Holds::take(source, "{b}");
            // So many that the hand-over outlasts its time as a primary.
            let acquire = |n| format!("LOCK.ACQUIRE {{b}}{n} alice TTL {LONG}");
            source.client().pipeline((0..20_000).map(acquire));

            cluster.move_slot("{b}", 1, how);
            assert_eq!(target.info_int("fencepost_locks"), 20_005, "{how:?}");
            assert_eq!(target.info_int("fencepost_recovery_remaining_ms"), 0);
            assert_eq!(cluster.replica_of(1), spare);
            holds.assert_carry_on(target);
        }
    });
}

/// The spare node takes the slot of `{b}`, grants a lease and dies. `give_up` finds the slot an owner.
fn waits_out_a_lost_shard(flavor: Flavor, give_up: impl Fn(&Deployment, &str)) {
    const LEASE: Duration = Duration::from_secs(8);
    let (mut cluster, spare) = cluster_with_spare(flavor);
    cluster.move_slot("{b}", spare, Migration::Legacy);
    let (lost, asked) = (&cluster.nodes[spare], Instant::now());
    let acquire = format!("LOCK.ACQUIRE {{b}}job alice TTL {}", LEASE.as_millis());
    let token = lost.call(acquire).token();
    let (id, goal) = (lost.id(), module_messages_sent(lost) + 3);
    eventually("it tells the others of its leases", || {
        module_messages_sent(lost) >= goal
    });
    cluster.nodes[spare].kill();
    give_up(&cluster, &id);

    let heir = cluster.primary_of("{b}");
    let reply = cluster.route(heir, "LOCK.ACQUIRE {b}job bob WAIT 30000");
    assert!(reply.token() > token);
    assert!(asked.elapsed() >= LEASE, "after {:?}", asked.elapsed());
}

fn module_messages_sent(node: &Node) -> i64 {
    let info = node.ok("CLUSTER INFO").text();
    let count = |line: &str| {
        line.strip_prefix("cluster_stats_messages_module_sent:")?
            .parse()
            .ok()
    };
    info.lines().find_map(count).expect("a count of messages")
}

#[test]
fn the_heir_of_a_forgotten_shard_waits_out_its_leases_and_no_more() {
    each_flavor(|flavor| {
        waits_out_a_lost_shard(flavor, |cluster, lost| {
            for node in &cluster.nodes[..3] {
                // A server may have heard of it from the last.
                node.call(format!("CLUSTER FORGET {lost}"));
            }
            let heir = &cluster.nodes[1];
            heir.ok(format!("CLUSTER ADDSLOTS {}", heir.slot("{b}")));
        });
    });
}

#[test]
fn the_heir_of_an_unreachable_shard_waits_out_its_leases_and_no_more() {
    each_flavor(|flavor| {
        waits_out_a_lost_shard(flavor, |cluster, _| {
            manage(
                &cluster.nodes[0],
                "fix",
                "--cluster-fix-with-unreachable-masters",
            );
        });
    });
}

#[test]
fn a_replica_that_is_removed_and_added_as_a_primary_brings_nothing_with_it() {
    each_flavor(|flavor| {
        let cluster = Deployment::cluster(true, |_| Server::builder(flavor));
        let (primary, removed) = (&cluster.nodes[0], &cluster.nodes[3]);
        let (old, staying) = (Holds::take(primary, "{b}old"), Holds::take(primary, "{f}"));
        manage(primary, "del-node", &removed.id());
        removed.await_info("fencepost_locks", 0);
        assert_eq!(removed.info_int("fencepost_slots"), 0);
        old.release(primary);
        let new = Holds::take(primary, "{b}new");

        // The others would shun its old id for a minute.
        removed.ok("CLUSTER RESET HARD");
        cluster.introduce(3);
        cluster.move_slot("{b}", 3, Migration::Legacy);
        old.assert_succeeded(removed);
        new.assert_carry_on(removed);
        staying.assert_carry_on(primary);
    });
}

#[test]
fn every_lock_survives_reshard_fix_rebalance_and_del_node() {
    each_flavor(|flavor| {
        let (mut cluster, spare) = cluster_with_spare(flavor);
        let names = (0..).map(|n| format!("job:{n}"));
        let names = names.filter(|name| slot_of(name.as_bytes()) < 30).take(150);
        let mut client = cluster.nodes[0].client();
        let take = |name: String| (client.take(&format!("{name} alice")), name);
        let held: Vec<_> = names.map(take).collect();
        let assert_all_held = |cluster: &Deployment| {
            for (token, name) in &held {
                let renew = format!("LOCK.RENEW {name} alice {token}");
                assert!(cluster.route(0, &renew).int() > 0);
                assert_eq!(
                    cluster.route(0, &format!("LOCK.ACQUIRE {name} bob")),
                    Reply::Nil
                );
            }
        };
        let (first, added) = (&cluster.nodes[0], &cluster.nodes[spare]);
        let (from, to) = (first.id(), added.id());

        let options = format!("--cluster-from {from} --cluster-to {to} --cluster-slots 20");
        manage(first, "reshard", &options);
        cluster.await_agreement();
        assert_all_held(&cluster);
        assert_eq!(added.info_int("fencepost_slots"), 20);

        first.begin_move(25, added);
        assert_all_held(&cluster);
        manage(first, "fix", "");
        cluster.await_agreement();
        assert_all_held(&cluster);

        manage(first, "rebalance", &format!("--cluster-weight {to}=0"));
        cluster.await_agreement();
        assert_all_held(&cluster);
        assert_eq!(added.owned_slots(), []);

        manage(first, "del-node", &to);
        cluster.nodes[spare].kill();
        cluster.await_agreement();
        assert_all_held(&cluster);
    });
}

#[test]
fn a_paused_primary_goes_on_announcing_and_hands_over_afterwards() {
    each_flavor(|flavor| {
        let (cluster, spare) = cluster_with_spare(flavor);
        let (source, target) = (&cluster.nodes[0], &cluster.nodes[spare]);
        let holds = Holds::take(source, "{b}");
        source.begin_move(source.slot("{b}"), target);
        source.ok("CLIENT PAUSE 600000 WRITE");
        let goal = module_messages_sent(source) + 6;
        eventually("it announces twice", || {
            module_messages_sent(source) >= goal
        });
        let assign = format!(
            "CLUSTER SETSLOT {} NODE {}",
            source.slot("{b}"),
            target.id()
        );
        target.ok(&assign);
        target.call("LOCK.ACQUIRE {b}job bob").error("TRYAGAIN");
        source.ok("CLIENT UNPAUSE");
        source.ok(&assign);
        cluster.settle();
        holds.assert_carry_on(target);
    });
}
