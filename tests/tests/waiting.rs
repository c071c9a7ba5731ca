//! Waiters are served in order, by the command that frees the lock, and none is stranded.

use std::time::{Duration, Instant};

use fencepost_tests::{LONG, Reply, Server, each_flavor, each_server, eventually};

#[test]
fn waiters_are_served_in_arrival_order_whatever_their_priority() {
    each_server(|server, mut client| {
        let mut last = client.take("job holder");
        let owners: Vec<_> = (0..20).map(|n| format!("w{n}")).collect();
        let waiters: Vec<_> = (0..20)
            .map(|n| server.waiter(&format!("job w{n} PRIORITY {n}")))
            .collect();
        assert_eq!(client.waiters("job"), owners);

        client.release("job holder", last);
        for (owner, mut waiter) in owners.iter().zip(waiters) {
            let token = waiter.read().token();
            assert!(token > last);
            waiter.release(&format!("job {owner}"), token);
            last = token;
        }
        assert_eq!(client.lock_count(), 0);
    });
}

#[test]
fn the_releaser_cannot_barge_back_in() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        let mut bob = server.waiter("job bob");
        let replies = client.pipeline([
            &format!("LOCK.RELEASE job alice {token}"),
            "LOCK.ACQUIRE job alice",
            "LOCK.INFO job",
        ]);
        assert_eq!(replies[..2], [Reply::Int(1), Reply::Nil]);
        assert_eq!(replies[2].field("holders").column("owner"), ["bob"]);
        assert!(bob.read().token() > token);
    });
}

#[test]
fn a_wait_that_runs_out_answers_nil_and_leaves_no_place() {
    each_server(|_, mut client| {
        let token = client.take("job alice");
        let sent = Instant::now();
        client.assert_refused("job bob WAIT 150");
        assert!(sent.elapsed() >= Duration::from_millis(149));
        assert_eq!(client.info_int("fencepost_timeouts"), 1);
        client.release("job alice", token);
        assert_eq!(client.lock_count(), 0);
    });
}

#[test]
fn a_lease_starts_at_its_grant_and_waited_is_never_overstated() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        let sent = Instant::now();
        let mut bob = server.waiter("job bob");
        client.assert_refused("job clock WAIT 300");

        let released = Instant::now();
        client.release("job alice", token);
        let (token, ttl, waited) = bob.read().grant();
        assert!(
            (299..=sent.elapsed().as_millis() as i64).contains(&waited),
            "waited {waited}"
        );
        let left = client.call(format!("LOCK.CHECK job {token}")).int();
        let least = LONG - released.elapsed().as_millis() as i64 - 2;
        assert!(ttl >= least && left >= least, "ttl {ttl}, {left} left");
    });
}

#[test]
fn dead_waiters_delay_nobody_and_are_forgotten() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        let doomed: Vec<_> = (0..100)
            .map(|n| server.waiter(&format!("job dead{n}")))
            .collect();
        let mut carol = server.waiter("job carol");
        drop(doomed);
        server.await_info("blocked_clients", 1);

        let replies =
            client.pipeline([&format!("LOCK.RELEASE job alice {token}"), "LOCK.INFO job"]);
        assert_eq!(replies[1].field("holders").column("owner"), ["carol"]);
        assert!(carol.read().token() > token);
        server.await_waiters(0);
    });
}

#[test]
fn on_an_idle_server_every_end_of_a_hold_wakes_the_waiter() {
    each_server(|server, mut client| {
        for ending in ["LOCK.RELEASE job alice TOKEN", "LOCK.REVOKE job TOKEN"] {
            let token = client.take("job alice");
            let mut bob = server.waiter("job bob");
            client.ok(ending.replace("TOKEN", &token.to_string()));
            let next = bob.read().token();
            assert!(next > token, "{ending}");
            bob.release("job bob", next);
        }
    });
}

#[test]
fn on_an_idle_server_expiry_passes_the_lock_down_the_queue() {
    each_server(|server, mut client| {
        let mut last = client.take("job holder");
        let waiters = [1, 2, 3].map(|n| {
            let mut waiter = server.client();
            waiter.send(format!("LOCK.ACQUIRE job w{n} TTL 100 WAIT {LONG}"));
            server.await_waiters(n);
            waiter
        });
        let released = Instant::now();
        client.release("job holder", last);
        for (earlier_leases, mut waiter) in (0..).zip(waiters) {
            let token = waiter.read().token();
            assert!(token > last);
            assert!(released.elapsed() >= Duration::from_millis(99) * earlier_leases);
            last = token;
        }
    });
}

