//! The work of one step, counted in fuel, and what a reset restores.

use fencepost_core::policy::{Ending, Policy};
use fencepost_host::limits::{self, StepFuel};
use fencepost_host::{Admission, Lineup, Policies, PolicySlot, Sources};

use crate::*;

/// Spends about eight units of fuel a turn, and gives `result`.
fn busy(name: &str, turns: u32, result: i64) -> String {
    let next = "(local.tee 0 (i32.add (local.get 0) (i32.const 1)))";
    let body = format!("(local i32) (loop (br_if 0 (i32.lt_u {next} (i32.const {turns}))))");
    hook(name, &format!("{body} i64.const {result}"))
}

fn allowed() -> StepFuel {
    StepFuel::of(backend())
}

/// With the host's side of each call.
fn spent(policy: &Loaded) -> u64 {
    policy.stats().fuel + policy.stats().calls * limits::HOOK_COST
}

#[test]
fn a_request_faults_when_its_hooks_have_spent_its_fuel() {
    let facts = facts("ACQUIRE a o");
    for turns in [1, 1_000] {
        let mut policy = load(&busy("on_nest", turns, 0));
        policy.begin(1024);
        assert!((0..1024 * 1024).any(|_| policy.on_nest(&facts, b"b").is_err()));
        assert!(spent(&policy).abs_diff(allowed().request) <= limits::HOOK_COST);
        policy.begin(1);
        assert_eq!(policy.on_nest(&facts, b"b"), Ok(()));
    }
}

#[test]
fn comparisons_stop_once_they_can_change_nothing() {
    let facts = facts("ACQUIRE a o");
    let forgiven = || {
        let mut source = source(wat(&busy("on_nest", 1, 0)), "");
        source.on_fault = OnFault::Builtin;
        Loaded::compile(source).unwrap()
    };
    for install in [Policies::install, Policies::install_shadow] {
        let mut policies = Policies::default();
        drop(install(&mut policies, forgiven()));
        policies.begin(1024);
        assert!(policies.checks_nesting());
        for _ in 0..allowed().request / limits::HOOK_COST {
            assert_eq!(policies.on_nest(&facts, b"b"), Ok(()));
        }
        assert!(policies.watches_nesting() && !policies.checks_nesting());
    }
}

#[test]
fn the_endings_of_a_step_share_fuel_of_their_own() {
    let mut policy = load(&(busy("on_end", 1_000, 0) + &busy("on_acquire", 1, 5)));
    let facts = facts("END a o");
    policy.begin(1024);
    for _ in 0..1024 {
        assert_eq!(policy.on_end(&facts, Ending::Released), Ok(()));
    }
    let most = allowed().end + limits::END_FUEL + limits::HOOK_COST;
    assert!((allowed().end..most).contains(&spent(&policy)));
    let stats = policy.stats().clone();
    assert_eq!((stats.calls + stats.skipped, stats.faults), (1024, 0));
    assert!((0..1024).all(|_| policy.on_acquire(&facts).is_ok()));

    policy.begin(1);
    assert_eq!(policy.on_end(&facts, Ending::Released), Ok(()));
    assert_eq!(policy.stats().skipped, stats.skipped);
}

#[test]
fn a_costly_place_is_taken_from_the_first_names_of_a_set() {
    let mut policy = load(&(busy("on_queue", 1_000, 7) + &busy("on_acquire", 1, 5)));
    let facts = facts("QUEUE a o");
    policy.begin(1024);
    let places = (0..1024).map(|_| {
        policy.on_acquire(&facts).unwrap();
        policy.on_queue(&facts).unwrap()
    });
    assert_eq!(places.max(), Some(7));
    assert!(policy.stats().skipped > 0);
}

#[test]
fn a_shadow_sits_out_the_rest_of_a_large_request() {
    let facts = facts("ACQUIRE a o");
    for (turns, ttl) in [(1_000, 5), (1, 6)] {
        let mut policies = Policies::default();
        drop(policies.install(load(&busy("on_acquire", 1, 5))));
        drop(policies.install_shadow(load(&busy("on_acquire", turns, ttl))));
        policies.begin(1024);
        assert!((0..1024).all(|_| policies.on_acquire(&facts).is_ok()));

        let comparison = policies.comparison().unwrap().clone();
        let shadow = policies.get(PolicySlot::Shadow).unwrap();
        let total = spent(shadow) + comparison.differences * limits::DIFFERENCE_COST;
        assert!((allowed().shadow..allowed().shadow + 10_000).contains(&total));
        assert_eq!(comparison.decisions + shadow.stats().skipped, 1024);
        assert_eq!(shadow.stats().faults, 0);

        policies.begin(1);
        policies.on_acquire(&facts).unwrap();
        let decisions = policies.comparison().unwrap().decisions;
        assert_eq!(decisions, comparison.decisions + 1);
    }
}

#[test]
fn a_reset_restores_data_as_the_start_function_left_it() {
    // The start function zeroes one data byte, grows the memory and writes at its very end.
    let mut policy = load(&format!(
        r#"(data (i32.const 9000) "\01\02") (data $passive "\04")
           (func $start
             (i32.store8 (i32.const 9000) (i32.const 0))
             (drop (memory.grow (i32.const 127)))
             (i32.store8 (i32.const 8388607) (i32.const 3)))
           (start $start) {} {}"#,
        hook(
            "on_queue",
            "(memory.init $passive (i32.const 9003) (i32.const 0) (i32.const 1))
             (i32.store8 (i32.const 9002) (i32.load8_u (i32.const 8388607)))
             (i64.load32_u (i32.const 9000))"
        ),
        hook(
            "on_acquire",
            "(i32.store (i32.const 9000) (i32.const -1))
             (i32.store8 (i32.const 8388607) (i32.const 9)) (data.drop $passive) unreachable"
        ),
    ));
    for _ in 0..3 {
        let place = format!("place {}", 0x04_03_02_00);
        assert_eq!(ask(&mut policy, "QUEUE a o"), place);
        assert!(ask(&mut policy, "ACQUIRE a o").starts_with("POLICYFAULT"));
    }
}

#[test]
fn a_stored_policy_may_exceed_the_limits_of_a_new_one() {
    let configure = hook("fencepost_configure", "i64.const 0");
    let fills = "(func $s (local i32) (loop
        (memory.fill (i32.const 0) (i32.const 0) (i32.const 0))
        (br_if 0 (i32.lt_u (local.tee 0 (i32.add (local.get 0) (i32.const 1))) (i32.const 8000000)))))
        (start $s)";
    let elements = format!("(elem func {})", "0 ".repeat(Admission::STORED.elements));
    let largest = wat(&configure) + &" ".repeat((1 << 20) - wat(&configure).len());
    for (source, why) in [
        (source(largest, " ".repeat(512 << 10)), "bytes"),
        (source(wat(&elements), ""), "table elements"),
        (source(wat(fills), ""), "fuel"),
    ] {
        assert_refused(Loaded::compile(source.clone()), why);
        let stored = Sources {
            active: Some(source),
            ..Sources::default()
        };
        let mut policies = Policies::default();
        drop(policies.replace(Lineup::load(stored, Vec::new())));
        assert_eq!(policies.failure(PolicySlot::Active), None);
    }
}
