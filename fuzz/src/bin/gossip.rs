//! The message that the nodes of a cluster send each other.

#![no_main]

use fencepost_core::recovery::gossip::{decode, encode};

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    if let Some((unsettled, node_record)) = decode(message) {
        assert_eq!(encode(&unsettled, node_record), message);
        fencepost_fuzz::check_node_record(node_record);
    }
});
