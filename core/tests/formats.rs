//! The stored formats: what they look like, and what damage does to them.

mod support;

use fencepost_core::policy::{Ending, NoPolicy, Terms};
use fencepost_core::record::{self, Damage, Step, Writer};
use fencepost_core::recovery::{Evidence, Holdback};
use fencepost_core::*;
use rand::prelude::*;
use support::{BOOT, START, acquire, clocks, engine, key};

const HOLD: Hold<'_> = Hold {
    owner: Owner(b"me"),
    lease: Lease {
        token: Token(7),
        granted: Instant(START.0 - 5),
        deadline: Instant(START.0 + 60_000_000),
        ttl: Millis(100),
        revision: 2,
        limit: Limit(3),
        terms: Terms {
            hold_max: Millis(4),
            hold_min: Millis(5),
            expiry_delay: Millis(6),
        },
    },
};
const STEPS: [Step<Hold<'_>>; 5] = [
    Step::Clear,
    Step::Put(HOLD),
    Step::Ended(Token(8), Ending::Revoked),
    Step::Remove(Token(8)),
    Step::Evicted,
];
const RECORD_1: &[u8] = b"\x01\x80\x80\xe2\xc4\xf2\xa2\x99\x03\x00\x01\x02me\x07\x80\x8e\xce\x1c\x05\x64\x02\x03\x04\x05\x06\x03\x08\x02\x02\x08\x04";
const NODE_1: &[u8] =
    b"\x01\xc0\x84\x9f\xc5\xf2\xa2\x99\x03\x09\x01\x01\x00\x00\xe0\xd4\x03\x01\xef\x45\xe0\xd4\x03";
const LEDGER_1_HASH: u64 = 8_357_901_399_181_445_556;

/// The ledger of a server with a minute's lease on each of `held:0` and so on.
fn ledger_with(leases: usize) -> Vec<u8> {
    let mut engine = engine(NoPolicy);
    engine.tick(clocks(START));
    (0..leases).for_each(|index| {
        _ = acquire(&mut engine, START, &format!("held:{index}"), 60_000).unwrap()
    });
    engine.ledger().bytes()
}

/// A server that has lost all its data, a second later.
fn restart(ledger: &[u8], boot: &[u8]) -> (Engine<NoPolicy>, Instant) {
    let (mut engine, now) = (engine(NoPolicy), START + Millis(1000));
    let evidence = Evidence::read(ledger, boot, clocks(now), Settings::DEFAULT.max_ttl);
    engine.resume_tokens(now, &evidence);
    engine.recover(now, &evidence, 1, (Role::Primary, None));
    (engine, now)
}

fn damage(rng: &mut StdRng, original: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    let start = if rng.random() {
        rng.random_range(0..bytes.len())
    } else {
        rng.random_range(0..bytes.len().min(64))
    };
    let end = bytes.len().min(start + (1 << rng.random_range(0..20)));
    match rng.random_range(0..6) {
        0 => bytes[start] ^= 1 << rng.random_range(0..8),
        1 => bytes[start..end].fill(0),
        2 => bytes[start..end].fill(0xFF),
        3 => rng.fill(&mut bytes[start..end]),
        4 => bytes.truncate(start),
        _ => bytes.insert(start, rng.random()),
    }
    bytes
}

#[test]
fn version_1_stays_as_it_is() {
    let mut writer = Writer::default();
    STEPS
        .iter()
        .for_each(|step| writer.step(clocks(START), *step));
    let (restarted, now) = restart(&ledger_with(1), BOOT);
    let node = Holdback::encode(
        clocks(now),
        Token(9),
        restarted.recovery().holdbacks().iter(),
    );
    let ledger_hash = xxhash_rust::xxh3::xxh3_64(&ledger_with(3));
    assert_eq!(
        (writer.bytes(), &*node, ledger_hash),
        (RECORD_1, NODE_1, LEDGER_1_HASH)
    );
    assert_eq!(record::read(RECORD_1, clocks(START)).unwrap(), STEPS);
    assert_eq!(
        record::read(b"\x02", clocks(START)),
        Err(Damage::Version(2))
    );
}

