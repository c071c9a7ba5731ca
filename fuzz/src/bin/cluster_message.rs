//! Messages on the cluster bus, to a primary that holds some slots and awaits others.

#![no_main]

use fencepost_core::slots::{Message, Output, Peer, View};
use fencepost_core::{Millis, Role};
use fencepost_fuzz::Node;
use fencepost_fuzz::support::{START, clocks};

const OTHER: [u8; 40] = [b'a'; 40];

fn run(node: &mut Node, after_ms: u32, view: &View) {
    let clocks = clocks(START + Millis(after_ms));
    node.see(clocks, view.clone());
    while node.step(clocks) {}
    node.engine.ledger().begin_sync();
    node.engine.ledger().disk.synced();
    node.observe_replicas(clocks.now, 0, std::iter::empty());
    while let Some(output) = node.pop_output() {
        if let Output::Message(_, bytes) = output {
            Message::decode(&bytes, clocks.now).expect("its own message");
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if Message::decode(bytes, START).is_err() {
        return;
    }
    let mut view = View {
        is_up: true,
        owned: (0..8).collect(),
        ..View::default()
    };
    let mut node = fencepost_fuzz::node();
    node.start(clocks(START), None, Role::Primary, Some(view.clone()));
    (0..4).for_each(|turn| run(&mut node, turn * 20, &view));
    assert_eq!(node.slot_counts(), (8, 0));

    let peer = Peer {
        is_primary: true,
        follows_me: false,
        has_failed: false,
        owns_slots: true,
    };
    (view.owned, view.peers) = ((4..12).collect(), [(OTHER, peer)].into());
    for turn in 4..7 {
        run(&mut node, turn * 20, &view);
        node.receive(START + Millis(turn * 20), OTHER, bytes);
    }
});
