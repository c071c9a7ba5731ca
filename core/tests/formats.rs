//! The stored formats: what they look like, and what damage does to them.

mod support;

use fencepost_core::node::{Node, NodeRecord};
use fencepost_core::policy::{Ending, NoPolicy, Terms};
use fencepost_core::record::{self, Damage, Step, Writer};
use fencepost_core::recovery::{Evidence, Ledger};
use fencepost_core::slots::{Stage, Title};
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
        revision: Revision::Sound(2),
        limit: Limit::Holders(3),
        terms: Terms {
            hold_max: Millis(4),
            hold_min: Millis(5),
            expiry_delay: Millis(6),
        },
        is_mirrored: false,
    },
};
const STEPS: [Step<'_>; 4] = [
    Step::Clear,
    Step::Put(HOLD),
    Step::Ended(Token(8), Ending::Revoked),
    Step::Remove(Token(8)),
];
/// It ends with a step that only 0.1.0 wrote.
const RECORD_1: &[u8] = b"\x01\x80\x80\xe2\xc4\xf2\xa2\x99\x03\x00\x01\x02me\x07\x80\x8e\xce\x1c\x05\x64\x02\x03\x04\x05\x06\x03\x08\x02\x02\x08\x04";
const NODE_1: &[u8] =
    b"\x01\xc0\x84\x9f\xc5\xf2\xa2\x99\x03\x09\x01\x01\x00\x00\xe0\xd4\x03\x01\xef\x45\xe0\xd4\x03";
const LEDGER_1_HASH: u64 = 8_357_901_399_181_445_556;
const LEDGER_2_HASH: u64 = 3_366_029_791_263_148_418;
const LEDGER_1_BYTES: usize = 393_280;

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
    engine.resume(now, &evidence, Role::Primary);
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
fn the_lock_record_stays_as_it_is() {
    let written = |steps: &[Step<'_>]| {
        let mut writer = Writer::default();
        (steps.iter()).for_each(|step| writer.step(clocks(START), *step));
        writer.into_bytes()
    };
    assert_eq!(written(&STEPS), RECORD_1[..RECORD_1.len() - 1]);
    assert_eq!(record::read(RECORD_1, clocks(START)).unwrap(), STEPS);
    assert_eq!(
        record::read(b"\x02", clocks(START)),
        Err(Damage::Version(2))
    );

    let mut hold = HOLD;
    hold.lease.is_mirrored = true;
    let mirrored = written(&[Step::Put(hold)]);
    assert_eq!(mirrored[9..], [b"\x05", &RECORD_1[11..26]].concat());
    assert_eq!(
        record::read(&mirrored, clocks(START)).unwrap(),
        [Step::Put(hold)]
    );
}

fn node_with(record: NodeRecord) -> Node<NoPolicy, ()> {
    let mut node = Node::new(NoPolicy, Ledger::new(BOOT));
    node.follow(START, record, true);
    node
}

#[test]
fn the_node_record_stays_as_it_is() {
    let at = clocks(START + Millis(1000));
    let read = || NodeRecord::decode(NODE_1, at).unwrap();
    let written = |titles| NodeRecord::encode(at, read().reading, &read().holdbacks, &titles);
    assert_eq!(written(read().titles), NODE_1);
    let title = Title::new(Stage::Held, 7);
    let titled = written([(2, title), (3, title)].into_iter().collect());
    assert_eq!(titled, [NODE_1, b"\x01\x02\x03\x07\x01"].concat());

    let mut engine = node_with(NodeRecord::decode(&titled, at).unwrap()).engine;
    assert_eq!(acquire(&mut engine, at.now, "held:0", 1), None);
    assert_eq!(engine.ledger().title(3), title);
}

/// What 0.1.0 wrote for the same leases.
fn in_version_1(ledger: &[u8]) -> Vec<u8> {
    const FIRST_WORD: [u8; 8] = 0x917E_3000_0000_0001_u64.to_le_bytes();
    [&FIRST_WORD, &ledger[8..LEDGER_1_BYTES]].concat()
}

#[test]
fn the_recovery_file_stays_as_it_is_and_version_1_is_read() {
    let (new, old) = (ledger_with(3), in_version_1(&ledger_with(3)));
    let hashes = [&old, &new].map(|bytes| xxhash_rust::xxh3::xxh3_64(bytes));
    assert_eq!(hashes, [LEDGER_1_HASH, LEDGER_2_HASH]);

    let (mut next_run, now) = restart(&old, BOOT);
    next_run.tick(clocks(now));
    let stages = next_run.ledger().takeover_stages(&old, clocks(now));
    for file in [old].iter().chain(&stages) {
        let (mut engine, now) = restart(file, BOOT);
        assert_eq!(acquire(&mut engine, now, "held:0", 1), None);
        assert!(acquire(&mut engine, now, "other", 1).is_some());
    }
}

#[test]
fn a_grant_in_a_log_ends_what_it_conflicts_with() {
    let mut engine = engine(NoPolicy);
    for (owner, token, limit) in [(b"a", 1, 1), (b"b", 2, 2), (b"c", 3, 2), (b"c", 3, 2)] {
        let lease = Lease {
            token: Token(token),
            limit: Limit::from(limit),
            revision: Revision::FIRST,
            ..HOLD.lease
        };
        engine.apply(
            START,
            key(b"x"),
            &[Step::Put(Hold {
                owner: Owner(owner),
                lease,
            })],
        );
    }
    assert!(
        engine
            .holds(key(b"x"))
            .map(|hold| hold.owner.0)
            .eq([b"b", b"c"])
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
    let (mut rng, mut node) = (
        StdRng::seed_from_u64(2),
        Node::<_, ()>::new(NoPolicy, Ledger::new(BOOT)),
    );
    let titled = [NODE_1, b"\x01\x02\x03\x07\x01"].concat();
    for _ in 0..5000 {
        if let Ok(record) = NodeRecord::decode(&damage(&mut rng, &titled), clocks(START)) {
            node.follow(START, record, true);
            assert!(
                (node.engine.recovery_status(START)).is_none_or(|status| status.percent <= 100)
            );
        }
    }
    assert!(node.engine.token_reading(START).0 < bounds::TOKENS);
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
