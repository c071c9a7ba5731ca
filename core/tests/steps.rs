//! No step does unbounded work, and what it leaves is done in later ones.

mod support;

use fencepost_core::bounds::*;
use fencepost_core::insight::RankBy;
use fencepost_core::policy::NoPolicy;
use fencepost_core::recovery::Evidence;
use fencepost_core::*;
use support::{BOOT, Effects, START, clocks, engine, key};

const LONG: Millis = Millis(600_000);
const WAIT: Patience = Patience::Wait(Millis::MAX);

struct Server {
    engine: Engine<NoPolicy>,
    out: Effects,
    waiters: Vec<WaiterId>,
}

fn names(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("name:{index:06}")).collect()
}

impl Server {
    fn new() -> Self {
        let mut engine = engine(NoPolicy);
        engine.settings.max_waiters = usize::MAX;
        Self {
            engine,
            out: Effects::at(START),
            waiters: Vec::new(),
        }
    }

    fn ask(
        &mut self,
        names: &[String],
        owner: &str,
        limit: Limit,
        patience: Patience,
    ) -> Result<Acquired, Refusal> {
        let request = Request {
            owner: Owner(owner.as_bytes()),
            ttl: Some(LONG),
            patience,
            limit,
            priority: 0,
            mirrors: false,
        };
        let hashed_keys = self.engine.hash_keys(Db(0), names);
        let acquired = self
            .engine
            .acquire(self.out.now, &hashed_keys, &request, &mut self.out);
        if let Ok(Acquired::Waiting(id)) = acquired {
            self.engine.attach(id, Caller(self.waiters.len()));
            self.waiters.push(id);
        }
        acquired
    }

    /// A writer holds the names, and `readers` wait for them all.
    fn queue_readers(&mut self, names: &[String], readers: usize) -> Token {
        let Ok(Acquired::Granted(grant)) = self.ask(names, "writer", Limit::EXCLUSIVE, WAIT) else {
            panic!("the names are not free");
        };
        for reader in 0..readers {
            self.ask(names, &format!("reader:{reader}"), Limit::Shared, WAIT)
                .unwrap();
        }
        self.out.records.clear();
        grant.token
    }

    /// Runs each step that is due, and gives the most changes that any made, the last included.
    fn most_changes_in_a_step(&mut self) -> usize {
        let (now, mut most) = (self.out.now, 0);
        loop {
            most = most.max(std::mem::take(&mut self.out.records).len());
            if !self.engine.time_out_one(now, &mut self.out) {
                match self.engine.pop_woken(now) {
                    Some(woken) => self
                        .engine
                        .expire_and_serve(now, woken.as_key(), &mut self.out),
                    None => return most,
                }
            }
        }
    }

    /// Asserts that each step is short, and gives the number of locks ended.
    fn carry_out(&mut self, mut revocation: Revocation) -> usize {
        loop {
            let answered = self.out.answers.len();
            self.out.records.clear();
            match self.engine.next_to_revoke(START, &mut revocation) {
                Next::Name(_) => self
                    .engine
                    .revoke_next(START, &mut revocation, &mut self.out),
                Next::StillSearching => {}
                Next::Done => return revocation.count,
            }
            assert!(self.out.records.len() + self.out.answers.len() - answered <= STEP_WORK);
        }
    }

    fn check_invariants(&self, names: &[String]) {
        let keys = names.iter().map(|name| key(name.as_bytes()));
        self.engine.check_invariants(self.out.now, keys);
    }
}

#[test]
fn a_release_that_lets_many_in_hands_on_a_little_at_a_time_and_in_order() {
    for (size, readers) in [(SET_NAMES, 40), (100, 200), (1, 5000)] {
        let (mut server, names) = (Server::new(), names(size));
        let token = server.queue_readers(&names, readers);
        let (hashed_keys, writer) = (server.engine.hash_keys(Db(0), &names), Owner(b"writer"));
        let released = server
            .engine
            .release(START, &hashed_keys, (writer, token), &mut server.out);
        assert_eq!(released, Ok(true));
        assert!(server.out.records.len() < STEP_WORK + size);
        server.out.records.clear();

        let barged = server.ask(&names[..1], "late", Limit::Shared, Patience::Try);
        assert_eq!(barged, Ok(Acquired::NotGranted));
        assert!(server.most_changes_in_a_step() < STEP_WORK + size);
        let answers = server.out.answers.iter();
        let granted = answers.filter(|(_, answer)| matches!(answer, Ok(Some(_))));
        assert!(granted.map(|(caller, _)| caller.0).eq(0..readers));
        server.check_invariants(&names);
    }
}

