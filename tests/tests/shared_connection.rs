//! `QUEUE`: a fair place in line for callers that cannot block their connection.

use fencepost_tests::{LONG, Reply, Server, each_flavor, each_server, eventually};

#[test]
fn two_tasks_on_one_connection_take_turns() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let mut shared = server.client();
        let token = shared.take("job first");
        shared.assert_refused("job second QUEUE 600000 TTL 600000");
        let mut later = server.waiter("job later");

        assert!(shared.call(format!("LOCK.RENEW job first {token}")).int() > 0);
        shared.assert_refused("job second QUEUE 600000 TTL 600000");
        assert_eq!(shared.waiters("job"), ["second", "later"]);
        shared.release("job first", token);

        shared.assert_refused("job intruder");
        let second = shared.take("job second QUEUE 600000");
        assert!(second > token);
        shared.release("job second", second);
        assert!(later.read().token() > second);
    });
}

#[test]
fn the_lease_and_token_start_at_the_claim() {
    each_server(|_, mut client| {
        let token = client.take("job alice");
        client.assert_refused("job bob QUEUE 600000 TTL 600000");
        client.release("job alice", token);

        let info = client.ok("LOCK.INFO job");
        assert_eq!(*info.field("holder_count"), 0);
        assert_eq!(info.field("waiters").column("state"), ["reserved"]);
        client.assert_refused("job clock WAIT 200");
        let meanwhile = client.take("other carol");

        let (token, ttl, _) = client
            .call("LOCK.ACQUIRE job bob QUEUE 600000 TTL 600000")
            .grant();
        assert!(token > meanwhile);
        assert!(ttl >= LONG - 1, "ttl {ttl}");
    });
}

#[test]
fn a_place_lapses_unless_its_owner_asks_again() {
    each_server(|_, mut client| {
        client.take("job alice");
        client.pipeline([
            "LOCK.ACQUIRE job keen QUEUE 100",
            "LOCK.ACQUIRE job keen QUEUE 600000",
            "LOCK.ACQUIRE job gone QUEUE 200",
        ]);
        eventually("only the place that was not kept lapses", || {
            client.waiters("job") == ["keen"]
        });
    });
}

#[test]
fn an_unclaimed_turn_passes_on_after_at_most_its_ttl() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        client.assert_refused("job absent QUEUE 600000 TTL 100");
        let mut carol = server.waiter("job carol");
        client.release("job alice", token);
        assert!(carol.read().token() > token);
        assert_eq!(client.info_int("fencepost_grants"), 2);
    });
}

#[test]
fn cancel_gives_up_a_turn_at_once() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        client.assert_refused("job bob QUEUE 600000 TTL 600000");
        let mut carol = server.waiter("job carol");
        client.release("job alice", token);
        assert_eq!(client.call("LOCK.CANCEL job bob"), Reply::Nil);
        assert!(carol.read().token() > token);
    });
}

#[test]
fn a_place_belongs_to_its_owner_and_outlives_the_connection() {
    each_server(|server, mut client| {
        let token = client.take("y alice");
        let ask = "LOCK.MACQUIRE 2 x y bob QUEUE 600000 TTL 600000";
        assert_eq!(server.call(ask), Reply::Nil);
        eventually("bob has gone", || client.info_int("connected_clients") == 1);

        client.release("y alice", token);
        client.assert_refused("x carol");
        client.assert_refused("y carol");
        assert!(server.call(ask).token() > token);
        assert_eq!(client.holders("x"), ["bob"]);
    });
}
