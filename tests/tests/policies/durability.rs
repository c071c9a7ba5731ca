//! Policies through restarts, replication and failover.

use fencepost_tests::{Flavor, wait_for};

use crate::*;

/// Fills the three slots. The active policy gives 60 s, the shadow 70 s and the previous 50 s.
fn fill_slots(server: &Server) -> [String; 3] {
    server.ok(load("", granting(50_000)));
    server.ok(stock(r#"{"prefix": "", "ttl_default_ms": 60000}"#));
    server.ok(load("SHADOW ONFAULT BUILTIN", granting(70_000)));
    slots(server)
}

/// The grant comes first: the policy must be active before anything else has waited for it.
#[track_caller]
fn assert_restored(server: &Server, ids: &[String; 3]) {
    assert_eq!(default_ttl(server), 60_000);
    assert_eq!(&slots(server), ids);
    let shadow = server.ok("LOCK.POLICY DUMP SHADOW");
    assert_eq!(shadow.field("on_fault").text(), "builtin");
    server.ok("LOCK.POLICY ROLLBACK");
    assert_eq!(default_ttl(server), 50_000);
}

#[test]
fn every_slot_survives_a_snapshot() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let ids = fill_slots(&server);
        server.ok("DEBUG RELOAD");
        server.ok("FLUSHALL");
        server.shutdown("SAVE");
        server.restart();
        assert_restored(&server, &ids);
    });
}

#[test]
fn every_slot_survives_the_aof_with_and_without_a_rewrite() {
    each_flavor(|flavor| {
        for (preamble, rewrite) in [("yes", false), ("yes", true), ("no", true)] {
            let args = format!("--appendonly yes --aof-use-rdb-preamble {preamble}");
            let mut server = Server::builder(flavor).args(&args).start();
            let ids = fill_slots(&server);
            if rewrite {
                server.rewrite_aof();
            }
            server.shutdown("NOSAVE");
            server.restart();
            assert_restored(&server, &ids);
        }
    });
}

#[test]
fn an_unload_survives_too() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor).args("--appendonly yes").start();
        let id = server.ok(load("", granting(50_000))).text();
        server.rewrite_aof();
        server.ok("LOCK.POLICY UNLOAD");
        server.shutdown("NOSAVE");
        server.restart();
        assert_eq!(default_ttl(&server), 30_000);
        assert_eq!(slots(&server), ["-", "-", &id]);
    });
}

/// Returns at the first answer to a renewal, which must wait for the policies.
fn promote(replica: &Server) {
    replica.ok("REPLICAOF NO ONE");
    eventually("it has compiled its policies", || {
        !replica
            .call("LOCK.RENEW unheld nobody 1")
            .is_error("TRYAGAIN")
    });
}

#[test]
fn a_promoted_replica_has_every_slot_from_the_stream_or_a_sync() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        let streamed = primary.replica();
        let ids = fill_slots(&primary);
        streamed.catch_up(&primary);
        promote(&streamed);
        assert_restored(&streamed, &ids);

        let synced = primary.replica();
        promote(&synced);
        assert_restored(&synced, &ids);
    });
}

#[test]
fn a_replica_runs_no_hook_and_takes_no_change() {
    each_flavor(|flavor| {
        let (primary, replica) = (Server::start(flavor), Server::start(flavor));
        replica.ok(load("", granting(1)));
        replica.follow(&primary);
        eventually("its own policy is gone", || slots(&replica) == ["-"; 3]);

        let hooks = [("on_acquire", "i64.const 60000"), ("on_end", "i64.const 0")];
        let id = primary.ok(load("", wat(&hooks))).text();
        eventually("the replica has the policy", || slots(&replica)[0] == id);
        let token = primary.client().take("a me");
        primary.client().release("a me", token);
        replica.catch_up(&primary);
        assert_eq!(counter(&primary, "active", "calls"), 2);
        assert_eq!(counter(&replica, "active", "calls"), 0);
        replica.call(load("", granting(1))).error("READONLY");
        replica.call("LOCK.POLICY UNLOAD").error("READONLY");
    });
}

#[test]
fn a_grants_terms_survive_a_failover_without_their_policy() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        let replica = primary.replica();
        primary.ok(stock(
            r#"{"prefix": "", "hold_max_ms": 700000, "hold_min_ms": 600000}"#,
        ));
        let token = primary.client().take("job a");
        primary.ok("LOCK.POLICY UNLOAD");
        replica.catch_up(&primary);
        promote(&replica);

        let mut client = replica.client();
        let left = client.call(format!("LOCK.RENEW job a {token} TTL 9000000"));
        assert!((600_000..=705_000).contains(&left.int()), "{left:?}");
        client.release("job a", token);
        client.assert_refused("job b");
    });
}

#[test]
fn snapshots_taken_during_a_compile_are_whole() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        server.ok(load("", granting(50_000)));
        let mut loader = server.client();
        loader.send(stock(r#"{"prefix": "", "ttl_default_ms": 60000}"#));
        wait_for("the load ends", || {
            server.ok("BGSAVE");
            server.await_info("rdb_bgsave_in_progress", 0);
            assert_eq!(server.info("rdb_last_bgsave_status").unwrap(), "ok");
            loader.has_reply().then_some(())
        });
        assert_eq!(loader.read().text(), slots(&server)[0]);
        server.shutdown("NOSAVE");
        server.restart();
        assert!([50_000, 60_000].contains(&default_ttl(&server)));
    });
}

