//! What the server believes about its cluster.

use std::collections::BTreeMap;

use super::Slots;

pub type NodeId = [u8; 40];

/// It may be stale or wrong. It says where slots ought to be, and never that a node may grant.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Whether the server would run a command. It would not just after a restart, or when cut off.
    pub is_up: bool,
    /// Whom this node replicates.
    pub primary: Option<NodeId>,
    pub owned: Slots,
    pub importing: Slots,
    /// Each with the address of its target.
    pub migrating: BTreeMap<u16, String>,
    pub peers: BTreeMap<NodeId, Peer>,
}

#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub is_primary: bool,
    pub follows_me: bool,
    /// By the word of a majority.
    pub has_failed: bool,
    pub owns_slots: bool,
}

impl View {
    /// The slots whose commands all come here.
    pub(super) fn settled(&self) -> Slots {
        &self.owned - &self.migrating.keys().copied().collect()
    }

    /// As after `CLUSTER RESET`.
    pub(super) fn is_in_no_cluster(&self) -> bool {
        self.peers.is_empty() && self.owned.is_empty()
    }

    pub(super) fn is_live_primary(&self, node: &NodeId) -> bool {
        (self.peers.get(node)).is_some_and(|peer| peer.is_primary && !peer.has_failed)
    }
}

impl Peer {
    /// A failed node that still owns slots may be back in a moment, with its locks.
    pub(super) fn is_gone(&self) -> bool {
        self.has_failed && !self.owns_slots
    }
}
