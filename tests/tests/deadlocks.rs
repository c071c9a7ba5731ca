//! The request that closes a cycle of waits fails and names it. No other request does.

use fencepost_tests::{Client, Reply, Server, each_flavor, each_server, eventually, wait_for};

/// Asserts that `command` closes a cycle through all these owners and locks, and leaves no place.
#[track_caller]
fn assert_deadlock(client: &mut Client, command: &str, cycle: &str) {
    let waiters = client.info_int("fencepost_waiters");
    let error = client.call(command).error("DEADLOCK");
    for member in cycle.split(' ') {
        assert!(error.contains(member), "no {member} in {error:?}");
    }
    assert_eq!(client.info_int("fencepost_waiters"), waiters);
}

#[test]
fn two_owners_in_opposite_orders() {
    each_server(|server, mut client| {
        client.take("order:1 alice");
        let stock = client.take("stock:1 bob");
        let mut alice = server.waiter("stock:1 alice");

        client.assert_refused("order:1 bob");
        for wait in ["WAIT", "QUEUE"] {
            let command = format!("LOCK.ACQUIRE order:1 bob {wait} 600000");
            assert_deadlock(&mut client, &command, "alice bob order:1 stock:1");
        }
        assert_eq!(client.info_int("fencepost_deadlocks"), 2);

        client.release("stock:1 bob", stock);
        assert!(alice.read().token() > stock);
    });
}

#[test]
fn a_long_chain_is_a_deadlock_only_once_it_closes() {
    const OWNERS: usize = 40;
    each_server(|_, mut client| {
        for n in 0..OWNERS {
            client.take(&format!("L{n:02} O{n:02}"));
        }
        for n in 1..OWNERS {
            client.assert_refused(&format!("L{:02} O{n:02} QUEUE 600000", n - 1));
        }
        let cycle: Vec<_> = (0..OWNERS).map(|n| format!("L{n:02} O{n:02}")).collect();
        assert_deadlock(
            &mut client,
            &format!("LOCK.ACQUIRE L{} O00 WAIT 600000", OWNERS - 1),
            &cycle.join(" "),
        );
    });
}

#[test]
fn through_a_shared_hold() {
    each_server(|server, mut client| {
        // A writer needs every reader gone, so a reader outside the cycle does not help.
        client.take("doc:1 outsider SHARED");
        client.take("doc:1 alice SHARED");
        client.take("index:1 bob");
        let _alice = server.waiter("index:1 alice");
        assert_deadlock(
            &mut client,
            "LOCK.ACQUIRE doc:1 bob WAIT 600000",
            "alice bob doc:1 index:1",
        );
    });
}

#[test]
fn through_a_set() {
    each_server(|server, mut client| {
        client.take("order:1 alice");
        client.take("stock:1 bob");
        let _alice = server.set_waiter("2 spare:1 stock:1 alice");
        let command = "LOCK.MACQUIRE 2 order:1 spare:2 bob WAIT 600000";
        assert_deadlock(&mut client, command, "alice bob order:1 stock:1");
        client.take("spare:2 carol");
    });
}

#[test]
fn through_queue_order() {
    each_server(|server, mut client| {
        client.take("doc:1 alice SHARED");
        client.take("index:1 carol");
        let _writer = server.waiter("doc:1 bob");
        // Carol could share with Alice, but may not overtake Bob.
        let _carol = server.waiter("doc:1 carol SHARED");
        assert_deadlock(
            &mut client,
            "LOCK.ACQUIRE index:1 alice WAIT 600000",
            "alice bob carol doc:1 index:1",
        );
    });
}

#[test]
fn through_a_waiting_set_on_a_free_name() {
    each_server(|server, mut client| {
        client.take("order:1 alice");
        let _bob = server.set_waiter("2 order:1 stock:1 bob");
        assert_deadlock(
            &mut client,
            "LOCK.ACQUIRE stock:1 alice WAIT 600000",
            "alice bob order:1 stock:1",
        );
    });
}

#[test]
fn through_another_database() {
    each_server(|server, mut client| {
        client.take("order:1 alice");
        let _bob = server.waiter("order:1 bob");
        client.ok("SELECT 1");
        // The same name in this database is another lock, and no part of a cycle.
        client.take("order:1 carol");
        client.assert_refused("order:1 alice WAIT 20");
        client.take("stock:1 bob");
        assert_deadlock(
            &mut client,
            "LOCK.ACQUIRE stock:1 alice WAIT 600000",
            "alice bob order:1 stock:1",
        );
    });
}

#[test]
fn a_cycle_that_forms_at_a_grant() {
    each_server(|server, mut client| {
        let token = client.take("order:1 holder");
        client.take("stock:1 bob");
        let mut requests = vec![server.waiter("stock:1 alice")];
        let mut alice = server.waiter("order:1 alice");
        // Bob waits behind Alice, so the cycle is certain now and real at her grant. Either may report it.
        let mut bob = server.client();
        bob.send("LOCK.ACQUIRE order:1 bob WAIT 600000");
        eventually("bob's request arrives", || {
            bob.has_reply() || client.waiters("order:1").len() == 2
        });
        requests.push(bob);

        client.release("order:1 holder", token);
        assert!(alice.read().token() > token);
        let victim = wait_for("a request fails", || {
            requests.iter().position(Client::has_reply)
        });
        requests[victim].read().error("DEADLOCK");
        assert_eq!(client.info_int("fencepost_deadlocks"), 1);
        assert_eq!(client.info_int("fencepost_waiters"), 1);
    });
}

