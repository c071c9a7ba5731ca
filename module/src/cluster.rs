//! What cluster nodes tell each other, so that a slot can move at any moment.
//!
//! A free name carries no token with it, and a name under recovery has no key. So each node sends
//! the others its token clock, which they keep pace with, and its own holdback, which they honour
//! for any of its slots that they later take.

use std::hash::{BuildHasher, RandomState};

use fencepost_core::recovery::{Holdback, Partitions};
use fencepost_core::{Instant, KeyBuf, Millis};

use crate::ffi::Ctx;
use crate::node::Node;

const SLOTS: u16 = 16384;
/// The pause between messages for each node of the cluster, so that none hears over 100 a second.
const GOSSIP_PAUSE_MS: u32 = 10;

#[derive(Default)]
pub struct Cluster {
    /// The id of the holdback from this node's own restart.
    pub own_holdback: u64,
    /// This node's slots, kept up to date only while there is a holdback.
    pub served: Option<Partitions>,
    /// Awaited names that this round of checks has not reached.
    pub unchecked: Vec<KeyBuf>,
    next_gossip: Instant,
}

pub fn unique_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

pub fn slot_of(name: &[u8]) -> u16 {
    let after_brace = name
        .iter()
        .position(|&byte| byte == b'{')
        .map(|open| &name[open + 1..]);
    let tag =
        after_brace.and_then(|rest| Some(&rest[..rest.iter().position(|&byte| byte == b'}')?]));
    crc16::State::<crc16::XMODEM>::calculate(tag.filter(|tag| !tag.is_empty()).unwrap_or(name))
        % SLOTS
}

/// The slots of this node's shard. `None` outside a cluster.
pub fn served_slots(ctx: Ctx<'_>) -> Option<Partitions> {
    let nodes = ctx
        .flags()
        .in_cluster()
        .then(|| ctx.call(c"CLUSTER", &["NODES"]))?
        .ok()?;
    parse_slots(&String::from_utf8_lossy(&nodes))
}

/// Each line is: id, address, flags, primary's id, four more fields, and then slots.
fn parse_slots(nodes: &str) -> Option<Partitions> {
    let mut lines = nodes
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>())
        .filter(|line| line.len() >= 8);
    let myself = lines.clone().find(|line| line[2].contains("myself"))?;
    let primary = lines.find(|line| line[0] == myself[3]).unwrap_or(myself);
    let mut slots = Partitions::default();
    for range in &primary[8..] {
        // A slot that is being imported, `[slot-<-id]`, may already have had grants here.
        let range = range
            .strip_prefix('[')
            .map_or(*range, |moving| moving.split('-').next().unwrap_or(""));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (first.parse().ok()?..=last.parse().ok()?).for_each(|slot| slots.insert(slot));
    }
    Some(slots)
}

impl Node {
    pub fn tend_cluster(&mut self, ctx: Ctx<'_>) {
        if !ctx.flags().in_cluster() {
            return;
        }
        if self.cluster.unchecked.is_empty() {
            self.cluster.unchecked = self.engine.awaited_names().cloned().collect();
        }
        if !self.engine.recovery().holdbacks().is_empty() {
            self.cluster.served = served_slots(ctx);
        }
        if self.cluster.next_gossip <= self.now() {
            self.gossip(ctx);
        }
    }

    pub fn gossip(&mut self, ctx: Ctx<'_>) {
        if !ctx.flags().in_cluster() {
            return;
        }
        let clocks = self.clock.both();
        let reading = self.engine.token_reading(clocks.now);
        // A raised floor must run on here as it will on the others.
        self.engine.keep_pace(clocks.now, reading);
        let holdbacks = self.engine.recovery().holdbacks().iter();
        let own = holdbacks.filter(|holdback| holdback.id == self.cluster.own_holdback);
        ctx.gossip(&Holdback::encode(clocks, reading, own));
        self.cluster.next_gossip = clocks.now + Millis(GOSSIP_PAUSE_MS * ctx.cluster_size() as u32);
    }

    pub fn hear_gossip(&mut self, ctx: Ctx<'_>, message: &[u8]) {
        let clocks = self.clock.both();
        let Ok((reading, holdbacks)) = Holdback::decode(message, clocks) else {
            return;
        };
        self.engine.keep_pace(clocks.now, reading);
        for mut holdback in holdbacks {
            if !self.engine.recovery().knows(holdback.id) {
                // The sender may have been replaced while it was down. Slots that are here already
                // came by a failover, with their leases.
                self.cluster.served = served_slots(ctx);
                if let (Some(scope), Some(served)) = (&mut holdback.scope, &self.cluster.served) {
                    scope.subtract(served);
                }
            }
            self.engine.learn_holdback(clocks.now, holdback);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_follow_hash_tags() {
        assert_eq!(slot_of(b"123456789"), 0x31C3);
        assert_eq!(slot_of(b"a{123456789}b{c}"), 0x31C3);
        assert_ne!(slot_of(b"{}123456789"), slot_of(b""));
    }

    #[test]
    fn a_replica_serves_its_primarys_slots() {
        let nodes = "aa h:1@2 master - 0 0 1 connected 0-9 20 [30-<-cc]\n\
                     bb h:3@4 myself,slave aa 0 0 1 connected\n\
                     cc h:5@6 master - 0 0 2 connected 10-19 21-16383\n";
        let slots = parse_slots(nodes).unwrap();
        let served: Vec<_> = (0..SLOTS).filter(|&slot| slots.contains(slot)).collect();
        assert_eq!(served, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 20, 30]);
    }
}
