//! Three shards of `core`'s own nodes, on links that lag and break, disks that stall and lose power,
//! and clocks that differ. Slots move while servers restart from stale data and replicas are promoted.
//!
//! `FENCEPOST_SCHEDULES` says how many to run, from the seed `FENCEPOST_SEED`. The first that fails is
//! run again with a trace.

mod auditor;
mod clients;
mod faults;
mod redis;
mod server;
mod world;

use std::env;

use auditor::Violation;
use world::World;

type Random = rand::rngs::SmallRng;

/// A safeguard that is taken away, to show that the auditor notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    NoConfirmation,
    NoRecovery,
    /// A server grants in whichever slots Redis routes to it.
    TrustsRedisWithSlots,
    DiskLies,
    ClocksFarApart,
    /// A replaced primary runs on for a while. Nothing guards against this.
    TwoPrimaries,
}

fn number(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |text| text.parse().expect("a number"))
}

#[test]
fn locks_are_exclusive_fenced_and_open_again() {
    let (first, count) = (
        number("FENCEPOST_SEED", 0),
        number("FENCEPOST_SCHEDULES", 3_000),
    );
    let (mut grants, mut faults) = (0, 0);
    for seed in first..first + count {
        let mut world = World::new(seed, None, false);
        if let Err(violation) = world.run() {
            _ = World::new(seed, None, true).run();
            panic!("{violation:?} with seed {seed}");
        }
        (grants, faults) = (grants + world.auditor.grants, faults + world.faults);
    }
    println!("{count} schedules, {grants} grants and renewals, {faults} faults");
    assert!(grants as u64 > 20 * count, "too tame");
}

#[test]
fn the_auditor_catches_each_flaw() {
    for flaw in [
        Flaw::NoConfirmation,
        Flaw::NoRecovery,
        Flaw::TrustsRedisWithSlots,
        Flaw::DiskLies,
        Flaw::ClocksFarApart,
        Flaw::TwoPrimaries,
    ] {
        let overlaps = |seed| World::new(seed, Some(flaw), false).run() == Err(Violation::Overlap);
        assert!((0..20_000).any(overlaps), "{flaw:?} went unnoticed");
    }
}
