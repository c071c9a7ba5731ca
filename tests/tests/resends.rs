//! A repeated or late command never frees or shortens a hold that somebody relies on.

use fencepost_tests::{LONG, Reply, each_server, eventually};

/// The options of each kind of lock. Every rule here holds for all of them.
const KINDS: [&str; 3] = ["", "SHARED", "LIMIT 2"];

#[test]
fn a_resent_acquire_is_one_grant_and_does_not_extend_it() {
    each_server(|server, mut client| {
        for kind in KINDS {
            let token = server.client().take(&format!("job alice {kind}"));
            let check = format!("LOCK.CHECK job {token}");
            eventually("time passes", || client.call(&check).int() < LONG - 20);

            let resend = format!("LOCK.ACQUIRE job alice {kind} TTL {} WAIT {LONG}", 2 * LONG);
            let (again, ttl, _) = client.call(resend).grant();
            assert_eq!(again, token);
            assert!(ttl < LONG - 20, "the time left, not {ttl}");
            assert_eq!(client.holders("job"), ["alice"]);

            client.release("job alice", token);
            let next = client.take("job bob");
            client.release("job bob", next);
        }
    });
}

#[test]
fn late_copies_for_an_old_grant_leave_the_new_one_untouched() {
    each_server(|_, mut client| {
        for kind in KINDS {
            let request = format!("job alice {kind}");
            let old = client.take(&request);
            client.release("job alice", old);
            let new = client.take(&request);
            assert!(new > old);

            assert_eq!(client.call(format!("LOCK.RELEASE job alice {old}")), 0);
            client
                .call(format!("LOCK.RENEW job alice {old} TTL {}", 2 * LONG))
                .error("NOTHELD");
            assert_eq!(client.call(format!("LOCK.REVOKE job {old}")), 0);
            let left = client.call(format!("LOCK.CHECK job {new}")).int();
            assert!((LONG / 2..=LONG).contains(&left), "{left} ms left");
            client.release("job alice", new);
        }
    });
}

#[test]
fn a_resent_release_is_told_apart_from_a_lost_lease() {
    each_server(|_, mut client| {
        let released = client.take("job alice");
        client.release("job alice", released);
        let lost = client.take_and_lose("job", "alice");
        client.take("job bob");

        for _ in 0..2 {
            assert_eq!(client.call(format!("LOCK.RELEASE job alice {released}")), 0);
            client
                .call(format!("LOCK.RELEASE job alice {lost}"))
                .assert_not_held("expired");
        }
        client
            .call(format!("LOCK.RELEASE job carol {released}"))
            .error("NOTHELD");
        assert_eq!(client.holders("job"), ["bob"]);
    });
}

#[test]
fn cancel_drops_a_place_by_owner_alone() {
    each_server(|server, mut client| {
        let token = client.take("job holder");
        let mut alice = server.waiter("job alice");
        let mut bob = server.waiter("job bob");

        assert_eq!(client.call("LOCK.CANCEL job alice"), Reply::Nil);
        assert_eq!(alice.read(), Reply::Nil);
        assert_eq!(client.call("LOCK.CANCEL job alice"), Reply::Nil);
        assert_eq!(client.waiters("job"), ["bob"]);
        client.release("job holder", token);
        assert!(bob.read().token() > token);
    });
}

#[test]
fn cancel_tells_a_holder_its_token_and_never_ends_a_hold() {
    each_server(|server, mut client| {
        let first = client.take("job holder");
        let _unread = server.waiter("job alice");
        client.release("job holder", first);

        let token = client.call("LOCK.CANCEL job alice").int();
        client.release("job alice", token);

        let next = client.take("job alice");
        assert_eq!(client.call("LOCK.CANCEL job alice"), next);
        assert_eq!(client.call("LOCK.CANCEL job bob"), Reply::Nil);
        assert_eq!(client.holders("job"), ["alice"]);
    });
}

#[test]
fn a_resend_beside_its_open_original_shares_its_place_and_its_answer() {
    each_server(|server, mut client| {
        let first = client.take("job holder");
        let mut original = server.waiter("job alice");
        let _bob = server.waiter("job bob");
        let mut resend = server.waiter("job alice");
        assert_eq!(client.waiters("job"), ["alice", "bob"]);

        client.release("job holder", first);
        assert_eq!(original.read().token(), resend.read().token());
        assert_eq!(client.holders("job"), ["alice"]);
    });
}

#[test]
fn closing_the_original_connection_leaves_the_resend_waiting() {
    each_server(|server, mut client| {
        let first = client.take("job holder");
        let original = server.waiter("job alice");
        let _bob = server.waiter("job bob");
        let mut resend = server.waiter("job alice");
        drop(original);
        server.await_info("blocked_clients", 2);

        client.release("job holder", first);
        assert!(resend.read().token() > first);
    });
}

#[test]
fn a_waiter_that_reconnects_keeps_its_place() {
    each_server(|server, mut client| {
        let first = client.take("job holder");
        let original = server.waiter("job alice");
        let _bob = server.waiter("job bob");
        drop(original);
        server.await_info("blocked_clients", 1);

        let mut resend = server.waiter("job alice");
        assert_eq!(client.waiters("job"), ["alice", "bob"]);
        client.release("job holder", first);
        assert!(resend.read().token() > first);
    });
}

#[test]
fn waited_counts_from_the_arrival_of_the_resend() {
    each_server(|server, mut client| {
        let first = client.take("job holder");
        let mut original = server.waiter("job alice");
        client.assert_refused("job clock WAIT 200");

        let sent = std::time::Instant::now();
        let mut resend = server.waiter("job alice");
        client.release("job holder", first);
        let (_, _, waited) = resend.read().grant();
        assert!(
            waited <= sent.elapsed().as_millis() as i64,
            "waited {waited}"
        );
        assert!(original.read().grant().2 >= 199);
    });
}

#[test]
fn a_set_is_safe_to_resend_at_every_step() {
    each_server(|server, mut client| {
        let blocker = client.take("y holder");
        let mut original = server.set_waiter("2 x y alice");
        let mut resend = server.set_waiter("2 y x alice");
        assert_eq!(client.waiters("x"), ["alice"]);
        client.release("y holder", blocker);

        let old = original.read().token();
        assert_eq!(resend.read().token(), old);
        assert_eq!(client.take_set("3 y x y alice"), old);
        let release = format!("LOCK.MRELEASE 2 x y alice {old}");
        assert_eq!(client.call(&release), 1);
        assert_eq!(client.call(&release), 0);

        let new = client.take_set("2 x y alice");
        assert_eq!(client.call(&release), 0);
        client
            .call(format!("LOCK.MRENEW 2 x y alice {old}"))
            .error("NOTHELD");
        assert_eq!(client.call("LOCK.CANCEL y alice"), new);
        assert_eq!(client.call(format!("LOCK.MRELEASE 2 x y alice {new}")), 1);
    });
}
