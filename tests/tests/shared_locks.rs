//! `SHARED` and `LIMIT n`: many holders, each with a lease and a token of its own.

use fencepost_tests::{LONG, Reply, each_server};

#[test]
fn each_reader_has_its_own_grant() {
    each_server(|_, mut client| {
        let alice = client.take("doc alice SHARED");
        let bob = client.take("doc bob SHARED");
        assert!(bob > alice);

        client
            .call(format!("LOCK.RELEASE doc bob {alice}"))
            .error("NOTHELD");
        client.ok(format!("LOCK.RENEW doc alice {alice} TTL 900000"));
        assert!(client.call(format!("LOCK.CHECK doc {bob}")).int() <= LONG);
        client.release("doc alice", alice);
        client.assert_refused("doc writer");
        client.release("doc bob", bob);

        assert!(client.take("doc writer") > bob);
        client.assert_refused("doc alice SHARED");
    });
}

#[test]
fn a_waiting_writer_goes_next_and_then_the_readers_together() {
    each_server(|server, mut client| {
        let first = client.take("doc first SHARED");
        let mut writer = server.waiter("doc writer");
        client.assert_refused("doc passer-by SHARED");
        let readers = ["r1", "r2", "r3"].map(|owner| server.waiter(&format!("doc {owner} SHARED")));
        let _behind = [server.waiter("doc writer2"), server.waiter("doc r4 SHARED")];

        client.release("doc first", first);
        let mut last = writer.read().token();
        assert_eq!(client.holders("doc"), ["writer"]);
        client.release("doc writer", last);
        assert_eq!(client.holders("doc"), ["r1", "r2", "r3"]);
        assert_eq!(client.waiters("doc"), ["writer2", "r4"]);
        for mut reader in readers {
            let token = reader.read().token();
            assert!(token > last);
            last = token;
        }
    });
}

#[test]
fn readers_go_ahead_once_the_writer_before_them_leaves() {
    each_server(|server, mut client| {
        let first = client.take("doc first SHARED");
        let mut writer = server.waiter("doc writer");
        let mut reader = server.waiter("doc reader SHARED");
        client.ok("LOCK.CANCEL doc writer");
        assert_eq!(writer.read(), Reply::Nil);
        assert!(reader.read().token() > first);
    });
}

#[test]
fn a_semaphore_admits_its_limit_and_hands_on_one_permit_at_a_time() {
    each_server(|server, mut client| {
        let tokens = ["a", "b", "c"].map(|owner| client.take(&format!("pool {owner} LIMIT 3")));
        let mut fourth = server.waiter("pool d LIMIT 3");
        let _fifth = server.waiter("pool e LIMIT 3");
        client.release("pool b", tokens[1]);
        assert!(fourth.read().token() > tokens[2]);
        assert_eq!(client.holders("pool"), ["a", "c", "d"]);
    });
}

#[test]
fn a_dead_holders_permit_returns_when_its_lease_ends() {
    each_server(|server, mut client| {
        client.take("pool alive LIMIT 2");
        let dead = server
            .call("LOCK.ACQUIRE pool dead LIMIT 2 TTL 200")
            .token();
        assert!(client.take("pool next LIMIT 2 WAIT 600000") > dead);
        assert_eq!(client.holders("pool"), ["alive", "next"]);
    });
}

#[test]
fn the_strictest_limit_among_holders_and_request_applies() {
    each_server(|_, mut client| {
        let old = client.take("pool old LIMIT 2");
        client.take("pool new1 LIMIT 3");
        client.assert_refused("pool new2 LIMIT 3");
        client.assert_refused("pool new2 SHARED");

        client.release("pool old", old);
        client.take("pool new2 LIMIT 3");
        client.assert_refused("pool old LIMIT 2");
        client.take("pool reader SHARED");
        client.assert_refused("pool new3 LIMIT 3");
    });
}

#[test]
fn a_holder_cannot_change_its_mode() {
    each_server(|_, mut client| {
        let kinds = ["", "SHARED", "LIMIT 2", "LIMIT 3"];
        for held in kinds {
            let token = client.take(&format!("doc alice {held}"));
            for asked in kinds.into_iter().filter(|&asked| asked != held) {
                client
                    .call(format!("LOCK.ACQUIRE doc alice {asked} WAIT 600000"))
                    .error("LOCKMODE");
            }
            client.release("doc alice", token);
        }
        assert_eq!(client.take("doc alice"), client.take("doc alice LIMIT 1"));
    });
}

#[test]
fn shared_sets_overlap_each_other_and_exclude_a_writer() {
    each_server(|server, mut client| {
        let alice = client.take_set("2 x y alice SHARED");
        let bob = client.take_set("2 y z bob SHARED");
        let mut writer = server.waiter("y writer");
        client.ok(format!("LOCK.MRELEASE 2 x y alice {alice}"));
        assert_eq!(client.holders("y"), ["bob"]);
        client.ok(format!("LOCK.MRELEASE 2 y z bob {bob}"));
        assert!(writer.read().token() > bob);
    });
}

#[test]
fn the_largest_semaphore_fills_and_drains() {
    const PERMITS: usize = 100_000;
    each_server(|_, mut client| {
        let grants = client.pipeline(
            (0..PERMITS).map(|n| format!("LOCK.ACQUIRE pool {n} LIMIT {PERMITS} TTL {LONG}")),
        );
        client.assert_refused(&format!("pool one-more LIMIT {PERMITS}"));
        let info = client.ok("LOCK.INFO pool");
        assert_eq!(*info.field("holder_count"), PERMITS as i64);
        assert_eq!(info.field("holders").items().len(), 100);

        let releases = grants
            .iter()
            .enumerate()
            .map(|(n, grant)| format!("LOCK.RELEASE pool {n} {}", grant.token()));
        assert!(client.pipeline(releases).iter().all(|reply| *reply == 1));
        assert_eq!(client.lock_count(), 0);
    });
}
