//! The message that a cluster's primary sends to the other nodes: a count, that many unsettled
//! slots, and its node record.

use bytemuck::{Pod, Zeroable};

/// A slot whose leases a promoted replica might lack. It goes on the wire as it lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Unsettled {
    pub slot: u32,
    /// How long its leases may run.
    pub left_ms: u32,
    /// What the sender's replicas must reach to have them, or [`IMPORTING`].
    pub offset: u64,
}

/// The slot is half moved, and it is the source's replicas that do not know.
pub const IMPORTING: u64 = u64::MAX;

pub fn encode(unsettled: &[Unsettled], node_record: &[u8]) -> Vec<u8> {
    let count = (unsettled.len() as u16).to_le_bytes();
    [&count, bytemuck::cast_slice(unsettled), node_record].concat()
}

pub fn decode(message: &[u8]) -> Option<(Vec<Unsettled>, &[u8])> {
    let (count, rest) = message.split_first_chunk()?;
    let len = usize::from(u16::from_le_bytes(*count)) * size_of::<Unsettled>();
    let (slots, node_record) = rest.split_at_checked(len)?;
    let slots = slots
        .chunks(size_of::<Unsettled>())
        .map(bytemuck::pod_read_unaligned);
    Some((slots.collect(), node_record))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_garbled_message_is_refused_or_read_within_its_bounds() {
        let slots = [Unsettled::zeroed(); 3];
        let whole = encode(&slots, b"record");
        assert!(matches!(decode(&whole), Some((read, b"record")) if read.len() == 3));
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..10_000 {
            let mut message = whole.clone();
            message[rng.random_range(0..4)] = rng.random_range(0..8);
            message.truncate(rng.random_range(0..=whole.len()));
            if let Some((slots, record)) = decode(&message) {
                assert_eq!(encode(&slots, record), message);
            }
        }
    }
}
