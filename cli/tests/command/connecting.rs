use crate::{fencepost, finish, json, text};
use fencepost_tests::{Flavor, Port, Server};
use std::path::Path;
use std::process::Command;

#[test]
fn passwords_come_from_the_url_or_the_environment_and_are_never_printed() {
    let server = Server::start(Flavor::Redis70);
    server.ok("ACL SETUSER ann on >s3cr@t ~* +lock.acquire +lock.release +lock.renew +select");
    server.ok("CONFIG SET requirepass hunter2");
    let url = |login: &str| format!("redis://{login}127.0.0.1:{}/2", server.port());

    assert_eq!(text(&url("ann:s3cr%40t@"), "run job -- echo ran"), "ran\n");
    finish(fencepost(&url(""), "list").env("FENCEPOST_PASSWORD", "hunter2")).expect(0, "");
    finish(&mut fencepost(&url(""), "list")).expect(1, "NOAUTH");
    finish(&mut fencepost(&url("ann:s3cr%40t@"), "doctor")).expect(1, "NOPERM");
    let wrong = finish(&mut fencepost(
        &url(":hunter3@"),
        "run --wait 1h job -- true",
    ));
    assert!(!wrong.expect(125, "WRONGPASS").stderr.contains("hunter"));
    let help = finish(fencepost(&url(""), "--help").env("FENCEPOST_URL", url(":hunter2@")));
    assert!(!help.stdout.contains("hunter"));
}

#[test]
fn a_server_that_is_absent_silent_or_without_the_module_is_named() {
    let unused = Port::claim();
    let address = format!("127.0.0.1:{}", unused.number());
    finish(&mut fencepost(&format!("redis://{address}"), "list")).expect(1, &address);

    let server = Server::builder(Flavor::Redis88).without_module().start();
    for line in ["doctor", "list", "inspect job"] {
        finish(&mut fencepost(&server.url(), line)).expect(1, "module is not loaded");
    }
    server.freeze();
    finish(&mut fencepost(&server.url(), "--timeout 100ms top")).expect(1, "no answer in time");
}

#[test]
fn a_unix_socket_works() {
    let server = Server::builder(Flavor::Redis88)
        .args("--unixsocket socket")
        .start();
    let url = format!("unix://{}/socket", server.dir().display());
    assert_eq!(text(&url, "run job -- echo ran"), "ran\n");
}

#[test]
fn sentinels_are_tried_in_turn_with_their_own_password() {
    let primary = Server::start(Flavor::Redis88);
    primary.ok("LOCK.ACQUIRE job ann TTL 600000");
    let config = format!(
        "requirepass watcher\nsentinel monitor locks 127.0.0.1 {} 1\n",
        primary.port()
    );
    let setup = Server::builder(Flavor::Redis88).without_module();
    let [silent, live] = [(); 2].map(|()| {
        setup
            .clone()
            .config_file(&config)
            .args("--sentinel")
            .start()
    });
    silent.freeze();
    let url = |service| {
        let hosts = format!("127.0.0.1:{},127.0.0.1:{}", silent.port(), live.port());
        format!("redis+sentinel://{hosts}/{service}?sentinel_password=watcher")
    };
    assert_eq!(json(&url("locks"), "list")[0]["owner"], "ann");
    finish(&mut fencepost(&url("other"), "list")).expect(1, "knows no service \"other\"");
    let plain = format!("redis://:watcher@127.0.0.1:{}", live.port());
    finish(&mut fencepost(&plain, "list")).expect(1, "is a Sentinel");
}

/// Writes `ca.crt`, and `node.crt` with `node.key` for 127.0.0.1.
fn make_certificates(dir: &Path) {
    let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    for rest in [
        "-subj /CN=ca -keyout ca.key -out ca.crt",
        "-subj /CN=node -keyout node.key -out node.crt -CA ca.crt -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ] {
        let mut openssl = Command::new("openssl");
        openssl
            .current_dir(dir)
            .args(new.split(' '))
            .args(rest.split(' '));
        finish(&mut openssl).expect(0, "");
    }
}

#[test]
fn tls_checks_both_ends() {
    let port = Port::claim();
    let mut server = Server::builder(Flavor::Redis88)
        .args(&format!("--tls-port {}", port.number()))
        .args("--tls-cert-file node.crt --tls-key-file node.key --tls-ca-cert-file ca.crt")
        .stopped();
    make_certificates(server.dir());
    server.restart();
    let url = format!("rediss://127.0.0.1:{}", port.number());
    let run = |url: &str, options: &str| {
        finish(fencepost(url, &format!("{options} run job -- echo ran")).current_dir(server.dir()))
    };

    let all = "--cacert ca.crt --cert node.crt --key node.key";
    assert_eq!(run(&url, all).expect(0, "").stdout, "ran\n");
    run(&url, "--cert node.crt --key node.key").expect(125, "certificate");
    run(&url, "--cacert ca.crt").expect(125, "cannot connect");
    run(&url, "--cacert missing.crt").expect(125, "cannot read missing.crt");
    run(&server.url(), all).expect(125, "rediss://");
}
