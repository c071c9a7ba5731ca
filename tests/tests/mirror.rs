//! `MIRROR`: a lease and a `SET NX` lock of the same name exclude each other.

use fencepost_tests::{
    Client, Deployment, LONG, Reply, Server, each_flavor, each_server, eventually,
};

const AOF: &str = "--appendonly yes --appendfsync always";

/// Whether the old kind of lock is granted.
fn set_nx(client: &mut Client, name: &str) -> bool {
    client.ok(format!("SET {name} legacy NX PX {LONG}")) == "OK"
}

/// Asserts that the key has this owner, and a TTL of about this length.
#[track_caller]
fn assert_mirrored(client: &mut Client, name: &str, owner: &str, ttl_ms: i64) {
    assert_eq!(client.call(["GET", name]), owner, "{name}");
    let left = client.call(["PTTL", name]).int();
    assert!(
        (ttl_ms - 120_000..=ttl_ms + 1).contains(&left),
        "{name} has {left} ms left"
    );
}

fn other_key(client: &mut Client, name: &str) -> i64 {
    client.ok(["LOCK.INFO", name]).field("other_key").int()
}

/// The name and the reason that `LOCK.INFO` gives for the first waiter's wait.
fn blocker(client: &mut Client, name: &str) -> [String; 2] {
    let info = client.ok(["LOCK.INFO", name]);
    let link = &info.field("waiters").items()[0].field("blocked_by").items()[0];
    ["name", "reason"].map(|field| link.field(field).text())
}

#[test]
fn each_kind_of_lock_shuts_the_other_out() {
    each_server(|_, mut client| {
        let token = client.take("job alice MIRROR");
        assert!(!set_nx(&mut client, "job"));
        assert_eq!(client.take("job alice MIRROR"), token);
        client.assert_refused("job bob");
        client.release("job alice", token);

        assert!(set_nx(&mut client, "job"));
        client.assert_refused("job alice MIRROR");
        client.assert_refused("job alice MIRROR WAIT 20");
        // Not even a key that looks like its own.
        client.assert_refused("job legacy MIRROR");
        assert_mirrored(&mut client, "job", "legacy", LONG);
        client.ok("DEL job");
        assert!(client.take("job alice MIRROR") > token);
    });
}

#[test]
fn the_key_lasts_as_long_as_the_lease() {
    each_server(|_, mut client| {
        // Redis stores these three in different ways.
        for owner in ["alice", "7", &"long".repeat(50)] {
            let token = client.take(&format!("job {owner} MIRROR"));
            assert_eq!(other_key(&mut client, "job"), 0);
            assert_mirrored(&mut client, "job", owner, LONG);
            for ttl in [3 * LONG, 1] {
                client.ok(format!("LOCK.RENEW job {owner} {token} TTL {ttl}"));
                assert_mirrored(&mut client, "job", owner, 3 * LONG);
            }
            let left = client.pipeline([&format!("LOCK.CHECK job {token}"), "PTTL job"]);
            assert!(left[0].int() - left[1].int() < 1000, "{left:?}");
            client.ok("DEBUG RELOAD");
            client.release(&format!("job {owner}"), token);
            assert_eq!(client.call("EXISTS job"), 0);
        }
    });
}

#[test]
fn every_ending_deletes_the_leases_own_key_and_no_other() {
    each_server(|_, mut client| {
        // Inside MULTI, the first lease of this length could not wait for the disk.
        let token = client.take("job alice");
        client.release("job alice", token);
        for (ttl, ending) in [
            (LONG, "LOCK.RELEASE job alice TOKEN"),
            (LONG, "LOCK.REVOKE job TOKEN"),
            (LONG, "LOCK.PURGE job"),
            (50, "PING"),
        ] {
            for (meddling, left) in [
                // Else Redis would delete it anyway.
                (&["PERSIST job"][..], "none"),
                (&["SET job bobby"], "string"),
                (&["SET job alice2"], "string"),
                (&["DEL job", "RPUSH job alice"], "list"),
            ] {
                let acquire = format!("LOCK.ACQUIRE job alice MIRROR TTL {ttl}");
                let replies = client.pipeline([&["MULTI", &acquire], meddling, &["EXEC"]].concat());
                let token = replies.last().unwrap().items()[0].token();
                client.ok(ending.replace("TOKEN", &token.to_string()));
                eventually("the lease ends", || client.lock_count() == 0);
                assert_eq!(client.call("TYPE job"), left, "{meddling:?}, {ending}");
                client.ok("DEL job");
            }
        }
    });
}

