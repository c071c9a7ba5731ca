//! A grant or renewal is answered only once the replicas have it, so a failover loses none.

use fencepost_tests::{Deployment, Flavor, Holds, Link, Node, Server, each_flavor, eventually};

/// For tests that expect `UNCONFIRMED`.
const HASTY: &str = "CONFIG SET fencepost.sync-timeout 100";
/// For tests that expect a grant, however slow the machine.
const PATIENT: &str = "CONFIG SET fencepost.sync-timeout 30000";

fn pair(flavor: Flavor) -> Deployment {
    let pair = Deployment::pair(Server::builder(flavor), Server::builder(flavor));
    pair.nodes[0].ok(PATIENT);
    pair
}

fn stall(primary: &Node) {
    primary.ok(HASTY);
    primary.feed.set(Link::Stalled);
}

fn resume(primary: &Node) {
    primary.ok(PATIENT);
    primary.feed.set(Link::Open);
}

#[test]
fn a_grant_that_the_promoted_replica_lacks_was_never_answered() {
    each_flavor(|flavor| {
        let mut pair = pair(flavor);
        stall(&pair.nodes[0]);
        for request in [
            "LOCK.ACQUIRE job alice",
            "LOCK.ACQUIRE job alice QUEUE 1000",
            "LOCK.ACQUIRE read alice SHARED",
            "LOCK.ACQUIRE pool alice LIMIT 2",
            "LOCK.MACQUIRE 2 x y alice",
        ] {
            pair.nodes[0].call(request).error("UNCONFIRMED");
        }
        assert_eq!(pair.nodes[0].info_int("fencepost_unconfirmed"), 5);
        pair.fail_over(0, 1);
        pair.nodes[1].call("LOCK.ACQUIRE job bob").token();
    });
}

#[test]
fn every_answered_grant_survives_a_failover() {
    each_flavor(|flavor| {
        let mut pair = pair(flavor);
        let holds = Holds::take(&pair.nodes[0], "");
        pair.fail_over(0, 1);
        holds.assert_carry_on(&pair.nodes[1]);
    });
}

#[test]
fn tokens_rise_past_grants_that_the_replica_never_saw() {
    each_flavor(|flavor| {
        let mut pair = pair(flavor);
        pair.nodes[0].ok("CONFIG SET fencepost.sync-replicas 0");
        stall(&pair.nodes[0]);
        let lost = Holds::take(&pair.nodes[0], "");
        pair.fail_over(0, 1);
        lost.assert_succeeded(&pair.nodes[1]);
    });
}

#[test]
fn unconfirmed_grants_leave_no_ghost() {
    each_flavor(|flavor| {
        let mut pair = pair(flavor);
        let primary = &pair.nodes[0];
        stall(primary);
        for owner in ["first", "second", "third"] {
            let request = format!("LOCK.MACQUIRE 2 job other {owner} TTL 600000");
            primary.call(request).error("UNCONFIRMED");
        }
        resume(primary);
        primary.call("LOCK.ACQUIRE job bob").token();
        pair.fail_over(0, 1);
        pair.nodes[1].call("LOCK.ACQUIRE other bob").token();
    });
}

#[test]
fn a_resend_waits_for_the_same_confirmation() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let primary = &pair.nodes[0];
        primary.feed.set(Link::Stalled);
        let mut copies = [primary.client(), primary.client()];
        for (sent, client) in (1..).zip(&mut copies) {
            client.send("LOCK.ACQUIRE job alice");
            primary.await_info("blocked_clients", sent);
        }
        assert!(!copies.iter().any(|client| client.has_reply()));
        primary.feed.set(Link::Open);
        let [first, second] = copies.map(|mut client| client.read().token());
        assert_eq!(first, second);
    });
}

#[test]
fn an_unconfirmed_renewal_or_resend_leaves_an_answered_grant_alone() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let primary = &pair.nodes[0];
        let token = primary.call("LOCK.ACQUIRE job alice TTL 60000").token();
        stall(primary);
        let renew = format!("LOCK.RENEW job alice {token} TTL 600000");
        for request in [&renew, &renew, "LOCK.ACQUIRE job alice"] {
            primary.call(request).error("UNCONFIRMED");
        }
        resume(primary);
        assert!(primary.call("LOCK.ACQUIRE job bob").is_nil());
        assert!(primary.call(format!("LOCK.CHECK job {token}")).int() > 60_000);
    });
}

