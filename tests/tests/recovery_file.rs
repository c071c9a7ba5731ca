//! The recovery file is one server's, is where the next start will look, and is on disk in time.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use fencepost_core::recovery::Ledger;
use fencepost_tests::{
    Client, Disk, DiskState, Holds, LONG, Server, each_flavor, eventually, target_dir, wait_for,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

fn in_dir_of(other: &Server) -> Server {
    let setup = Server::builder(other.flavor()).arg("--dir");
    setup.arg(other.dir()).stopped()
}

fn findings(server: &Server) -> String {
    format!("{:?}", server.ok("LOCK.DOCTOR"))
}

#[test]
fn a_second_server_cannot_take_the_first_ones_file() {
    each_flavor(|flavor| {
        let on_socket = |dir: &Path, name: &str| {
            let setup = Server::builder(flavor).args("--port 0 --unixsocket");
            setup.arg(dir.join(name)).arg("--dir").arg(dir).stopped()
        };
        let dir = tempfile::tempdir().unwrap();
        let (mut first, mut second) = (on_socket(dir.path(), "1"), on_socket(dir.path(), "2"));
        first.launch();
        eventually("it starts", || {
            first.log().to_lowercase().contains("ready to accept")
        });
        second.try_restart().expect_err("it has started");
        let log = second.log();
        assert!(
            log.contains("fencepost-0.recovery") && log.contains("another server"),
            "{log}"
        );
        assert_eq!(first.exit_status(), None);
    });
}

#[test]
fn servers_on_different_ports_share_a_dir() {
    each_flavor(|flavor| {
        let mut first = Server::start(flavor);
        let holds = Holds::take(&first, "");
        let mut second = in_dir_of(&first);
        second.restart();
        Holds::take(&second, "").release(&second);
        first.restart();
        holds.assert_exclude(&first);
    });
}

#[test]
fn a_child_that_outlives_a_killed_server_does_not_keep_the_next_from_starting() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let holds = Holds::take(&server, "");
        server.ok("SET data 1");
        server.ok("CONFIG SET rdb-key-save-delay 20000000");
        server.ok("BGSAVE");
        let child = wait_for("the child has closed its ports and is saving", || {
            let mut names = fs::read_dir(server.dir())
                .unwrap()
                .map(|it| it.unwrap().file_name());
            names.find_map(|name| {
                name.to_str()?
                    .strip_prefix("temp-")?
                    .strip_suffix(".rdb")?
                    .parse()
                    .ok()
            })
        });
        let restarted = server.try_restart();
        kill(Pid::from_raw(child), Signal::SIGKILL).unwrap();
        restarted.unwrap();
        holds.assert_exclude(&server);
    });
}

#[test]
fn the_file_follows_dir_and_is_found_from_any_dir_that_the_server_has_had() {
    each_flavor(|flavor| {
        for (moves, restart_in) in [
            (&[1][..], 1),
            (&[1], 0),
            (&[1, 2], 1),
            (&[1, 2], 0),
            (&[1, 0], 0),
        ] {
            let dirs = [(); 3].map(|()| tempfile::tempdir().unwrap());
            let dir = |index: usize| dirs[index].path().to_str().unwrap();
            let setup = Server::builder(flavor).args("--enable-protected-configs yes --dir");
            let mut server = setup.clone().arg(dir(0)).start();
            let mut holds = Vec::new();
            for &next in moves {
                holds.push(Holds::take(&server, &format!("{next}:")));
                server.ok(["CONFIG", "SET", "dir", dir(next)]);
            }
            // Without this, the crash comes straight after the reply.
            holds.extend((restart_in == 0).then(|| Holds::take(&server, "last:")));
            server.setup = setup.arg(dir(restart_in));
            for _ in 0..2 {
                server.restart();
                holds.iter().for_each(|holds| holds.assert_exclude(&server));
                let status = server.ok("LOCK.RECOVERY STATUS");
                assert_eq!(
                    *status.field("held_back_percent"),
                    1,
                    "{moves:?} {restart_in}"
                );
            }
        }
    });
}

