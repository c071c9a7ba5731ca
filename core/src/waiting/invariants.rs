//! What is always true of the waiters' indexes.

use std::collections::BTreeSet;

use super::{State, Waiting};
use crate::{Instant, Owner};

impl Waiting {
    /// Panics unless every index is exactly what the waiters imply.
    pub fn check_invariants(&self) {
        let waiters = || self.after(None);
        let lapses = waiters().map(|waiter| (waiter.lapses, waiter.place.id));
        assert_eq!(self.lapses, lapses.collect(), "lapses");
        assert_eq!(self.names, waiters().map(|it| it.names.len()).sum());
        let in_line = waiters().filter(|waiter| waiter.is_in_line()).count();
        assert_eq!(in_line, self.by_owner.values().map(BTreeSet::len).sum());
        assert!(self.by_owner.values().all(|ids| !ids.is_empty()));

        let mut keys = BTreeSet::new();
        for waiter in waiters() {
            let (id, owner) = (waiter.place.id, Owner(&waiter.owner));
            assert!(waiter.lapses <= waiter.deadline, "{waiter:?} lapses late");
            assert_eq!(waiter.names.len(), waiter.decision.terms.len());
            assert_eq!(self.of(owner).any(|own| own == id), waiter.is_in_line());
            for key in waiter.keys() {
                let queue = self.queue(key).expect("an awaited name has a queue");
                assert_eq!(queue.member(owner), Some(id));
                keys.insert(&queue.key);
            }
        }
        assert_eq!(keys.len(), self.queues.len(), "a queue has no waiter");

        let (mut wakes, mut classes) = (BTreeSet::new(), BTreeSet::new());
        for queue in keys.iter().filter_map(|key| self.queue(key.as_key())) {
            let members = || (queue.members()).map(|id| self.get(id).expect("a member waits"));
            let line = || members().filter(|waiter| waiter.is_in_line());
            let reserved = members().filter(|waiter| waiter.state == State::Reserved);
            assert_eq!(queue.line, line().map(|waiter| waiter.place).collect());
            let kinds = line().map(|waiter| (waiter.kind(), waiter.place));
            assert_eq!(queue.line_by_kind, kinds.collect());
            assert_eq!(queue.reserved.load().count, reserved.count());
            wakes.extend((queue.wakes != Instant::NEVER).then(|| (queue.wakes, queue.key.clone())));
            classes.extend(queue.size_class().map(|class| (class, queue.key.clone())));
        }
        assert_eq!((&self.wakes, &self.by_size_class), (&wakes, &classes));
    }
}
