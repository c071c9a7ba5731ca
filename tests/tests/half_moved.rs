//! A slot that is half moved, so that Redis sends each lock command to wherever a key of its name is.
//! The slot of `{b}` moves from node 0 to node 1.

use fencepost_tests::{Deployment, Node, Reply, Server, each_flavor, eventually};

fn each_cluster(test: impl Fn(&Deployment, &Node, &Node) + Sync) {
    each_flavor(|flavor| {
        let cluster = Deployment::cluster(false, |_| Server::builder(flavor));
        test(&cluster, &cluster.nodes[0], &cluster.nodes[1]);
    });
}

/// Begins the move, and makes the target fetch the slot's locks.
fn hand_over(cluster: &Deployment) -> i64 {
    let slot = cluster.nodes[0].slot("{b}");
    cluster.nodes[0].begin_move(slot, &cluster.nodes[1]);
    cluster.route(0, "LOCK.ACQUIRE {b}first owner").token();
    slot
}

#[test]
fn no_name_is_granted_twice_and_waiters_are_sent_after_the_locks() {
    each_cluster(|cluster, source, target| {
        let token = source.client().take("{b}job alice");
        let single = source.queue("LOCK.ACQUIRE {b}job bob");
        let set = source.queue("LOCK.MACQUIRE 2 {b}free {b}job carol");
        let slot = hand_over(cluster);
        for mut waiter in [single, set] {
            waiter.read().error("TRYAGAIN");
        }
        source.call("LOCK.ACQUIRE {b}job dave").error("ASK");
        assert_eq!(target.asking("LOCK.ACQUIRE {b}job dave"), Reply::Nil);

        source.finish_move(slot, target);
        target.client().release("{b}job alice", token);
        assert!(target.client().take("{b}job dave") > token);
    });
}

#[test]
fn a_lock_whose_name_is_a_data_key_is_served_by_one_node_at_a_time() {
    each_cluster(|cluster, source, target| {
        source.ok("SET {b}order data");
        let token = source.client().take("{b}order alice");
        let renew = format!("LOCK.RENEW {{b}}order alice {token}");
        let slot = hand_over(cluster);
        let held = [source, target].map(|node| node.info_int("fencepost_slots"));

        // Redis keeps these on the source, with the key.
        source.call(&renew).error("ASK");
        assert!(cluster.route(0, &renew).int() > 0);
        assert_eq!(cluster.route(0, "LOCK.ACQUIRE {b}order bob"), Reply::Nil);
        assert_eq!(source.call("GET {b}order"), "data");
        assert_eq!(
            [source, target].map(|node| node.info_int("fencepost_slots")),
            held
        );

        source.finish_move(slot, target);
        target.client().assert_refused("{b}order bob");
        target.client().release("{b}order alice", token);
        assert_eq!(target.call("GET {b}order"), "data");
    });
}

#[test]
fn a_mirror_shuts_out_set_nx_wherever_its_key_is() {
    each_cluster(|cluster, source, target| {
        let token = source.client().take("{b}job alice MIRROR");
        let renew = format!("LOCK.RENEW {{b}}job alice {token} TTL 900000");
        let assert_shut = || {
            assert_eq!(cluster.route(0, "SET {b}job old-code NX"), Reply::Nil);
            assert_eq!(cluster.route(0, "GET {b}job"), "alice");
        };
        let slot = hand_over(cluster);
        assert_shut();
        // The target could not extend a key that is still on the source.
        source.call(&renew).error("TRYAGAIN");

        source.migrate(&["{b}job"], target);
        assert!(cluster.route(0, &renew).int() > 800_000);
        assert!(cluster.route(0, "PTTL {b}job").int() > 800_000);
        assert_shut();

        source.finish_move(slot, target);
        assert_shut();
        target.client().release("{b}job alice", token);
        assert_eq!(target.call("SET {b}job old-code NX"), "OK");
    });
}

#[test]
fn a_mirror_is_not_granted_while_old_code_holds_the_key_on_either_node() {
    each_cluster(|cluster, source, target| {
        const ACQUIRE: &str = "LOCK.ACQUIRE {b}job alice MIRROR";
        let assert_not_granted = |reply: Reply| {
            assert!(reply.is_nil() || reply.is_error("TRYAGAIN"), "{reply:?}");
        };
        source.ok("SET {b}job old-code NX");
        let slot = hand_over(cluster);
        let reply = source.call(ACQUIRE);
        assert_not_granted(if reply.is_error("ASK") {
            target.asking(ACQUIRE)
        } else {
            reply
        });
        source.migrate(&["{b}job"], target);
        assert_not_granted(target.asking(ACQUIRE));

        source.finish_move(slot, target);
        eventually("the target answers", || target.call(ACQUIRE).is_nil());
        target.ok("DEL {b}job");
        target.call(ACQUIRE).token();
        assert_eq!(target.call("GET {b}job"), "alice");
    });
}
