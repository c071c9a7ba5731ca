//! The taker's side of a hand-over.

use std::collections::BTreeMap;

use super::message::{Page, Report, Rest};
use super::{Authority, Local, Message, NodeId, Output, Part, Slots, Stage, Title};
use crate::bounds::{ASK_PAUSES, HANDOVER_PATIENCE, PULL_PAUSE};
use crate::node::NodeRecord;
use crate::policy::Policy;
use crate::{Instant, Key, Millis, Position, record};

/// What this node asks the others about, and when.
#[derive(Default)]
pub(super) struct Asking {
    /// Wanted and not held.
    pub sought: Slots,
    /// When a command last came for a slot that is not held.
    demands: BTreeMap<u16, Instant>,
    /// Held here, and announced by another node too.
    contested: Slots,
    /// Of the last question.
    pub round: u64,
    due: Instant,
    pause: Millis,
}

impl Asking {
    pub fn hurry(&mut self, now: Instant) {
        (self.due, self.pause) = (now, *ASK_PAUSES.start());
    }

    pub fn contest(&mut self, now: Instant, slots: &Slots) {
        if !slots.is_empty() {
            self.contested |= slots;
            self.hurry(now);
        }
    }
}

/// A copy that is under way.
pub(super) struct Intake {
    giver: NodeId,
    session: u64,
    slots: Slots,
    /// Known from the first page.
    number: Option<u64>,
    from: Position,
    last_heard: Instant,
    resend_due: Instant,
}

impl Authority {
    /// A command has come for a slot that is not open.
    pub(crate) fn demand(&mut self, now: Instant, slot: u16) {
        if self.asking.demands.insert(slot, now).is_none() {
            self.view_due = now;
        }
    }

    /// A half-moved slot gets commands at both ends. Only its target asks for it, or it would bounce.
    pub(super) fn wanted(&self) -> Slots {
        if self.part != Part::Primary {
            return Slots::default();
        }
        let mut wanted = self.view.settled();
        let demanded = self.asking.demands.keys().copied();
        wanted.extend(demanded.filter(|&slot| self.view.importing.contains(slot)));
        wanted
    }

    pub(super) fn update_wishes(&mut self, now: Instant) {
        (self.asking.demands).retain(|_, last| now < *last + HANDOVER_PATIENCE);
        let mut sought = &self.wanted() - &self.held;
        sought |= &self.prepared;
        if !(&sought - &self.asking.sought).is_empty() {
            self.asking.hurry(now);
        }
        self.poll.keep_only(&sought);
        self.asking.sought = sought;
    }

    fn has_questions(&self) -> bool {
        self.view.is_up && !(self.asking.sought.is_empty() && self.asking.contested.is_empty())
    }

    pub(super) fn next_to_take(&self) -> Instant {
        let asks = self.has_questions().then_some(self.asking.due);
        let resends = self.intakes.iter().map(|intake| intake.resend_due);
        resends.chain(asks).min().unwrap_or(Instant::NEVER)
    }

    pub(super) fn go_on_taking<P: Policy>(&mut self, local: &mut Local<'_, P>) {
        let now = local.clocks.now;
        let is_dead = |intake: &mut Intake| intake.last_heard + HANDOVER_PATIENCE <= now;
        for intake in self.intakes.extract_if(.., is_dead) {
            self.untidy |= &intake.slots;
        }
        for index in 0..self.intakes.len() {
            if self.intakes[index].resend_due <= now {
                self.pull(now, index);
            }
        }
        if self.has_questions() && self.asking.due <= now {
            self.conclude_poll(local);
            self.ask(local);
        }
    }

    fn ask<P: Policy>(&mut self, local: &mut Local<'_, P>) {
        let (now, asking) = (local.clocks.now, &mut self.asking);
        let mut slots = std::mem::take(&mut asking.contested);
        slots |= &asking.sought;
        // From the tokens, so that an answer to the last run cannot pass for one to this.
        asking.round = local.engine.unique_number(now);
        asking.pause = Millis(asking.pause.0 * 2).clamp(*ASK_PAUSES.start(), *ASK_PAUSES.end());
        asking.due = now + asking.pause;
        self.poll.begin_if_idle(now, asking.round, &asking.sought);
        let (round, titles) = (asking.round, local.engine.titles(&slots));
        self.outbox.send(None, &Message::Ask { round, titles });
    }

