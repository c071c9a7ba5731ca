//! Replicas hold what their primary holds, and decide nothing until they are promoted.

use fencepost_tests::{Deployment, Link, Scene, Server, each_flavor, eventually, wait_for};

fn assert_takes_over(mut primary: Server, replica: &Server, scene: &Scene) {
    replica.catch_up(&primary);
    scene.assert_visible(replica);
    primary.kill();
    replica.ok("REPLICAOF NO ONE");
    scene.assert_usable(replica);
}

#[test]
fn the_stream_carries_every_kind_of_lock() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        let replica = primary.replica();
        let scene = Scene::set(&primary);
        assert_takes_over(primary, &replica, &scene);
    });
}

#[test]
fn a_full_sync_replaces_the_replicas_own_locks() {
    for load in ["disabled", "swapdb"] {
        each_flavor(|flavor| {
            let primary = Server::start(flavor);
            let scene = Scene::set(&primary);
            let replica = Server::builder(flavor)
                .args("--repl-diskless-load")
                .arg(load)
                .start();
            replica.client().take("plain stranger");
            replica.client().take("purged stranger");
            replica.follow(&primary);
            assert_takes_over(primary, &replica, &scene);
        });
    }
}

#[test]
fn a_replica_that_fell_behind_serves_its_old_locks_until_it_swaps_in_the_new() {
    each_flavor(|flavor| {
        let setup = Server::builder(flavor).args(
            "--repl-diskless-load swapdb --rdbcompression no --repl-backlog-size 16384 \
             --fencepost.sync-replicas 0",
        );
        let mut pair = Deployment::pair(setup.clone(), setup);
        let (primary, replica) = (&pair.nodes[0], &pair.nodes[1]);
        let stale = primary.client().take("stale alice");
        replica.catch_up(primary);
        primary.feed.set(Link::Cut);
        primary.await_info("connected_slaves", 0);
        primary.client().release("stale alice", stale);
        let scene = Scene::set(primary);
        let filler = "x".repeat(20_000);
        (primary.client()).pipeline((0..200).map(|n| format!("SET filler:{n} {filler}")));
        primary.ok("CONFIG SET rdb-key-save-delay 10000");
        replica.ok("CONFIG SET loading-process-events-interval-bytes 1024");
        primary.feed.set(Link::Open);

        let mut client = replica.client();
        let holders = wait_for("the replica is loading", || {
            let replies = client.pipeline(["MULTI", "INFO persistence", "LOCK.INFO stale", "EXEC"]);
            let [info, lock] = replies[3].items() else {
                panic!("{replies:?}");
            };
            (info.text().contains("async_loading:1")).then(|| lock.field("holders").column("owner"))
        });
        assert_eq!(holders, ["alice"]);
        pair.settle();
        pair.fail_over(0, 1);
        scene.assert_visible(&pair.nodes[1]);
        scene.assert_usable(&pair.nodes[1]);
    });
}

#[test]
fn a_replica_of_a_replica_has_the_locks() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        let (middle, last) = (primary.replica(), Server::start(flavor));
        last.ok(format!("REPLICAOF 127.0.0.1 {}", middle.port()));
        last.await_info("master_link_status", "up");
        let scene = Scene::set(&primary);
        assert_takes_over(primary, &last, &scene);
    });
}

#[test]
fn a_partial_resync_fills_the_gap() {
    each_flavor(|flavor| {
        let primary = Server::builder(flavor)
            .args("--fencepost.sync-replicas 0")
            .start();
        let replica = primary.replica();
        replica.freeze();
        primary.ok("CLIENT KILL TYPE replica");
        let scene = Scene::set(&primary);
        replica.thaw();
        primary.await_info("sync_partial_ok", 1);
        assert_takes_over(primary, &replica, &scene);
    });
}

#[test]
fn a_replica_refuses_to_decide() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        let replica = primary.replica();
        let token = primary.client().take("job alice");
        replica.catch_up(&primary);
        for command in [
            "LOCK.ACQUIRE free bob",
            "LOCK.MACQUIRE 2 x y bob WAIT 600000",
            &format!("LOCK.RENEW job alice {token}"),
            &format!("LOCK.RELEASE job alice {token}"),
            &format!("LOCK.REVOKE job {token}"),
            // A replica lags, so its "still held" would prove nothing.
            &format!("LOCK.CHECK job {token}"),
        ] {
            let reply = replica.call(command);
            assert!(reply.is_error("READONLY"), "{command}: {reply:?}");
        }
        assert_eq!(replica.client().holders("job"), ["alice"]);
    });
}

#[test]
fn what_the_timer_decides_reaches_the_replica() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        let replica = primary.replica();
        let mut client = primary.client();
        client.ok("LOCK.ACQUIRE abandoned alice TTL 200");
        client.ok("LOCK.ACQUIRE job alice TTL 200");
        client.take("job bob WAIT 600000");
        replica.catch_up(&primary);
        assert_eq!(replica.client().holders("job"), ["bob"]);
        eventually("the replica drops the lock", || {
            replica.client().lock_count() == 1
        });

        client.ok("LOCK.PURGE *");
        replica.catch_up(&primary);
        assert_eq!(replica.info_int("fencepost_locks"), 0);
    });
}

#[test]
fn a_promoted_replica_ends_the_leases_that_it_inherited() {
    each_flavor(|flavor| {
        let mut primary = Server::start(flavor);
        let replica = primary.replica();
        let token = primary.call("LOCK.ACQUIRE job alice TTL 1500").token();
        replica.catch_up(&primary);
        primary.kill();
        replica.ok("REPLICAOF NO ONE");
        assert!(replica.client().take("job bob WAIT 600000") > token);
    });
}

#[test]
fn a_record_does_not_grow_with_the_number_of_holders() {
    each_flavor(|flavor| {
        let primary = Server::builder(flavor)
            .args("--fencepost.sync-replicas 0")
            .start();
        let replica = primary.replica();
        let mut client = primary.client();
        let mut bytes_for_100_cycles = |holders: usize| {
            client
                .pipeline((0..holders).map(|n| format!("LOCK.ACQUIRE pool {n} SHARED TTL 600000")));
            let before = client.info_int("master_repl_offset");
            for _ in 0..100 {
                let token = client.take("pool alice SHARED");
                client.ok(format!("LOCK.RENEW pool alice {token}"));
                client.release("pool alice", token);
            }
            client.info_int("master_repl_offset") - before
        };
        let (few, many) = (bytes_for_100_cycles(10), bytes_for_100_cycles(10_000));
        assert!(
            many < few * 3 / 2,
            "{few} bytes beside 10 holders, {many} beside 10,000"
        );
        replica.catch_up(&primary);
        assert_eq!(*replica.ok("LOCK.INFO pool").field("holder_count"), 10_000);
    });
}
