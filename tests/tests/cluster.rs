//! Real Redis Cluster: routing, failover, slot moves, and how to avoid deadlock across nodes.
//! Nodes 0, 1 and 2 start with the tags `{b}`, `{c}` and `{a}`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use fencepost_tests::{
    Client, Deployment, Flavor, Holds, Link, Migration, Server, Traffic, each_flavor, eventually,
};

fn cluster(flavor: Flavor, replicated: bool) -> Deployment {
    Deployment::cluster(replicated, |_| Server::builder(flavor))
}

#[track_caller]
fn assert_sent_away(mut waiter: Client) {
    let reply = waiter.read();
    let codes = ["TRYAGAIN", "MOVED", "UNBLOCKED"];
    assert!(codes.iter().any(|code| reply.is_error(code)), "{reply:?}");
}

#[test]
fn a_set_is_routed_by_its_names_and_refused_across_slots() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false);
        let node = &cluster.nodes[0];
        // The same node serves `{b}` and `{f}`.
        for names in ["2 {b}x {a}y", "2 {b}x {f}y", "3 {b}x {b}z {c}y"] {
            node.call(format!("LOCK.MACQUIRE {names} alice WAIT 60000"))
                .error("CROSSSLOT");
        }
        for command in [
            "MACQUIRE 2 {a}x {a}y alice",
            "MRENEW 1 {a}x alice 1",
            "MRELEASE 1 {a}x alice 1",
        ] {
            node.call(format!("LOCK.{command}")).error("MOVED");
        }
        for node in &cluster.nodes {
            assert_eq!(
                node.info_int("fencepost_locks") + node.info_int("fencepost_waiters"),
                0
            );
        }
        Holds::take(node, "{b}").assert_carry_on(node);
    });
}

#[test]
fn automatic_failover_to_a_lagging_replica_loses_no_answered_grant() {
    each_flavor(|flavor| {
        let mut cluster = cluster(flavor, true);
        let holds = Holds::take(&cluster.nodes[0], "{b}");
        let traffic = Traffic::start(&cluster.nodes[0], "{b}");
        cluster.nodes[0].feed.set(Link::Stalled);
        cluster.nodes[0]
            .call("LOCK.ACQUIRE {b}job alice")
            .error("UNCONFIRMED");
        cluster.nodes[0].kill();
        cluster.nodes[0].feed.set(Link::Cut);
        cluster.nodes[3].ok("CONFIG SET cluster-replica-no-failover no");

        assert_eq!(cluster.primary_of("{b}"), 3);
        cluster.nodes[3].call("LOCK.ACQUIRE {b}job bob").token();
        traffic.assert_kept(&cluster.nodes[3]);
        holds.assert_carry_on(&cluster.nodes[3]);
    });
}

#[test]
fn manual_failover_keeps_holds_and_sends_waiters_away() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, true);
        let (old, new) = (&cluster.nodes[0], &cluster.nodes[3]);
        let holds = Holds::take(old, "{b}");
        let waiters = ["ACQUIRE {b}one w1", "MACQUIRE 2 {b}x {b}free w2"]
            .map(|w| old.queue(&format!("LOCK.{w}")));
        cluster.switch_over(0, 3);
        waiters.into_iter().for_each(assert_sent_away);
        old.await_waiters(0);
        cluster.settle();
        holds.assert_carry_on(new);
    });
}

#[test]
fn holds_move_with_their_slot_and_waiters_are_sent_after_them() {
    each_flavor(|flavor| {
        for &how in Migration::all_on(flavor) {
            let mut cluster = cluster(flavor, true);
            let source = &cluster.nodes[0];
            let (holds, staying) = (Holds::take(source, "{b}"), Holds::take(source, "{f}"));
            let waiters = ["ACQUIRE {b}one w1", "MACQUIRE 2 {b}x {b}free w2"]
                .map(|w| source.queue(&format!("LOCK.{w}")));
            let mut bystander = source.queue("LOCK.ACQUIRE {f}one w3");

            cluster.move_slot("{b}", 1, how);
            waiters.into_iter().for_each(assert_sent_away);
            holds.assert_intact(&cluster.nodes[1]);
            staying.release(source);
            bystander.read().token();
            source.await_info("fencepost_locks", 1);

            // The target's replica has them too.
            cluster.settle();
            cluster.fail_over(1, 4);
            holds.assert_carry_on(&cluster.nodes[cluster.primary_of("{b}")]);
        }
    });
}

#[test]
fn a_slot_that_returns_brings_no_old_holds() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false);
        for &how in Migration::all_on(flavor) {
            let holds = Holds::take(&cluster.nodes[0], &format!("{{b}}{how:?}"));
            cluster.move_slot("{b}", 1, how);
            holds.release(&cluster.nodes[1]);
            cluster.move_slot("{b}", 0, how);
            holds.assert_succeeded(&cluster.nodes[0]);
        }
    });
}

