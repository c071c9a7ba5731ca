//! The three slots, the shadow's comparison, and the stored form.

use fencepost_core::policy::Policy;
use fencepost_host::{Lineup, LoadError, NoSuchPolicy, Policies, PolicySlot, Sources};
use rand::prelude::*;

use crate::*;

fn granting(ttl: u32) -> Loaded {
    load(&hook("on_acquire", &format!("i64.const {ttl}")))
}

/// The TTL that the policy in each slot gives, or 0.
fn slots(policies: &Policies) -> [u32; 3] {
    let ttl = |policy: &Loaded| {
        policy
            .fresh()
            .on_acquire(&facts("ACQUIRE a o"))
            .unwrap()
            .ttl
            .0
    };
    PolicySlot::ALL.map(|slot| policies.get(slot).map_or(0, ttl))
}

#[test]
fn swaps_move_policies_between_slots() {
    let mut policies = Policies::default();
    assert_eq!(
        policies.rollback().err(),
        Some(NoSuchPolicy::Empty(PolicySlot::Previous))
    );
    assert_eq!(
        policies.promote().err(),
        Some(NoSuchPolicy::Empty(PolicySlot::Shadow))
    );

    type Swap = fn(&mut Policies);
    let steps: [(Swap, [u32; 3], u64); 9] = [
        (|it| drop(it.install(granting(1))), [1, 0, 0], 1),
        (|it| drop(it.install(granting(2))), [2, 0, 1], 2),
        (|it| drop(it.install(granting(2))), [2, 0, 1], 2),
        (|it| drop(it.install_shadow(granting(3))), [2, 3, 1], 2),
        (|it| drop(it.promote()), [3, 0, 2], 3),
        (|it| drop(it.rollback()), [2, 0, 3], 4),
        (|it| drop(it.unload()), [0, 0, 2], 5),
        (|it| drop(it.unload()), [0, 0, 2], 5),
        (|it| drop(it.rollback()), [2, 0, 0], 6),
    ];
    for (swap, expected, generation) in steps {
        swap(&mut policies);
        assert_eq!(
            (slots(&policies), policies.generation()),
            (expected, generation)
        );
    }
}

#[test]
fn a_shadow_changes_nothing_and_samples_its_differences() {
    let mut policies = Policies::default();
    drop(policies.install(granting(5)));
    let echo = "(i64.load32_u (i32.const 8))";
    drop(policies.install_shadow(load(&hook("on_acquire", echo))));
    for words in ["ACQUIRE a o TTL 5", "ACQUIRE b o TTL 6", "ACQUIRE c o"].repeat(50) {
        policies.begin(1);
        assert_eq!(policies.on_acquire(&facts(words)).unwrap().ttl, Millis(5));
    }
    let seen = policies.comparison().unwrap();
    assert_eq!(
        (seen.decisions, seen.differences, seen.samples.len()),
        (150, 100, 16)
    );
    assert!(seen.samples[0].shadow.starts_with("POLICYFAULT"));
    let sample = &seen.samples[1];
    assert_eq!(
        (&sample.name[..], &*sample.active, &*sample.shadow),
        (&b"b"[..], "grant ttl_ms=5", "grant ttl_ms=6")
    );
}

#[test]
fn a_shadow_differs_on_the_order_of_waiters_not_on_their_places() {
    let mut policies = Policies::default();
    let by_priority = Loaded::compile(source(built("priority.wasm"), "")).unwrap();
    drop(policies.install_shadow(by_priority));
    for (words, differences) in [
        ("QUEUE a o", 0),
        ("QUEUE a p WAITERS 1", 0),
        ("QUEUE a q WAITERS 2 PRIORITY 1", 1),
        ("QUEUE a r PRIORITY 2", 1),
    ] {
        policies.begin(1);
        assert_eq!(policies.on_queue(&facts(words)), Ok(0));
        assert_eq!(policies.comparison().unwrap().differences, differences);
    }
}

#[test]
fn the_stored_form_brings_back_every_slot() {
    let mut policies = Policies::default();
    drop(policies.install(granting(1)));
    drop(policies.install(granting(2)));
    drop(policies.install_shadow(granting(3)));
    let sources = Sources::decode(&policies.sources().encode()).unwrap();
    let mut copy = Policies::default();
    drop(copy.replace(Lineup::load(sources, Vec::new())));
    assert_eq!(slots(&copy), [2, 3, 1]);
    assert_eq!(copy.sources(), policies.sources());
}

#[test]
fn a_damaged_stored_form_is_an_error_or_a_checked_policy() {
    let sources = Sources {
        active: Some(source(built("readers.wasm"), "")),
        ..Sources::default()
    };
    let bytes = sources.encode();
    assert!((0..bytes.len()).all(|len| Sources::decode(&bytes[..len]).is_err()));
    let newer = Sources::decode(&[&[2], &bytes[1..]].concat()).unwrap_err();
    assert!(newer.to_string().contains("format 2"));

    let mut rng = StdRng::seed_from_u64(1);
    let mut refused = 0;
    for _ in 0..300 {
        let mut bytes = bytes.clone();
        *bytes.choose_mut(&mut rng).unwrap() = rng.random();
        let mut policies = Policies::default();
        if let Ok(sources) = Sources::decode(&bytes) {
            drop(policies.replace(Lineup::load(sources, Vec::new())));
        }
        refused += u32::from(policies.get(PolicySlot::Active).is_none());
        let offer = policies.on_acquire(&facts("ACQUIRE report:1 o"));
        assert!(offer.is_err() || offer.unwrap().ttl <= SETTING.max_ttl);
    }
    assert!((1..300).contains(&refused), "{refused}");
}

#[test]
fn the_id_tells_module_from_config() {
    assert_eq!(source("ab", "c").id(), source("ab", "c").id());
    assert_ne!(source("ab", "c").id(), source("a", "bc").id());
}

#[test]
fn a_stored_policy_that_does_not_load_is_kept_and_affects_no_other() {
    let sources = Sources {
        active: Some(granting(1).source().clone()),
        shadow: None,
        previous: Some(source("(module)", "")),
    };
    let mut policies = Policies::default();
    drop(policies.replace(Lineup::load(sources.clone(), Vec::new())));
    assert!(matches!(
        policies.rollback(),
        Err(NoSuchPolicy::Unloadable(PolicySlot::Previous, _))
    ));
    assert_eq!(slots(&policies), [1, 0, 0]);
    assert_eq!(policies.sources(), sources);

    drop(policies.replace(Lineup::unloadable(
        sources.clone(),
        &LoadError::new("no thread"),
    )));
    assert_eq!(slots(&policies), [0, 0, 0]);
    assert_eq!(policies.sources(), sources);
    drop(policies.install(granting(2)));
    assert_eq!(policies.failure(PolicySlot::Active), None);
    assert_eq!(policies.sources().previous, sources.active);
}
