use crate::{Running, Terminal, fencepost, finish, json, text};
use fencepost_tests::{Client, Deployment, Flavor, Server, each_flavor, eventually};
use serde_json::json;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// Ann holds `stock`. Bob holds `order` and waits for `stock`. Cy and Di wait for `order`.
fn pile_up(server: &Server) -> (i64, Vec<Client>) {
    let token = server.ok("LOCK.ACQUIRE stock ann TTL 600000").token();
    server.ok("LOCK.ACQUIRE order bob TTL 600000");
    let mut waiters = Vec::new();
    for request in ["stock bob", "order cy", "order di"] {
        let mut waiter = server.client();
        waiter.send(format!("LOCK.ACQUIRE {request} WAIT 600000"));
        waiters.push(waiter);
        server.await_waiters(waiters.len());
    }
    (token, waiters)
}

#[test]
fn one_command_shows_who_holds_and_who_waits() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let (url, (token, _waiters)) = (server.url(), pile_up(&server));
        server.ok("SET plain value");

        let page = text(&url, "inspect order");
        assert!(
            page.starts_with("order: exclusive, 1 holding, 2 waiting\n"),
            "{page}"
        );
        assert!(
            page.contains("bob (holder, order) -> ann (holder, stock)"),
            "{page}"
        );
        assert_eq!(json(&url, "inspect stock")["holders"][0]["token"], token);
        assert_eq!(json(&url, "inspect nothing")["mode"], "free");

        let top = json(&url, "top --count 1");
        assert_eq!(top.as_array().unwrap().len(), 1);
        assert_eq!(
            [&top[0]["name"], &top[0]["waiters"]],
            [&json!("order"), &json!(2)]
        );
        assert!(text(&url, "top --by wait").contains("stock"));

        assert_eq!(text(&url, "list").lines().count(), 3);
        let listed = json(&url, "list st*");
        assert_eq!(listed.as_array().unwrap().len(), 1);
        assert_eq!(
            [&listed[0]["owner"], &listed[0]["token"]],
            [&json!("ann"), &json!(token)]
        );
    });
}

#[test]
fn inspect_shows_a_key_that_is_in_a_mirrors_way() {
    let server = Server::start(Flavor::Redis88);
    server.ok("SET job old-code");
    let _waiter = server.waiter("job ann MIRROR");
    let page = text(&server.url(), "inspect job");
    assert!(page.contains("Another key has this name"), "{page}");
    assert!(page.contains("(key, job)"), "{page}");

    server.ok("DEL job");
    server.await_waiters(0);
    let page = text(&server.url(), "inspect job");
    assert!(
        page.contains("1 holding") && !page.contains("key"),
        "{page}"
    );
}

#[test]
fn list_pages_through_many_locks() {
    let server = Server::start(Flavor::Redis88);
    let requests = (0..2_000).map(|n| format!("LOCK.ACQUIRE job:{n} owner TTL 600000"));
    server.client().pipeline(requests);
    assert_eq!(json(&server.url(), "list").as_array().unwrap().len(), 2_000);
}

#[test]
fn purge_ends_what_matches_on_every_primary() {
    let cluster = Deployment::cluster(false, |_| Server::builder(Flavor::Redis88));
    for (node, tag) in cluster.nodes.iter().zip(["{b}", "{c}", "{a}"]) {
        node.client().take(&format!("{tag}test ann"));
        node.client().take(&format!("{tag}live ann"));
    }
    let url = cluster.nodes[0].url();
    assert_eq!(text(&url, "purge {?}test"), "Locks ended: 3\n");
    assert_eq!(json(&url, "list").as_array().unwrap().len(), 3);
    assert_eq!(json(&url, "purge *")[0]["ended"], 1);
    finish(&mut fencepost(&url, "purge")).expect(2, "PATTERN");
}

#[test]
fn top_is_live_on_a_terminal() {
    let server = Server::start(Flavor::Redis88);
    let mut terminal = Terminal::open(&server.url());
    terminal.type_in("exec $FENCEPOST top --interval 50ms\n");
    terminal.await_text("WAITERS");
    let _scene = pile_up(&server);
    terminal.await_text("order");
}

#[test]
fn revoke_ends_the_named_grant_only() {
    let server = Server::start(Flavor::Redis88);
    let (url, (token, mut waiters)) = (server.url(), pile_up(&server));
    let revoke = format!("revoke stock {token}");
    assert_eq!(json(&url, &revoke)["revoked"], true);
    let next = waiters[0].read().token();
    assert!(
        finish(&mut fencepost(&url, &revoke))
            .expect(3, "")
            .stdout
            .contains("has no grant")
    );
    assert!(server.ok(format!("LOCK.CHECK stock {next}")).int() > 0);
    let entry = &json(&url, "log")[0];
    assert_eq!([&entry["event"], &entry["owner"]], ["revoked", "ann"]);
}

