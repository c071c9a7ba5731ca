//! The stock policy's config, and what the policy then does with a name for each of its strings.

#![no_main]

use fencepost_policy::{Ending, Hook, Hooks, Refusal, Request};
use rules::Rules;

/// Enough to meet every rule of a short config.
const NAMES: usize = 32;

fn check(rules: &mut Rules, unused: Hooks, request: &Request) {
    let grant = rules.on_acquire(request);
    if let Ok(grant) = grant {
        assert!(grant.ttl_ms > 0);
        assert!(grant.hold_max_ms == 0 || grant.ttl_ms.max(grant.hold_min_ms) <= grant.hold_max_ms);
    }
    let renewal = rules.on_renew(request);
    assert_ne!(renewal, Ok(0));
    let place = rules.on_queue(request);
    let nesting = rules.on_nest(request, request.owner);
    rules.on_end(request, Ending::Expired);
    rules.on_end(request, Ending::Released);

    // The server skips these hooks, so they must have nothing to say.
    let plain = fencepost_policy::Grant::ttl(request.ttl_ms());
    assert!(!unused.contains(Hook::Acquire) || grant == Ok(plain));
    assert!(!unused.contains(Hook::Renew) || renewal == Ok(request.ttl_ms()));
    assert!(!unused.contains(Hook::Queue) || place == request.now_ms * 1000);
    assert!(!unused.contains(Hook::Nest) || nesting.is_ok());
}

libfuzzer_sys::fuzz_target!(|config: &str| {
    let mut rules = Rules::default();
    let unused = match rules.configure(config) {
        Ok(unused) => unused,
        Err(refusal) => return assert!(matches!(refusal, Refusal::Denied(why) if !why.is_empty())),
    };
    let strings = config.split('"').skip(1).step_by(2).map(str::as_bytes);
    let strings: Vec<_> = strings.take(NAMES).collect();
    for (&name, &owner) in strings.iter().zip(strings.iter().rev()) {
        let plain = Request {
            name,
            owner,
            now_ms: 1_800_000_000_000,
            ..Request::default()
        };
        let extreme = Request {
            requested_ttl_ms: Some(u32::MAX),
            held_ms: u32::MAX - 1,
            priority: i32::MIN,
            waiters: 100_000,
            will_wait: true,
            ..plain
        };
        check(&mut rules, unused, &plain);
        check(&mut rules, unused, &extreme);
    }
});
