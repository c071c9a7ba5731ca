//! The stock policy as built, on the real host and its limits.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fencepost_core::policy::{Ending, Policy};
use fencepost_host::Code;

use crate::*;

fn configure(config: &str) -> Result<Loaded, LoadError> {
    static CODE: LazyLock<Code> =
        LazyLock::new(|| Code::compile(built("rules.wasm").into()).unwrap());
    Loaded::configure(CODE.clone(), config.as_bytes().into(), OnFault::Deny)
}

fn try_rules(rules: &str) -> Result<Loaded, LoadError> {
    configure(&format!(r#"{{"rules": [{rules}]}}"#))
}

fn rules(rules: &str) -> Loaded {
    try_rules(rules).unwrap()
}

#[test]
fn the_longest_prefix_sets_the_ttl_and_terms() {
    assert_decides(
        &mut rules(
            r#"{"prefix": "o:", "ttl_default_ms": 500, "ttl_min_ms": 100, "ttl_max_ms": 900},
               {"prefix": "o:vip:"},
               {"prefix": "job", "hold_max_ms": 5000, "hold_min_ms": 70, "expiry_delay_ms": 8}"#,
        ),
        r#"ACQUIRE o:1 me => grant ttl_ms=500
           ACQUIRE o:1 me TTL 1 => grant ttl_ms=100
           ACQUIRE o:vip me TTL 9999 => grant ttl_ms=900
           ACQUIRE o:vip:1 me TTL 9999 => grant ttl_ms=9999
           ACQUIRE o me => grant ttl_ms=30000
           RENEW o:1 me TTL 9999 => renew ttl_ms=900
           RENEW other me TTL 9999 => renew ttl_ms=9999
           ACQUIRE job me => grant ttl_ms=5000 hold_max_ms=5000 hold_min_ms=70 expiry_delay_ms=8
           RENEW job me HELD 4000 => renew ttl_ms=1000
           RENEW job me HELD 5000 => POLICYDENIED rule "job": held for the longest allowed, 5000 ms"#,
    );
}

#[test]
fn a_denial_names_its_rule() {
    assert_decides(
        &mut rules(
            r#"{"prefix": "f", "freeze": "back\nat 14:00"},
               {"prefix": "q", "queue_max": 2, "yield_to_waiters": true}"#,
        ),
        r#"ACQUIRE f1 me => POLICYDENIED rule "f": frozen: back\nat 14:00
           RENEW f1 me => renew ttl_ms=30000
           ACQUIRE q me WAIT 1 WAITERS 1 => grant ttl_ms=30000
           ACQUIRE q me WAIT 1 WAITERS 2 => QUEUEFULL rule "q": at most 2 may wait
           ACQUIRE q me WAITERS 2 => grant ttl_ms=30000
           RENEW q me => renew ttl_ms=30000
           RENEW q me WAITERS 1 => POLICYDENIED rule "q": no renewal while others wait"#,
    );
}

#[test]
fn locks_are_taken_by_rank_and_then_alphabetically() {
    assert_decides(
        &mut rules(
            r#"{"prefix": "z", "rank": 1, "alphabetical": true}, {"prefix": "m", "rank": 2},
               {"prefix": "a", "rank": 3, "alphabetical": true}"#,
        ),
        r#"NEST m me HOLDING z => ok
           NEST a me HOLDING z => ok
           NEST z me HOLDING m7 => POLICYDENIED rule "z": rank 1 may not be taken while "m7", of rank 2, is held
           NEST m1 me HOLDING m2 => ok
           NEST a2 me HOLDING a1 => ok
           NEST a1 me HOLDING a2 => POLICYDENIED rule "a": names are taken in alphabetical order, and "a2" is held
           NEST other me HOLDING a => ok"#,
    );
}

#[test]
fn a_point_of_priority_is_worth_so_much_waiting() {
    assert_decides(
        &mut rules(
            r#"{"prefix": "p", "order": "priority"},
               {"prefix": "x", "order": "priority", "priority_boost_ms": 4294967295}"#,
        ),
        "QUEUE p me => place 1000000000
         QUEUE p me PRIORITY 3 => place 997000000
         QUEUE other me PRIORITY 3 => place 1000000000
         QUEUE x me PRIORITY -2147483648 => place 9223372036854775807",
    );
}

/// Clients that ask again as soon as they are served.
struct Crowd {
    policy: Loaded,
    queue: BTreeMap<(i64, u64), &'static str>,
    arrivals: u64,
}

impl Crowd {
    fn join(&mut self, owner: &'static str) {
        let words = format!("QUEUE a {owner} WAITERS {}", self.queue.len());
        let mut facts = facts(&words);
        self.arrivals += 1;
        facts.now.0 += self.arrivals * 100;
        self.policy.begin(1);
        let place = self.policy.on_queue(&facts).unwrap();
        self.queue.insert((place, self.arrivals), owner);
    }

    #[track_caller]
    fn assert_serves(&mut self, expected: &[(&str, u32)]) {
        let mut served = BTreeMap::<_, u32>::new();
        for _ in 0..expected.iter().map(|it| it.1).sum() {
            let (_, owner) = self.queue.pop_first().unwrap();
            *served.entry(owner).or_default() += 1;
            self.join(owner);
        }
        for (owner, grants) in expected {
            assert!(served[owner].abs_diff(*grants) <= 3, "{served:?}");
        }
    }
}

#[test]
fn tenants_are_served_by_weight_whatever_their_numbers_or_history() {
    let mut crowd = Crowd {
        policy: rules(
            r#"{"prefix": "", "order": "shares", "shares": [
                {"owner_prefix": "gold", "weight": 3}, {"owner_prefix": "gold-x", "weight": 6},
                {"owner_prefix": "tin", "weight": 1}]}"#,
        ),
        queue: BTreeMap::new(),
        arrivals: 0,
    };
    (0..200).for_each(|_| crowd.join("tin"));
    crowd.assert_serves(&[("tin", 5000)]);
    (0..8).for_each(|_| crowd.join("gold"));
    crowd.assert_serves(&[("gold", 75), ("tin", 25)]);
    (0..20).for_each(|_| crowd.join("gold-x"));
    (0..20).for_each(|_| crowd.join("stranger"));
    crowd.assert_serves(&[
        ("gold-x", 600),
        ("gold", 300),
        ("tin", 100),
        ("stranger", 100),
    ]);
}

