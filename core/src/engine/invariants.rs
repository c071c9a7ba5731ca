//! What is true of the engine between any two steps.

use std::collections::{BTreeMap, BTreeSet};

use super::Engine;
use crate::holders::Load;
use crate::policy::Policy;
use crate::table::{HashedKey, Lock};
use crate::{Instant, Key, Limit};

impl<P: Policy> Engine<P> {
    /// Panics unless all is in order. `keys` must be, once each, all names that were ever used.
    /// It reads every lock and waiter, so it is for simulations and fuzzing.
    pub fn check_invariants<'a>(&self, now: Instant, keys: impl IntoIterator<Item = Key<'a>>) {
        self.waiting.check_invariants();
        let mut cells: BTreeMap<usize, Vec<(HashedKey<'_>, Option<Lock<'_>>)>> = BTreeMap::new();
        for key in keys {
            let hashed = self.table.hash_key(key);
            let lock = self.table.get(&hashed);
            lock.inspect(|&lock| self.check_lock(now, &hashed, lock));
            cells.entry(hashed.cell()).or_default().push((hashed, lock));
        }
        let locks = cells.values().flatten().filter_map(|(_, lock)| *lock);
        assert_eq!(locks.count(), self.table.len(), "the count of locks");
        for (&cell, names) in &cells {
            let leases = names.iter().flat_map(|(hashed, lock)| {
                (lock.iter().flat_map(|lock| lock.holds())).map(move |hold| (hashed, hold.lease))
            });
            self.table.ledger.check_cell(cell, leases);
        }
    }

    fn check_lock(&self, now: Instant, hashed: &HashedKey<'_>, lock: Lock<'_>) {
        let leases = || lock.holds().map(|hold| hold.lease);
        let (mut load, mut owners) = (Load::NONE, BTreeSet::new());
        for hold in lock.holds() {
            assert!(owners.insert(hold.owner.0), "{hold:?} has its owner twice");
            assert_eq!(lock.of(hold.owner), Some(hold));
            assert_eq!(lock.with_token(hold.lease.token), Some(hold));
            assert!(hold.lease.token <= self.tokens.reading(now), "{hold:?}");
            load = load.and(Load::one(hold.lease.limit));
        }
        let indexed = lock.load();
        assert_eq!(
            (indexed.count, indexed.strictest),
            (load.count, load.strictest)
        );
        assert_eq!(
            leases().map(|it| it.deadline).min(),
            Some(lock.first_deadline())
        );
        assert_eq!(
            leases().map(|it| it.deadline).max(),
            Some(lock.last_deadline())
        );
        assert_eq!(leases().map(|it| it.reopens()).max(), Some(lock.reopens()));

        let trusted: Vec<Limit> = (leases().filter(|lease| self.is_trusted(now, hashed, lease)))
            .map(|lease| lease.limit)
            .collect();
        let fits = |limit: &Limit| trusted.len() <= limit.most() as usize;
        assert!(trusted.iter().all(fits), "{lock:?} has too many holders");
        assert!(
            self.table.next_sweep(hashed) <= lock.first_deadline().max(Instant(now.0 + 1)),
            "the sweep would miss {lock:?}"
        );
    }
}
