//! Steps of the wall clock change no lease, and clocks 5 s apart cut none short and lower no token.

use std::thread;
use std::time::{Duration, Instant};

use fencepost_tests::{Deployment, Flavor, Holds, Migration, Server, WallClock, each_flavor};

const HOUR_S: i64 = 3_600;
const SKEWS_S: [i64; 2] = [5, -5];

/// A lease, beside the test's own knowledge of when it began.
struct Lease {
    token: i64,
    ttl_ms: i64,
    asked: Instant,
    answered: Instant,
}

impl Lease {
    fn take(server: &Server, ttl_ms: i64) -> Self {
        let asked = Instant::now();
        let token = server
            .call(format!("LOCK.ACQUIRE {{b}}job alice TTL {ttl_ms}"))
            .token();
        Self {
            token,
            ttl_ms,
            asked,
            answered: Instant::now(),
        }
    }

    /// Asserts that the lease is no shorter than promised, and at most `slack_ms` longer.
    #[track_caller]
    fn assert_left(&self, server: &Server, slack_ms: i64) {
        let left_since = |start: Instant| self.ttl_ms - start.elapsed().as_millis() as i64;
        let most = left_since(self.answered) + slack_ms;
        let left = server
            .call(format!("LOCK.CHECK {{b}}job {}", self.token))
            .int();
        let least = left_since(self.asked);
        assert!(
            (least - 2..=most + 2).contains(&left),
            "{left} ms left, not {least} to {most}"
        );
    }

    /// Asserts that the lease has moved to `server` uncut, and that tokens there are larger.
    #[track_caller]
    fn assert_moved(&self, server: &Server, freed: &Holds) {
        // The skew bound, the skew itself, and time in transit.
        self.assert_left(server, 15_000);
        freed.assert_succeeded(server);
    }
}

fn server_on(clock: &WallClock, flavor: Flavor) -> Server {
    clock.drive(Server::builder(flavor)).start()
}

/// Holds that leave only their tokens behind.
fn freed(server: &Server) -> Holds {
    let holds = Holds::take(server, "{b}");
    holds.release(server);
    holds
}

#[test]
fn a_step_neither_shortens_nor_lengthens_a_lease() {
    each_flavor(|flavor| {
        let clock = WallClock::ahead(0);
        let server = server_on(&clock, flavor);
        let (lease, holds) = (Lease::take(&server, 30_000), Holds::take(&server, ""));
        for offset in [HOUR_S, 0, -HOUR_S, 0] {
            clock.set(offset);
            clock.assert_reached(&server, "");
            // Long enough for the server's timers and cron to act on the step.
            assert!(server.call("LOCK.ACQUIRE {b}job bob WAIT 300").is_nil());
            lease.assert_left(&server, 0);
            holds.assert_intact(&server);
        }
    });
}

#[test]
fn a_waiter_is_served_when_the_lease_really_ends() {
    each_flavor(|flavor| {
        for offset in [HOUR_S, -HOUR_S] {
            let clock = WallClock::ahead(0);
            let server = server_on(&clock, flavor);
            let lease = Lease::take(&server, 2_000);
            let mut bob = server.client();
            bob.send("LOCK.ACQUIRE {b}job bob WAIT 30000");
            // No more commands: the idle server must wake by itself.
            thread::sleep(Duration::from_millis(200));
            clock.set(offset);
            let (grant, waited) = (bob.read(), lease.asked.elapsed());
            clock.assert_reached(&server, "");
            assert!(grant.token() > lease.token);
            assert!(waited >= Duration::from_secs(2));
        }
    });
}

#[test]
fn a_step_leaves_no_mark_on_tokens() {
    each_flavor(|flavor| {
        let clock = WallClock::ahead(0);
        let server = server_on(&clock, flavor);
        let tokens = [0, HOUR_S, -HOUR_S, 0].map(|offset| {
            clock.set(offset);
            clock.assert_reached(&server, "");
            let token = server.call("LOCK.ACQUIRE job alice").token();
            server.ok(format!("LOCK.RELEASE job alice {token}"));
            token
        });
        assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
        assert!(tokens[3] - tokens[0] < 600_000_000, "{tokens:?}");
    });
}

