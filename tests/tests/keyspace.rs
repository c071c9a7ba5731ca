//! A lock is not a key: nothing that an application does to its data touches one.

use fencepost_tests::{Client, Deployment, Holds, Reply, Server, each_flavor, each_server};

/// The names that `Holds` takes.
const NAMES: [&str; 5] = ["one", "x", "y", "read", "pool"];

/// Each is sent for every name, for which `#` stands.
const COMMANDS: [&str; 16] = [
    "DEL #",
    "UNLINK #",
    "GETDEL #",
    "SET # other",
    "SET # other PX 1",
    "EXPIRE # 0",
    "PEXPIRE # 1",
    "RENAME # elsewhere",
    "RENAME spare #",
    "COPY spare # REPLACE",
    "MOVE # 1",
    "SWAPDB 0 2",
    "FLUSHDB",
    "FLUSHDB ASYNC",
    "FLUSHALL",
    "FLUSHALL ASYNC",
];

fn scan_and_unlink(client: &mut Client) {
    let mut cursor = String::from("0");
    loop {
        let page = client.ok(["SCAN", &cursor]);
        for key in page.items()[1].items() {
            client.ok([b"UNLINK", key.bytes()]);
        }
        cursor = page.items()[0].text();
        if cursor == "0" {
            return assert_eq!(client.call("DBSIZE"), 0);
        }
    }
}

/// Runs every command on every name, with and without data there, and calls `check` after each.
fn churn(server: &Server, check: impl Fn()) {
    let mut client = server.client();
    for command in COMMANDS {
        println!("{}: {command}", server.flavor());
        for name in NAMES {
            let command = command.replace('#', name);
            // With no such key, some are errors.
            client.call(&command);
            client.ok(format!("MSET {name} data spare data"));
            client.ok(&command);
        }
        check();
    }
    NAMES
        .iter()
        .for_each(|name| _ = client.ok(["SET", name, "data"]));
    scan_and_unlink(&mut client);
    check();
}

#[test]
fn holders_and_waiters_keep_their_places_and_the_replica_agrees() {
    each_flavor(|flavor| {
        let setup = Server::builder(flavor).args("--fencepost.sync-timeout 30000");
        let mut pair = Deployment::pair(setup.clone(), setup);
        let (primary, replica) = (&pair.nodes[0], &pair.nodes[1]);
        let holds = Holds::take(primary, "");
        let waiter = primary.waiter("one waiter");
        churn(primary, || {
            holds.assert_intact(primary);
            assert!(!waiter.has_reply());
            assert_eq!(primary.client().waiters("one"), ["waiter"]);
            replica.catch_up(primary);
            assert_eq!(replica.client().lock_count(), NAMES.len() as i64);
        });
        pair.fail_over(0, 1);
        holds.assert_carry_on(&pair.nodes[1]);
    });
}

#[test]
fn holders_keep_their_locks_through_a_restart() {
    each_flavor(|flavor| {
        for has_aof in ["no", "yes"] {
            let setup = Server::builder(flavor).arg("--appendonly").arg(has_aof);
            let mut server = setup.start();
            let holds = Holds::take(&server, "");
            // A renewal would write the locks to the AOF again.
            churn(&server, || holds.assert_exclude(&server));
            server.shutdown("SAVE");
            server.restart();
            holds.assert_carry_on(&server);
        }
    });
}

#[test]
fn the_snapshot_that_a_flush_writes_has_the_locks() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor).args("--save 3600 1").start();
        let holds = Holds::take(&server, "");
        server.ok("FLUSHALL");
        server.restart();
        holds.assert_carry_on(&server);
    });
}

#[test]
fn swapdb_moves_no_lock_to_the_other_database() {
    each_server(|_, mut client| {
        let token = client.take("job alice");
        client.ok("SWAPDB 0 1");
        client.ok("SELECT 1");
        client.take("job bob");
        client.ok("SELECT 0");
        client.release("job alice", token);
    });
}

#[test]
fn a_lock_leaves_no_key() {
    each_server(|server, mut client| {
        Holds::take(server, "");
        assert_eq!(client.call("DBSIZE"), 0);
        assert_eq!(client.call("DUMP one"), Reply::Nil);
        assert_eq!(client.info_int("keyspace_misses"), 1);
    });
}

#[test]
fn a_lock_may_have_the_very_name_of_its_data() {
    each_server(|server, mut client| {
        client.ok("HSET order state new");
        client.ok("EXPIRE order 5000");
        let token = client.take("order alice");
        let mut bob = server.waiter("order bob");
        client.ok("HSET order state paid");
        client.ok("DEBUG RELOAD");
        client.ok(format!("LOCK.RENEW order alice {token}"));
        client.release("order alice", token);
        client.ok(format!("LOCK.REVOKE order {}", bob.read().token()));
        client.take_and_lose("order", "carol");
        client.take("order dave");
        assert_eq!(client.call("LOCK.PURGE order"), 1);

        assert_eq!(client.call("HGET order state"), "paid");
        assert!(client.call("TTL order").int() > 4000);
    });
}