#[test]
fn an_adaptive_ttl_follows_holds_and_does_not_spiral_down() {
    let mut policy =
        rules(r#"{"prefix": "", "ttl_adaptive": true, "ttl_min_ms": 10, "ttl_max_ms": 20000}"#);
    // Runs jobs of these lengths, and returns the last TTL and how many jobs outlived theirs.
    let mut run = |jobs: &[u32]| {
        let (mut facts, mut ttl, mut lost) = (facts("ACQUIRE a o"), Millis::ZERO, 0);
        for &job in jobs {
            policy.begin(1);
            ttl = policy.on_acquire(&facts).unwrap().ttl;
            facts.held = ttl.min(Millis(job));
            let ending = [Ending::Released, Ending::Expired][usize::from(job > ttl.0)];
            lost += u32::from(job > ttl.0);
            policy.on_end(&facts, ending).unwrap();
        }
        (ttl.0, lost)
    };
    assert_eq!(run(&[100; 1000]), (200, 0));
    assert_eq!(run(&[3000; 10]), (6000, 4));
    let mixed = [&[5; 19][..], &[3000]].concat().repeat(100);
    assert_eq!(run(&mixed).1, 0);
    assert_eq!(run(&[60_000; 5]).0, 20_000);
}

#[test]
fn a_config_switches_on_only_the_hooks_that_it_needs() {
    for (fields, hooks) in [
        (r#""order": "arrival""#, ""),
        (r#""ttl_default_ms": 1"#, "on_acquire"),
        (r#""ttl_max_ms": 1"#, "on_acquire on_renew"),
        (r#""order": "priority""#, "on_queue"),
        (r#""rank": 0"#, "on_nest"),
    ] {
        let policy = rules(&format!(r#"{{"prefix": "", {fields}}}"#));
        assert_eq!(policy.hooks().to_string(), hooks);
    }
    assert_eq!(configure("").unwrap().hooks().to_string(), "");
}

#[test]
fn a_bare_list_is_not_a_config() {
    for config in [r#" [{"prefix": "a"}]"#, "[[]]"] {
        assert_refused(configure(config), r#"write {"rules": [...]}"#);
    }
}

#[test]
fn a_mistake_is_refused_with_its_place() {
    for (fields, why) in [
        (
            r#""ttl_max": 5"#,
            "line 2 column 25: unknown field `ttl_max`",
        ),
        (
            r#""ttl_max_ms": "5s""#,
            r#"line 2 column 34: invalid type: string "5s""#,
        ),
        (r#""ttl_max_ms": 0"#, "line 2 column 31: invalid value"),
        (r#""rank": 1, "rank": 2"#, "duplicate field `rank`"),
        (r#""rank": 1,"#, "line 2 column 27: trailing comma"),
        (r#""order": "random""#, "unknown variant `random`"),
        (
            r#""ttl_min_ms": 5, "ttl_max_ms": 3"#,
            r#"rules[1] ("b"): ttl_min_ms 5 is above ttl_max_ms 3"#,
        ),
        (
            r#""hold_min_ms": 5, "hold_max_ms": 3"#,
            "hold_min_ms 5 is above",
        ),
        (r#""ttl_adaptive": true"#, "needs ttl_min_ms and ttl_max_ms"),
        (r#""priority_boost_ms": 5"#, r#"needs "order": "priority""#),
        (r#""order": "shares""#, "go together"),
        (r#""freeze": """#, "needs a message"),
        (
            r#""order": "shares", "shares": [{"owner_prefix": "", "weight": 0}]"#,
            "shares[0] needs a weight",
        ),
        (
            r#""rank": 1}, {"prefix": "a""#,
            r#"rules[2] ("a"): rules[0] has the same"#,
        ),
    ] {
        let two = format!("{{\"prefix\": \"a\"}},\n{{\"prefix\": \"b\", {fields}}}");
        assert_refused(try_rules(&two), why);
    }
    let nested = format!(r#"{{"rules": {}"#, "[".repeat(100_000));
    assert_refused(configure(&nested), "line 1 column");
}

#[test]
fn a_config_saved_on_windows_works() {
    let example = include_str!("../../../policies/examples/rules.json");
    assert_decides(
        &mut configure(&format!("\u{feff}{}", example.replace('\n', "\r\n"))).unwrap(),
        r#"ACQUIRE café:1 me => POLICYDENIED rule "café:": frozen: moving to the new cluster until 14:00
           ACQUIRE order:1 me => grant ttl_ms=5000 hold_max_ms=60000"#,
    );
}

fn tenants(count: usize, fields: &str) -> Loaded {
    let many = (0..count).map(|n| format!(r#"{{"prefix":"tenant:{n}:",{fields}}}"#));
    rules(&many.collect::<Vec<_>>().join(","))
}

#[test]
fn the_largest_set_is_granted_queued_and_renewed_under_many_rules() {
    let shares = r#""order":"shares","shares":[{"owner_prefix":"m","weight":3}]"#;
    for (count, order) in [(5_000, r#""order":"priority""#), (1_000, shares)] {
        let mut policy = tenants(count, &format!(r#""ttl_max_ms":9,{order}"#));
        let facts = facts("QUEUE tenant:999:order:1 me");
        policy.begin(1024);
        for _ in 0..1024 {
            assert_eq!(policy.on_acquire(&facts).unwrap().ttl, Millis(9));
            policy.on_queue(&facts).unwrap();
        }
        policy.begin(1024);
        for _ in 0..1024 {
            assert_eq!(policy.on_renew(&facts), Ok(Millis(9)));
        }
        if backend() == Backend::Native {
            assert_eq!(policy.stats().skipped, 0);
        }
    }
}

#[test]
fn a_name_can_be_compared_with_the_largest_set() {
    let mut policy = tenants(1_000, r#""rank":1,"ttl_max_ms":9"#);
    let facts = facts("ACQUIRE tenant:999:order:1 me");
    policy.begin(1);
    for _ in 0..1024 {
        assert_eq!(policy.on_nest(&facts, b"tenant:123:stock:1"), Ok(()));
    }
    assert_eq!(policy.on_acquire(&facts).unwrap().ttl, Millis(9));
}