#[test]
fn the_file_follows_the_port_and_is_found_from_either() {
    each_flavor(|flavor| {
        for restarts_on_new_port in [true, false] {
            let mut old = Server::start(flavor);
            let mut new = in_dir_of(&old);
            let holds = Holds::take(&old, "");
            old.ok(format!("CONFIG SET port {}", new.port()));
            let later = Holds::take(&new, "later:");
            old.kill();
            let server = if restarts_on_new_port {
                &mut new
            } else {
                &mut old
            };
            server.restart();
            holds.assert_exclude(server);
            later.assert_exclude(server);
        }
    });
}

#[test]
fn restarts_may_go_back_and_forth_between_the_ports_that_a_server_has_had() {
    each_flavor(|flavor| {
        let first = Server::start(flavor);
        let second = in_dir_of(&first);
        first.ok(format!("CONFIG SET port {}", second.port()));
        let (mut servers, mut holds) = ([first, second], Vec::new());
        for round in 0..4 {
            servers.iter_mut().for_each(Server::kill);
            let server = &mut servers[round % 2];
            server.restart();
            holds
                .iter()
                .for_each(|holds: &Holds| holds.assert_exclude(server));
            holds.push(Holds::take(server, &format!("{round}:")));
            let size = fs::metadata(servers[0].recovery_file()).unwrap().len();
            assert_eq!(
                size,
                Ledger::BYTES as u64,
                "a restart here would need space"
            );
        }
    });
}

#[test]
fn a_server_that_moves_onto_a_crashed_ones_file_keeps_its_leases_for_it() {
    each_flavor(|flavor| {
        let mut crashed = Server::start(flavor);
        let holds = Holds::take(&crashed, "");
        crashed.kill();
        let mut mover = in_dir_of(&crashed);
        mover.restart();
        mover.ok(format!("CONFIG SET port {}", crashed.port()));
        Holds::take(&crashed, "").release(&crashed);
        mover.kill();
        crashed.restart();
        holds.assert_exclude(&crashed);
    });
}

#[test]
fn a_server_that_moves_onto_a_damaged_file_keeps_its_doubt_for_a_restart_there() {
    each_flavor(|flavor| {
        let mut crashed = Server::start(flavor);
        let holds = Holds::take(&crashed, "");
        crashed.kill();
        fs::write(crashed.recovery_file(), "damaged").unwrap();
        let mut mover = in_dir_of(&crashed);
        mover.restart();
        mover.ok(format!("CONFIG SET port {}", crashed.port()));
        mover.kill();
        crashed.restart();
        holds.assert_exclude(&crashed);
    });
}

#[test]
fn a_move_that_is_undone_leaves_nothing_held_back() {
    each_flavor(|flavor| {
        for state in [DiskState::Working, DiskState::OutOfSpace] {
            let (other, setup) = (tempfile::tempdir().unwrap(), Server::builder(flavor));
            let (disk, setup) = Disk::under(setup.args("--enable-protected-configs yes"));
            let mut server = setup.start();
            let holds = Holds::take(&server, "");
            disk.set(state);
            server.ok(["CONFIG", "SET", "dir", other.path().to_str().unwrap()]);
            disk.set(DiskState::Working);
            for dir in [server.dir(), other.path(), server.dir()] {
                server.ok(["CONFIG", "SET", "dir", dir.to_str().unwrap()]);
            }
            holds.release(&server);
            server.shutdown("SAVE");
            server.restart();
            assert_eq!(*server.ok("LOCK.RECOVERY STATUS").field("active"), 0);
        }
    });
}

#[test]
fn a_move_back_from_a_dir_that_is_gone_leaves_nothing_held_back() {
    each_flavor(|flavor| {
        for is_noticed in [false, true] {
            let (other, setup) = (tempfile::tempdir().unwrap(), Server::builder(flavor));
            let mut server = setup.args("--enable-protected-configs yes").start();
            let holds = Holds::take(&server, "");
            server.ok(["CONFIG", "SET", "dir", other.path().to_str().unwrap()]);
            other.close().unwrap();
            if is_noticed {
                eventually("it notices", || {
                    findings(&server).contains("cannot be kept")
                });
            }
            server.ok(["CONFIG", "SET", "dir", server.dir().to_str().unwrap()]);
            server.shutdown("SAVE");
            server.restart();
            assert_eq!(*server.ok("LOCK.RECOVERY STATUS").field("active"), 0);
            holds.assert_carry_on(&server);
        }
    });
}

