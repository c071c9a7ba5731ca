//! No `maxmemory` policy frees a held lock.

use fencepost_tests::{Deployment, Holds, Server, each_flavor, eventually};

const POLICIES: [&str; 8] = [
    "noeviction",
    "allkeys-lru",
    "allkeys-lfu",
    "allkeys-random",
    "volatile-lru",
    "volatile-lfu",
    "volatile-random",
    "volatile-ttl",
];

/// Sets a limit that nothing can meet, and waits until every key has been evicted.
fn evict_everything(server: &Server) {
    server.ok("CONFIG SET maxmemory-policy allkeys-lru maxmemory 1");
    eventually("every key is evicted", || server.ok("DBSIZE") == 0);
}

#[test]
fn a_full_cache_frees_no_lock_on_primary_or_replica() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let primary = &pair.nodes[0];
        let (mut client, filler) = (primary.client(), "x".repeat(10_000));
        let holds = POLICIES.map(|policy| {
            let holds = Holds::take(primary, policy);
            let limit = client.info_int("used_memory") + 200_000;
            client.ok(format!(
                "CONFIG SET maxmemory-policy {policy} maxmemory {limit}"
            ));
            for entry in 0..300 {
                client.call(format!("SET {policy}:{entry} {filler} EX 600"));
                let reply = client.call(format!("LOCK.ACQUIRE {policy}one rival"));
                assert!(
                    reply.is_nil() || reply.is_error("OOM"),
                    "{policy}: {reply:?}"
                );
            }
            holds.renew(primary);
            client.ok("CONFIG SET maxmemory 0");
            holds.assert_intact(primary);
            holds
        });
        assert!(
            primary.info_int("fencepost_evictions") > 0,
            "no lock's key was evicted"
        );
        pair.fail_over(0, 1);
        holds
            .iter()
            .for_each(|holds| holds.assert_carry_on(&pair.nodes[1]));
    });
}

#[test]
fn at_the_limit_grants_are_refused_while_renew_and_release_work() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        for policy in POLICIES {
            let holds = Holds::take(&server, policy);
            server.ok(format!("CONFIG SET maxmemory-policy {policy} maxmemory 1"));
            server.call("LOCK.ACQUIRE new owner").error("OOM");
            server.call("LOCK.MACQUIRE 2 new other owner").error("OOM");
            holds.renew(&server);
            holds.release(&server);
            server.ok("CONFIG SET maxmemory 0");
            holds.assert_succeeded(&server);
        }
    });
}

#[test]
fn eviction_hands_nothing_to_a_waiter_and_the_key_returns() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let token = server.call("LOCK.ACQUIRE job alice TTL 600000").token();
        let mut bob = server.queue("LOCK.ACQUIRE job bob");
        evict_everything(&server);
        assert!(server.call(format!("LOCK.CHECK job {token}")).int() > 0);

        server.ok("CONFIG SET maxmemory 0");
        eventually("the key is put back", || server.ok("EXISTS job") == 1);
        assert!(!bob.has_reply());
        assert_eq!(server.call(format!("LOCK.RELEASE job alice {token}")), 1);
        assert!(bob.read().token() > token);
    });
}

#[test]
fn a_replica_promoted_while_the_keys_are_evicted_has_the_locks() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let holds = Holds::take(&pair.nodes[0], "");
        evict_everything(&pair.nodes[0]);
        pair.settle();
        pair.fail_over(0, 1);
        holds.assert_carry_on(&pair.nodes[1]);
    });
}

#[test]
fn a_full_sync_while_the_keys_are_evicted_carries_the_locks() {
    each_flavor(|flavor| {
        let mut primary = Server::start(flavor);
        let holds = Holds::take(&primary, "");
        evict_everything(&primary);
        let replica = primary.replica();
        primary.kill();
        replica.ok("REPLICAOF NO ONE");
        holds.assert_carry_on(&replica);
    });
}

#[test]
fn files_written_while_the_keys_are_evicted_hold_the_locks() {
    each_flavor(|flavor| {
        for (settings, rewrite) in [
            ("", false),
            ("--appendonly yes", false),
            ("--appendonly yes", true),
            ("--appendonly yes --aof-use-rdb-preamble no", true),
        ] {
            let mut server = Server::builder(flavor).args(settings).start();
            let holds = Holds::take(&server, "");
            evict_everything(&server);
            if rewrite {
                server.ok("BGREWRITEAOF");
                server.await_info("aof_rewrite_in_progress", 0);
            }
            server.shutdown("SAVE");
            server.restart();
            holds.assert_carry_on(&server);
        }
    });
}