#[test]
fn an_atomic_move_under_load_leaves_no_stale_lock_on_the_targets_replica() {
    each_flavor(|flavor| {
        if !Migration::all_on(flavor).contains(&Migration::Atomic) {
            return;
        }
        let (cluster, is_over) = (cluster(flavor, true), AtomicBool::new(false));
        let holds = Holds::take(&cluster.nodes[0], "{b}");
        // Each name is used once, so that no later record would correct a stale one.
        let churn = |worker: usize| {
            for round in (0..).take_while(|_| !is_over.load(Relaxed)) {
                let holder = format!("{{b}}{worker}:{round} owner");
                let acquire = format!("LOCK.ACQUIRE {holder} TTL 600000");
                let token = cluster.route(0, &acquire).token();
                cluster
                    .route(0, &format!("LOCK.RELEASE {holder} {token}"))
                    .int();
            }
        };
        thread::scope(|scope| {
            for worker in 0..4 {
                scope.spawn(move || churn(worker));
            }
            let mover = scope.spawn(|| {
                for to in [1, 0, 1] {
                    let source = &cluster.nodes[1 - to];
                    let goal = source.info_int("fencepost_grants") + 50;
                    eventually("grants flow", || source.info_int("fencepost_grants") > goal);
                    cluster.move_slot("{b}", to, Migration::Atomic);
                }
            });
            let moved = mover.join();
            is_over.store(true, Relaxed);
            moved.expect("the slot moves");
        });
        cluster.settle();
        for (node, locks) in [(0, 0), (3, 0), (1, 5), (4, 5)] {
            cluster.nodes[node].await_info("fencepost_locks", locks);
        }
        cluster.switch_over(1, 4);
        cluster.await_agreement();
        holds.assert_carry_on(&cluster.nodes[4]);
    });
}

#[test]
fn locks_move_between_nodes_that_are_out_of_memory() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false);
        let holds = Holds::take(&cluster.nodes[0], "{b}");
        for (&how, to) in Migration::all_on(flavor).iter().zip([1, 2]) {
            let nodes = [cluster.primary_of("{b}"), to].map(|node| &cluster.nodes[node]);
            nodes[0].ok("SET {b}one cached");
            for node in nodes {
                node.ok("CONFIG SET maxmemory-policy allkeys-lru maxmemory 1");
            }
            nodes[0].await_info("evicted_keys", 1);
            cluster.move_slot("{b}", to, how);
            nodes[1].ok("CONFIG SET maxmemory 0");
            holds.assert_intact(nodes[1]);
        }
    });
}

#[test]
fn recovery_follows_a_slot() {
    each_flavor(|flavor| {
        for &how in Migration::all_on(flavor) {
            let mut cluster = cluster(flavor, false);
            let holds = Holds::take(&cluster.nodes[0], "{b}");
            cluster.nodes[0].restart();
            cluster.settle();
            for node in [1, 2] {
                cluster.move_slot("{b}", node, how);
                holds.assert_exclude(&cluster.nodes[node]);
            }
            cluster.nodes[2].call("LOCK.ACQUIRE {b}other owner").token();
        }
    });
}

#[test]
fn a_shared_hash_tag_lets_one_node_see_a_deadlock() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false);
        let node = &cluster.nodes[0];
        node.call("LOCK.ACQUIRE {b}order alice TTL 600000").token();
        let stock = node.call("LOCK.ACQUIRE {b}stock bob TTL 600000").token();
        let mut alice = node.queue("LOCK.ACQUIRE {b}stock alice");
        node.call("LOCK.ACQUIRE {b}order bob WAIT 60000")
            .error("DEADLOCK");
        node.ok(format!("LOCK.RELEASE {{b}}stock bob {stock}"));
        assert!(alice.read().token() > stock);
    });
}

#[test]
fn across_nodes_a_cycle_goes_unseen_and_sorted_order_prevents_it() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false);
        let (first, second) = (&cluster.nodes[0], &cluster.nodes[1]);
        first.call("LOCK.ACQUIRE {b}order alice TTL 600000").token();
        second.call("LOCK.ACQUIRE {c}stock bob TTL 600000").token();
        let _alice = second.queue("LOCK.ACQUIRE {c}stock alice");
        assert!(first.call("LOCK.ACQUIRE {b}order bob WAIT 100").is_nil());

        // Leases outlast the test, so a single deadlock would fail it.
        let work = |worker: usize| {
            let mut names = [("{a}x", 2), ("{b}y", 0), ("{c}z", 1)];
            names.rotate_left(worker % 3);
            let wanted = &mut names[..2];
            wanted.sort();
            for round in 0..50 {
                let owner = format!("{worker}:{round}");
                let acquire = |&(name, node): &(&str, usize)| {
                    let request = format!("LOCK.ACQUIRE {name} {owner} TTL 600000 WAIT 600000");
                    cluster.nodes[node].call(request).token()
                };
                let tokens: Vec<_> = wanted.iter().map(acquire).collect();
                for (&(name, node), token) in wanted.iter().zip(tokens) {
                    let release = format!("LOCK.RELEASE {name} {owner} {token}");
                    assert_eq!(cluster.nodes[node].call(release), 1);
                }
            }
        };
        thread::scope(|scope| {
            for worker in 0..6 {
                scope.spawn(move || work(worker));
            }
        });
    });
}

#[test]
fn a_rewrite_with_no_preamble_keeps_a_nodes_locks() {
    each_flavor(|flavor| {
        let args = "--appendonly yes --appendfsync always --aof-use-rdb-preamble no";
        let mut cluster = Deployment::cluster(false, |_| Server::builder(flavor).args(args));
        let token = cluster.nodes[0].client().take("{b}job alice");
        cluster.nodes[0].rewrite_aof();
        cluster.nodes[0].restart();
        cluster.settle();
        assert_eq!(cluster.nodes[0].call("DBSIZE"), 0);
        cluster.nodes[0].client().release("{b}job alice", token);
    });
}