#[test]
fn shared_leases_on_a_sets_names_expire_a_little_at_a_time() {
    let (mut server, names) = (Server::new(), names(SET_NAMES));
    for reader in 0..50 {
        server
            .ask(&names, &format!("reader:{reader}"), Limit::Shared, WAIT)
            .unwrap();
    }
    server.out = Effects::at(START + LONG);
    server
        .ask(&names, "writer", Limit::EXCLUSIVE, WAIT)
        .unwrap();
    assert!(server.most_changes_in_a_step() < STEP_WORK + SET_NAMES);
    assert!(matches!(server.out.answers[..], [(_, Ok(Some(_)))]));
    server.check_invariants(&names);
}

#[test]
fn many_waiters_are_turned_away_a_few_at_a_time() {
    let (mut server, names) = (Server::new(), names(1));
    server.queue_readers(&names, 5000);
    server.engine.wake_all();
    while let Some(woken) = server.engine.pop_woken(START) {
        let before = server.out.answers.len();
        (server.engine).turn_away(START, woken.as_key(), &Refusal::Moved, &mut server.out);
        assert!(server.out.answers.len() - before < STEP_WORK);
    }
    assert_eq!(
        (server.out.answers.len(), server.engine.waiter_count()),
        (5000, 0)
    );
}

#[test]
fn waking_every_name_reaches_the_last_however_often_it_is_asked_for() {
    let (mut server, names) = (Server::new(), names(100));
    for name in names.chunks(1) {
        server.queue_readers(name, 1);
    }
    let woken = (0..2 * names.len()).map(|_| {
        server.engine.wake_all();
        server.engine.pop_woken(START).unwrap().name.to_vec()
    });
    assert!(woken.eq(names.iter().chain(&names).map(|name| name.as_bytes())));
}

#[test]
fn a_waiter_that_has_hung_up_is_passed_over_before_the_timer_runs() {
    let (mut server, names) = (Server::new(), names(1));
    let token = server.queue_readers(&names, 2);
    server.engine.hang_up(START, server.waiters[0], Caller(0));
    let (hashed_keys, writer) = (server.engine.hash_keys(Db(0), &names), Owner(b"writer"));
    (server.engine)
        .release(START, &hashed_keys, (writer, token), &mut server.out)
        .unwrap();
    let holders = server
        .engine
        .holds(hashed_keys[0].key)
        .map(|hold| hold.owner);
    assert!(holders.eq([Owner(b"reader:1")]));
}

#[test]
fn waiters_are_bounded_by_the_names_that_they_await() {
    let (mut server, names) = (Server::new(), names(SET_NAMES));
    server.engine.settings.max_waiters = 2 * SET_NAMES + 1;
    server.queue_readers(&names, 2);
    let full = server.ask(&names[..2], "two", Limit::Shared, WAIT);
    assert!(matches!(full, Err(Refusal::QueueFull(_))));
    assert!(matches!(
        server.ask(&names[..1], "one", Limit::Shared, WAIT),
        Ok(Acquired::Waiting(_))
    ));
}

#[test]
fn a_view_gives_every_listed_waiter_a_reason_and_few_links_in_all() {
    let (mut server, names) = (Server::new(), names(SET_NAMES));
    server
        .ask(&names[SET_NAMES - 1..], "holder", Limit::EXCLUSIVE, WAIT)
        .unwrap();
    for set in 0..LISTED {
        server
            .ask(&names, &format!("set:{set}"), Limit::EXCLUSIVE, WAIT)
            .unwrap();
    }
    let view = server.engine.view(START, key(names[0].as_bytes()));
    let links = || view.waiters.iter().map(|waiter| waiter.blocked_by.len());
    assert_eq!(links().filter(|&links| links > 0).count(), LISTED);
    assert!(links().sum::<usize>() <= LISTED + LISTED_LINKS);
    assert_eq!(
        view.waiters[0].blocked_by[0].name,
        names[SET_NAMES - 1].as_bytes()
    );
}