#[test]
fn a_waiter_is_granted_once_the_other_key_has_gone() {
    each_server(|server, mut client| {
        client.ok("DEBUG SET-ACTIVE-EXPIRE 0");
        for removal in [
            "DEL job",
            "PEXPIRE job 30",
            "RENAME job old",
            "FLUSHALL",
            "SWAPDB 0 1",
        ] {
            assert!(set_nx(&mut client, "job"));
            let mut alice = server.waiter("job alice MIRROR");
            client.ok(removal);
            let token = alice.read().token();
            assert_mirrored(&mut client, "job", "alice", LONG);
            alice.release("job alice", token);
        }
    });
}

#[test]
fn a_waiter_for_a_key_keeps_its_place_in_its_own_database() {
    each_server(|server, mut client| {
        assert!(set_nx(&mut client, "job"));
        client.ok("SELECT 4");
        assert!(set_nx(&mut client, "job"));
        let mut alice = server.client();
        alice.ok("SELECT 4");
        alice.send(format!(
            "LOCK.ACQUIRE job alice MIRROR TTL {LONG} WAIT {LONG}"
        ));
        server.await_waiters(1);
        client.assert_refused("job bob");
        let replies = client.pipeline(["DEL job", "LOCK.ACQUIRE job carol MIRROR"]);
        assert_eq!(replies[1], Reply::Nil);
        alice.read().token();
        assert_mirrored(&mut client, "job", "alice", LONG);
        assert_eq!(server.call("GET job"), "legacy");
    });
}

#[test]
fn a_poller_cannot_claim_its_turn_past_a_key() {
    each_server(|_, mut client| {
        let poll = format!("job bob MIRROR QUEUE {LONG}");
        let token = client.take("job alice MIRROR");
        client.assert_refused(&format!("{poll} TTL {LONG}"));
        client.release("job alice", token);
        assert!(set_nx(&mut client, "job"));
        client.assert_refused(&poll);
        assert_eq!(client.waiters("job"), ["bob"]);
        client.ok("DEL job");
        assert!(client.take(&poll) > token);
        assert_mirrored(&mut client, "job", "bob", LONG);
    });
}

#[test]
fn a_hand_off_leaves_no_gap_and_mirrors_only_for_those_who_ask() {
    each_server(|server, mut client| {
        let token = client.take("job alice MIRROR");
        let (mut bob, mut carol) = (server.waiter("job bob MIRROR"), server.waiter("job carol"));
        let replies = client.pipeline([&format!("LOCK.RELEASE job alice {token}"), "GET job"]);
        assert_eq!(replies[1], "bob");
        client.release("job bob", bob.read().token());
        carol.read().token();
        assert_eq!(client.call("EXISTS job"), 0);

        client.ok("LOCK.ACQUIRE brief alice MIRROR TTL 50");
        client.take(&format!("brief bob MIRROR WAIT {LONG}"));
        assert_mirrored(&mut client, "brief", "bob", LONG);
    });
}

#[test]
fn losing_the_key_never_ends_the_lease() {
    each_server(|server, mut client| {
        let token = client.take("job alice MIRROR");
        let mut bob = server.waiter("job bob MIRROR");
        let mut ttl = LONG;
        let mut renew = |client: &mut Client| {
            ttl += 1000;
            client.ok(format!("LOCK.RENEW job alice {token} TTL {ttl}"));
            ttl
        };
        for loss in [
            "DEL job",
            "PEXPIRE job 1",
            "FLUSHALL",
            "CONFIG SET maxmemory-policy volatile-ttl maxmemory 1",
        ] {
            client.ok(loss);
            eventually("the key is gone", || client.call("EXISTS job") == 0);
            client.ok("CONFIG SET maxmemory 0");
            client.assert_refused("job carol MIRROR");
            let ttl = renew(&mut client);
            assert_mirrored(&mut client, "job", "alice", ttl);
        }

        client.ok("SET job legacy");
        renew(&mut client);
        assert_eq!(client.call("TTL job"), -1);
        client.release("job alice", token);
        assert_eq!(client.call("GETDEL job"), "legacy");
        assert!(bob.read().token() > token);
    });
}

