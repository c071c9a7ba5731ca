//! Copying locks, tokens and titles: for a snapshot, a replica, or the shard that takes a slot.

use super::Engine;
use crate::bounds::{COPY_WORK, WALK_WORK};
use crate::node::NodeRecord;
use crate::policy::{NoPolicy, Policy};
use crate::record::Writer;
use crate::recovery::Holdback;
use crate::slots::{Slots, Title, Titles, slot_of};
use crate::{Clocks, Instant, Key, KeyBuf, Position, Token};

impl<P: Policy> Engine<P> {
    pub fn lock_record(&self, clocks: Clocks, key: Key<'_>) -> Vec<u8> {
        let mut writer = Writer::default();
        writer.copy(clocks, self.holds(key));
        writer.into_bytes()
    }

    /// Every held name.
    pub fn keys(&self) -> impl Iterator<Item = Key<'_>> {
        self.table.iter().map(|(key, _)| key)
    }

    /// One step's worth of the held names in these slots, and where to go on. Over a whole walk, a
    /// name that is held throughout is given once.
    pub fn walk(&self, from: Position, slots: &Slots) -> (Vec<KeyBuf>, Option<Position>) {
        let mut keys = Vec::new();
        let is_wanted = |name: &[u8]| slots.contains(slot_of(name));
        let next = self.table.walk(from, WALK_WORK, is_wanted, |db, lock| {
            let name = lock.name();
            keys.push(Key { db, name }.into());
            COPY_WORK * lock.load().count
        });
        (keys, next)
    }

    pub(crate) fn titles(&self, slots: &Slots) -> Titles {
        let titled = |slot| (slot, self.table.ledger.title(slot));
        slots.iter().map(titled).collect()
    }

    /// `choose` is given each title that this node has, and the new one.
    pub(crate) fn take_titles(&mut self, titles: &Titles, choose: fn(Title, Title) -> Title) {
        let ledger = &mut self.table.ledger;
        for (slot, title) in titles.iter() {
            ledger.set_title(slot, choose(ledger.title(slot), title));
        }
    }

    /// With the titles to these slots.
    pub(crate) fn node_record(&self, clocks: Clocks, reading: Token, slots: &Slots) -> Vec<u8> {
        NodeRecord::encode(
            clocks,
            reading,
            self.recovery.holdbacks(),
            &self.titles(slots),
        )
    }

    /// What travels with these slots, besides their locks.
    pub(crate) fn handover_record(&self, clocks: Clocks, slots: &Slots) -> Vec<u8> {
        let holdbacks = self.recovery.holdbacks().iter();
        let holdbacks: Vec<_> = holdbacks.filter_map(|it| it.within(slots)).collect();
        let reading = self.token_reading(clocks.now);
        NodeRecord::encode(clocks, reading, &holdbacks, &Titles::default())
    }

    /// Takes another node's word for the past of these slots.
    pub(crate) fn take_handover(&mut self, now: Instant, slots: &Slots, record: NodeRecord) {
        self.observe_token(now, record.reading);
        self.change_holdbacks(now, slots, record.holdbacks);
    }

    /// Follows a shard that has handed nothing over, by the little that is known of it.
    pub(crate) fn succeed(
        &mut self,
        now: Instant,
        slots: &Slots,
        reading: Token,
        leases_end: Instant,
    ) {
        self.observe_token(now, reading);
        self.take_over(now);
        if self.settings.recovery {
            let holdback = Holdback::of_slots(now.0, slots.clone(), leases_end);
            self.change_holdbacks(now, &Slots::default(), vec![holdback]);
        }
    }

    pub(crate) fn last_token(&self) -> Token {
        self.tokens.last()
    }

    /// Larger than any that this shard has had.
    pub(crate) fn unique_number(&mut self, now: Instant) -> u64 {
        let token = self.tokens.next(now);
        self.table.ledger.note_token(token);
        token.0
    }

    /// The same, in milliseconds, and above these slots' titles.
    pub(crate) fn next_title_number(&mut self, now: Instant, slots: &Slots) -> u64 {
        let numbers = slots
            .iter()
            .map(|slot| self.table.ledger.title(slot).number);
        let number = numbers.fold(self.token_reading(now).0 / 1000, u64::max) + 1;
        self.observe_token(now, Token(number * 1000));
        number
    }

    /// Some of the leases here are about to be dropped, and no other shard may have them.
    pub(crate) fn orphan_leases(&mut self, now: Instant) {
        let end = now + self.time_to_last_end(now);
        self.table.ledger.note_orphans(end);
    }

    /// Moves the locks, holdbacks and titles to an engine that has no recovery file.
    pub(crate) fn split_off(&mut self, now: Instant) -> Engine<NoPolicy> {
        self.orphan_leases(now);
        let mut rest = Engine::new(NoPolicy, self.table.ledger.without_file());
        rest.observe_token(now, self.token_reading(now));
        self.table.trade_locks(&mut rest.table);
        rest.recovery = self.recovery.clone();
        self.table.ledger.forget_digests();
        self.forget_past();
        rest
    }
}