#[test]
fn the_top_names_are_found_among_more_queues_than_are_looked_at() {
    let (mut server, names) = (Server::new(), names(20 * RANKED_QUEUES));
    let hot = names.len() / 2;
    for (index, name) in names.chunks(1).enumerate() {
        server.queue_readers(name, if index == hot { 9 } else { 1 + index % 3 });
        server.out.now = server.out.now + Millis(1);
    }
    for (by, expected) in [(RankBy::Waiters, hot), (RankBy::Wait, 0)] {
        let top = server.engine.top(server.out.now, by, 10);
        assert_eq!(*top[0].key.name, *names[expected].as_bytes());
    }
}

#[test]
fn a_page_of_shared_names_stops_at_its_count() {
    let (mut server, names) = (Server::new(), names(20_000));
    for name in names.chunks(1) {
        for owner in ["first", "second"] {
            (server.ask(name, owner, Limit::Shared, Patience::Try)).unwrap();
        }
    }
    let (mut next, mut seen) = (Some(Cursor::default()), Vec::new());
    while let Some(cursor) = next {
        let page;
        (page, next) = (server.engine).list(START, Db(0), (cursor, 3), &Pattern::new(b"*"));
        // Names that share a position come together.
        assert!(page.len() <= 5, "{}", page.len());
        seen.extend(page.iter().map(|lock| lock.name));
    }
    seen.sort_unstable();
    assert!(seen.into_iter().eq(names.iter().map(String::as_bytes)));
}

#[test]
fn ending_recovery_revokes_many_holders_a_little_at_a_time() {
    let (mut crashed, mut server, names) = (Server::new(), Server::new(), names(1));
    crashed.engine.tick(clocks(START));
    crashed.queue_readers(&names, 0);
    for reader in 0..5000 {
        server
            .ask(&names, &format!("reader:{reader}"), Limit::Shared, WAIT)
            .unwrap();
    }
    let evidence = Evidence::read(&crashed.engine.ledger().bytes(), BOOT, clocks(START), LONG);
    server.engine.resume(START, &evidence, Role::Primary);
    assert_eq!(
        server.carry_out(Revocation::end_recovery(slots::Slots::all())),
        1
    );
    let next = server.ask(&names, "next", Limit::EXCLUSIVE, Patience::Try);
    assert!(matches!(next, Ok(Acquired::Granted(_))));
}

#[test]
fn a_purge_ends_many_locks_and_waits_a_little_at_a_time() {
    let (mut server, names) = (Server::new(), names(3000));
    for name in names[1..].chunks(1) {
        server.queue_readers(name, 0);
    }
    server.queue_readers(&names[..1], 2000);
    let purge = Revocation::purge(Db(0), Pattern::new(b"name:00[01]*"));
    assert_eq!(server.carry_out(purge), 2000);
    let answers = server.out.answers.iter().map(|(_, answer)| answer);
    assert!(answers.eq(&vec![Err(Refusal::Purged); 2000]));
    assert_eq!(server.engine.lock_count(), 1000);
    server.check_invariants(&names);
}

#[test]
fn a_listing_has_each_lasting_lock_once_however_the_table_changes_meanwhile() {
    let (mut server, lasting) = (Server::new(), names(20_000));
    for name in lasting.chunks(1) {
        server.ask(name, "first", Limit::Shared, WAIT).unwrap();
    }
    let (all, mut cursor, mut listed) =
        (Pattern::new(b"name:*"), Some(Cursor::default()), Vec::new());
    for page in 0.. {
        let Some(from) = cursor else { break };
        let locks;
        (locks, cursor) = server.engine.list(START, Db(0), (from, 7), &all);
        assert!(locks.len() < 40);
        listed.extend(locks.iter().map(|lock| lock.name.to_vec()));
        // The table grows fivefold and shrinks again, and some locks gain a second holder.
        match page % 500 {
            100 => (0..80).for_each(|set| {
                let mut passing =
                    Vec::from_iter((0..1000).map(|index| format!("other:{set}:{index}")));
                passing.sort();
                server.queue_readers(&passing, 0);
            }),
            350 => _ = server.carry_out(Revocation::purge(Db(0), Pattern::new(b"other:*"))),
            _ => {
                _ = server.ask(
                    &lasting[page % lasting.len()..][..1],
                    "second",
                    Limit::Shared,
                    WAIT,
                )
            }
        }
    }
    listed.sort();
    assert!(listed.iter().eq(lasting.iter().map(String::as_bytes)));
}
