//! The fault harness: the module survives every fault, and weaker locks are caught.
//! `FENCEPOST_SEED` picks another run.

use std::env;

use fencepost_tests::faults::{Fault, MovePlan, Plan, Recipe, Shape, Verdict};
use fencepost_tests::{Flavor, each_flavor};

fn seed() -> u64 {
    env::var("FENCEPOST_SEED").map_or(1, |seed| seed.parse().expect("FENCEPOST_SEED is a number"))
}

fn survives(shape: Shape) {
    each_flavor(|flavor| {
        let plan = Plan::new(flavor, shape, seed().wrapping_add(flavor as u64));
        let outcome = plan.run();
        let (struck, verdict) = (outcome.struck, outcome.verdict);
        println!("{flavor} {shape:?}: {verdict}");
        assert!(
            verdict.violations.is_empty(),
            "seed {}, {struck:?}: {verdict}",
            seed()
        );
    });
}

/// A fault only shows if it meets a holder, so a lucky run is followed by another.
fn is_caught(
    (recipe, settings): (Recipe, &'static str),
    shape: Shape,
    fault: Fault,
    evidence: fn(&Verdict) -> usize,
) {
    let caught = (0..12).any(|run| {
        let plan = Plan::new(Flavor::Redis88, shape, seed().wrapping_add(run)).only(fault, 2);
        let verdict = Plan {
            recipe,
            settings,
            ..plan
        }
        .run()
        .verdict;
        println!("{recipe:?} {settings}, {fault:?}: {verdict}");
        evidence(&verdict) > 0
    });
    assert!(
        caught,
        "{recipe:?} {settings} passed every run of {fault:?}"
    );
}

#[test]
fn a_single_server_survives_every_fault() {
    survives(Shape::Single);
}

#[test]
fn a_replicated_pair_survives_every_fault() {
    survives(Shape::Pair);
}

#[test]
fn a_cluster_survives_every_fault() {
    survives(Shape::Cluster);
}

#[test]
fn slot_moves_survive_several_faults_at_once() {
    each_flavor(|flavor| {
        let plan = MovePlan {
            flavor,
            seed: seed().wrapping_add(flavor as u64),
            sequences: 3,
        };
        let outcome = plan.run();
        assert!(outcome.has_passed(), "{plan:?}: {outcome}");
    });
}

#[test]
fn set_nx_is_caught_with_two_holders() {
    let lock = (Recipe::SetNx, "--appendonly no");
    for fault in [Fault::Crash, Fault::MemoryPressure, Fault::ClockStep] {
        is_caught(lock, Shape::Single, fault, Verdict::overlaps);
    }
    is_caught(lock, Shape::Pair, Fault::Failover, Verdict::overlaps);
}

#[test]
fn set_nx_is_caught_with_tokens_going_back() {
    let lock = (Recipe::SetNx, "--appendonly no");
    is_caught(lock, Shape::Single, Fault::Crash, Verdict::disorders);
}

#[test]
fn the_module_is_caught_without_confirmation() {
    let lock = (Recipe::Fencepost, "--fencepost.sync-replicas 0");
    is_caught(lock, Shape::Pair, Fault::Failover, Verdict::overlaps);
}

#[test]
fn the_module_is_caught_without_recovery() {
    let lock = (Recipe::Fencepost, "--fencepost.recovery no --appendonly no");
    is_caught(lock, Shape::Single, Fault::Crash, Verdict::overlaps);
}
