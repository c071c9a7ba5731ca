//! Cluster slots: which one a name is in, and which are this node's.

use fencepost_core::recovery::Slots;

use crate::ffi::Ctx;

const SLOTS: u16 = 16384;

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

/// The slots of this node, or of its primary.
#[derive(Default)]
pub struct Shard {
    /// A replica's primary, known even before Redis has connected the two.
    pub primary: Option<String>,
    pub owned: Slots,
    pub importing: Vec<u16>,
    pub migrating: Vec<u16>,
}

impl Shard {
    /// `None` outside a cluster.
    pub fn read(ctx: Ctx<'_>) -> Option<Self> {
        let nodes = ctx
            .flags()
            .in_cluster()
            .then(|| ctx.cluster_nodes())?
            .ok()?;
        Self::parse(&String::from_utf8_lossy(&nodes))
    }

    /// Each line is: id, address, flags, primary's id, four more fields, and then slots.
    fn parse(nodes: &str) -> Option<Self> {
        let lines = nodes
            .lines()
            .map(|line| line.split(' ').collect::<Vec<_>>());
        let mut lines = lines.filter(|line| line.len() >= 8);
        let myself = lines.clone().find(|line| line[2].contains("myself"))?;
        let mut shard = Self {
            primary: Some(myself[3].into()).filter(|id| id != "-"),
            ..Self::default()
        };
        let primary = lines.find(|line| line[0] == myself[3]).unwrap_or(myself);
        for slots in &primary[8..] {
            if let Some((slot, _)) = slots.split_once("-<-") {
                shard.importing.push(slot[1..].parse().ok()?);
            } else if let Some((slot, _)) = slots.split_once("->-") {
                shard.migrating.push(slot[1..].parse().ok()?);
            } else {
                let (first, last) = slots.split_once('-').unwrap_or((slots, slots));
                (first.parse().ok()?..=last.parse().ok()?)
                    .for_each(|slot| shard.owned.insert(slot));
            }
        }
        Some(shard)
    }

    /// Every slot in which this shard can grant.
    pub fn served(&self) -> Slots {
        let mut served = self.owned.clone();
        self.importing.iter().for_each(|&slot| served.insert(slot));
        served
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
        let nodes = "aa h:1@2 master - 0 0 1 connected 0-3 20 [30-<-cc] [20->-cc]\n\
                     bb h:3@4 myself,slave aa 0 0 1 connected\n\
                     cc h:5@6 master - 0 0 2 connected 4-19 21-16383\n";
        let shard = Shard::parse(nodes).unwrap();
        assert!(shard.primary.as_deref() == Some("aa") && shard.migrating == [20]);
        assert_eq!(Vec::from_iter(shard.served().iter()), [0, 1, 2, 3, 20, 30]);
    }
}
