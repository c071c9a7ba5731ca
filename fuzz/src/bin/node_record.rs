//! Node records: a token reading, holdbacks and titles, from a primary or a snapshot.

#![no_main]

use fencepost_core::node::NodeRecord;
use fencepost_fuzz::support::{START, clocks};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(record) = NodeRecord::decode(bytes, clocks(START)) {
        let (mut node, reading) = (fencepost_fuzz::node(), record.reading);
        node.follow(START, record, true);
        fencepost_fuzz::assert_carries_on(&mut node, "name", reading);
    }
});