#[test]
fn a_lease_in_transit_gains_at_most_the_skew_and_loses_nothing() {
    let left =
        |now: Instant, wall_us| match record::read(RECORD_1, Clocks { now, wall_us }).unwrap()[1] {
            Step::Put(hold) => (hold.lease.deadline - now).0,
            _ => unreachable!(),
        };
    let after = |ms| START + Millis(ms);
    assert_eq!(left(after(5000), after(5000).0), 60_000);
    assert_eq!(left(after(20_000), after(20_000).0), 45_000);
    assert_eq!(left(after(90_000), after(90_000).0), 0);
    assert_eq!(
        left(START, after(3_600_000).0),
        60_000,
        "the wall clock stepped forward"
    );
    assert_eq!(left(START, 0), 60_000, "the wall clock stepped back");
}

#[test]
fn damaged_records_are_refused_or_harmless() {
    let (mut rng, mut engine, mut refused) = (StdRng::seed_from_u64(1), engine(NoPolicy), 0);
    for _ in 0..100_000 {
        let bytes = damage(&mut rng, RECORD_1);
        match record::read(&bytes, clocks(START)) {
            Ok(steps) => engine.apply(START, key(b"x"), &steps),
            Err(_) => refused += 1,
        }
        if let Ok(steps) = record::read_copy(&bytes, clocks(START)) {
            assert!(steps[1..].iter().all(|step| matches!(step, Step::Put(_))));
        }
        assert!(
            engine
                .holds(key(b"x"))
                .all(|hold| !hold.owner.0.is_empty() && hold.lease.limit.is_valid())
        );
    }
    assert!(refused > 50_000);
    assert!(acquire(&mut engine, START, "y", 1).unwrap().0 < bounds::TOKENS);
}

#[test]
fn damaged_node_records_are_refused_or_harmless() {
    let (mut rng, mut engine) = (StdRng::seed_from_u64(2), engine(NoPolicy));
    for _ in 0..5000 {
        if let Ok((reading, holdbacks)) = Holdback::decode(&damage(&mut rng, NODE_1), clocks(START))
        {
            engine.observe_token(START, reading);
            engine.forget_holdbacks();
            holdbacks
                .into_iter()
                .for_each(|holdback| _ = engine.learn_holdback(START, holdback));
            assert!(
                engine
                    .recovery()
                    .status(START)
                    .is_none_or(|status| status.percent <= 100)
            );
        }
    }
    assert!(engine.token_reading(START).0 < bounds::TOKENS);
}

#[test]
fn a_damaged_ledger_errs_on_the_safe_side() {
    let (mut rng, ledger) = (StdRng::seed_from_u64(3), ledger_with(200));
    for _ in 0..500 {
        let (mut engine, _) = restart(&damage(&mut rng, &ledger), BOOT);
        for index in 0..200 {
            assert_eq!(
                acquire(
                    &mut engine,
                    START + Millis(59_999),
                    &format!("held:{index}"),
                    1
                ),
                None
            );
        }
    }
}

#[test]
fn recovery_is_narrow_and_ends_with_the_leases() {
    let (mut engine, now) = restart(&ledger_with(1000), BOOT);
    let open =
        (0..1000).filter_map(|index| acquire(&mut engine, now, &format!("other:{index}"), 1));
    assert!(
        open.inspect(|token| assert!(token.0 > START.0 + 1000))
            .count()
            > 900
    );
    assert_eq!(
        acquire(&mut engine, START + Millis(59_999), "held:0", 1),
        None
    );
    assert!(acquire(&mut engine, START + Millis(61_000), "held:0", 1).is_some());
}

#[test]
fn a_power_loss_holds_back_every_name_unless_the_stop_was_clean() {
    let (mut engine, now) = restart(&ledger_with(1), b"another boot");
    assert_eq!(
        acquire(&mut engine, now + Millis(59_999), "unrecorded", 1),
        None
    );
    assert!(acquire(&mut engine, now + Millis(60_000), "unrecorded", 1).is_some());

    let mut stopped = support::engine(NoPolicy);
    stopped.tick(clocks(START));
    stopped.ledger().close();
    let (mut engine, now) = restart(&stopped.ledger().bytes(), b"another boot");
    assert!(acquire(&mut engine, now, "unrecorded", 1).is_some());
}
