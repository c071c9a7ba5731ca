//! Node records: a token reading and holdbacks, from a primary or a snapshot.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| fencepost_fuzz::check_node_record(bytes));
