//! Servers under the rules of Debian's systemd unit.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use fencepost_tests::{Reply, Server, each_flavor, harden, target_dir};

const RULES: &str = r#"{"rules": [{"prefix": "job", "ttl_max_ms": 500000, "order": "priority"},
                                  {"prefix": "old:", "freeze": "retired"}]}"#;

fn hardened(test: impl Fn(Server) + Sync) {
    each_flavor(|flavor| test(Server::builder(flavor).hardened().start()));
}

fn load_stock(server: &Server, rules: &str) {
    let module = std::fs::read(target_dir().join("policies/rules.wasm"));
    let module = module.expect("run `make build` first");
    let words = ["LOCK.POLICY", "LOAD", "CONFIG", rules].map(Vec::from);
    server.ok([&words[..], &[module]].concat());
}

fn active(server: &Server, field: &str) -> Reply {
    (server.ok("LOCK.POLICY INFO").field("active").field(field)).clone()
}

#[test]
fn a_forbidden_call_kills_and_a_restricted_one_fails() {
    let run = |program: &str, args: &[&str]| {
        let dir = tempfile::tempdir().unwrap();
        let mut command = Command::new(program);
        harden(command.args(args).current_dir(&dir), dir.path());
        command
            .env("PATH", "/usr/bin:/bin")
            .output()
            .unwrap()
            .status
    };
    assert!(run("touch", &["file"]).success());
    assert_eq!(run("nice", &["true"]).signal(), Some(libc::SIGSYS));
    assert_eq!(run("chmod", &["g+s", "."]).code(), Some(1));
}

#[test]
fn the_server_is_confined() {
    hardened(|server| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        let field = |name| status.lines().find_map(|it| it.strip_prefix(name)).unwrap();
        assert!(field("Uid:").split_whitespace().all(|id| id != "0"));
        assert_eq!(field("CapEff:").trim(), "0000000000000000");
        assert_eq!(field("NoNewPrivs:").trim(), "1");
        assert_eq!(field("Seccomp:").trim(), "2");
    });
}

#[test]
fn the_stock_policy_is_interpreted_and_says_so() {
    hardened(|server| {
        load_stock(&server, RULES);
        assert_eq!(active(&server, "backend").text(), "interpreter");
        assert!(active(&server, "backend_note").text().contains("times"));
        let granted = server.call("LOCK.ACQUIRE job a TTL 900000");
        assert_eq!(granted.grant().1, 500_000);
        server.call("LOCK.ACQUIRE old:1 a").error("POLICYDENIED");
    });
}

#[test]
fn a_thousand_rules_serve_the_largest_set() {
    hardened(|server| {
        let rules = (0..1000).map(|n| {
            format!(r#"{{"prefix": "tenant:{n}:", "ttl_max_ms": 500000, "order": "priority"}}"#)
        });
        let rules = format!(r#"{{"rules": [{}]}}"#, Vec::from_iter(rules).join(","));
        load_stock(&server, &rules);
        let names = String::from_iter((0..1024).map(|n| format!("tenant:{}:{n} ", n % 1000)));
        let token = server.client().take_set(&format!("1024 {names} a"));
        let mut waiter = server.set_waiter(&format!("1024 {names} b"));
        server.ok(format!("LOCK.MRELEASE 1024 {names} a {token}"));
        assert_eq!(waiter.read().grant().1, 500_000);
        assert_eq!(active(&server, "faults"), 0);
    });
}

#[test]
fn a_policy_that_loops_or_traps_faults_one_request() {
    hardened(|server| {
        for (harm, cause) in [
            ("(loop br 0)", "fuel"),
            ("unreachable", "unreachable"),
            ("(drop (call 1))", "ran out of"),
            ("(drop (i64.load (i32.const -8)))", "out of bounds"),
        ] {
            // Offset 28 of the frame has the priority.
            let module = format!(
                r#"(module (memory (export "memory") 1)
                     (func (export "fencepost_abi_1") (result i32) i32.const 0)
                     (func (export "on_acquire") (result i64)
                       (if (i32.load (i32.const 28)) (then {harm})) i64.const 600000))"#
            );
            server.ok(["LOCK.POLICY", "LOAD", &module]);
            let reply = server.call("LOCK.ACQUIRE job a PRIORITY 1");
            assert!(reply.error("POLICYFAULT").contains(cause), "{reply:?}");
            let (token, ttl, _) = server.call("LOCK.ACQUIRE job a").grant();
            assert_eq!(ttl, 600_000);
            assert_eq!(active(&server, "faults"), 1);
            server.client().release("job a", token);
        }
    });
}

#[test]
fn a_contended_lock_and_its_policy_outlive_a_kill() {
    each_flavor(|flavor| {
        let durable = Server::builder(flavor).args("--appendonly yes --appendfsync always");
        let mut server = durable.hardened().start();
        load_stock(&server, RULES);
        let first = server.client().take("job a");
        let _patient = server.waiter("job b");
        let mut urgent = server.waiter("job c PRIORITY 1000");
        server.client().release("job a", first);
        let token = urgent.read().token();

        server.restart();
        let mut client = server.client();
        assert_eq!(client.holders("job"), ["c"]);
        client.assert_refused("job b");
        assert_eq!(active(&server, "backend").text(), "interpreter");
        let renewed = client.call(format!("LOCK.RENEW job c {token} TTL 900000"));
        assert_eq!(renewed, 500_000);
        client.release("job c", token);
    });
}

#[test]
fn with_nothing_saved_a_kill_gives_the_lock_to_nobody_else() {
    hardened(|mut server| {
        load_stock(&server, RULES);
        server.client().take("job a");
        server.restart();
        server.client().assert_refused("job b");
    });
}

#[test]
fn snapshots_replicas_and_a_clean_stop_work() {
    hardened(|mut server| {
        load_stock(&server, RULES);
        server.client().take("job a");
        let replica = Server::builder(server.flavor()).hardened().start();
        replica.follow(&server);
        server.shutdown("SAVE");
        server.restart();
        replica.ok("REPLICAOF NO ONE");
        for node in [&server, &replica] {
            assert_eq!(node.client().holders("job"), ["a"]);
            assert_eq!(active(node, "backend").text(), "interpreter");
        }
    });
}