#[test]
fn a_compile_may_be_overtaken_by_a_disconnect_a_pause_a_demotion_or_a_shutdown() {
    each_flavor(|flavor| {
        let (mut server, other) = (Server::start(flavor), Server::start(flavor));
        let replica = server.replica();
        // Each module differs, so that each is compiled.
        let begin = |server: &Server, nth: u8| {
            let mut command = stock(r#"{"prefix": "", "ttl_default_ms": 60000}"#);
            command.last_mut().unwrap().extend([0, 2, 1, b'a' + nth]);
            let mut loader = server.client();
            let id = loader.ok("CLIENT ID").int();
            loader.send(command);
            eventually("the load arrives", || {
                let list = server.ok(format!("CLIENT LIST ID {id}")).text();
                list.contains("cmd=lock.policy")
            });
            loader
        };

        drop(begin(&server, 0));
        let mut loader = begin(&server, 1);
        server.ok("CLIENT PAUSE 1500 WRITE");
        let id = loader.read().text();
        eventually("the replica has the policy", || slots(&replica)[0] == id);

        let mut loader = begin(&server, 2);
        server.follow(&other);
        loader.try_read().ok();
        eventually("it has its primary's policy", || slots(&server) == ["-"; 3]);
        server.ok("REPLICAOF NO ONE");
        assert_eq!(default_ttl(&server), 30_000);

        let _loader = begin(&server, 3);
        server.shutdown("NOW");
    });
}

/// A server whose stored policy for `slot` has an unknown hook. Its other slots load.
fn with_unloadable(flavor: Flavor, slot: &str) -> Server {
    let mut server = Server::builder(flavor)
        .args("--rdbchecksum no --rdbcompression no")
        .start();
    for (each, options) in [("previous", ""), ("active", ""), ("shadow", "SHADOW")] {
        let ttl = if each == "previous" { 50_000 } else { 60_000 };
        let (body, extra) = (format!("i64.const {ttl}"), format!("_n_{each}"));
        let hooks = [("on_acquire", &*body), (&extra, "i64.const 0")];
        server.ok(load(options, wat(&hooks)));
    }
    server.shutdown("SAVE");
    let path = server.dir().join("dump.rdb");
    let mut snapshot = std::fs::read(&path).unwrap();
    let export = format!("_n_{slot}").into_bytes();
    let start = snapshot.windows(export.len()).position(|it| it == export);
    snapshot[start.unwrap()] = b'o';
    std::fs::write(path, snapshot).unwrap();
    server.restart();
    server
}

fn doubts_its_policy(server: &Server) -> bool {
    format!("{:?}", server.ok("LOCK.DOCTOR")).contains("unknown hook on_")
}

#[test]
fn a_stored_policy_that_no_longer_loads_is_reported_and_kept_until_replaced() {
    each_flavor(|flavor| {
        let mut server = with_unloadable(flavor, "active");
        assert_eq!(default_ttl(&server), 30_000);
        assert!(server.log().contains("unknown hook on_active"));
        let stored = server.ok("LOCK.POLICY DUMP");
        assert!(stored.field("module").text().contains("on_active"));

        // Through a sync, a change to another slot, and a save.
        let replica = server.replica();
        eventually("the replica has it", || doubts_its_policy(&replica));
        server.ok("LOCK.POLICY UNLOAD SHADOW");
        eventually("the replica follows", || slots(&replica)[1] == "-");
        assert_eq!(replica.ok("LOCK.POLICY DUMP"), stored);
        drop(replica);
        server.shutdown("SAVE NOW");
        server.restart();
        assert_eq!(server.ok("LOCK.POLICY DUMP"), stored);
        assert!(doubts_its_policy(&server));
        let info = server.ok("LOCK.POLICY INFO");
        let why = info.field("active").field("load_error").text();
        assert!(why.contains("unknown hook on_active"), "{why}");

        server.ok("LOCK.POLICY ROLLBACK");
        assert_eq!(default_ttl(&server), 50_000);
        assert!(!doubts_its_policy(&server));
        assert_eq!(server.ok("LOCK.POLICY DUMP PREVIOUS"), stored);
        server.ok(load("", granting(70_000)));
        server.ok("LOCK.POLICY ROLLBACK");
    });
}

#[test]
fn a_policy_that_no_longer_loads_can_be_unloaded_but_not_made_active() {
    each_flavor(|flavor| {
        for (slot, activate, remove) in [
            ("active", "TEST ACQUIRE a me", "UNLOAD"),
            ("shadow", "PROMOTE", "UNLOAD SHADOW"),
            ("previous", "ROLLBACK", "UNLOAD"),
        ] {
            let server = with_unloadable(flavor, slot);
            let before = slots(&server);
            let refusal = server.call(format!("LOCK.POLICY {activate}"));
            assert_error(refusal, "ERR", &format!("unknown hook on_{slot}"));
            assert_eq!(slots(&server), before);
            server.ok(format!("LOCK.POLICY {remove}"));
            let info = server.ok("LOCK.POLICY INFO");
            assert!(!format!("{:?}", info.field(slot)).contains("load_error"));
            assert!(!doubts_its_policy(&server));
        }
    });
}