#[test]
fn a_hand_off_waits_for_the_replica_and_a_release_does_not() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let primary = &pair.nodes[0];
        let token = primary.call("LOCK.ACQUIRE job alice TTL 600000").token();
        let mut bob = primary.queue("LOCK.ACQUIRE job bob");
        stall(primary);
        assert_eq!(primary.call(format!("LOCK.RELEASE job alice {token}")), 1);
        bob.read().error("UNCONFIRMED");
        resume(primary);
        assert!(primary.call("LOCK.ACQUIRE job carol").token() > token);
    });
}

#[test]
fn many_clients_share_one_round() {
    const CLIENTS: usize = 40;
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let (primary, replica) = (&pair.nodes[0], &pair.nodes[1]);
        let mut clients: Vec<_> = (0..CLIENTS).map(|_| primary.client()).collect();
        primary.await_info("connected_clients", CLIENTS + 1);
        replica.ok("CONFIG RESETSTAT");

        // Frozen, so that all the requests arrive in one turn of the event loop.
        primary.freeze();
        for (name, client) in clients.iter_mut().enumerate() {
            client.send(format!("LOCK.ACQUIRE {name} owner"));
        }
        primary.thaw();
        for client in &mut clients {
            client.read().token();
        }
        let asked = replica
            .info("cmdstat_replconf")
            .expect("the replica was asked");
        let rounds: usize = asked.split(['=', ',']).nth(1).unwrap().parse().unwrap();
        assert!(rounds <= CLIENTS / 10, "{asked}");
    });
}

#[test]
fn a_replica_that_is_still_loading_holds_up_nothing() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        primary.ok("DEBUG POPULATE 1000 filler 2000");
        let slow = "--key-load-delay 100000 --loading-process-events-interval-bytes 1024";
        let replica = Server::builder(flavor).args(slow).start();
        replica.ok(format!("REPLICAOF 127.0.0.1 {}", primary.port()));
        let mut names = 0..;
        eventually("the replica is loading", || {
            primary
                .call(format!("LOCK.ACQUIRE {} owner", names.next().unwrap()))
                .token();
            replica.info_int("loading") == 1
        });
        Holds::take(&primary, "").assert_carry_on(&primary);
        assert_eq!(primary.info_int("fencepost_sync_replicas"), 0);
    });
}

#[test]
fn auto_carries_on_without_a_replica_that_is_gone() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let primary = &pair.nodes[0];
        primary.feed.set(Link::Stalled);
        let mut alice = primary.client();
        alice.send("LOCK.ACQUIRE job alice");
        primary.await_info("blocked_clients", 1);
        primary.feed.set(Link::Cut);
        alice.read().token();
        assert_eq!(primary.info_int("fencepost_sync_replicas"), 0);
    });
}

#[test]
fn a_fixed_count_grants_nothing_without_its_replica() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let (old, new) = (&pair.nodes[0], &pair.nodes[1]);
        old.ok("CONFIG SET fencepost.sync-replicas 1");
        old.call("LOCK.ACQUIRE before alice").token();

        // Two primaries at once: only the new one may grant.
        new.ok("REPLICAOF NO ONE");
        old.await_info("connected_slaves", 0);
        old.ok(HASTY);
        old.call("LOCK.ACQUIRE job alice").error("UNCONFIRMED");
        new.call("LOCK.ACQUIRE job bob").token();
    });
}

#[test]
fn a_demoted_primary_confirms_nothing_that_was_pending() {
    each_flavor(|flavor| {
        let pair = pair(flavor);
        let (old, new) = (&pair.nodes[0], Server::start(flavor));
        old.feed.set(Link::Stalled);
        let mut alice = old.client();
        alice.send("LOCK.ACQUIRE job alice");
        old.await_info("blocked_clients", 1);

        // Demotion drops the replica too, which must not count as confirmation.
        old.replicate(new.port());
        let reply = alice.read();
        let refusals = ["UNBLOCKED", "TRYAGAIN", "UNCONFIRMED"];
        assert!(
            refusals.iter().any(|code| reply.is_error(code)),
            "{reply:?}"
        );
    });
}