#[test]
fn doctor_fails_when_it_finds_something() {
    let server = Server::start(Flavor::Redis88);
    let _replica = server.replica();
    server.await_info("fencepost_sync_replicas", 1);
    server.ok("CONFIG SET fencepost.recovery no");
    let report = finish(&mut fencepost(&server.url(), "doctor"))
        .expect(3, "")
        .stdout;
    assert!(
        report.starts_with(&format!("127.0.0.1:{}: ", server.port())),
        "{report}"
    );
    assert!(report.contains("recovery"), "{report}");

    let healthy = Server::builder(Flavor::Redis88)
        .args("--appendonly yes")
        .start();
    assert_eq!(json(&healthy.url(), "doctor"), json!([]));
}

#[test]
fn names_and_owners_cannot_drive_the_terminal() {
    let server = Server::start(Flavor::Redis88);
    let (name, owner): (&[u8], &[u8]) = (b"job\x1b[2J\xff", b"ann\r\nforged\xc2\x9b");
    let token = server.ok([b"LOCK.ACQUIRE", name, owner]).token();
    let mut waiter = server.client();
    waiter.send([b"LOCK.ACQUIRE", name, b"\x07bob", b"WAIT", b"60000"]);
    server.await_waiters(1);

    let (url, name) = (server.url(), OsStr::from_bytes(name));
    let pages = [
        text(&url, "list"),
        text(&url, "top"),
        finish(fencepost(&url, "inspect").arg(name)).stdout,
        finish(fencepost(&url, "run").arg(name).args(["--", "true"])).stderr,
        finish(fencepost(&url, "revoke").arg(name).arg(token.to_string())).stdout,
        text(&url, "log"),
    ];
    for page in pages {
        assert!(page.contains(r"job\u{1b}[2J\xff"), "{page:?}");
        assert!(
            page.chars().all(|c| c == '\n' || !c.is_control()),
            "{page:?}"
        );
        assert!(!page.contains("\nforged"), "{page:?}");
    }
}

#[test]
fn a_cluster_is_shown_whole_and_a_dead_node_is_named() {
    let mut cluster = Deployment::cluster(false, |_| Server::builder(Flavor::Valkey91));
    for (node, name) in cluster.nodes.iter().zip(["{b}", "{c}", "{a}"]) {
        node.ok(format!("LOCK.ACQUIRE {name} ann TTL 600000"));
    }
    let url = cluster.nodes[0].url();
    assert_eq!(json(&url, "list").as_array().unwrap().len(), 3);
    assert_eq!(json(&url, "inspect {a}")["holder_count"], 1);
    assert_eq!(text(&url, "run {a}1 {a}2 -- echo ran"), "ran\n");
    finish(&mut fencepost(&url, "run {a}1 {b}1 -- true")).expect(125, "CROSSSLOT");

    cluster.nodes[2].kill();
    let dead = format!("127.0.0.1:{}", cluster.nodes[2].feed.port());
    let partial = finish(&mut fencepost(&url, "list")).expect(1, &dead);
    assert_eq!(partial.stdout.lines().count(), 3);
}

#[test]
fn run_follows_ask_and_outwaits_a_slot_that_doctor_reports() {
    let cluster = Deployment::cluster(false, |_| Server::builder(Flavor::Redis88));
    let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
    source.await_info("fencepost_slots_awaited", 0);
    source.begin_move(source.slot("{b}"), target);
    assert_eq!(text(&source.url(), "run {b} -- echo ran"), "ran\n");
    assert_eq!(target.info_int("fencepost_grants"), 1);
    source.finish_move(source.slot("{b}"), target);

    // A paused node hands nothing over.
    let (source, target) = (target, source);
    let slot = source.slot("{b}");
    source.begin_move(slot, target);
    source.ok("CLIENT PAUSE 60000 WRITE");
    source.finish_move(slot, target);
    target.ok("CONFIG RESETSTAT");
    let url = target.url();
    let mut wrapper = Running::start(&mut fencepost(&url, "run --wait 1m {b} -- echo ran"));
    eventually("the request is turned away", || {
        target.ok("INFO errorstats").text().contains("TRYAGAIN")
    });
    let report = finish(&mut fencepost(&url, "doctor")).expect(3, "").stdout;
    assert!(report.contains("handed over"), "{report}");
    source.ok("CLIENT UNPAUSE");
    assert_eq!(wrapper.line(), "ran");
    wrapper.finish().expect(0, "");
}