#[test]
fn a_semaphore_deadlocks_only_when_every_holder_is_stuck() {
    each_server(|server, mut client| {
        client.take("pool:1 alice LIMIT 2");
        client.take("pool:1 carol LIMIT 2");
        client.take("order:1 bob");
        let _alice = server.waiter("order:1 alice");
        let _bob = server.waiter("pool:1 bob LIMIT 2");
        assert_eq!(client.info_int("fencepost_deadlocks"), 0);
        assert_deadlock(
            &mut client,
            "LOCK.ACQUIRE order:1 carol WAIT 600000",
            "bob carol pool:1 order:1",
        );
    });
}

#[test]
fn waits_that_meet_without_a_cycle_are_all_served() {
    each_server(|server, mut client| {
        let root = client.take("root holder");
        let (left, right) = (client.take("left alice"), client.take("right bob"));
        let mut alice = server.waiter("root alice");
        let mut bob = server.waiter("root bob");
        let mut carol = server.set_waiter("2 left right carol");

        client.release("root holder", root);
        client.release("root alice", alice.read().token());
        client.release("left alice", left);
        client.release("root bob", bob.read().token());
        client.release("right bob", right);
        assert!(carol.read().token() > right);
    });
}

#[test]
fn a_wait_that_has_ended_is_no_edge() {
    each_server(|server, mut client| {
        client.take("order:1 alice");
        client.take("stock:1 bob");
        client.assert_refused("stock:1 alice WAIT 20");
        let mut bob = server.waiter("order:1 bob");
        client.ok("LOCK.CANCEL order:1 bob");
        assert_eq!(bob.read(), Reply::Nil);
        let _alice = server.waiter("stock:1 alice");
        assert_eq!(client.info_int("fencepost_deadlocks"), 0);
    });
}

#[test]
fn the_error_escapes_names_and_owners() {
    each_server(|server, mut client| {
        let (name, owner) = ("order\r\n+OK\0tail", "alice\x1b[2J%s");
        client.ok(["LOCK.ACQUIRE", name, owner, "TTL", "600000"]);
        client.take("stock bob");
        client.ok(["LOCK.ACQUIRE", "stock", owner, "QUEUE", "600000"]);

        let error = client
            .call(["LOCK.ACQUIRE", name, "bob", "WAIT", "600000"])
            .error("DEADLOCK");
        assert!(
            error.contains("tail") && error.contains("[2J%s"),
            "{error:?}"
        );
        assert!(!error.contains(char::is_control), "{error:?}");
        assert_eq!(client.call("PING"), "PONG");
        assert!(!server.log().contains(['\x1b', '\0', '\r']));
    });
}

#[test]
fn a_grant_from_stale_data_is_no_edge() {
    each_flavor(|flavor| {
        let mut server = Server::start(flavor);
        let token = server.client().take("job alice");
        server.ok("SAVE");
        server.ok(format!("LOCK.RENEW job alice {token} TTL 900000"));
        server.restart();
        server.client().assert_refused("job alice WAIT 50");
    });
}

#[test]
fn a_short_cycle_is_found_among_thousands_of_readers_and_waiters() {
    each_server(|_, mut client| {
        client.take("elsewhere holder");
        client
            .pipeline((0..5000).map(|n| format!("LOCK.ACQUIRE doc:1 reader{n} SHARED TTL 600000")));
        client.pipeline((0..5000).map(|n| format!("LOCK.ACQUIRE elsewhere w{n} QUEUE 600000")));
        client.take("index:1 bob");
        client.assert_refused("index:1 reader0 QUEUE 600000");
        assert_deadlock(
            &mut client,
            "LOCK.ACQUIRE doc:1 bob QUEUE 600000",
            "bob reader0 doc:1 index:1",
        );
    });
}

#[test]
fn a_long_queue_of_sets_does_not_crowd_the_cycle_out_of_the_error() {
    each_server(|_, mut client| {
        client.take("stock:1 alice");
        client.pipeline(
            (0..200).map(|n| format!("LOCK.MACQUIRE 2 order:1 stock:1 w{n} QUEUE 600000")),
        );
        client.take("index:1 bob");
        client.assert_refused("index:1 alice QUEUE 600000");
        assert_deadlock(
            &mut client,
            "LOCK.ACQUIRE order:1 bob QUEUE 600000",
            "alice bob order:1 stock:1 index:1",
        );
    });
}

#[test]
fn the_log_keeps_only_the_start_of_a_huge_cycle() {
    each_server(|_, mut client| {
        let name = |n: usize| format!("{:01024}", n % 50);
        for n in 0..50 {
            client.take(&format!("{} {n}", name(n)));
        }
        let replies = client
            .pipeline((0..50).map(|n| format!("LOCK.ACQUIRE {} {n} QUEUE 600000", name(n + 1))));
        replies[49].error("DEADLOCK");
        let logged = client.ok("LOCK.LOG").column("detail")[0].len();
        assert!(logged <= 4096, "{logged} bytes in one entry");
    });
}
