//! The recovery file on a disk that keeps only what has been synced, and any pages besides.

mod support;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fencepost_core::policy::{Facts, NoPolicy, Objection, Offer, Policy, Terms};
use fencepost_core::recovery::{Evidence, Ledger, SyncId};
use fencepost_core::*;
use rand::prelude::*;
use support::{BOOT, Effects, START, acquire, clocks, engine, key};

const PAGE: usize = 4096;
const HOUR: Millis = Millis(3_600_000);

/// A name's prefix selects a term of an hour.
struct WithTerms;

impl Policy for WithTerms {
    fn on_acquire(&mut self, facts: &Facts<'_>) -> Result<Offer, Objection> {
        let (ttl, mut terms) = (facts.builtin_ttl(), Terms::default());
        match facts.name[0] {
            b'm' => terms.hold_min = HOUR,
            b'd' => terms.expiry_delay = HOUR,
            _ => {}
        }
        Ok(Offer { ttl, terms })
    }
}

fn grant(engine: &mut Engine<WithTerms>, now: Instant, name: &str, ttl: Millis) -> Grant {
    let request = Request {
        owner: Owner(b"holder"),
        ttl: Some(ttl),
        patience: Patience::Try,
        limit: Limit::EXCLUSIVE,
        priority: 0,
        mirrors: false,
    };
    let hashed_keys = [engine.hash_key(key(name.as_bytes()))];
    match engine.acquire(now, &hashed_keys, &request, &mut Effects::at(now)) {
        Ok(Acquired::Granted(grant)) => grant,
        other => panic!("{other:?}"),
    }
}

fn mapped_file() -> &'static [AtomicU64] {
    Vec::from_iter((0..Ledger::WORDS).map(|_| AtomicU64::new(0))).leak()
}

/// A server that has lost all its data.
fn restart(file: &[u8], boot: &[u8], at: Clocks) -> Engine<NoPolicy> {
    let mut engine = engine(NoPolicy);
    engine.resume(
        at.now,
        &Evidence::read(file, boot, at, Millis::MAX),
        Role::Primary,
    );
    engine
}

/// Each page is one file's or the other's.
fn mix(rng: &mut StdRng, older: &[u8], newer: &[u8]) -> Vec<u8> {
    let pages = older.chunks(PAGE).zip(newer.chunks(PAGE));
    let pages: Vec<_> = pages
        .map(|both| if rng.random() { both.0 } else { both.1 })
        .collect();
    pages.concat()
}

/// Cuts the power after a run of grants, and counts the names that open while a holder was told.
fn names_freed_early(seed: u64, waits_for_syncs: bool) -> usize {
    let (mut rng, mut engine, mut now) = (StdRng::seed_from_u64(seed), engine(WithTerms), START);
    engine.tick(clocks(now));
    engine.ledger().keep_in(mapped_file());
    let (mut on_disk, mut being_synced) = (engine.ledger().bytes(), None);
    let mut grants: Vec<(String, Instant, Option<SyncId>)> = Vec::new();
    for step in 0..rng.random_range(1..60) {
        match rng.random_range(0..4) {
            0 => {
                now = now + Millis(rng.random_range(0..70_000));
                engine.tick(clocks(now));
            }
            1 => match being_synced.take() {
                Some(bytes) => {
                    on_disk = bytes;
                    engine.ledger().disk.synced();
                }
                None if engine.ledger().disk.wants_sync() => {
                    engine.ledger().begin_sync();
                    being_synced = Some(engine.ledger().bytes());
                }
                None => {}
            },
            _ => {
                let kind = *b"ppppppmd".choose(&mut rng).unwrap() as char;
                let (name, ttl) = (
                    format!("{kind}{step}"),
                    Millis(1000 << rng.random_range(0..12)),
                );
                let reopens = match kind {
                    'm' => now + ttl.max(HOUR),
                    'd' => now + ttl + HOUR,
                    _ => now + ttl,
                };
                let awaits = grant(&mut engine, now, &name, ttl).awaits;
                grants.push((name, reopens, awaits.filter(|_| waits_for_syncs)));
            }
        }
    }
    let ledger = engine.ledger();
    let mut restarted = restart(
        &mix(&mut rng, &on_disk, &ledger.bytes()),
        b"next boot",
        clocks(now),
    );
    let told =
        (grants.iter()).filter(|(_, _, awaits)| awaits.is_none_or(|it| ledger.disk.has_ended(it)));
    told.filter(|(name, reopens, _)| {
        now < *reopens && acquire(&mut restarted, Instant(reopens.0 - 1), name, 1).is_some()
    })
    .count()
}

