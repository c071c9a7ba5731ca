//! How long leases may run whose node cannot be asked.

use std::collections::BTreeMap;

use super::{NodeId, View};
use crate::{Instant, Millis, Token};

#[derive(Clone, Default)]
pub struct Peers {
    announced: BTreeMap<NodeId, Announced>,
    /// Of leases that this node has let go of.
    orphans_end: Instant,
    highest_reading: Token,
}

#[derive(Clone)]
struct Announced {
    span: Millis,
    /// A node that is cut off goes on granting unheard, until the cluster has given it up.
    may_have_granted: Instant,
}

impl Peers {
    /// Says whether the node is new.
    pub fn hear(&mut self, now: Instant, node: NodeId, span: Millis, reading: Token) -> bool {
        self.highest_reading = self.highest_reading.max(reading);
        let announced = Announced {
            span,
            may_have_granted: now,
        };
        self.announced.insert(node, announced).is_none()
    }

    pub fn knows(&self, node: &NodeId) -> bool {
        self.announced.contains_key(node)
    }

    pub fn see(&mut self, now: Instant, view: &View) {
        self.announced.retain(|node, it| {
            if view.is_live_primary(node) {
                it.may_have_granted = now;
            }
            now <= it.may_have_granted + it.span
        });
    }

    pub fn note_orphans(&mut self, end: Instant) {
        self.orphans_end = self.orphans_end.max(end);
    }

    /// When the leases of all absent nodes are over, and those that this node has let go of.
    pub fn orphans_end(&self, view: &View) -> Instant {
        let absent = (self.announced.iter()).filter(|(node, _)| !view.is_live_primary(node));
        (absent.map(|(_, it)| it.may_have_granted + it.span)).fold(self.orphans_end, Instant::max)
    }

    pub fn highest_reading(&self) -> Token {
        self.highest_reading
    }
}
