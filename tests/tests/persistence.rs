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

fn rewrite_aof(server: &Server) {
    server.ok("BGREWRITEAOF");
    server.await_info("aof_rewrite_scheduled", 0);
    server.await_info("aof_rewrite_in_progress", 0);
    assert_eq!(server.info("aof_last_bgrewrite_status").unwrap(), "ok");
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
                    rewrite_aof(server);
                    server.restart();
                }
            },
        );
    }
}

#[test]
fn an_expiry_stays_in_the_past() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor).args(AOF).start();
        let stale = server.client().take_and_lose("job", "alice");
        eventually("the key is swept", || server.call("EXISTS job") == 0);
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
fn dump_and_migrate_carry_a_lock_and_raise_the_token_floor() {
    each_flavor(|flavor| {
        let (source, target) = (Server::start(flavor), Server::start(flavor));
        let (mut from, mut to) = (source.client(), target.client());
        let dumped = from.take("dumped alice");
        let migrated = from.take("migrated alice SHARED");

        let payload = from.ok("DUMP dumped");
        to.ok([b"RESTORE".as_slice(), b"dumped", b"0", payload.bytes()]);
        from.ok(format!(
            "MIGRATE 127.0.0.1 {} migrated 0 40000",
            target.port()
        ));
        assert!(from.holders("migrated").is_empty());

        for (name, token) in [("dumped", dumped), ("migrated", migrated)] {
            to.assert_refused(&format!("{name} bob"));
            to.release(&format!("{name} alice"), token);
            assert!(to.take(&format!("{name} bob")) > token);
        }
    });
}
