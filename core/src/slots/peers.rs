//! How long leases may run whose node cannot be asked.

use std::collections::BTreeMap;

use super::{NodeId, View};
use crate::recovery::Ledger;
use crate::{Instant, Millis, Token};

#[derive(Clone, Default)]
pub struct Peers {
    /// What each live primary last announced.
    spans: BTreeMap<NodeId, Millis>,
    highest_reading: Token,
}

impl Peers {
    /// Says whether the node is new.
    pub fn hear(&mut self, node: NodeId, span: Millis, reading: Token) -> bool {
        self.highest_reading = self.highest_reading.max(reading);
        self.spans.insert(node, span).is_none()
    }

    pub fn knows(&self, node: &NodeId) -> bool {
        self.spans.contains_key(node)
    }

    /// A span counts from when the cluster gives its node up. Until then a node that is cut off goes
    /// on granting unheard.
    pub fn see(&mut self, now: Instant, view: &View, ledger: &mut Ledger) {
        for (_, span) in self
            .spans
            .extract_if(.., |node, _| !view.is_live_primary(node))
        {
            ledger.note_orphans(now + span);
        }
    }

    pub fn highest_reading(&self) -> Token {
        self.highest_reading
    }
}
