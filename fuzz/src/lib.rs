//! What several fuzz targets share.

#[path = "../../core/tests/support/mod.rs"]
pub mod support;

use fencepost_core::bounds::TOKENS;
use fencepost_core::node::{self, NodeRecord};
use fencepost_core::policy::NoPolicy;
use fencepost_core::recovery::Ledger;
use fencepost_core::{Instant, Millis, Token};
use support::{BOOT, START, acquire, clocks};

pub type Node = node::Node<NoPolicy, ()>;

pub fn node() -> Node {
    Node::new(NoPolicy, Ledger::new(BOOT))
}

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

/// Whatever a node has read, it can still tell its state to others, and in the end grants `name`
/// with a token above `floor`.
pub fn assert_carries_on(node: &mut Node, name: &str, floor: Token) {
    let status = node.engine.recovery_status(START);
    assert!(status.is_none_or(|status| status.percent <= 100));
    let read = NodeRecord::decode(&node.record(clocks(START)), clocks(START));
    assert_eq!(
        read.expect("its own node record").holdbacks.is_empty(),
        !node.engine.has_holdbacks()
    );

    node.tick(clocks(HORIZON));
    assert!(!node.engine.has_holdbacks());
    let token = acquire(&mut node.engine, HORIZON, name, 1).expect("the name opens in the end");
    assert!(
        floor < token && token.0 < TOKENS,
        "{token:?} after {floor:?}"
    );
    NodeRecord::decode(&node.record(clocks(HORIZON)), clocks(HORIZON)).expect("its own token");
}
