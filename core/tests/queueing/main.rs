//! Seeded clients of one node take every kind of lock, wait, resend, hang up and stall. The auditor
//! judges what they are told. `tests/cluster` has the faults.

mod auditor;
#[path = "../support/mod.rs"]
mod support;

use auditor::{Ask, Auditor};
use fencepost_core::policy::{Ending, Facts, NoPolicy, Objection, Policy};
use fencepost_core::recovery::Ledger;
use fencepost_core::*;
use rand::prelude::*;
use support::{BOOT, Effects, START, clocks, engine, key};

const NAMES: u8 = 5;
const OWNERS: usize = 8;

struct ByPriority;

impl Policy for ByPriority {
    fn on_queue(&mut self, facts: &Facts<'_>) -> Result<i64, Objection> {
        Ok(-i64::from(facts.priority))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// The auditor can then judge progress too.
    Blocking,
    AlsoPolling,
}

#[derive(Clone, Default)]
struct Client {
    asking: Option<(Ask, Patience)>,
    blocked: Option<WaiterId>,
    /// Recent grants, held or not, so that late commands happen too.
    grants: Vec<(Vec<u8>, Token)>,
}

struct World {
    mode: Mode,
    rng: StdRng,
    primary: Engine<ByPriority>,
    replica: Engine<ByPriority>,
    out: Effects,
    clients: Vec<Client>,
    auditor: Auditor,
    grants: usize,
    deadlocks: usize,
}

fn with_names<T>(names: &[u8], work: impl FnOnce(&[&[u8]]) -> T) -> T {
    work(&names.chunks(1).collect::<Vec<_>>())
}

fn replay(engine: &mut Engine<ByPriority>, now: Instant, records: &[(Vec<u8>, Vec<u8>)]) {
    for (name, bytes) in records {
        engine.apply(now, key(name), &record::read(bytes, clocks(now)).unwrap());
    }
}

impl World {
    fn new(seed: u64, mode: Mode) -> Self {
        let mut primary = engine(ByPriority);
        primary.tick(clocks(START));
        Self {
            mode,
            rng: StdRng::seed_from_u64(seed),
            primary,
            replica: engine(ByPriority),
            out: Effects::at(START),
            clients: vec![Client::default(); OWNERS],
            auditor: Auditor::default(),
            grants: 0,
            deadlocks: 0,
        }
    }

    fn step(&mut self) {
        let owner = self.rng.random_range(0..OWNERS);
        match self.rng.random_range(0..1000) {
            0..400 => self.acquire(owner),
            400..780 => self.use_grant(owner),
            780..810 => self.cancel(owner),
            810..840 => self.hang_up(owner),
            roll => self.pass(Millis(1 + roll % 60)),
        }
        self.settle();
    }

    fn acquire(&mut self, owner: usize) {
        let (rng, client, now) = (&mut self.rng, &mut self.clients[owner], self.out.now);
        let (ask, patience) = client.asking.clone().unwrap_or_else(|| {
            let count = *[1, 1, 1, 2, 3].choose(rng).unwrap();
            let mut names = (0..NAMES).choose_multiple(rng, count);
            names.sort_unstable();
            let limit = *[1, 1, 2, 3, u32::MAX as usize].choose(rng).unwrap();
            let patience = match rng.random_range(0..6) {
                0 => Patience::Try,
                1 if self.mode != Mode::Blocking => Patience::Queue(Millis(200)),
                _ => Patience::Wait(Millis::MAX),
            };
            (
                Ask {
                    names,
                    limit,
                    priority: rng.random_range(0..2),
                },
                patience,
            )
        });
        let (ttl, limit) = (
            Some(Millis(rng.random_range(1..600))),
            Limit::from(ask.limit as u32),
        );
        let acquired = with_names(&ask.names, |names| {
            let (owner, priority) = (Owner(&[owner as u8]), ask.priority);
            self.primary.acquire(
                now,
                &self.primary.hash_keys(Db(0), names),
                &Request {
                    owner,
                    ttl,
                    patience,
                    limit,
                    priority,
                    mirrors: false,
                },
                &mut self.out,
            )
        });
        client.asking = Some((ask.clone(), patience));
        match acquired {
            Ok(Acquired::Waiting(id)) => {
                if client.blocked.replace(id).is_none() {
                    self.primary.attach(id, Caller(owner));
                }
                self.auditor.waits(owner, &ask);
            }
            Ok(Acquired::NotGranted) if patience != Patience::Try => {}
            Ok(Acquired::NotGranted) => self.told(owner, Ok(None)),
            Ok(Acquired::Granted(grant)) => self.out.answers.push((Caller(owner), Ok(Some(grant)))),
            Err(why) => self.told(owner, Err(why)),
        }
    }

    fn told(&mut self, owner: usize, answer: Result<Option<Grant>, Refusal>) {
        let (client, now) = (&mut self.clients[owner], self.out.now);
        let (ask, patience) = client.asking.take().expect("one answer for each request");
        client.blocked = None;
        match answer {
            Ok(Some(grant)) if grant.is_new => {
                let lease = (grant.token.0, (grant.at + grant.ttl).0);
                self.auditor.granted(
                    now.0,
                    owner,
                    &ask,
                    lease,
                    matches!(patience, Patience::Queue(_)),
                );
                client.grants.insert(0, (ask.names, grant.token));
                client.grants.truncate(3);
                self.grants += 1;
            }
            Ok(Some(resent)) => {
                assert!(self.auditor.holds(now.0, resent.token.0));
                self.auditor.resent(&ask, resent.token.0);
            }
            Err(Refusal::Deadlock(cycle)) if self.mode == Mode::Blocking => {
                self.auditor.waits(owner, &ask);
                assert!(
                    self.auditor.deadlocked(now.0).contains(&owner),
                    "false alarm: {cycle}"
                );
                self.deadlocks += 1;
            }
            _ => {}
        }
        self.auditor.gives_up(owner);
    }