#[test]
fn a_power_loss_frees_no_name_whose_grant_was_told() {
    (0..300).for_each(|seed| assert_eq!(names_freed_early(seed, true), 0, "seed {seed}"));
}

#[test]
fn it_would_if_long_grants_were_told_at_once() {
    assert!((0..300).any(|seed| names_freed_early(seed, false) > 0));
}

#[test]
fn only_a_grant_that_is_longer_than_the_file_covers_waits() {
    let (mut engine, file) = (engine(WithTerms), mapped_file());
    engine.tick(clocks(START));
    engine.ledger().keep_in(file);
    let mut names = (0..).map(|index| format!("p{index}"));
    let mut waits = |engine: &mut Engine<WithTerms>, ttl_ms| {
        engine.ledger().begin_sync();
        engine.ledger().disk.synced();
        let awaits = grant(engine, START, &names.next().unwrap(), Millis(ttl_ms)).awaits;
        awaits.is_some()
    };
    let waited = [30_000, 30_001, 30_001, 100, 90_000, 60_000].map(|ms| waits(&mut engine, ms));
    assert_eq!(waited, [false, true, false, false, true, false]);
    file.iter().for_each(|word| word.store(0, Relaxed));
    assert!(waits(&mut engine, 100), "the mapping has failed");
}

#[test]
fn a_crash_keeps_a_lost_leases_terms() {
    let mut engine = engine(WithTerms);
    engine.tick(clocks(START));
    let ttl = Millis(1000);
    let names = [
        ("m", START + HOUR),
        ("d", START + ttl + HOUR),
        ("p", START + ttl),
    ];
    for (name, _) in names {
        grant(&mut engine, START, name, ttl);
    }
    let mut restarted = restart(&engine.ledger().bytes(), BOOT, clocks(START));
    for (name, reopens) in names {
        assert_eq!(
            acquire(&mut restarted, Instant(reopens.0 - 1), name, 1),
            None
        );
        assert!(
            acquire(&mut restarted, reopens, name, 1).is_some(),
            "{name}"
        );
    }
}

#[test]
fn a_stop_while_the_file_changes_hands_frees_nothing_however_the_clock_has_stepped() {
    let mut rng = StdRng::seed_from_u64(1);
    for wall_us in [START.0 - HOUR.micros(), START.0, START.0 + HOUR.micros()] {
        let mut last_run = engine(NoPolicy);
        acquire(&mut last_run, START, "job", 600_000).unwrap();
        last_run.tick(Clocks {
            now: START,
            wall_us,
        });
        let (old, now) = (last_run.ledger().bytes(), Instant(wall_us));
        let mut this_run = restart(&old, BOOT, clocks(now));
        this_run.tick(clocks(now));

        let stages = this_run.ledger().takeover_stages(&old, clocks(now));
        let files = [vec![old], stages, vec![this_run.ledger().bytes()]].concat();
        for pair in files.windows(2) {
            for _ in 0..20 {
                let mut next_run = restart(&mix(&mut rng, &pair[0], &pair[1]), BOOT, clocks(now));
                assert_eq!(
                    acquire(&mut next_run, now + Millis(599_999), "job", 1),
                    None
                );
            }
        }
    }
}
