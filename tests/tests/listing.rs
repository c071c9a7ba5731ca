//! `LOCK.LIST` and `LOCK.PURGE`.

use fencepost_tests::{Client, LONG, Reply, Server, each_flavor, each_server, eventually};
use rand::prelude::*;

/// Every page's rows.
fn list(client: &mut Client, pattern: &[u8]) -> Vec<Reply> {
    let (mut rows, mut cursor) = (Vec::new(), b"0".to_vec());
    loop {
        let page = client.ok([
            &b"LOCK.LIST"[..],
            &cursor,
            b"COUNT",
            b"50",
            b"MATCH",
            pattern,
        ]);
        rows.extend_from_slice(page.items()[1].items());
        cursor = page.items()[0].bytes().to_vec();
        if cursor == b"0" {
            return rows;
        }
    }
}

fn names(client: &mut Client, pattern: &str) -> Vec<String> {
    let mut names = Reply::Array(list(client, pattern.as_bytes())).column("name");
    names.sort();
    names
}

#[test]
fn a_listing_describes_this_databases_held_locks_on_a_replica_too() {
    each_server(|server, mut client| {
        let token = client.take("readers alice SHARED");
        client.take("readers bob SHARED");
        let _waiter = server.waiter("readers carol");
        client.take_and_lose("expired", "alice");
        client.ok("SET data 1");
        client.ok("SELECT 3");
        client.take("elsewhere alice");
        assert_eq!(names(&mut client, "*"), ["elsewhere"]);

        for (node, waiters) in [(server, 1), (&server.replica(), 0)] {
            let [row] = &list(&mut node.client(), b"*")[..] else {
                panic!("there is not one lock");
            };
            let texts = ["name", "mode", "owner"].map(|field| row.field(field).text());
            let numbers =
                ["holder_count", "waiter_count", "token"].map(|field| row.field(field).int());
            assert_eq!(
                (texts, numbers),
                (
                    ["readers", "shared", "alice"].map(String::from),
                    [2, waiters, token]
                )
            );
            assert!(row.field("ttl_ms").int() > LONG / 2 && row.field("held_ms").int() < LONG / 2);
        }
    });
}

#[test]
fn patterns_mean_what_they_do_to_the_servers_own_commands() {
    each_server(|server, mut locks| {
        let mut rng = StdRng::seed_from_u64(1);
        let mut text = |alphabet: &[u8], longest| -> String {
            let length = rng.random_range(1..=longest);
            (0..length)
                .map(|_| *alphabet.choose(&mut rng).unwrap() as char)
                .collect()
        };
        let mut keys = server.client();
        keys.ok("SELECT 1");
        for _ in 0..150 {
            let name = text(br"aabc{}-]^*\", 4);
            keys.ok(["SET", &name, "1"]);
            locks.ok(["LOCK.ACQUIRE", &name, "alice", "TTL", "30000"]);
        }
        let mut matched = 0;
        for _ in 0..1500 {
            let pattern = text(br"aabc{***??[[]]^-\", 7);
            let mut expected =
                Vec::from_iter(keys.ok(["KEYS", &pattern]).items().iter().map(Reply::text));
            expected.sort();
            assert_eq!(names(&mut locks, &pattern), expected, "{pattern}");
            matched += usize::from(!expected.is_empty());
        }
        assert!(matched > 300, "only {matched} patterns matched anything");
    });
}

#[test]
fn bad_arguments_are_named() {
    each_server(|_, mut client| {
        let long = "*".repeat(257);
        for (request, cause) in [
            ("LOCK.LIST -1", "cursor"),
            ("LOCK.LIST 0 COUNT 0", "COUNT"),
            ("LOCK.LIST 0 MATCH", "pattern"),
            ("LOCK.LIST 0 TYPE fencepost", "TYPE"),
            (&format!("LOCK.PURGE {long}"), "256"),
        ] {
            assert!(
                client.call(request).error("ERR").contains(cause),
                "{request}"
            );
        }
        client.take("job alice");
        let past_the_end = client.ok(format!("LOCK.LIST {}", i64::MAX));
        assert!(past_the_end.items()[0] == "0" && past_the_end.items()[1].items().is_empty());
        let replies = client.pipeline(["MULTI", "LOCK.PURGE *", "EXEC"]);
        assert!(replies[2].items()[0].error("ERR").contains("MULTI"));
        assert_eq!(client.holders("job"), ["alice"]);
    });
}

#[test]
fn a_purge_ends_matching_locks_and_waits_everywhere_and_nothing_else() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor).args("--appendonly yes").start();
        let (replica, mut client) = (server.replica(), server.client());
        let token = client.take("test:job alice");
        client.take("test:read alice SHARED");
        client.take("test:read bob SHARED");
        let set = client.take_set("2 test:half live:half carol");
        let mut waiters = [
            server.waiter("test:job bob"),
            server.set_waiter("2 test:free live:half dave"),
        ];
        let mut spared = server.waiter("live:half erin");
        client.ok("SET test:data 1");
        let mut other = server.client();
        other.ok("SELECT 1");
        other.take("test:job frank");

        assert_eq!(client.call("LOCK.PURGE test:*"), 3);
        for waiter in &mut waiters {
            assert!(waiter.read().error("ERR").contains("LOCK.PURGE"));
        }
        client
            .call(format!("LOCK.RENEW test:job alice {token}"))
            .assert_not_held("revoked");
        assert_eq!(client.call("LOCK.PURGE test:*"), 0);
        assert_eq!(client.call("GET test:data"), "1");
        assert_eq!(other.holders("test:job"), ["frank"]);
        client.release("live:half carol", set);
        assert!(spared.read().token() > set);

        replica.call("LOCK.PURGE *").error("READONLY");
        eventually("the replica has it", || {
            names(&mut replica.client(), "*") == ["live:half"]
        });
        server.restart();
        assert!(server.client().take("test:job bob") > token);
    });
}

#[test]
fn a_purge_waits_while_the_server_may_not_write() {
    each_server(|server, mut client| {
        let _replica = server.replica();
        client.take("job alice");
        client.ok("CLIENT PAUSE 600000 WRITE");
        let mut purger = server.client();
        purger.send("LOCK.PURGE *");
        server.await_info("blocked_clients", 1);
        assert_eq!(client.holders("job"), ["alice"]);
        client.ok("CLIENT UNPAUSE");
        assert_eq!(purger.read(), 1);
    });
}
