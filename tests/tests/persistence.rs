//! Locks of every kind, and the token floor, survive snapshots and the append-only file.

use std::fs;

use fencepost_tests::{Flavor, Scene, Server, each_flavor, eventually};

const AOF: &str = "--appendonly yes --appendfsync always";

fn survives(args: &str, reload: impl Fn(&mut Server) + Sync) {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor).args(args).start();
        let scene = Scene::set(&server);
        reload(&mut server);
        scene.assert_visible(&server);
        scene.assert_usable(&server);
    });
}

#[test]
fn a_snapshot_at_shutdown() {
    survives("", |server| {
        server.shutdown("SAVE");
        server.restart();
    });
}

#[test]
fn a_background_snapshot_and_a_crash() {
    survives("", |server| {
        server.ok("BGSAVE");
        server.await_info("rdb_bgsave_in_progress", 0);
        server.restart();
    });
}

#[test]
fn a_reload_in_place() {
    survives("", |server| drop(server.ok("DEBUG RELOAD")));
}

#[test]
fn replaying_the_aof() {
    survives(AOF, Server::restart);
}

#[test]
fn an_aof_that_is_switched_on_just_ahead_of_a_grant() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor).args("--appendfsync always").start();
        let mut client = server.client();
        client.ok("LOCK.ACQUIRE before alice TTL 600000");
        let replies = client.pipeline([
            "CONFIG SET appendonly yes",
            "LOCK.ACQUIRE job alice TTL 600000",
        ]);
        server.await_info("aof_rewrite_in_progress", 0);
        server.ok("DEBUG LOADAOF");
        let renew = format!("LOCK.RENEW job alice {}", replies[1].token());
        assert!(server.call(renew).int() > 0);
    });
}

#[test]
fn replaying_the_aof_in_place() {
    survives(AOF, |server| drop(server.ok("DEBUG LOADAOF")));
}

#[test]
fn an_aof_rewritten_with_and_without_a_preamble() {
    for preamble in ["yes", "no"] {
        survives(
            &format!("{AOF} --aof-use-rdb-preamble {preamble}"),
            |server| {
                // The second round rewrites what the first one loaded.
                for _ in 0..2 {
                    server.rewrite_aof();
                    server.restart();
                }
            },
        );
    }
}

#[test]
fn an_aof_with_no_preamble_keeps_locks_and_data_in_their_own_databases() {
    // The rewrite borrows the first free name of this form.
    for names in [
        &["job", "other"][..],
        &["fencepost:0", "fencepost:1", "job"],
    ] {
        each_flavor(|flavor| {
            let setup = Server::builder(flavor).args(AOF);
            let mut server = setup.args("--aof-use-rdb-preamble no").start();
            let mut client = server.client();
            let mut tokens = Vec::new();
            for db in [0, 3, 15] {
                client.ok(format!("SELECT {db}"));
                // Enough that some are written after the locks, whatever the order.
                client.pipeline((0..100).map(|n| format!("SET filler:{n} {db}")));
                for name in names {
                    client.ok(format!("RPUSH {name} {db}"));
                    tokens.push((db, name, client.take(&format!("{name} alice"))));
                }
            }
            client.ok("SELECT 7");
            let alone = client.take("job bob");
            for _ in 0..2 {
                server.rewrite_aof();
                assert_eq!(server.call("DBSIZE"), 100 + names.len() as i64);
                server.restart();
            }

            let mut client = server.client();
            assert_eq!(client.lock_count(), tokens.len() as i64 + 1);
            for (db, name, token) in tokens {
                client.ok(format!("SELECT {db}"));
                assert_eq!(client.call("DBSIZE"), 100 + names.len() as i64);
                assert_eq!(client.call(["LPOP", name]).text(), db.to_string());
                client.ok(["RPUSH", name, "again"]);
                client.release(&format!("{name} alice"), token);
            }
            client.ok("SELECT 7");
            assert_eq!(client.call("DBSIZE"), 0);
            client.release("job bob", alone);
        });
    }
}

