//! Lock records, from a primary, a snapshot or a hand-over.

#![no_main]

use fencepost_core::bounds::OWNER_BYTES;
use fencepost_core::policy::NoPolicy;
use fencepost_core::record::{self, Step, Writer};
use fencepost_core::{Engine, Hold, Limit, Token};
use fencepost_fuzz::assert_carries_on;
use fencepost_fuzz::support::{START, acquire, clocks, key};

const NAME: &str = "name";

fn holds(engine: &Engine<NoPolicy>) -> Vec<Hold<'_>> {
    let mut holds: Vec<_> = engine.holds(key(NAME.as_bytes())).collect();
    holds.sort_by_key(|hold| hold.lease.token);
    holds
}

/// What the steps should leave, by the plainest means.
fn expected<'a>(steps: &[Step<'a>]) -> Vec<Hold<'a>> {
    let mut holds = Vec::<Hold<'_>>::new();
    for step in steps {
        match *step {
            Step::Clear => holds.clear(),
            Step::Put(new) => {
                holds.retain(|old| old.owner != new.owner && old.lease.token != new.lease.token);
                holds.push(new);
            }
            Step::Remove(token) => holds.retain(|hold| hold.lease.token != token),
            Step::Ended(..) => {}
        }
    }
    holds.sort_by_key(|hold| hold.lease.token);
    holds
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let copy = record::read_copy(bytes, clocks(START));
    let Ok(steps) = record::read(bytes, clocks(START)) else {
        return assert!(copy.is_err());
    };
    let mut node = fencepost_fuzz::node();
    let engine = &mut node.engine;
    engine.apply(START, key(NAME.as_bytes()), &steps);
    let held = holds(engine);
    // Outside a copy, a new grant also ends what it conflicts with.
    match steps.first() {
        Some(Step::Clear) => assert_eq!(held, expected(&steps)),
        _ => assert!(held.iter().all(|hold| expected(&steps).contains(hold))),
    }
    assert_eq!(engine.lock_count(), usize::from(!held.is_empty()));
    for Hold { owner, lease } in &held {
        assert!((1..=OWNER_BYTES).contains(&owner.0.len()));
        assert!(lease.limit.is_valid() && lease.granted <= lease.deadline);
    }

    if let Ok(copy) = copy {
        assert_eq!(copy, steps);
        engine.check_invariants(START, [key(NAME.as_bytes())]);
        let open = held.iter().filter(|hold| hold.lease.limit != Limit::Closed);
        let count = open.clone().count();
        assert!(
            open.clone()
                .all(|hold| count <= hold.lease.limit.most() as usize)
        );

        // A lock that was loaded must survive the next snapshot.
        let mut writer = Writer::default();
        writer.copy(clocks(START), engine.holds(key(NAME.as_bytes())));
        let again = record::read_copy(writer.bytes(), clocks(START)).expect("its own copy");
        assert_eq!(expected(&again), held);
    }

    let newest = held.last().map_or(Token(0), |hold| hold.lease.token);
    // The owner that `acquire` uses. To a holder it would be a resend.
    let rival = START.0.to_le_bytes();
    let is_running = |hold: &Hold<'_>| START < hold.lease.deadline;
    if held.iter().any(is_running) && held.iter().all(|hold| hold.owner.0 != rival) {
        assert_eq!(acquire(engine, START, NAME, 1), None);
    }
    assert_carries_on(&mut node, NAME, newest);
});
