//! Failover by real Sentinels, with two replicas of which one lags.

use fencepost_tests::{Holds, Link, Node, Sentinels, Server, Traffic, each_flavor, eventually};

#[test]
fn sentinel_may_promote_the_lagging_replica_and_no_answered_grant_is_lost() {
    each_flavor(|flavor| {
        let setup = Server::builder(flavor).config_file("");
        let mut primary = Node::start(setup.clone());
        let prompt = setup.clone().start();
        prompt.follow(&primary);
        // Sentinel ranks by priority before offset, so it picks this one.
        let lagging = Node::start(setup.args("--replica-priority 1"));
        lagging.replicate(primary.feed.port());
        primary.await_info("fencepost_sync_replicas", 2);
        let sentinels = Sentinels::watch(&primary, 2);

        let holds = Holds::take(&primary, "");
        let traffic = Traffic::start(&primary, "");
        primary.feed.set(Link::Stalled);
        // The prompt replica has this grant, and that is not enough.
        primary.call("LOCK.ACQUIRE job alice").error("UNCONFIRMED");
        primary.kill();
        primary.feed.set(Link::Cut);

        assert_eq!(sentinels.await_failover(primary.port()), lagging.port());
        // The other replica is ahead of its new primary, and must forget the difference.
        eventually("the other replica follows", || {
            // Sentinel closes every connection of a node that it reconfigures.
            let role = prompt.client().try_call("ROLE");
            role.is_ok_and(|role| role.items()[2] == i64::from(lagging.port()))
        });
        lagging.await_info("fencepost_sync_replicas", 1);
        let token = lagging.call("LOCK.ACQUIRE job bob TTL 600000").token();
        traffic.assert_kept(&lagging);
        holds.assert_carry_on(&lagging);
        let holders = prompt.ok("LOCK.INFO job").field("holders").clone();
        assert_eq!(*holders.items()[0].field("token"), token);
    });
}

#[test]
fn a_primary_that_sentinel_gave_up_on_grants_nothing_and_answers_its_waiter() {
    each_flavor(|flavor| {
        let setup = Server::builder(flavor).config_file("");
        let old = setup.clone().args("--fencepost.sync-replicas 1").start();
        let new = setup.start();
        new.follow(&old);
        let sentinels = Sentinels::watch(&old, 1);
        let holds = Holds::take(&old, "");
        let mut waiter = old.queue("LOCK.ACQUIRE one waiter");

        old.freeze();
        assert_eq!(sentinels.await_failover(old.port()), new.port());
        new.call("LOCK.ACQUIRE job bob").token();
        old.thaw();
        // Sentinel closes the connections of a node that it demotes.
        if let Ok(reply) = old.client().try_call("LOCK.ACQUIRE job alice") {
            let refusals = ["UNCONFIRMED", "READONLY", "UNBLOCKED", "TRYAGAIN"];
            assert!(
                refusals.iter().any(|code| reply.is_error(code)),
                "{reply:?}"
            );
        }
        eventually("the waiter hears of the demotion", || waiter.has_reply());
        if let Ok(reply) = waiter.try_read() {
            assert!(
                reply.is_error("UNBLOCKED") || reply.is_error("TRYAGAIN"),
                "{reply:?}"
            );
        }
        holds.assert_carry_on(&new);
    });
}