    fn use_grant(&mut self, index: usize) {
        let Some((names, token)) = self.clients[index].grants.choose(&mut self.rng).cloned() else {
            return;
        };
        let (now, holder) = (self.out.now, (Owner(&[index as u8]), token));
        let believes = self.auditor.holds(now.0, token.0);
        let (primary, out) = (&mut self.primary, &mut self.out);
        let is_held = with_names(&names, |names| match self.rng.random_range(0..4) {
            0 => primary
                .check(now, &primary.hash_key(key(names[0])), token)
                .is_ok(),
            1 => {
                let renewed =
                    primary.renew(now, &primary.hash_keys(Db(0), names), holder, None, out);
                renewed
                    .map(|grant| self.auditor.renewed(now.0, token.0, (now + grant.ttl).0))
                    .is_ok()
            }
            _ => {
                self.auditor.released(token.0);
                primary.release(now, &primary.hash_keys(Db(0), names), holder, out) == Ok(true)
            }
        });
        assert!(
            is_held == believes,
            "{token:?}: held {is_held}, believed {believes}"
        );
    }

    fn cancel(&mut self, owner: usize) {
        if let Some((ask, _)) = self.clients[owner].asking.clone() {
            self.primary.cancel(
                self.out.now,
                key(&ask.names[..1]),
                Owner(&[owner as u8]),
                &mut self.out,
            );
            if self.clients[owner].blocked.is_none() {
                self.told(owner, Ok(None));
            }
        }
    }

    /// The client comes back at once, or a little later.
    fn hang_up(&mut self, owner: usize) {
        if let Some(id) = self.clients[owner].blocked.take() {
            self.primary.hang_up(self.out.now, id, Caller(owner));
            self.auditor.hangs_up(owner);
            self.settle();
            self.use_grant((owner + 1) % OWNERS);
            self.settle();
            self.acquire(owner);
        }
    }

    fn pass(&mut self, time: Millis) {
        self.out.now = self.out.now + time;
        self.out.sweep(&mut self.primary);
        self.primary.tick(clocks(self.out.now));
    }

    /// Runs the timer, delivers answers, replicates, and audits the result.
    fn settle(&mut self) {
        let now = self.out.now;
        self.out.run_due(&mut self.primary);
        for (caller, answer) in std::mem::take(&mut self.out.answers) {
            self.told(caller.0, answer);
        }
        replay(
            &mut self.replica,
            now,
            &std::mem::take(&mut self.out.records),
        );
        let names: Vec<u8> = (0..NAMES).collect();
        for engine in [&self.primary, &self.replica] {
            engine.check_invariants(now, names.chunks(1).map(key));
        }
        for name in names.chunks(1).map(key) {
            let (own, copied) = (self.primary.holds(name), self.replica.holds(name));
            assert!(own.eq(copied), "the replica differs");
        }
        if self.mode == Mode::Blocking {
            assert_eq!(self.auditor.missed_wake_up(now.0), None, "missed wake-up");
            assert_eq!(self.auditor.deadlocked(now.0), [], "missed deadlock");
        }
    }

    fn run(seed: u64, mode: Mode) -> Self {
        println!("seed {seed}");
        let mut world = Self::new(seed, mode);
        (0..2500).for_each(|_| world.step());
        // Every waiter is served in the end, and nothing is left behind.
        for _ in 0..100 {
            world.pass(Millis(300));
            world.settle();
        }
        assert!(
            world.clients.iter().all(|client| client.blocked.is_none()),
            "a waiter starved"
        );
        assert_eq!(
            (world.primary.lock_count(), world.primary.waiter_count()),
            (0, 0)
        );
        world
    }
}

#[test]
#[should_panic(expected = "the digest of cell")]
fn the_invariants_catch_a_ledger_that_has_lost_a_lease() {
    let mut engine = engine(NoPolicy);
    support::acquire(&mut engine, START, "x", 100);
    *engine.ledger() = Ledger::new(BOOT);
    support::acquire(&mut engine, START, "y", 100);
    let (hashed_keys, out) = ([engine.hash_key(key(b"x"))], &mut Effects::at(START));
    engine.revoke(START, &hashed_keys, (Token(START.0), Ending::Revoked), out);
    engine.check_invariants(START, [key(b"x"), key(b"y")]);
}

#[test]
fn locks_are_exclusive_fenced_fair_and_free_of_deadlock() {
    let worlds = (0..200).map(|seed| World::run(seed, Mode::Blocking));
    let (grants, deadlocks) = worlds.fold((0, 0), |sum, world| {
        (sum.0 + world.grants, sum.1 + world.deadlocks)
    });
    assert!(
        grants > 20_000 && deadlocks > 1000,
        "too tame: {grants} grants, {deadlocks} deadlocks"
    );
}

#[test]
fn polling_keeps_the_promises_too() {
    let grants: usize = (0..200)
        .map(|seed| World::run(seed, Mode::AlsoPolling).grants)
        .sum();
    assert!(grants > 20_000, "too tame: {grants} grants");
}
