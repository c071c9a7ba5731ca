//! What earlier releases stored opens whole. `tests/data/README.md` says what the files have.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::UNIX_EPOCH;

use fencepost_tests::{Flavor, Reply, Server, WallClock, each_flavor, repo_root};
use serde_json::Value;

const DATA: [&str; 4] = ["snapshot", "log", "rewritten", "rewritten-as-commands"];

fn stored(name: &str) -> PathBuf {
    repo_root().join("tests/data/0.1.0").join(name)
}

fn contents() -> Value {
    serde_json::from_slice(&fs::read(stored("contents.json")).unwrap()).unwrap()
}

/// A server that starts a minute after the files were written, so that their leases still run.
fn start(flavor: Flavor, data: Option<&str>, has_recovery_file: bool) -> (Server, WallClock) {
    let now_s = UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let clock = WallClock::ahead(contents()["written_at_s"].as_i64().unwrap() + 60 - now_s);
    let has_aof = if data.is_some_and(|data| data != "snapshot") {
        "yes"
    } else {
        "no"
    };
    let setup = Server::builder(flavor).arg("--appendonly").arg(has_aof);
    let mut server = clock.drive(setup).stopped();
    if let Some(data) = data {
        let mut copy = Command::new("cp");
        copy.arg("-R").arg(stored(data).join(".")).arg(server.dir());
        assert!(copy.status().unwrap().success());
    }
    if has_recovery_file {
        fs::copy(stored("fencepost.recovery"), server.recovery_file()).unwrap();
    }
    server.restart();
    clock.assert_reached(&server, "");
    (server, clock)
}

/// Each hold's `SELECT`, name, owner and token.
fn holds() -> Vec<(String, String, String, i64)> {
    let holds: Vec<(u8, String, String, i64)> =
        serde_json::from_value(contents()["holds"].take()).unwrap();
    let select = |(db, name, owner, token)| (format!("SELECT {db}"), name, owner, token);
    holds.into_iter().map(select).collect()
}

#[track_caller]
fn assert_no_marker_is_left(server: &Server) {
    let sizes = server.client().pipeline(["DBSIZE", "SELECT 5", "DBSIZE"]);
    assert_eq!([sizes[0].int(), sizes[2].int()], [1, 0]);
}

#[track_caller]
fn assert_all_are_held(server: &Server) {
    let mut client = server.client();
    for (select, name, _, token) in holds() {
        client.ok(select);
        client.ok(format!("LOCK.CHECK {name} {token}"));
    }
}

/// Pushes to a list under each lock's name, and asserts that the AOF brings back lists and locks.
#[track_caller]
fn assert_names_can_have_data(server: &mut Server) {
    let mut client = server.client();
    for (select, name, owner, _) in holds() {
        client.ok(select);
        client.ok(["RPUSH", &name, &owner]);
    }
    server.shutdown("");
    server.restart();
    assert_all_are_held(server);
    let mut client = server.client();
    for (select, name, owner, _) in holds() {
        client.ok(select);
        assert_eq!(client.call(["LPOP", &name]), owner.as_str(), "{name}");
    }
}

#[test]
fn locks_tokens_recovery_and_policies_open_from_every_kind_of_file() {
    each_flavor(|flavor| {
        for (data, has_recovery_file) in DATA
            .into_iter()
            .flat_map(|data| [(data, true), (data, false)])
        {
            println!("{flavor}: {data}, {has_recovery_file}");
            let (server, _clock) = start(flavor, Some(data), has_recovery_file);
            let (mut client, contents) = (server.client(), contents());
            assert_eq!(client.call("GET data"), "kept");
            assert_no_marker_is_left(&server);
            let policies = client.ok("LOCK.POLICY INFO");
            for (slot, id) in contents["policies"].as_object().unwrap() {
                assert_eq!(*policies.field(slot).field("id"), id.as_str().unwrap());
            }
            let (token, ttl, _) = client.call("LOCK.ACQUIRE released bob").grant();
            assert!(token > contents["last_token"].as_i64().unwrap() && ttl == 222_000);
            client.assert_refused("lost bob");
            client.assert_refused("permits eve LIMIT 9");

            for (select, name, owner, token) in holds() {
                client.ok(select);
                client.assert_refused(&format!("{name} eve"));
                let left = client.ok(format!("LOCK.CHECK {name} {token}")).int();
                let hours = if name == "renewed" { 2 } else { 1 };
                assert!(
                    (hours * 3_600_000 - left).abs() < 300_000,
                    "{name} has {left} ms left"
                );
                client.release(&format!("{name} {owner}"), token);
            }
        }
    });
}

#[test]
fn a_recovery_file_holds_back_its_own_leases_and_no_others() {
    each_flavor(|flavor| {
        let (server, _clock) = start(flavor, None, true);
        let mut client = server.client();
        client.assert_refused("lost bob");
        for (select, name, ..) in holds() {
            client.ok(select);
            client.assert_refused(&format!("{name} eve"));
        }
        assert!(client.take("released bob") > contents()["last_token"].as_i64().unwrap());
    });
}

#[test]
fn data_under_a_former_markers_name_survives_the_next_replay() {
    each_flavor(|flavor| {
        for data in &DATA[1..] {
            println!("{flavor}: {data}");
            let (mut server, _clock) = start(flavor, Some(data), true);
            assert_names_can_have_data(&mut server);
        }
    });
}

/// Loads the snapshot, and runs `command` before its markers can be deleted. A replica with an AOF
/// does the same after a full sync from 0.1.0.
fn load_and_at_once(server: &Server, command: &str) {
    fs::copy(stored("snapshot/dump.rdb"), server.dir().join("dump.rdb")).unwrap();
    let replies = server.client().pipeline(["DEBUG RELOAD NOSAVE", command]);
    assert_eq!(
        replies,
        [Reply::Bytes("OK".into()), Reply::Bytes("OK".into())]
    );
}

#[test]
fn a_snapshot_that_still_has_the_markers_keeps_their_locks() {
    each_flavor(|flavor| {
        let (mut server, _clock) = start(flavor, None, false);
        load_and_at_once(&server, "SAVE");
        server.restart();
        assert_no_marker_is_left(&server);
        assert_all_are_held(&server);
    });
}

#[test]
fn an_aof_that_begins_with_the_markers_keeps_their_locks_and_later_data() {
    each_flavor(|flavor| {
        for preamble in ["yes", "no"] {
            let (mut server, _clock) = start(flavor, None, false);
            server.ok(["CONFIG", "SET", "aof-use-rdb-preamble", preamble]);
            load_and_at_once(&server, "CONFIG SET appendonly yes");
            server.await_info("aof_rewrite_in_progress", 0);
            server.setup = server.setup.clone().args("--appendonly yes");
            assert_names_can_have_data(&mut server);
        }
    });
}

#[test]
fn a_dumped_lock_is_refused() {
    each_flavor(|flavor| {
        let (server, _clock) = start(flavor, None, false);
        let (mut client, dump) = (server.client(), fs::read(stored("plain.dump")).unwrap());
        let token = client.take("held bob");
        for name in ["plain", "held"] {
            client
                .call([b"RESTORE", name.as_bytes(), b"0", &dump])
                .error("ERR");
        }
        assert!(server.log().contains("locks are not keys"));
        assert_eq!(client.call("DBSIZE"), 0);
        client.release("held bob", token);
        assert_eq!(client.lock_count(), 0);
    });
}