#[test]
fn a_rewrite_follows_a_change_of_the_preamble_setting() {
    for (before, after) in [("yes", "no"), ("no", "yes")] {
        survives(
            &format!("{AOF} --aof-use-rdb-preamble {before}"),
            |server| {
                let setting = format!("CONFIG SET aof-use-rdb-preamble {after}");
                server.client().pipeline([&setting, "BGREWRITEAOF"]);
                server.await_info("aof_rewrite_in_progress", 0);
                server.restart();
                assert_eq!(server.call("DBSIZE"), 0);
            },
        );
    }
}

#[test]
fn a_replicas_own_aof_has_the_locks_of_a_full_sync() {
    each_flavor(|flavor| {
        for preamble in ["yes", "no"] {
            let primary = Server::start(flavor);
            let scene = Scene::set(&primary);
            let setup = Server::builder(flavor).args(AOF);
            let mut replica = setup.arg("--aof-use-rdb-preamble").arg(preamble).start();
            replica.follow(&primary);
            replica.await_info("aof_rewrite_scheduled", 0);
            replica.await_info("aof_rewrite_in_progress", 0);
            replica.restart();
            scene.assert_visible(&replica);
            scene.assert_usable(&replica);
        }
    });
}

#[test]
fn locks_alone_bring_on_a_periodic_snapshot() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        server.ok("SAVE");
        let token = server.client().take("job alice");
        assert!(server.info_int("rdb_changes_since_last_save") > 0);
        server.ok(["CONFIG", "SET", "save", "1 1"]);
        server.await_info("rdb_changes_since_last_save", 0);
        server.restart();
        server.client().release("job alice", token);
    });
}

#[test]
fn an_expiry_stays_in_the_past() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor).args(AOF).start();
        let stale = server.client().take_and_lose("job", "alice");
        eventually("the lock is swept", || server.client().lock_count() == 0);
        server.restart();
        server
            .call(format!("LOCK.RENEW job alice {stale}"))
            .error("NOTHELD");
        assert!(server.client().take("job bob") > stale);
    });
}

#[test]
fn a_loaded_lease_still_runs_out() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let token = server.call("LOCK.ACQUIRE job alice TTL 1000").token();
        server.shutdown("SAVE");
        server.restart();
        assert!(server.client().take("job bob WAIT 600000") > token);
    });
}

#[test]
fn a_snapshot_alone_carries_the_locks_to_a_newer_server() {
    each_flavor(|flavor| {
        let old = Server::start(Flavor::Redis70);
        let scene = Scene::set(&old);
        old.ok("SAVE");
        let mut new = Server::builder(flavor).stopped();
        fs::copy(old.dir().join("dump.rdb"), new.dir().join("dump.rdb")).unwrap();
        new.restart();
        scene.assert_visible(&new);
    });
}

#[test]
fn a_truncated_snapshot_is_refused_without_a_crash() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        Scene::set(&server);
        server.shutdown("SAVE");
        let path = server.dir().join("dump.rdb");
        let snapshot = fs::read(&path).unwrap();
        for twelfths in 2..12 {
            fs::write(&path, &snapshot[..snapshot.len() * twelfths / 12]).unwrap();
            let earlier = server.log().len();
            server.launch();
            // Not its exit: after some cuts, the server's own RDB checker goes on to loop for ever.
            eventually("the server gives up", || {
                server.log()[earlier..].contains("Unrecoverable error")
                    || server
                        .exit_status()
                        .is_some_and(|status| status.code() == Some(1))
            });
        }
    });
}

#[test]
fn a_snapshot_with_a_lock_in_a_missing_database_is_refused_with_the_cause() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let scene = Scene::set(&server);
        server.shutdown("SAVE");
        let setup = server.setup.clone();
        server.setup = setup.clone().args("--databases 5");
        server.try_restart().expect_err("it has started");
        let (log, cause) = (
            server.log(),
            "a lock in database 5, and this server has 5 databases",
        );
        assert!(log.contains(cause), "{log}");

        server.setup = setup.args("--databases 6");
        server.restart();
        scene.assert_usable(&server);
    });
}
