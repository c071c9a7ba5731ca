//! The sweep and the memory of ended grants, among many locks.

mod support;

use fencepost_core::bounds::ENDINGS;
use fencepost_core::policy::NoPolicy;
use fencepost_core::{Engine, Loss, Millis, Owner, Refusal, Token};
use support::{Effects, START, acquire, engine, key};

fn release(engine: &mut Engine<NoPolicy>, name: &str, token: Token) -> Result<bool, Refusal> {
    let hashed_keys = [engine.hash_key(key(name.as_bytes()))];
    let owner = Owner(&START.0.to_le_bytes());
    engine.release(START, &hashed_keys, (owner, token), &mut Effects::at(START))
}

#[test]
fn a_trickle_of_expiries_among_many_locks_is_swept_on_time() {
    const HELD: usize = 50_000;
    let mut engine = engine(NoPolicy);
    for index in 0..HELD {
        acquire(&mut engine, START, &format!("long:{index}"), 600_000).unwrap();
    }
    let after = |ms| START + Millis(ms);
    for index in 0..10_000 {
        acquire(&mut engine, START, &format!("short:{index}"), 1 + index / 2).unwrap();
    }
    for ms in (0..=5000).step_by(50) {
        Effects::at(after(ms)).sweep(&mut engine);
        assert_eq!(engine.lock_count(), HELD + 10_000 - 2 * ms as usize);
    }
}

#[test]
fn the_latest_endings_are_all_remembered_in_whatever_order_they_came() {
    let mut engine = engine(NoPolicy);
    let grant = |index| {
        let name = format!("name:{index}");
        (acquire(&mut engine, START, &name, 1000).unwrap(), name)
    };
    let mut grants: Vec<_> = (0..ENDINGS * 3 / 2 + 7).map(grant).collect();
    grants.chunks_mut(1000).for_each(<[_]>::reverse);
    for (token, name) in &grants {
        assert_eq!(release(&mut engine, name, *token), Ok(true));
    }
    for (token, name) in &grants[grants.len() - ENDINGS..] {
        assert_eq!(release(&mut engine, name, *token), Ok(false), "{name}");
    }
    let (token, name) = &grants[0];
    let forgotten = Err(Refusal::NotHeld(Loss::Unknown));
    assert_eq!(release(&mut engine, name, *token), forgotten);
}
