//! Keeping the table in step with the world: records from elsewhere, lost keys, sweeps.

use super::{Engine, HoldBuf};
use crate::policy::{Ending, Policy};
use crate::record::Step;
use crate::table::HashedKey;
use crate::{Clocks, Db, Hold, Instant, Key, KeyBuf, Limit, Token};

impl<P: Policy> Engine<P> {
    /// Applies what a primary, a file or another node decided. It runs no hook and checks no limit.
    pub fn apply(&mut self, now: Instant, key: Key<'_>, steps: &[Step<Hold<'_>>]) {
        self.expect(now, steps);
        let hashed = &self.table.hash_key(key);
        for step in steps {
            match *step {
                Step::Clear => self.forget(now, key),
                Step::Put(hold) => self.put(now, hashed, hold),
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
                Step::Evicted => {}
            }
        }
        self.waiting.wake_by(key, now);
    }

    /// Notes how long these steps' leases are, so that recovery covers any that a fault keeps out of
    /// the table.
    pub fn expect(&mut self, now: Instant, steps: &[Step<Hold<'_>>]) {
        for step in steps {
            if let Step::Put(hold) = step {
                self.table.ledger.cover(now, hold.lease.reopens());
            }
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

    /// Drops a lock that now lives elsewhere.
    pub fn forget(&mut self, now: Instant, key: Key<'_>) {
        self.drop_lock(now, key, None);
    }

    /// Drops a lock whose key an operator removed. The removal itself is what replicates.
    pub fn deleted(&mut self, now: Instant, key: Key<'_>) {
        self.drop_lock(now, key, Some(Ending::Revoked));
    }

    fn drop_lock(&mut self, now: Instant, key: Key<'_>, ending: Option<Ending>) {
        self.begin_step(1);
        let hashed = &self.table.hash_key(key);
        while let Some(hold) = self.table.get(hashed).and_then(|lock| lock.first_to_end()) {
            let hold = HoldBuf::from(hold);
            self.remove_hold(hashed, hold.as_hold());
            if let Some(ending) = ending.filter(|_| hold.lease.limit != Limit::CLOSED) {
                let ending = if hold.lease.is_live(now) {
                    ending
                } else {
                    Ending::Expired
                };
                self.note_ending(now, hashed, hold.as_hold(), ending);
            }
        }
        self.waiting.wake_by(key, now);
    }

    /// Drops one database's locks, or all. Dropping the result frees their memory.
    pub fn flush(&mut self, db: Option<Db>) -> impl Send + use<P> {
        self.waiting.wake_all();
        (self.table.flush(db), self.holdings.flush(db))
    }

    /// Locks move with their data. Waiters stay with the number that they asked for.
    pub fn swap(&mut self, first: Db, second: Db) {
        self.holdings.swap(first, second);
        self.waiting.wake_all();
        self.table.swap(first, second);
    }

    /// A small part of the held names. Counting `part` up visits them all, over and over.
    pub fn held_names(&self, part: usize) -> Vec<KeyBuf> {
        let locks = self.table.segment(part % crate::bounds::SEGMENTS);
        locks.map(|(key, _)| key.into()).collect()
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
