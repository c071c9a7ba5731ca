//! What several fuzz targets share.

#[path = "../../core/tests/support/mod.rs"]
pub mod support;

use std::collections::HashSet;

use fencepost_core::bounds::TOKENS;
use fencepost_core::policy::NoPolicy;
use fencepost_core::recovery::Holdback;
use fencepost_core::{Engine, Instant, Millis, Token};
use support::{START, acquire, clocks, engine};

/// No stored lease or holdback outlasts this.
pub const HORIZON: Instant = Instant(START.0 + 3_000 * Millis::MAX.0 as u64);

pub fn words(line: &[u8]) -> Vec<&[u8]> {
    line.split(|&byte| byte == b' ').collect()
}

/// An error goes into a reply and a log, where a line break could forge another.
#[track_caller]
pub fn assert_one_line(text: &str) {
    assert!(
        !text.is_empty() && !text.contains(char::is_control),
        "{text:?}"
    );
}

/// Whatever an engine has read, it can still tell its state to others, and in the end grants
/// `name` with a token above `floor`.
pub fn assert_carries_on(engine: &mut Engine<NoPolicy>, name: &str, floor: Token) {
    let status = engine.recovery().status(START);
    assert!(status.is_none_or(|status| status.percent <= 100));

    let holdbacks = engine.recovery().holdbacks();
    let record = Holdback::encode(clocks(START), engine.token_reading(START), holdbacks.iter());
    let (_, read) = Holdback::decode(&record, clocks(START)).expect("its own node record");
    assert_eq!(read.len(), holdbacks.len());

    engine.tick(clocks(HORIZON));
    assert!(engine.recovery().holdbacks().is_empty());
    let token = acquire(engine, HORIZON, name, 1).expect("the name opens in the end");
    assert!(
        floor < token && token.0 < TOKENS,
        "{token:?} after {floor:?}"
    );

    let record = Holdback::encode(clocks(HORIZON), token, [].iter());
    Holdback::decode(&record, clocks(HORIZON)).expect("its own token");
}

/// Takes in a node record as a node of a cluster does.
pub fn check_node_record(record: &[u8]) {
    let Ok((reading, holdbacks)) = Holdback::decode(record, clocks(START)) else {
        return;
    };
    let mut engine = engine(NoPolicy);
    engine.serve_slots(Some((0..20).collect()));
    engine.observe_token(START, reading);
    for holdback in &holdbacks {
        engine.learn_holdback(START, holdback.clone());
    }
    // Nodes repeat what is news to them, so this would never end. A second holdback with one id
    // is exempt: it is ignored at first, and may be news once the other is lifted.
    let mut seen = HashSet::new();
    if holdbacks
        .iter()
        .all(|it| seen.insert((it.id, it.is_lift())))
    {
        for holdback in holdbacks {
            assert!(!engine.learn_holdback(START, holdback), "news twice");
        }
    }
    engine.serve_slots(Some((0..10).collect()));
    assert_carries_on(&mut engine, "name", reading);
}
