//! `fencepost policy`, offline and against a real cluster.

use std::process::Command;

use fencepost_tests::{Deployment, Flavor, Server, each_flavor, repo_root, target_dir};
use serde_json::Value;

const RULES: &str = "rules.wasm --config examples/rules.json";

/// Runs in `policies/`, with built modules named by their file. Returns all that it printed.
#[track_caller]
fn policy(url: &str, line: &str, code: i32) -> String {
    let arg = |word: &str| match word.ends_with(".wasm") {
        true => target_dir().join("policies").join(word),
        false => word.into(),
    };
    let output = Command::new(env!("CARGO_BIN_EXE_fencepost"))
        .env_clear()
        .current_dir(repo_root().join("policies"))
        .args(["--url", url, "policy"])
        .args(line.split(' ').map(arg))
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{text}");
    text
}

#[track_caller]
fn assert_offline(line: &str, code: i32, expected: &str) {
    let text = policy("", line, code);
    assert!(text.contains(expected), "expected {expected:?} in {text}");
}

fn cluster(flavor: Flavor) -> Deployment {
    Deployment::cluster(false, |_| Server::builder(flavor))
}

fn active(cluster: &Deployment) -> Vec<String> {
    let id = |node: &Server| node.info("fencepost_policy").unwrap();
    cluster.nodes.iter().map(|node| id(node)).collect()
}

#[test]
fn check_and_test_need_no_server() {
    assert_offline(&format!("check {RULES}"), 0, "on_queue on_nest");
    assert_offline("check rules.wasm --config examples/short.wat", 1, "line 1");
    assert_offline("check examples/rules.json", 1, "not WebAssembly");
    assert_offline("check rules.wasm --config /dev/null", 1, "is empty");
    assert_offline("check nowhere", 1, "cannot read nowhere");
    assert_offline("test priority.wasm QUEUE a me PRIORITY -1", 0, "060000");

    let line = format!("test {RULES} --json ACQUIRE order:1 me TTL 20000");
    let report: Value = serde_json::from_str(&policy("", &line, 0)).unwrap();
    let case = &report["cases"][0];
    assert_eq!(case["decision"], "grant ttl_ms=10000 hold_max_ms=60000");
    assert!(case["fuel"].as_u64().unwrap() > 0);
}

#[test]
fn a_file_of_cases_checks_its_decisions() {
    let cases = "--cases examples/rules.cases";
    assert_offline(&format!("test {RULES} {cases}"), 0, "QUEUEFULL");
    assert_offline(
        &format!("test {RULES} --interpreted {cases}"),
        0,
        "QUEUEFULL",
    );
    assert_offline(&format!("test rules.wasm {cases}"), 1, "expected QUEUEFULL");
    assert_offline("test rules.wasm --cases examples/rules.json", 1, "line 1");
}

#[test]
fn load_and_status_work_on_a_hardened_server() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor).hardened().start();
        policy(&server.url(), &format!("load {RULES}"), 0);
        let report: Value =
            serde_json::from_str(&policy(&server.url(), "status --json", 0)).unwrap();
        assert_eq!(report["nodes"][0]["active"]["backend"], "interpreter");
        assert!(policy(&server.url(), "status", 0).contains("interpreted"));
    });
}

#[test]
fn status_fails_while_a_stored_policy_is_not_in_force() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor)
            .args("--rdbchecksum no --rdbcompression no")
            .start();
        policy(&server.url(), &format!("load {RULES}"), 0);
        server.shutdown("SAVE");
        let path = server.dir().join("dump.rdb");
        let mut snapshot = std::fs::read(&path).unwrap();
        let field = snapshot.windows(8).rposition(|it| it == b"\"prefix\"");
        snapshot[field.unwrap() + 1] = b'x';
        std::fs::write(path, snapshot).unwrap();
        server.restart();

        let text = policy(&server.url(), "status", 1);
        assert!(
            text.contains("not in force") && text.contains("xrefix"),
            "{text}"
        );
        server.ok(["LOCK.POLICY", "CONFIG", r#"{"rules": []}"#]);
        policy(&server.url(), "status", 0);
    });
}

#[test]
fn every_primary_changes_together_and_a_stray_one_is_shown() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor);
        let url = cluster.nodes[0].url();
        policy(&url, "load priority.wasm", 0);
        let first = active(&cluster);
        assert!(first.iter().all(|id| *id == first[0] && id != "none"));
        policy(&url, &format!("load {RULES} --shadow"), 0);
        assert_eq!(active(&cluster), first);
        policy(&url, "promote", 0);
        assert!(!active(&cluster).contains(&first[0]));
        policy(&url, "rollback", 0);
        assert_eq!(active(&cluster), first);
        policy(&url, "status", 0);

        cluster.nodes[1].ok("LOCK.POLICY UNLOAD");
        let status = policy(&url, "status", 1);
        let strays: Vec<_> = status.lines().filter(|it| it.contains("DIFFERS")).collect();
        let port = cluster.nodes[1].feed.port().to_string();
        assert!(strays.len() == 1 && strays[0].contains(&port), "{status}");
        policy(&url, "unload", 0);
        assert_eq!(active(&cluster), ["none"; 3]);
    });
}

#[test]
fn a_failure_part_way_is_undone() {
    let cluster = cluster(Flavor::Redis88);
    let url = cluster.nodes[0].url();
    let state = || {
        let status: Value = serde_json::from_str(&policy(&url, "status --json", 0)).unwrap();
        ["active", "shadow"].map(|slot| status["nodes"][0][slot]["id"].clone())
    };
    for line in [
        "load priority.wasm",
        "load readers.wasm",
        "load examples/short.wat --shadow",
        "promote",
        "rollback",
    ] {
        let (before, mut undone) = (state(), 0);
        for node in &cluster.nodes {
            node.ok("CONFIG SET min-replicas-to-write 1");
            let text = policy(&url, line, 1);
            assert!(text.contains("failed, unchanged"), "{text}");
            undone += text.matches("undone").count();
            node.ok("CONFIG SET min-replicas-to-write 0");
            assert_eq!(state(), before, "{line}");
        }
        assert_eq!(undone, 3, "{line}: none, one and then two nodes came first");
        policy(&url, line, 0);
    }
}

#[test]
fn nothing_changes_while_a_primary_is_down() {
    let mut cluster = cluster(Flavor::Redis88);
    let url = cluster.nodes[0].url();
    cluster.nodes[2].kill();
    assert!(policy(&url, "load priority.wasm", 1).contains("nothing was changed"));
    assert_eq!(cluster.nodes[0].info("fencepost_policy").unwrap(), "none");
    assert_eq!(policy(&url, "status", 1).lines().count(), 4);
}