#[test]
fn a_set_waits_for_every_key_and_mirrors_every_name() {
    each_server(|server, mut client| {
        assert!(set_nx(&mut client, "y"));
        assert_eq!(
            client.call("LOCK.MACQUIRE 3 x y z alice MIRROR"),
            Reply::Nil
        );
        let mut alice = server.set_waiter("3 x y z alice MIRROR");
        assert_eq!(client.call("EXISTS x z"), 0);
        client.ok("DEL y");
        let token = alice.read().token();
        client.ok(format!("LOCK.MRENEW 2 z x alice {token} TTL {}", 2 * LONG));
        for (name, ttl) in [("x", 2 * LONG), ("y", LONG), ("z", 2 * LONG)] {
            assert_mirrored(&mut client, name, "alice", ttl);
        }
        client.release("y alice", token);
        assert_eq!(client.call("DBSIZE"), 2);
        client.ok(format!("LOCK.MRELEASE 2 x z alice {token}"));
        assert_eq!(client.call("DBSIZE"), 0);
    });
}

#[test]
fn a_set_that_waits_for_a_holder_and_a_key_is_served_whichever_goes_first() {
    each_server(|server, mut client| {
        for (held, keyed) in [("x", "y"), ("y", "x")] {
            for order in [[0, 1], [1, 0]] {
                let token = client.take(&format!("{held} bob"));
                assert!(set_nx(&mut client, keyed));
                let mut alice = server.set_waiter("2 x y alice MIRROR");
                let steps = [
                    format!("LOCK.RELEASE {held} bob {token}"),
                    format!("DEL {keyed}"),
                ];
                client.ok(&steps[order[0]]);
                client.assert_refused("x clock WAIT 30");
                assert!(!alice.has_reply());
                client.ok(&steps[order[1]]);
                client.ok(format!(
                    "LOCK.MRELEASE 2 x y alice {}",
                    alice.read().token()
                ));
            }
        }
    });
}

#[test]
fn replicas_and_the_aof_get_the_key() {
    each_flavor(|flavor| {
        let setup = Server::builder(flavor).args(AOF);
        let mut primary = setup.args("--fencepost.sync-timeout 30000").start();
        let replica = primary.replica();
        let mut client = primary.client();
        client.ok("SELECT 3");
        let token = client.take("renewed alice MIRROR");
        client.ok(format!("LOCK.RENEW renewed alice {token} TTL {}", 2 * LONG));
        let token = client.take("released alice MIRROR");
        client.release("released alice", token);
        client.ok("SET waited legacy PX 50");
        client.take(&format!("waited bob MIRROR WAIT {LONG}"));
        let expiry = client.call("PEXPIRETIME renewed");

        replica.catch_up(&primary);
        primary.restart();
        for server in [&primary, &replica] {
            let mut client = server.client();
            client.ok("SELECT 3");
            assert_mirrored(&mut client, "renewed", "alice", 2 * LONG);
            assert_mirrored(&mut client, "waited", "bob", LONG);
            assert_eq!(client.call("PEXPIRETIME renewed"), expiry);
            assert_eq!(client.call("DBSIZE"), 2);
            assert_eq!(other_key(&mut client, "waited"), 0);
        }
    });
}

/// Takes a mirrored lease on `job`, and a plain one on `data` whose key looks like a mirror.
fn take_both(server: &Server) -> [i64; 2] {
    server.ok("SET data alice");
    ["job alice MIRROR", "data alice"].map(|request| server.client().take(request))
}