#[test]
fn a_killed_waiter_is_never_granted() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        let mut bob = server.waiter("job bob");
        client.ok("CLIENT KILL TYPE normal SKIPME yes");
        assert!(bob.try_read().is_err());
        client.release("job alice", token);
        assert!(client.take("job carol") > token);
        eventually("bob is forgotten", || client.waiters("job").is_empty());
    });
}

#[test]
fn commands_pipelined_behind_a_wait_run_after_it() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        let mut bob = server.waiter("job bob");
        bob.send("LOCK.CANCEL job bob");
        client.release("job alice", token);
        let granted = bob.read().token();
        assert_eq!(bob.read(), granted);
    });
}

#[test]
fn nothing_blocks_inside_a_transaction_or_a_script() {
    each_server(|_, mut client| {
        client.take("held alice");

        let replies = client.pipeline([
            "MULTI",
            "LOCK.ACQUIRE held bob WAIT 600000",
            "LOCK.ACQUIRE free bob WAIT 600000",
            "EXEC",
        ]);
        let results = replies[3].items();
        assert_eq!(results[0], Reply::Nil);
        client.release("free bob", results[1].token());

        let script = "return redis.call('LOCK.ACQUIRE', KEYS[1], 'bob', 'WAIT', 600000)";
        assert_eq!(client.call(["EVAL", script, "1", "held"]), Reply::Nil);
        let token = client.call(["EVAL", script, "1", "free"]).token();
        client.release("free bob", token);
        assert_eq!(client.info_int("fencepost_waiters"), 0);
    });
}

#[test]
fn a_release_inside_a_script_hands_the_lock_on() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        let mut bob = server.waiter("job bob");
        let script = "return redis.call('LOCK.RELEASE', KEYS[1], 'alice', ARGV[1])";
        assert_eq!(
            client.call(["EVAL", script, "1", "job", &token.to_string()]),
            1
        );
        assert!(bob.read().token() > token);
    });
}

#[test]
fn a_full_server_refuses_new_waiters_and_nothing_else() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor)
            .args("--fencepost.max-waiters 2")
            .start();
        let mut client = server.client();
        client.take("x holder");
        client.take("y holder");
        let _waiters = [server.waiter("x alice"), server.waiter("y bob")];

        client
            .call("LOCK.ACQUIRE x carol WAIT 600000")
            .error("QUEUEFULL");
        client
            .call("LOCK.ACQUIRE x carol QUEUE 600000")
            .error("QUEUEFULL");
        client.assert_refused("x carol");
        client.take("z carol WAIT 600000");
        let _resend = server.waiter("x alice");

        client.ok("LOCK.CANCEL y bob");
        let _carol = server.waiter("x carol");
        assert_eq!(client.waiters("x"), ["alice", "carol"]);
    });
}

#[test]
fn revoking_a_lock_is_no_way_past_its_queue() {
    each_server(|server, mut client| {
        let revoke = format!("LOCK.REVOKE job {}", client.take("job alice"));
        let mut bob = server.waiter("job bob");
        let replies = client.pipeline(["MULTI", &revoke, "LOCK.ACQUIRE job carol", "EXEC"]);
        assert_eq!(replies[3].items(), [Reply::Int(1), Reply::Nil]);
        client.release("job bob", bob.read().token());
    });
}

#[test]
fn client_unblock_never_loses_a_grant() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let (mut client, mut bob) = (server.client(), server.client());
        let token = client.take("job alice");
        let id = bob.call("CLIENT ID").int();
        bob.send("LOCK.ACQUIRE job bob TTL 600000 WAIT 600000");
        server.await_waiters(1);
        let unblock = format!("CLIENT UNBLOCK {id}");
        client.pipeline([
            &unblock,
            &format!("LOCK.RELEASE job alice {token}"),
            &unblock,
        ]);
        client.release("job bob", bob.read().token());
    });
}