#[test]
fn a_step_on_one_node_ends_no_lease_on_its_replica() {
    each_flavor(|flavor| {
        let clock = WallClock::ahead(0);
        let mut pair = Deployment::pair(
            Server::builder(flavor),
            clock.drive(Server::builder(flavor)),
        );
        let (lease, freed) = (Lease::take(&pair.nodes[0], 60_000), freed(&pair.nodes[0]));
        pair.settle();
        clock.set(HOUR_S);
        pair.fail_over(0, 1);
        clock.assert_reached(&pair.nodes[1], "");
        lease.assert_moved(&pair.nodes[1], &freed);
    });
}

#[test]
fn a_restart_with_a_skewed_clock_keeps_leases_and_tokens() {
    each_flavor(|flavor| {
        for (skew, settings) in SKEWS_S
            .into_iter()
            .flat_map(|s| [(s, ""), (s, "--appendonly yes")])
        {
            let clock = WallClock::ahead(0);
            let mut server = clock.drive(Server::builder(flavor)).args(settings).start();
            let (lease, freed) = (Lease::take(&server, 60_000), freed(&server));
            server.shutdown("SAVE");
            clock.set(skew);
            server.restart();
            clock.assert_reached(&server, "");
            lease.assert_moved(&server, &freed);
        }
    });
}

#[test]
fn a_crash_with_a_skewed_clock_holds_a_name_for_its_whole_lease() {
    each_flavor(|flavor| {
        for skew in SKEWS_S {
            let clock = WallClock::ahead(0);
            let mut server = server_on(&clock, flavor);
            let (lease, freed) = (Lease::take(&server, 60_000), freed(&server));
            server.kill();
            clock.set(skew);
            server.restart();
            clock.assert_reached(&server, "");
            let held_back = server.ok("LOCK.INFO {b}job").field("recovery_ms").int();
            assert!(held_back + 2 >= lease.ttl_ms - lease.asked.elapsed().as_millis() as i64);
            freed.assert_succeeded(&server);
        }
    });
}

#[test]
fn tokens_rise_across_a_crash_even_if_the_clock_lost_an_hour() {
    each_flavor(|flavor| {
        let clock = WallClock::ahead(0);
        let mut server = server_on(&clock, flavor);
        let freed = freed(&server);
        server.kill();
        clock.set(-HOUR_S);
        server.restart();
        clock.assert_reached(&server, "");
        freed.assert_succeeded(&server);
    });
}

#[test]
fn a_promotion_with_a_skewed_clock_keeps_leases_and_tokens() {
    each_flavor(|flavor| {
        for skew in SKEWS_S {
            let clock = WallClock::ahead(skew);
            let mut pair = Deployment::pair(
                Server::builder(flavor),
                clock.drive(Server::builder(flavor)),
            );
            let (lease, freed) = (Lease::take(&pair.nodes[0], 60_000), freed(&pair.nodes[0]));
            pair.settle();
            pair.fail_over(0, 1);
            clock.assert_reached(&pair.nodes[1], "");
            lease.assert_moved(&pair.nodes[1], &freed);
        }
    });
}

#[test]
fn a_slot_move_between_skewed_clocks_keeps_leases_and_tokens() {
    each_flavor(|flavor| {
        for &how in Migration::all_on(flavor) {
            let clocks = [0, 5, 0].map(WallClock::ahead);
            let cluster =
                Deployment::cluster(false, |node| clocks[node].drive(Server::builder(flavor)));
            for (node, tag) in ["{b}", "{c}", "{a}"].into_iter().enumerate() {
                clocks[node].assert_reached(&cluster.nodes[node], tag);
            }
            let lease = Lease::take(&cluster.nodes[0], 120_000);
            // To a clock that is ahead, and then to one that is behind.
            for (from, to) in [(0, 1), (1, 2)] {
                let freed = freed(&cluster.nodes[from]);
                cluster.move_slot("{b}", to, how);
                lease.assert_moved(&cluster.nodes[to], &freed);
                cluster.nodes[to].ok("LOCK.PURGE {b}[oxyrp]*");
            }
        }
    });
}
