//! After a panic the module grants nothing, Redis lives on, and nothing is freed early.
//!
//! The module under test has no way to be told to panic. So a test takes away one of the server's
//! functions, by zeroing the module's pointer to it, and the module panics at its next use.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use fencepost_tests::{Deployment, Holds, Server, each_flavor, eventually, module_path};
use object::{Object, ObjectSymbol};

/// Runs `work` while the module lacks one function of the module API.
fn without<T>(server: &Server, function: &str, work: impl FnOnce() -> T) -> T {
    let module = fs::read(module_path()).unwrap();
    let module = object::File::parse(&*module).unwrap();
    let symbol = module.symbol_by_name(&format!("RedisModule_{function}"));
    let maps = fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap();
    let first = maps.lines().find(|line| line.ends_with("libfencepost.so"));
    let base = u64::from_str_radix(first.unwrap().split('-').next().unwrap(), 16).unwrap();
    let address = base + symbol.unwrap().address();

    let memory = format!("/proc/{}/mem", server.pid());
    let memory = File::options().read(true).write(true).open(memory).unwrap();
    let mut pointer = [0; 8];
    memory.read_exact_at(&mut pointer, address).unwrap();
    memory.write_all_at(&[0; 8], address).unwrap();
    let result = work();
    memory.write_all_at(&pointer, address).unwrap();
    result
}

fn await_panic(server: &Server) {
    eventually("it panics", || {
        server.info_int("fencepost_internal_errors") > 0
    });
}

#[track_caller]
fn assert_stopped(server: &Server, function: &str) {
    for request in [
        "LOCK.ACQUIRE free bob",
        "LOCK.MACQUIRE 2 free other bob WAIT 100",
        "LOCK.RENEW one writer 1",
        "LOCK.CHECK one 1",
        "LOCK.RECOVERY END",
    ] {
        assert!(
            server.call(request).error("ERR").contains("LOCK.DOCTOR"),
            "{request}"
        );
    }
    let finding = server.ok("LOCK.DOCTOR").items()[0].text();
    assert!(
        finding.contains(function) && finding.contains(".rs:"),
        "{finding}"
    );
    assert_eq!(server.log().matches("stopped granting").count(), 1);
    assert_eq!(server.ok("INCR data"), 1);
}

#[test]
fn a_panic_in_a_command_or_a_callback_stops_grants_and_loses_no_data() {
    // In the middle of a change, while it is written out, while a client is blocked, and at cron.
    let panics = [
        ("NotifyKeyspaceEvent", "LOCK.MACQUIRE 2 a b carol"),
        ("Replicate", "LOCK.MACQUIRE 2 a b carol"),
        ("StringSet", "LOCK.ACQUIRE a carol MIRROR"),
        ("BlockClient", "LOCK.ACQUIRE one carol WAIT 60000"),
        ("CreateTimer", "PING"),
    ];
    each_flavor(|flavor| {
        for (function, request) in panics {
            let mut server = Server::builder(flavor).args("--appendonly yes").start();
            let holds = Holds::take(&server, "");
            let mut waiter = server.waiter("one bob");
            without(&server, function, || {
                let mut client = server.client();
                let replies = client.pipeline([request, "ECHO next"]);
                assert!(
                    replies[0].is_error("ERR") || request == "PING",
                    "{replies:?}"
                );
                assert_eq!(replies[1], "next");
                await_panic(&server);
            });
            assert!(waiter.read().error("ERR").contains("LOCK.DOCTOR"));
            assert_stopped(&server, function);

            server.ok("BGREWRITEAOF");
            server.await_info("aof_rewrite_in_progress", 0);
            server.shutdown("SAVE");
            server.restart();
            assert_eq!(server.ok("GET data"), "1");
            holds.assert_exclude(&server);
            let reason = server.ok("LOCK.RECOVERY STATUS").field("reason").text();
            assert!(
                reason.contains("internal error") || reason.contains("restarted"),
                "{reason}"
            );
            server.ok("LOCK.RECOVERY END");
            holds.assert_succeeded(&server);
        }
    });
}

#[test]
fn a_name_that_falls_free_after_a_panic_is_handed_to_nobody() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut client = server.client();
        let replies = without(&server, "StringSet", || {
            client.pipeline([
                "LOCK.ACQUIRE job alice TTL 500",
                "LOCK.ACQUIRE job bob QUEUE 600000",
                "LOCK.ACQUIRE other carol MIRROR",
            ])
        });
        replies[2].error("ERR");
        client
            .call(format!("LOCK.RELEASE job alice {}", replies[0].token()))
            .error("ERR");
        eventually("the lease ends", || client.holders("job").is_empty());
        client
            .call("LOCK.ACQUIRE job bob QUEUE 600000")
            .error("ERR");
    });
}

#[test]
fn holders_keep_their_locks_through_a_switch_away_from_a_stopped_primary() {
    each_flavor(|flavor| {
        let pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let primary = &pair.nodes[0];
        let holds = Holds::take(primary, "");
        without(primary, "NotifyKeyspaceEvent", || {
            primary.call("LOCK.ACQUIRE other carol").error("ERR")
        });
        pair.switch_over(0, 1);
        holds.assert_carry_on(&pair.nodes[1]);
    });
}

#[test]
fn a_replica_that_panicked_at_a_grant_holds_its_name_back_after_a_restart_and_a_failover() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let (primary, replica) = (&pair.nodes[0], &pair.nodes[1]);
        let holds = without(replica, "SignalModifiedKey", || Holds::take(primary, ""));
        await_panic(replica);
        pair.nodes[1].shutdown("SAVE");
        pair.rejoin(1, 0);
        pair.settle();
        assert_eq!(pair.nodes[0].info_int("sync_partial_ok"), 1);
        pair.fail_over(0, 1);
        holds.assert_exclude(&pair.nodes[1]);
        let left = pair.nodes[1].ok("LOCK.INFO one").field("recovery_ms").int();
        assert!(left > 500_000, "held back for only {left} ms");
    });
}
