//! The holder's side of a hand-over.
//!
//! It keeps the title, and only stops granting, while the taker copies the locks. It lets go once
//! the taker has stored them. So whichever of the two fails at whichever step, one has them all.

use serde_bytes::ByteBuf;

use super::message::{Page, Report, Rest};
use super::{Authority, Local, Message, NodeId, Part, Slots, Stage, Title, Titles};
use crate::bounds::{HANDOVER_PATIENCE, PAGES_PER_PULL};
use crate::policy::Policy;
use crate::{Instant, KeyBuf, Position};

/// Slots that are frozen for one taker. It is never stored: after a restart or a failover the shard
/// grants again, so the taker's copy must then be refused.
pub(super) struct Offer {
    session: (NodeId, u64),
    number: u64,
    pub slots: Slots,
    last_heard: Instant,
    /// Where the next page starts, and how many may follow it before the taker has asked again.
    unsent: Option<(Position, usize)>,
}

impl Authority {
    /// An offer stands or falls whole, since the taker's copy does.
    pub(super) fn withdraw_offers(&mut self, touching: &Slots) {
        let before = self.offers.len();
        self.offers.retain(|offer| !offer.slots.overlaps(touching));
        if self.offers.len() < before {
            self.reopen();
        }
    }

    /// A primary that has just restarted may have been replaced, and not know it yet. Redis then
    /// reports the cluster as down.
    fn may_give(&self) -> bool {
        self.part != Part::Replica && self.view.is_up
    }

    fn on_offer(&self, now: Instant, asked: &Slots) -> Slots {
        if !self.may_give() {
            return Slots::default();
        }
        let mut free = self.open.clone();
        for offer in &self.offers {
            if offer.last_heard + HANDOVER_PATIENCE <= now {
                free |= &offer.slots;
            }
        }
        if self.part == Part::Primary {
            free -= &self.view.settled();
        }
        &free & asked
    }

    pub(super) fn answer<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        asker: NodeId,
        round: u64,
        theirs: &Titles,
    ) {
        // Its file may say "given" where its heir, whom that never reached, still holds the slot.
        if self.part == Part::Primary && !self.may_give() {
            return;
        }
        let (now, asked) = (local.clocks.now, theirs.slots());
        let mut refused = Vec::new();
        for (slot, title) in theirs.iter() {
            if title.stage != Stage::Prepared || !self.held.contains(slot) {
                continue;
            }
            match self
                .offers
                .iter()
                .find(|offer| offer.number == title.number && offer.slots.contains(slot))
            {
                Some(offer) => {
                    let (given, slots) =
                        (Title::new(Stage::Given, offer.number), offer.slots.clone());
                    self.let_go(local, &slots, |_| given);
                    self.outbox.keep_closed(&slots);
                }
                None if self.may_give() => refused.push(title.number),
                None => {}
            }
        }
        refused.dedup();
        let report = Report {
            round,
            is_replica: self.part == Part::Replica,
            titles: local.engine.titles(&asked),
            yields: self.on_offer(now, &asked),
            seeks: &self.asking.sought & &asked,
            refused,
            own_left: local.engine.time_to_last_end(now),
            orphans_left: local.engine.ledger().orphans_end().left_at(now),
            reading: (local.engine.token_reading(now)).max(self.peers.highest_reading()),
        };
        self.outbox.send(Some(asker), &Message::Report(report));
    }

    pub(super) fn take_pull<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        session: (NodeId, u64),
        asked: &Slots,
        from: Position,
    ) {
        if from == Position::default() && !self.offers.iter().any(|it| it.session == session) {
            self.make_offer(local, session, asked);
        }
        if let Some(offer) = self.offers.iter_mut().find(|it| it.session == session) {
            offer.last_heard = local.clocks.now;
            offer.unsent = Some((from, PAGES_PER_PULL - 1));
        }
    }

    pub(super) fn has_unsent_pages(&self) -> bool {
        self.offers.iter().any(|offer| offer.unsent.is_some())
    }

    /// Says whether there was one to send.
    pub(super) fn send_page<P: Policy>(&mut self, local: &mut Local<'_, P>) -> bool {
        let mut offers = self.offers.iter_mut();
        let Some(((from, to_follow), offer)) = offers.find_map(|it| Some((it.unsent.take()?, it)))
        else {
            return false;
        };
        let (clocks, session) = (local.clocks, offer.session);
        let (keys, next) = local.engine.walk(from, &offer.slots);
        let copy = |key: KeyBuf| {
            let record = local.engine.lock_record(clocks, key.as_key());
            (key.db, ByteBuf::from(&*key.name), ByteBuf::from(record))
        };
        let page = Page {
            session: session.1,
            number: offer.number,
            slots: offer.slots.clone(),
            from,
            locks: keys.into_iter().map(copy).collect(),
            rest: match next {
                Some(next) if to_follow == 0 => Rest::From(next),
                Some(next) => {
                    offer.unsent = Some((next, to_follow - 1));
                    Rest::Follows(next)
                }
                None => Rest::Done(local.engine.handover_record(clocks, &offer.slots).into()),
            },
        };
        self.outbox.send(Some(session.0), &Message::Page(page));
        true
    }

    fn make_offer<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        session: (NodeId, u64),
        asked: &Slots,
    ) {
        let now = local.clocks.now;
        let slots = self.on_offer(now, asked);
        if slots.is_empty() {
            return;
        }
        self.withdraw_offers(&slots);
        let number = local.engine.next_title_number(now, &slots);
        self.offers.push(Offer {
            session,
            number,
            slots,
            last_heard: now,
            unsent: None,
        });
        self.reopen();
        // Their waiters must go and ask the taker.
        local.engine.wake_all();
    }
}
