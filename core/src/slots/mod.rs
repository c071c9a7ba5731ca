//! Which shard may grant in which slot of a cluster.
//!
//! A shard grants in a slot only while it holds the slot's [`Title`]. Redis's own idea of the owner
//! only makes a shard ask for it, so it does not matter how a slot was moved, or whether the move was
//! finished. `docs/architecture.md` has a hand-over's diagram and the argument for exclusion.
//!
//! | File         | Its part                                                       |
//! |--------------|----------------------------------------------------------------|
//! | `taking.rs`  | Asks for slots, and copies their locks                         |
//! | `giving.rs`  | Answers, freezes slots while they are copied, and lets them go |
//! | `vacancy.rs` | Takes slots that no shard holds                                |
//! | `holding.rs` | Changes titles, and drops the locks of slots that have left    |
//! | `peers.rs`   | Announces, and knows how long an absent node's leases may run  |
//! | `outbox.rs`  | Keeps quiet about a title until it is stored                   |

mod giving;
mod holding;
mod message;
mod outbox;
mod peers;
mod set;
mod taking;
mod title;
mod vacancy;
mod view;

use std::collections::VecDeque;

use self::giving::Offer;
pub use self::message::Message;
use self::outbox::Outbox;
pub use self::outbox::Output;
use self::peers::Peers;
pub use self::set::{Slots, slot_of};
use self::taking::{Asking, Intake};
pub use self::title::{Stage, Title, Titles};
use self::vacancy::Poll;
pub use self::view::{NodeId, Peer, View};
use crate::bounds::{
    ABSENCE, ANNOUNCE_PERIOD, CLOCK_SKEW, QUEUED_MESSAGES, VIEW_PAUSE_PER_NODE, VIEW_PERIOD,
};
use crate::policy::Policy;
use crate::recovery::SyncId;
use crate::{Clocks, Engine, Instant, Millis, Position, Role};

/// One node's part in keeping each slot with one shard.
pub(crate) struct Authority {
    part: Part,
    view: View,
    viewed: Instant,
    view_due: Instant,
    /// By their titles in the ledger.
    held: Slots,
    prepared: Slots,
    unseen: Slots,
    /// Held, stored, and not being copied. Grants are made in these alone.
    open: Slots,
    /// When it last restarted, froze or was cut off, and the slots that it has held since before.
    away: Instant,
    held_while_away: Slots,
    offers: Vec<Offer>,
    asking: Asking,
    intakes: Vec<Intake>,
    poll: Poll,
    peers: Peers,
    /// Slots that may have locks in the table which mean nothing, and the walk that drops some.
    untidy: Slots,
    tidying: Option<(Slots, Position)>,
    announce_due: Instant,
    announced_span: Millis,
    inbox: VecDeque<(NodeId, Message)>,
    outbox: Outbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Primary,
    Replica,
    /// What a primary still had when Redis made it a replica for want of slots. It only gives.
    Remnant,
}

/// The engine whose slots these are, at one moment.
struct Local<'a, P> {
    engine: &'a mut Engine<P>,
    clocks: Clocks,
}

impl Authority {
    pub(crate) fn new(now: Instant, view: View) -> Self {
        Self {
            part: Part::Replica,
            view,
            viewed: now,
            view_due: now,
            held: Slots::default(),
            prepared: Slots::default(),
            unseen: Slots::default(),
            open: Slots::default(),
            away: now,
            held_while_away: Slots::default(),
            offers: Vec::new(),
            asking: Asking::default(),
            intakes: Vec::new(),
            poll: Poll::default(),
            peers: Peers::default(),
            untidy: Slots::default(),
            tidying: None,
            announce_due: now,
            announced_span: Millis::ZERO,
            inbox: VecDeque::new(),
            outbox: Outbox::default(),
        }
    }

    /// Starts afresh from the titles in the ledger, at a start or a change of role. Only what it
    /// knows of other nodes is kept.
    pub(crate) fn resume<P: Policy>(&mut self, engine: &mut Engine<P>, now: Instant, role: Role) {
        *self = Self {
            peers: std::mem::take(&mut self.peers),
            viewed: self.viewed,
            away: self.away,
            ..Self::new(now, std::mem::take(&mut self.view))
        };
        if role == Role::Primary {
            self.part = Part::Primary;
            for (slot, title) in engine.titles(&Slots::all()).iter() {
                self.index(slot, title);
            }
            self.held_while_away = self.held.clone();
            self.reopen();
            // The last run may have died between a change of title and its sync.
            self.outbox.await_storage(engine.ledger().disk.request());
            // A view from before a promotion lacks this node's slots.
            self.view.is_up = false;
        }
    }

    /// Moves the titles and locks into a remnant, if `view` shows that this primary has just been
    /// made the replica of another shard. Redis does that as soon as its last slot has moved, and the
    /// full sync that follows would otherwise wipe out locks that the new owner has yet to pull.
    ///
    /// After a failover there must be no remnant, since the heir holds the same titles.
    pub(crate) fn leave_remnant(&mut self, now: Instant, view: &View) -> Option<Self> {
        let is_fresh = self.view.is_up && self.has_fresh_view(now);
        let joins_another_shard = view
            .primary
            .is_some_and(|it| self.view.is_live_primary(&it));
        if self.part != Part::Primary || !is_fresh || !joins_another_shard {
            return None;
        }
        let fresh = Self {
            peers: self.peers.clone(),
            ..Self::new(now, self.view.clone())
        };
        let mut remnant = std::mem::replace(self, fresh);
        (remnant.part, remnant.outbox) = (Part::Remnant, Outbox::default());
        (
            remnant.asking,
            remnant.intakes,
            remnant.untidy,
            remnant.tidying,
        ) = Default::default();
        remnant.reopen();
        Some(remnant)
    }