#[track_caller]
fn assert_only_one_mirrors(server: &Server, tokens: [i64; 2]) {
    let mut client = server.client();
    assert!(!set_nx(&mut client, "job"));
    for (name, token) in ["job", "data"].into_iter().zip(tokens) {
        client.ok(format!("LOCK.RENEW {name} alice {token} TTL {}", 2 * LONG));
    }
    assert_mirrored(&mut client, "job", "alice", 2 * LONG);
    client.release("job alice", tokens[0]);
    client.release("data alice", tokens[1]);
    assert_eq!(client.pipeline(["TTL job", "TTL data"]), [-2, -1]);
}

#[test]
fn a_lease_still_mirrors_after_a_restart() {
    each_flavor(|flavor| {
        let without_preamble = format!("{AOF} --aof-use-rdb-preamble no");
        for (settings, rewrites) in [
            ("", false),
            (AOF, false),
            (AOF, true),
            (&without_preamble, true),
        ] {
            let mut server = Server::builder(flavor).args(settings).start();
            let tokens = take_both(&server);
            if rewrites {
                server.rewrite_aof();
            }
            server.shutdown("SAVE");
            server.restart();
            assert_only_one_mirrors(&server, tokens);
        }
    });
}

#[test]
fn a_lease_still_mirrors_after_a_failover() {
    each_flavor(|flavor| {
        let mut pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
        let tokens = take_both(&pair.nodes[0]);
        let synced_later = pair.nodes[0].replica();
        pair.fail_over(0, 1);
        assert_only_one_mirrors(&pair.nodes[1], tokens);
        synced_later.ok("REPLICAOF NO ONE");
        assert_only_one_mirrors(&synced_later, tokens);
    });
}

#[test]
fn a_key_that_expires_during_a_pause_lets_the_waiter_in_after_it() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor).args(AOF).start();
        let mut client = server.client();
        assert!(set_nx(&mut client, "job"));
        let mut alice = server.waiter("job alice MIRROR");
        client.pipeline([
            "MULTI",
            "PEXPIRE job 30",
            "CLIENT PAUSE 600000 WRITE",
            "EXEC",
        ]);
        eventually("the key expires", || other_key(&mut client, "job") == 0);
        assert!(!alice.has_reply());
        client.ok("CLIENT UNPAUSE");
        alice.read().token();
        assert_mirrored(&mut client, "job", "alice", LONG);
    });
}

#[test]
fn only_an_exclusive_lock_can_mirror() {
    each_server(|_, mut client| {
        for request in [
            "LOCK.ACQUIRE job alice MIRROR SHARED",
            "LOCK.ACQUIRE job alice LIMIT 2 MIRROR",
            "LOCK.MACQUIRE 2 x y alice SHARED MIRROR",
            "LOCK.ACQUIRE job alice MIRROR MIRROR",
        ] {
            assert!(
                client.call(request).error("ERR").contains("MIRROR"),
                "{request}"
            );
        }
        assert_eq!(client.lock_count(), 0);
        assert_eq!(client.call("DBSIZE"), 0);
    });
}

#[test]
fn info_says_when_a_key_is_in_the_way() {
    each_server(|server, mut client| {
        assert_eq!(other_key(&mut client, "job"), 0);
        client.ok("RPUSH job item");
        assert_eq!(other_key(&mut client, "job"), 1);
        let mut alice = server.waiter("job alice MIRROR");
        assert_eq!(blocker(&mut client, "job"), ["job", "key"]);

        client.ok("DEL job");
        alice.read().token();
        let _bob = server.waiter("job bob MIRROR");
        assert_eq!(other_key(&mut client, "job"), 0);
        assert_eq!(blocker(&mut client, "job"), ["job", "holder"]);
        client.ok("SET job legacy");
        assert_eq!(other_key(&mut client, "job"), 1);
    });
}

#[test]
fn info_says_which_of_a_sets_names_has_the_key() {
    each_server(|server, mut client| {
        assert!(set_nx(&mut client, "y"));
        let _alice = server.set_waiter("3 x y z alice MIRROR");
        for name in ["x", "y", "z"] {
            eventually("it names the key", || {
                blocker(&mut client, name) == ["y", "key"]
            });
        }
    });
}
