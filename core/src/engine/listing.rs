//! Paging through held locks.

use super::Engine;
use crate::bounds::{LISTED, MATCH_STEPS_PER_LOCK, PAGE_LOCKS};
use crate::insight::Listed;
use crate::policy::Policy;
use crate::table::Lock;
use crate::{Cursor, Db, Instant, Key, Pattern};

impl<P: Policy> Engine<P> {
    /// Looks at about `count` locks, and gives those that match and where to go on.
    pub fn list(
        &self,
        now: Instant,
        db: Db,
        (cursor, count): (Cursor, usize),
        pattern: &Pattern,
    ) -> (Vec<Listed<'_>>, Option<Cursor>) {
        let (locks, next) = self.matching(db, (cursor, count), pattern);
        let listed = locks.into_iter().filter_map(|lock| {
            let name = lock.name();
            let first = (lock
                .holds()
                .take(LISTED)
                .find(|hold| now < hold.lease.deadline))
            .or(lock.last_to_end().filter(|hold| now < hold.lease.deadline))?;
            let ended = lock
                .holds()
                .take(LISTED)
                .filter(|hold| !hold.lease.is_live(now));
            Some(Listed {
                name,
                mode: lock.load().strictest,
                holder_count: lock.load().count - ended.count(),
                waiter_count: (self.waiting.queue(Key { db, name }))
                    .map_or(0, |it| it.members().len()),
                first,
            })
        });
        (listed.collect(), next)
    }

    pub(super) fn matching(
        &self,
        db: Db,
        (cursor, count): (Cursor, usize),
        pattern: &Pattern,
    ) -> (Vec<Lock<'_>>, Option<Cursor>) {
        let mut locks = Vec::new();
        let next = self.table.scan(
            (db, cursor),
            count.clamp(1, PAGE_LOCKS),
            |_| true,
            |lock| {
                let mut steps = 0;
                locks.extend(pattern.matches(lock.name(), &mut steps).then_some(lock));
                1 + steps / MATCH_STEPS_PER_LOCK
            },
        );
        (locks, next)
    }
}
