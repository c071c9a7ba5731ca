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
    server.ok("MSET one data read data");
    server.ok("CONFIG SET maxmemory-policy allkeys-lru maxmemory 1");
    eventually("every key is evicted", || server.ok("DBSIZE") == 0);
}

#[test]
fn a_full_cache_frees_no_lock_on_primary_or_replica_or_at_a_restart() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let primary = &pair.nodes[0];
        let (mut client, filler) = (primary.client(), "x".repeat(10_000));
        let holds = POLICIES.map(|policy| {
            let holds = Holds::take(primary, policy);
            client.ok(format!("SET {policy}one data EX 500"));
            let evicted = client.info_int("evicted_keys");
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
            let has_evicted = client.info_int("evicted_keys") > evicted;
            assert_eq!(has_evicted, policy != "noeviction", "{policy}");
            holds.renew(primary);
            client.ok("CONFIG SET maxmemory 0");
            holds.assert_intact(primary);
            holds
        });
        pair.nodes[0].shutdown("SAVE");
        pair.nodes[0].restart();
        pair.settle();
        holds
            .iter()
            .for_each(|holds| holds.assert_intact(&pair.nodes[0]));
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
fn eviction_hands_nothing_to_a_waiter() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let token = server.call("LOCK.ACQUIRE job alice TTL 600000").token();
        server.ok("SET job data");
        let mut bob = server.queue("LOCK.ACQUIRE job bob");
        evict_everything(&server);
        assert!(server.call(format!("LOCK.CHECK job {token}")).int() > 0);

        server.ok("CONFIG SET maxmemory 0");
        assert!(!bob.has_reply());
        assert_eq!(server.call(format!("LOCK.RELEASE job alice {token}")), 1);
        assert!(bob.read().token() > token);
    });
}

#[test]
fn files_written_with_no_memory_to_spare_hold_the_locks() {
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
                server.rewrite_aof();
            }
            server.shutdown("SAVE");
            server.restart();
            holds.assert_carry_on(&server);
        }
    });
}
