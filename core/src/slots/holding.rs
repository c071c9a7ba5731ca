//! Changing titles, and dropping the locks of slots that have left.

use super::{Authority, Local, Output, Part, Slots, Stage, Title};
use crate::Position;
use crate::bounds::RETURN_PERIOD;
use crate::policy::Policy;

impl Authority {
    /// The one place where a primary's titles change.
    pub(super) fn retitle<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        slots: &Slots,
        new: impl Fn(Title) -> Title,
    ) {
        if slots.is_empty() {
            return;
        }
        self.held_while_away -= slots;
        for set in [&mut self.held, &mut self.prepared, &mut self.unseen] {
            *set -= slots;
        }
        let ledger = local.engine.ledger();
        for slot in slots.iter() {
            let title = new(ledger.title(slot));
            debug_assert!(ledger.title(slot) < title, "a title falls");
            ledger.set_title(slot, title);
            self.index(slot, title);
        }
        if self.part == Part::Primary {
            self.outbox.await_storage(ledger.disk.request());
            let reading = local.engine.token_reading(local.clocks.now);
            let record = local.engine.node_record(local.clocks, reading, slots);
            self.outbox.replicate(Output::Node(record));
            local.engine.wake_all();
        }
        self.reopen();
        self.update_wishes(local.clocks.now);
    }

    pub(super) fn index(&mut self, slot: u16, title: Title) {
        match title.stage {
            Stage::Held => self.held.insert(slot),
            Stage::Prepared => self.prepared.insert(slot),
            _ if title.keeps_locks() => self.unseen.insert(slot),
            _ if self.part == Part::Primary => self.untidy.insert(slot),
            _ => {}
        }
    }

    pub(super) fn reopen(&mut self) {
        self.open = &self.held - &self.outbox.unstored_slots();
        for offer in &self.offers {
            self.open -= &offer.slots;
        }
    }

    pub(super) fn renounce_what_is_stale<P: Policy>(&mut self, local: &mut Local<'_, P>) {
        if self.part == Part::Primary && self.view.is_in_no_cluster() {
            // A replica that is reset would otherwise rejoin with a copy of its old shard's titles.
            let mut kept = self.held.clone();
            kept |= &self.prepared;
            self.renounce(local, &kept);
        }
        if self.part == Part::Primary
            && self.view.owned.is_empty()
            && local.clocks.now < self.away + RETURN_PERIOD
        {
            // The others may have given it up and minted its slots anew. If one came back here, it
            // would be granted in by a title that knows nothing of their leases.
            self.renounce(local, &self.held_while_away.clone());
        }
        if self.part == Part::Remnant {
            self.renounce(local, &self.prepared.clone());
        }
    }

    /// Drops titles that nobody has taken over. Whoever next takes the slots waits their leases out.
    pub(super) fn renounce<P: Policy>(&mut self, local: &mut Local<'_, P>, slots: &Slots) {
        if !slots.is_empty() {
            self.let_go(local, slots, |old| Title::new(Stage::Elsewhere, old.number));
        }
    }

    pub(super) fn let_go<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        slots: &Slots,
        new: impl Fn(Title) -> Title,
    ) {
        local.engine.orphan_leases(local.clocks.now);
        self.withdraw_offers(slots);
        self.retitle(local, slots, new);
    }

    /// Drops a few locks of slots that have left. They must be gone before such a slot returns, or a
    /// grant that was released elsewhere would be trusted again.
    pub(super) fn tidy<P: Policy>(&mut self, local: &mut Local<'_, P>) -> bool {
        let (slots, from) = match self.tidying.take() {
            Some(walk) => walk,
            None if self.untidy.is_empty() => return false,
            None => (std::mem::take(&mut self.untidy), Position::default()),
        };
        let (keys, next) = local.engine.walk(from, &slots);
        for key in keys {
            local.engine.forget(local.clocks.now, key.as_key());
            let record = local.engine.lock_record(local.clocks, key.as_key());
            self.outbox.replicate(Output::Lock(key, record));
        }
        self.tidying = next.map(|next| (slots, next));
        true
    }

    /// Those of the slots that have no stray locks here.
    pub(super) fn tidy_among(&self, slots: &Slots) -> Slots {
        let mut tidy = slots - &self.untidy;
        if let Some((walked, _)) = &self.tidying {
            tidy -= walked;
        }
        tidy
    }
}