#[test]
fn a_restart_in_a_dir_that_the_file_did_not_fit_into_frees_nothing() {
    each_flavor(|flavor| {
        let (full, setup) = (tempfile::tempdir().unwrap(), Server::builder(flavor));
        let (disk, setup) = Disk::under(setup.args("--enable-protected-configs yes"));
        let mut server = setup.start();
        let holds = Holds::take(&server, "");
        disk.set(DiskState::OutOfSpace);
        server.ok(["CONFIG", "SET", "dir", full.path().to_str().unwrap()]);
        assert!(findings(&server).contains("No space"));
        server.kill();
        disk.set(DiskState::Working);
        server.setup = server.setup.clone().arg("--dir").arg(full.path());
        server.restart();
        holds.assert_exclude(&server);
    });
}

#[test]
fn a_disk_that_hangs_does_not_hang_a_shutdown() {
    each_flavor(|flavor| {
        let (disk, setup) = Disk::under(Server::builder(flavor));
        let mut server = setup.start();
        let holds = Holds::take(&server, "");
        disk.set(DiskState::Stalled);
        server.shutdown("NOSAVE");
        disk.set(DiskState::Working);
        server.restart();
        holds.assert_exclude(&server);
    });
}

#[test]
fn a_move_onto_another_servers_file_leaves_it_alone_and_stops_grants_until_it_is_undone() {
    each_flavor(|flavor| {
        let mut other = Server::start(flavor);
        let holds = Holds::take(&other, "");
        let setup = Server::builder(flavor).args("--enable-protected-configs yes");
        let server = setup.args("--fencepost.sync-timeout 50").start();
        let name = server.recovery_file();
        fs::hard_link(
            other.recovery_file(),
            other.dir().join(name.file_name().unwrap()),
        )
        .unwrap();

        server.ok(["CONFIG", "SET", "dir", other.dir().to_str().unwrap()]);
        let refusal = server.call("LOCK.ACQUIRE job alice").error("UNCONFIRMED");
        assert!(refusal.contains("another server"), "{refusal}");
        assert!(findings(&server).contains("another server"));
        server.ok([
            "CONFIG",
            "SET",
            "dir",
            server.dir().to_str().unwrap(),
            "fencepost.sync-timeout",
            "60000",
        ]);
        server.ok("LOCK.ACQUIRE job bob WAIT 60000").token();
        other.restart();
        holds.assert_exclude(&other);
    });
}

#[test]
fn a_restart_makes_no_file_and_takes_no_space() {
    each_flavor(|flavor| {
        let dir = tempfile::tempdir().unwrap();
        let allow = |mode| fs::set_permissions(dir.path(), Permissions::from_mode(mode)).unwrap();
        allow(0o777);
        // Hardened, since permissions do not hold root back.
        let mut server = Server::builder(flavor)
            .hardened()
            .arg("--dir")
            .arg(dir.path())
            .start();
        let holds = Holds::take(&server, "");
        let file = dir.path().join(server.recovery_file().file_name().unwrap());
        let extent = || fs::metadata(&file).map(|it| (it.ino(), it.len())).unwrap();
        let before = extent();
        allow(0o555);
        for prefix in ["first:", "second:"] {
            server.restart();
            holds.assert_exclude(&server);
            Holds::take(&server, prefix);
        }
        assert_eq!(extent(), before);
        allow(0o777);
    });
}

#[test]
fn a_lost_leases_shortest_hold_and_expiry_delay_still_hold() {
    each_flavor(|flavor| {
        let rules = r#"{"rules": [{"prefix": "job", "hold_min_ms": 600000},
                                  {"prefix": "cool", "expiry_delay_ms": 600000}]}"#;
        let policy = fs::read(target_dir().join("policies/rules.wasm")).unwrap();
        let mut server = Server::start(flavor);
        server.ok([
            &b"LOCK.POLICY"[..],
            b"LOAD",
            b"CONFIG",
            rules.as_bytes(),
            &policy,
        ]);
        let requests = [
            "job alice",
            "cool alice",
            "cool:2 alice SHARED",
            "cool:2 bob SHARED",
        ];
        for request in requests {
            server
                .call(format!("LOCK.ACQUIRE {request} TTL 5000"))
                .token();
        }
        server.restart();
        for name in ["job", "cool", "cool:2"] {
            let left = server.ok(["LOCK.INFO", name]).field("recovery_ms").int();
            assert!(left > 500_000, "{name} opens in {left} ms");
        }
    });
}