    pub(super) fn take_report<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        sender: NodeId,
        report: Report,
    ) {
        let [mut taken, mut void, mut outranked] = Default::default();
        for (slot, theirs) in report.titles.iter().filter(|_| !report.is_replica) {
            let mine = local.engine.ledger().title(slot);
            let has_had_it = matches!(theirs.stage, Stage::Held | Stage::Given);
            let is_later = has_had_it && mine.number < theirs.number;
            let verdict: &mut Slots = match mine.stage {
                Stage::Prepared if theirs == Title::new(Stage::Given, mine.number) => &mut taken,
                Stage::Prepared if is_later || report.refused.contains(&mine.number) => &mut void,
                // Two shards hold it, as when one that was given up for lost has come back. The owner
                // waits out the other's leases, and then outranks it.
                Stage::Held if is_later && self.view.owned.contains(slot) => &mut outranked,
                Stage::Held
                    if (is_later || theirs == mine)
                        && self.view.is_up
                        && !self.view.owned.contains(slot) =>
                {
                    &mut void
                }
                _ => continue,
            };
            verdict.insert(slot);
        }
        self.retitle(local, &taken, |old| Title::new(Stage::Held, old.number));
        self.renounce(local, &void);
        self.outrank(local, &outranked, &report);
        self.begin_intake(local, sender, &report.yields);
        self.poll.take_report(sender, report);
        self.conclude_poll(local);
    }

    /// Slots that are being copied.
    pub(super) fn arriving(&self) -> Slots {
        let mut slots = Slots::default();
        (self.intakes.iter()).for_each(|intake| slots |= &intake.slots);
        slots
    }

    fn begin_intake<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        giver: NodeId,
        on_offer: &Slots,
    ) {
        // One at a time, so that the slots which pile up meanwhile share one walk of its table.
        if self.intakes.iter().any(|intake| intake.giver == giver) {
            return;
        }
        let mut slots = &(on_offer & &self.asking.sought) - &self.prepared;
        slots -= &self.arriving();
        self.retitle(local, &(&slots & &self.unseen), |_| Title::SEEN);
        let (now, slots) = (local.clocks.now, self.tidy_among(&slots));
        if slots.is_empty() {
            return;
        }
        self.intakes.push(Intake {
            giver,
            session: local.engine.unique_number(now),
            slots,
            number: None,
            from: Position::default(),
            last_heard: now,
            resend_due: now,
        });
        self.pull(now, self.intakes.len() - 1);
    }

    fn pull(&mut self, now: Instant, index: usize) {
        let intake = &mut self.intakes[index];
        intake.resend_due = now + PULL_PAUSE;
        let message = Message::Pull {
            session: intake.session,
            slots: intake.slots.clone(),
            from: intake.from,
        };
        self.outbox.send(Some(intake.giver), &message);
    }

    pub(super) fn take_page<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        giver: NodeId,
        page: Page,
    ) {
        let clocks = local.clocks;
        // With another number it is from a second offer, and the giver may have granted in between.
        let Some(index) = self.intakes.iter().position(|it| {
            (it.giver, it.session, it.from) == (giver, page.session, page.from)
                && it.number.is_none_or(|number| number == page.number)
                && (&page.slots - &it.slots).is_empty()
        }) else {
            return;
        };
        for (db, name, bytes) in page.locks {
            let (key, Ok(steps)) = (Key { db, name: &name }, record::read(&bytes, clocks)) else {
                return;
            };
            local.engine.apply(clocks.now, key, &steps);
            (self.outbox).replicate(Output::Lock(key.into(), bytes.into_vec()));
        }
        let intake = &mut self.intakes[index];
        (intake.number, intake.slots) = (Some(page.number), page.slots);
        intake.last_heard = clocks.now;
        match page.rest {
            Rest::From(next) => {
                intake.from = next;
                self.pull(clocks.now, index);
            }
            Rest::Follows(next) => {
                (intake.from, intake.resend_due) = (next, clocks.now + PULL_PAUSE);
            }
            Rest::Done(record) => {
                let slots = self.intakes.swap_remove(index).slots;
                self.prepare(local, &slots, page.number, &record);
            }
        }
    }

    fn prepare<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        slots: &Slots,
        number: u64,
        record: &[u8],
    ) {
        let (clocks, title) = (local.clocks, Title::new(Stage::Prepared, number));
        let rises = (local.engine.titles(slots).iter()).all(|(_, old)| old < title);
        let Some(record) = NodeRecord::decode(record, clocks).ok().filter(|_| rises) else {
            return self.untidy |= slots;
        };
        local.engine.take_handover(clocks.now, slots, record);
        self.retitle(local, slots, |_| title);
        self.asking.hurry(clocks.now);
    }
}
