//! Keeping the table in step with the world: records from elsewhere, loads and sweeps.

use super::{Engine, HoldBuf};
use crate::policy::Policy;
use crate::record::Step;
use crate::table::{HashedKey, Lock};
use crate::{Clocks, Hold, Instant, Key, KeyBuf, Revision, Token};

impl<P: Policy> Engine<P> {
    /// Applies what a primary, a file or another node decided. It runs no hook and checks no limit.
    pub fn apply(&mut self, now: Instant, key: Key<'_>, steps: &[Step<'_>]) {
        self.expect(now, steps);
        let hashed = &self.table.hash_key(key);
        let is_copy = steps.first() == Some(&Step::Clear);
        for step in steps {
            match *step {
                Step::Clear => self.forget(now, key),
                Step::Put(hold) if is_copy => self.put(now, hashed, hold),
                Step::Put(hold) => {
                    self.make_room(hashed, hold);
                    self.put(now, hashed, hold);
                }
                Step::Remove(token) => self.drop_grant(hashed, token),
                Step::Ended(token, ending) => {
                    if let Some(hold) = self
                        .table
                        .get(hashed)
                        .and_then(|lock| lock.with_token(token))
                    {
                        self.endings.note(hashed, hold.owner, token, ending);
                    }
                }
            }
        }
        self.waiting.wake_by(key, now);
    }

    /// Notes how long these steps' leases are, so that recovery covers any that a fault keeps out of
    /// the table.
    fn expect(&mut self, now: Instant, steps: &[Step<'_>]) {
        for step in steps {
            if let Step::Put(hold) = step {
                self.table.ledger.cover(now, hold.lease.reopens());
            }
        }
    }

    /// A new grant proves that whatever it conflicts with has ended. A log of 0.1.0 may not say so
    /// otherwise, since there a `DEL` or a flush ended a lock.
    fn make_room(&mut self, hashed: &HashedKey<'_>, Hold { lease, .. }: Hold<'_>) {
        let in_its_way = |lock: Lock<'_>| {
            let is_new =
                lease.revision == Revision::FIRST && lock.with_token(lease.token).is_none();
            let oldest = lock.holds().next()?.lease.token;
            (is_new && oldest < lease.token && !lock.load().admits(lease.limit)).then_some(oldest)
        };
        while let Some(token) = self.table.get(hashed).and_then(in_its_way) {
            self.drop_grant(hashed, token);
        }
    }

    fn put(&mut self, now: Instant, hashed: &HashedKey<'_>, hold: Hold<'_>) {
        self.tokens.observe(now, hold.lease.token);
        self.table.ledger.toggle_placeholder(hashed);
        self.drop_grant(hashed, hold.lease.token);
        if let Some(earlier) = self.table.get(hashed).and_then(|lock| lock.of(hold.owner)) {
            self.drop_grant(hashed, earlier.lease.token);
        }
        self.insert_hold(hashed, hold);
        self.table.ledger.toggle_placeholder(hashed);
    }

    fn drop_grant(&mut self, hashed: &HashedKey<'_>, token: Token) {
        if let Some(hold) = self
            .table
            .get(hashed)
            .and_then(|lock| lock.with_token(token))
        {
            self.remove_hold(hashed, HoldBuf::from(hold).as_hold());
        }
    }

    /// Drops a lock, with no word to anybody.
    pub(crate) fn forget(&mut self, now: Instant, key: Key<'_>) {
        let hashed = &self.table.hash_key(key);
        while let Some(hold) = self.table.get(hashed).and_then(|lock| lock.first_to_end()) {
            self.remove_hold(hashed, HoldBuf::from(hold).as_hold());
        }
        self.waiting.wake_by(key, now);
    }

    /// Drops every lock. Dropping the result frees their memory.
    pub(crate) fn clear(&mut self) -> impl Send + use<P> {
        self.waiting.wake_all();
        (self.table.clear(), std::mem::take(&mut self.holdings))
    }

    /// Some of the names that have a lease to end. `None` once there is nowhere left to look.
    pub fn sweep(&mut self, now: Instant) -> Option<Vec<KeyBuf>> {
        self.table.sweep(now)
    }

    /// Housekeeping, for a few times a second.
    pub fn tick(&mut self, clocks: Clocks) {
        let now = clocks.now;
        self.table.ledger.beat(clocks, self.settings.default_ttl);
        self.table.tighten_ledger();
        self.recovery.prune(now);
        self.insight.longest_waits.forget_old(now);
        self.insight.longest_holds.forget_old(now);
    }
}
