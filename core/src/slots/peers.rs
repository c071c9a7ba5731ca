//! What primaries announce: their slots, and how long their leases may run once they cannot be asked.

use std::collections::BTreeMap;

use super::{Authority, Local, Message, NodeId, Part, Slots, Title, View};
use crate::bounds::ANNOUNCE_PERIOD;
use crate::policy::Policy;
use crate::recovery::Ledger;
use crate::{Engine, Instant, Millis, Token};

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

impl Authority {
    /// It needs no view. A node that granted and kept silent would pass for one without the module.
    pub(crate) fn announce_if_due<P: Policy>(&mut self, engine: &Engine<P>, now: Instant) {
        if self.part != Part::Primary || now < self.announce_due {
            return;
        }
        let span = engine
            .longest_recent_lease()
            .max(engine.time_to_last_end(now));
        let message = Message::Announce {
            held: self.held.clone(),
            span,
            reading: engine.token_reading(now),
        };
        self.outbox.send(None, &message);
        (self.announce_due, self.announced_span) = (now + ANNOUNCE_PERIOD, span);
    }

    /// Another primary says, or once said, that it holds these.
    pub(super) fn note_holder<P: Policy>(&mut self, local: &mut Local<'_, P>, theirs: &Slots) {
        match self.part {
            Part::Primary => {
                self.retitle(local, &(theirs & &self.unseen), |_| Title::SEEN);
                self.asking
                    .contest(local.clocks.now, &(theirs & &self.held));
            }
            // It was a failover after all, and that is the heir.
            Part::Remnant if self.held.overlaps(theirs) => {
                self.renounce(local, &(theirs & &self.held))
            }
            _ => {}
        }
    }
}