    #[inline]
    pub(crate) fn is_open(&self, slot: u16) -> bool {
        self.open.contains(slot)
    }

    pub(crate) fn is_primary(&self) -> bool {
        self.part == Part::Primary
    }

    /// Slots of whose holders this shard's operator knows nothing yet.
    pub(crate) fn on_their_way(&self) -> Slots {
        let mut slots = self.arriving();
        slots |= &self.prepared;
        slots |= &self.view.importing;
        slots
    }

    /// Those that it holds, and those that it has yet to report as given.
    pub(crate) fn answers_for(&self) -> Slots {
        let mut slots = self.outbox.unstored_slots();
        slots |= &self.held;
        slots
    }

    /// Slots whose commands come here, and must be refused for now.
    pub(crate) fn awaited(&self) -> Slots {
        &self.wanted() - &self.open
    }

    /// Where Redis is moving the slot to.
    pub(crate) fn target_of(&self, slot: u16) -> Option<&str> {
        self.view.migrating.get(&slot).map(String::as_str)
    }

    pub(crate) fn wants_view(&self, now: Instant) -> bool {
        self.view_due <= now
    }

    fn has_fresh_view(&self, now: Instant) -> bool {
        now <= self.viewed + self.view_period() + ABSENCE
    }

    fn view_period(&self) -> Millis {
        VIEW_PERIOD.max(Millis(VIEW_PAUSE_PER_NODE.0 * self.view.peers.len() as u32))
    }

    pub(crate) fn see<P: Policy>(&mut self, engine: &mut Engine<P>, clocks: Clocks, view: View) {
        let now = clocks.now;
        self.peers.see(now, &view, engine.ledger());
        if !view.is_up || !self.has_fresh_view(now) {
            (self.away, self.held_while_away) = (now, self.held.clone());
        }
        (self.view, self.viewed) = (view, now);
        self.view_due = now + self.view_period();
        if self.part != Part::Primary {
            return;
        }
        self.poll.see(&self.view);
        self.withdraw_offers(&self.view.settled());
        self.update_wishes(now);
        let longer = self.announced_span.0.saturating_add(ANNOUNCE_PERIOD.0);
        if longer < engine.longest_recent_lease().0 {
            self.announce_due = now;
        }
    }

    /// Only queues it, since the server may be unable to write just now.
    pub(crate) fn receive(&mut self, now: Instant, sender: NodeId, message: Message) {
        if let Message::Ask { titles, .. } = &message
            && self.held.overlaps(&titles.slots())
        {
            self.view_due = now;
        }
        if self.inbox.len() == QUEUED_MESSAGES {
            self.inbox.pop_front();
        }
        self.inbox.push_back((sender, message));
    }

    /// When [`step`](Self::step) or [`see`](Self::see) is next needed.
    pub(crate) fn next_due(&self) -> Instant {
        match self.part {
            _ if self.has_unsent_pages() => Instant(0),
            _ if !self.inbox.is_empty() || !self.untidy.is_empty() || self.tidying.is_some() => {
                Instant(0)
            }
            Part::Primary => (self.view_due.min(self.announce_due)).min(self.next_to_take()),
            _ => self.view_due,
        }
    }

    /// Does one short piece of work, and says whether there may be more.
    pub(crate) fn step<P: Policy>(&mut self, engine: &mut Engine<P>, clocks: Clocks) -> bool {
        let local = &mut Local { engine, clocks };
        self.renounce_what_is_stale(local);
        if let Some((sender, message)) = self.inbox.pop_front() {
            self.hear(local, sender, message);
            return true;
        }
        if self.send_page(local) {
            return true;
        }
        if self.part != Part::Primary {
            return false;
        }
        self.go_on_taking(local);
        self.tidy(local)
    }

    fn hear<P: Policy>(&mut self, local: &mut Local<'_, P>, sender: NodeId, message: Message) {
        let now = local.clocks.now;
        match message {
            Message::Announce {
                held,
                span,
                reading,
            } => {
                if self.peers.hear(sender, span, reading) && self.view.is_live_primary(&sender) {
                    self.announce_due = now;
                }
                // Into the recovery file, in case that shard is lost while this node restarts.
                if self.part == Part::Primary && (now + CLOCK_SKEW).0 < reading.0 {
                    local.engine.observe_token(now, reading);
                }
                self.note_holder(local, &held);
            }
            Message::Ask { round, titles } => self.answer(local, sender, round, &titles),
            Message::Pull {
                session,
                slots,
                from,
            } => self.take_pull(local, (sender, session), &slots, from),
            _ if self.part != Part::Primary => {}
            Message::Report(report) => self.take_report(local, sender, report),
            Message::Page(page) => self.take_page(local, sender, page),
        }
    }

    pub(crate) fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    pub(crate) fn awaits_storage(&self) -> bool {
        self.outbox.awaits_storage()
    }

    /// Takes in how far the disk and the replicas have come.
    pub(crate) fn note_storage(&mut self, head: u64, is_stored: impl Fn(SyncId, u64) -> bool) {
        if self.outbox.note_storage(head, is_stored) {
            self.reopen();
        }
    }
}