#[test]
fn a_file_that_something_else_harms_is_written_afresh() {
    let harms: [fn(&Path); 4] = [
        |file| drop(File::create(file).unwrap()),
        |file| fs::write(file, vec![0; fs::metadata(file).unwrap().len() as usize]).unwrap(),
        |file| fs::remove_file(file).unwrap(),
        |file| fs::rename(file, file.with_extension("old")).unwrap(),
    ];
    each_flavor(|flavor| {
        for harm in harms {
            let mut server = Server::start(flavor);
            // Each of these replaces the handlers of signals.
            server.ok("CONFIG SET crash-log-enabled no");
            server.ok("CONFIG SET crash-log-enabled yes");
            let before = Holds::take(&server, "before:");
            harm(&server.recovery_file());
            let after = Holds::take(&server, "after:");
            eventually("it is mended", || server.log().contains("afresh"));
            server.restart();
            before.assert_exclude(&server);
            after.assert_exclude(&server);
        }
    });
}

#[test]
fn another_bus_error_still_reaches_the_servers_crash_report() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor)
            .args("--crash-memcheck-enabled no")
            .start();
        server.signal(Signal::SIGBUS);
        wait_for("it ends", || server.exit_status());
        assert!(server.log().contains("BUG REPORT START"));
        fs::remove_file(server.dir().join("server.log")).unwrap();
    });
}

fn await_blocked(server: &Server, clients: usize) {
    server.await_info("blocked_clients", clients);
}

#[test]
fn only_a_lease_longer_than_the_file_covers_waits_for_the_disk() {
    each_flavor(|flavor| {
        let setup = Server::builder(flavor).args("--fencepost.sync-timeout 600000");
        let (disk, setup) = Disk::under(setup);
        let server = setup.start();
        let [mut short, mut long, mut renewer, mut heir] = [(); 4].map(|()| server.client());
        disk.set(DiskState::Stalled);

        long.send(format!("LOCK.ACQUIRE long alice TTL {LONG}"));
        let renewed = short.call("LOCK.ACQUIRE renewed bob").token();
        renewer.send(format!("LOCK.RENEW renewed bob {renewed} TTL {LONG}"));
        let handed_on = short.call("LOCK.ACQUIRE handed-on bob").token();
        heir.send(format!(
            "LOCK.ACQUIRE handed-on carol TTL {LONG} WAIT {LONG}"
        ));
        await_blocked(&server, 3);
        short.release("handed-on bob", handed_on);
        short.call("LOCK.ACQUIRE short bob TTL 30000").token();
        assert!(![&long, &renewer, &heir].into_iter().any(Client::has_reply));

        disk.set(DiskState::Working);
        assert!(long.read().token() < heir.read().token());
        assert_eq!(renewer.read(), LONG);
        disk.set(DiskState::Stalled);
        short.take("covered-now bob");
    });
}

#[test]
fn a_grant_that_the_disk_does_not_cover_in_time_is_withdrawn() {
    each_flavor(|flavor| {
        for (state, in_multi) in [
            (DiskState::Stalled, false),
            (DiskState::Stalled, true),
            (DiskState::Failing, false),
        ] {
            let setup = Server::builder(flavor).args("--fencepost.sync-timeout 50");
            let (disk, setup) = Disk::under(setup);
            let server = setup.start();
            disk.set(state);
            let acquire = format!("LOCK.ACQUIRE job alice TTL {LONG}");
            let reply = match in_multi {
                true => server.client().pipeline(["MULTI", &acquire, "EXEC"])[2].items()[0].clone(),
                false => server.call(&acquire),
            };
            assert!(reply.error("UNCONFIRMED").contains("recovery file"));
            server.await_info("fencepost_locks", 0);

            server.ok("CONFIG SET fencepost.recovery no");
            server.client().take("unprotected alice");
            server.ok("CONFIG SET fencepost.recovery yes fencepost.sync-timeout 60000");
            disk.set(DiskState::Working);
            server.client().take("job bob");
        }
    });
}
