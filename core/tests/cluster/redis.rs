//! What Redis Cluster itself knows: roles, owners and open moves.

use std::collections::BTreeMap;

use fencepost_core::bounds::SLOTS;
use fencepost_core::slots::{NodeId, Peer, View};

pub const NODES: usize = 6;

pub fn id(node: usize) -> NodeId {
    [node as u8; 40]
}

/// There is one true one, and each node has a copy that may be out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    pub owners: [usize; SLOTS],
    pub follows: [Option<usize>; NODES],
    pub has_failed: [bool; NODES],
}

impl Topology {
    /// Three shards. The last has one slot, which it soon loses.
    pub const FIRST: Self = Self {
        owners: [0, 0, 0, 0, 1, 1, 1, 2],
        follows: [None, None, None, Some(0), Some(1), Some(2)],
        has_failed: [false; NODES],
    };

    pub fn promote(&mut self, heir: usize, primary: usize) {
        for owner in self.owners.iter_mut().filter(|owner| **owner == primary) {
            *owner = heir;
        }
        self.join(primary, heir);
        self.follows[heir] = None;
    }

    /// The primary and its replicas all follow another.
    pub fn join(&mut self, primary: usize, other: usize) {
        for (node, follows) in self.follows.iter_mut().enumerate() {
            if node == primary || *follows == Some(primary) {
                *follows = Some(other);
            }
        }
    }
}

/// One node's `nodes.conf`.
#[derive(Clone, Debug)]
pub struct Config {
    pub known: Topology,
    pub importing: [bool; SLOTS],
    pub migrating: [Option<usize>; SLOTS],
}

impl Config {
    pub const FIRST: Self = Self {
        known: Topology::FIRST,
        importing: [false; SLOTS],
        migrating: [None; SLOTS],
    };

    /// Whether a command can reach the node. One for a migrating slot does if a key has its name.
    pub fn routes(&self, me: usize, slot: usize) -> bool {
        self.known.follows[me].is_none() && (self.known.owners[slot] == me || self.importing[slot])
    }

    pub fn view(&self, me: usize, is_up: bool) -> View {
        let Topology {
            owners,
            follows,
            has_failed,
        } = self.known;
        let slots = |has: &dyn Fn(usize) -> bool| {
            (0..SLOTS as u16)
                .filter(|&slot| has(slot.into()))
                .collect::<Vec<_>>()
        };
        let peer = |node: usize| Peer {
            is_primary: follows[node].is_none(),
            follows_me: follows[node] == Some(me),
            has_failed: has_failed[node],
            owns_slots: owners.contains(&node),
        };
        let migrating = slots(&|slot| owners[slot] == me && self.migrating[slot].is_some());
        View {
            is_up,
            primary: follows[me].map(id),
            owned: slots(&|slot| owners[slot] == me).into_iter().collect(),
            importing: slots(&|slot| self.importing[slot]).into_iter().collect(),
            migrating: BTreeMap::from_iter(migrating.into_iter().map(|slot| (slot, String::new()))),
            peers: (0..NODES)
                .filter(|&node| node != me)
                .map(|node| (id(node), peer(node)))
                .collect(),
        }
    }
}
