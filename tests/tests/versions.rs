//! Servers other than the three that every test uses. `scripts/smoke.sh` runs the ignored tests,
//! each on the server that `FENCEPOST_SERVER` names.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};

use fencepost_tests::{
    Client, Deployment, Flavor, Holds, Port, Server, module_path, repo_root, target_dir, wait_for,
};
use tempfile::TempDir;

/// Any flavor stands for `FENCEPOST_SERVER`.
const NAMED: Flavor = Flavor::Redis70;

/// A server that may be too old for the arguments that `Server` gives. Dropping it kills it.
struct OldServer {
    process: Child,
    port: Port,
    dir: TempDir,
}

impl OldServer {
    fn launch(program: &Path, args: &[&str]) -> Self {
        let (port, dir) = (Port::claim(), TempDir::new().unwrap());
        let process = Command::new(program)
            .args(["--bind", "127.0.0.1", "--port", &port.number().to_string()])
            .args(args)
            .current_dir(&dir)
            .stdout(File::create(dir.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        Self { process, port, dir }
    }

    #[track_caller]
    fn assert_logged(&self, message: &str) {
        let log = fs::read_to_string(self.dir.path().join("log")).unwrap();
        assert!(log.contains(message), "{log}");
    }
}

impl Drop for OldServer {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn version_of(program: &Path) -> String {
    let output = Command::new(program).arg("--version").output();
    let text = String::from_utf8(output.expect("`make setup` installs it").stdout).unwrap();
    let version = text.split(' ').find_map(|word| word.strip_prefix("v="));
    version.unwrap().into()
}

fn assert_refused(program: &Path) {
    let (version, module) = (version_of(program), module_path());
    let module = module.to_str().unwrap();
    let message = format!(
        "this server is Redis {version}, and the module needs Redis 7.0.5 or later, or Valkey"
    );

    let mut server = OldServer::launch(program, &["--loadmodule", module]);
    let status = wait_for("the server exits", || server.process.try_wait().unwrap());
    assert_eq!(status.code(), Some(1));
    server.assert_logged(&message);

    // Redis 6 always allows MODULE LOAD, and has no such setting.
    let allow: &[_] = match version.starts_with("6.") {
        true => &[],
        false => &["--enable-module-command", "yes"],
    };
    let server = OldServer::launch(program, allow);
    let port = server.port.number();
    let mut client = wait_for("the server starts", || Client::try_connect(port).ok());
    client.call(["MODULE", "LOAD", module]).error("ERR");
    server.assert_logged(&message);
    assert!(client.ok("MODULE LIST").items().is_empty());
    // A callback left behind in the unloaded library would run during one of these.
    for command in ["SET x 1", "BLPOP nothing 0.3", "SAVE", "FLUSHALL", "INFO"] {
        client.ok(command);
    }
}

#[test]
fn the_last_unsupported_redis_is_refused() {
    assert_refused(&repo_root().join(".tools/redis-7.0.4/bin/redis-server"));
}

#[test]
#[ignore = "needs FENCEPOST_SERVER"]
fn an_unsupported_server_is_refused() {
    assert_refused(&NAMED.program("server"));
}

mod supported_server {
    use super::*;

    #[test]
    #[ignore = "needs FENCEPOST_SERVER"]
    fn hands_a_lock_to_its_waiter() {
        let server = Server::start(NAMED);
        let mut alice = server.client();
        let token = alice.take("job alice");
        alice.assert_refused("job carol");
        let mut bob = server.waiter("job bob");
        alice.release("job alice", token);
        assert!(bob.read().token() > token);
    }

    #[test]
    #[ignore = "needs FENCEPOST_SERVER"]
    fn serves_a_waiter_when_a_lease_expires() {
        let server = Server::start(NAMED);
        // Sent together, so that the first cannot expire before the second waits.
        let replies = server.client().pipeline([
            "LOCK.ACQUIRE brief alice TTL 200",
            "LOCK.ACQUIRE brief bob WAIT 30000",
        ]);
        assert!(replies[1].token() > replies[0].token());
        assert_eq!(server.info_int("fencepost_expiries"), 1);
    }

    #[test]
    #[ignore = "needs FENCEPOST_SERVER"]
    fn grants_a_set_once_all_its_names_are_free() {
        let server = Server::start(NAMED);
        let mut alice = server.client();
        let token = alice.take("y alice");
        let mut bob = server.set_waiter("2 x y bob");
        alice.release("y alice", token);
        assert!(bob.read().token() > token);
        assert_eq!([alice.holders("x"), alice.holders("y")], [["bob"]; 2]);
    }

    #[test]
    #[ignore = "needs FENCEPOST_SERVER"]
    fn routes_a_set_in_a_cluster() {
        let cluster = Deployment::cluster(false, |_| Server::builder(NAMED));
        let mut client = cluster.nodes[0].client();
        client.call("LOCK.MACQUIRE 2 {a}x {a}y bob").error("MOVED");
        let reply = client.call("LOCK.MACQUIRE 2 {b}x {a}y bob");
        reply.error("CROSSSLOT");
        client.take_set("2 {b}x {b}y bob");
    }

    #[test]
    #[ignore = "needs FENCEPOST_SERVER"]
    fn runs_the_stock_policy() {
        let server = Server::start(NAMED);
        let policy = fs::read(target_dir().join("policies/rules.wasm")).unwrap();
        let config = br#"{"rules": [{"prefix": "job", "ttl_max_ms": 12345}]}"#;
        server.ok([&b"LOCK.POLICY"[..], b"LOAD", b"CONFIG", config, &policy]);
        let (_, ttl_ms, _) = server.call("LOCK.ACQUIRE job alice TTL 60000").grant();
        assert!((1..=12_345).contains(&ttl_ms), "{ttl_ms}");
    }

    #[test]
    #[ignore = "needs FENCEPOST_SERVER"]
    fn fails_over_to_a_replica() {
        let mut pair = Deployment::pair(Server::builder(NAMED), Server::builder(NAMED));
        let holds = Holds::take(&pair.nodes[0], "");
        pair.fail_over(0, 1);
        holds.assert_carry_on(&pair.nodes[1]);
    }

    #[test]
    #[ignore = "needs FENCEPOST_SERVER"]
    fn keeps_locks_held_when_killed_and_restarted() {
        for settings in ["", "--appendonly yes"] {
            let mut server = Server::builder(NAMED).args(settings).start();
            let holds = Holds::take(&server, "");
            server.restart();
            holds.assert_exclude(&server);
        }
    }
}
