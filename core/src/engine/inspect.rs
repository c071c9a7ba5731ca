//! Questions that change no lock. Each does bounded work.

use std::cmp::Reverse;

use hashbrown::HashSet;

use super::Engine;
use crate::bounds::{LISTED, LISTED_LINKS, LISTING_STEPS, RANKED_QUEUES, RANKING_STEPS};
use crate::holders::Load;
use crate::insight::{Blocker, Link, LockView, Rank, RankBy, WaiterView};
use crate::policy::Policy;
use crate::table::Lock;
use crate::waiting::{Queue, State, Waiter};
use crate::{Hold, Instant, Key, KeyBuf, Limit, Millis, Owner};

/// What is left to one view.
struct ListingBudget {
    links: usize,
    steps: usize,
}

impl<P: Policy> Engine<P> {
    pub fn lock_count(&self) -> usize {
        self.table.len()
    }

    pub fn waiter_count(&self) -> usize {
        self.waiting.len()
    }

    #[inline]
    fn lock(&self, key: Key<'_>) -> Option<Lock<'_>> {
        self.table.get(&self.table.hash_key(key))
    }

    pub fn has_lock(&self, key: Key<'_>) -> bool {
        self.lock(key).is_some()
    }

    /// When the first and the last of the name's leases end.
    pub fn deadlines(&self, key: Key<'_>) -> Option<(Instant, Instant)> {
        (self.lock(key)).map(|lock| (lock.first_deadline(), lock.last_deadline()))
    }

    /// Every hold, ended or not, oldest first.
    pub fn holds(&self, key: Key<'_>) -> impl Iterator<Item = Hold<'_>> + use<'_, P> {
        self.lock(key).into_iter().flat_map(Lock::holds)
    }

    pub fn view(&self, now: Instant, key: Key<'_>) -> LockView<'_> {
        let hashed = self.table.hash_key(key);
        let lock = self
            .table
            .get(&hashed)
            .filter(|lock| now < lock.last_deadline());
        let holds = lock.into_iter().flat_map(Lock::holds).take(LISTED);
        let (holders, ended): (Vec<_>, Vec<_>) = holds.partition(|hold| hold.lease.is_live(now));
        let queue = self.waiting.queue(key);
        let waiters = queue
            .map(|queue| self.first_waiters(queue))
            .unwrap_or_default();
        let mut left = ListingBudget {
            links: LISTED_LINKS,
            steps: LISTING_STEPS,
        };
        LockView {
            mode: lock.map(|lock| lock.load().strictest),
            holder_count: lock.map_or(0, |lock| lock.load().count) - ended.len(),
            waiter_count: queue.map_or(0, |queue| queue.members().len()),
            recovery: (self.recovery.closed_until(now, &hashed))
                .map_or(Millis::ZERO, |until| (until - now).max(Millis(1))),
            closure: ended.into_iter().find(|hold| now < hold.lease.deadline),
            holders,
            waiters: waiters
                .into_iter()
                .map(|waiter| self.waiter_view(now, key, waiter, &mut left))
                .collect(),
        }
    }

    /// In order of service.
    fn first_waiters(&self, queue: &Queue) -> Vec<&Waiter> {
        let ids: HashSet<_> = queue
            .line()
            .take(LISTED)
            .chain(queue.members().take(LISTED))
            .collect();
        let mut waiters: Vec<_> = ids
            .into_iter()
            .filter_map(|id| self.waiting.get(id))
            .collect();
        waiters.sort_by_key(|waiter| (waiter.state != State::Reserved, waiter.place));
        waiters.truncate(LISTED);
        waiters
    }

    fn waiter_view<'a>(
        &'a self,
        now: Instant,
        viewed: Key<'_>,
        waiter: &'a Waiter,
        left: &mut ListingBudget,
    ) -> WaiterView<'a> {
        let mut blocked_by = Vec::new();
        let mut next = Some(waiter).filter(|waiter| waiter.state != State::Reserved);
        while let Some(link) = next.and_then(|it| self.blocker(now, viewed, it, &mut left.steps)) {
            if blocked_by.len() == LISTED || blocked_by.contains(&link) {
                break;
            }
            blocked_by.push(link);
            next = match link.blocker {
                Blocker::Holder(owner) | Blocker::Waiter(owner) if left.links > 0 => {
                    let first = self.waiting.of(owner).next();
                    (first.and_then(|id| self.waiting.get(id))).inspect(|_| left.links -= 1)
                }
                _ => None,
            };
        }
        WaiterView {
            owner: Owner(&waiter.owner),
            state: match waiter.state {
                State::Blocked => "blocked",
                State::Polling => "queued",
                State::Reserved => "reserved",
                State::Absent => "disconnected",
            },
            limit: waiter.decision.limit,
            waited: now - waiter.arrived,
            names: waiter.names.len(),
            blocked_by,
        }
    }

    /// It tries the likeliest names first, so that few of a large set's are looked at.
    fn blocker<'a>(
        &'a self,
        now: Instant,
        viewed: Key<'_>,
        waiter: &'a Waiter,
        steps: &mut usize,
    ) -> Option<Link<'a>> {
        let viewed = waiter
            .names
            .binary_search_by(|name| (**name).cmp(viewed.name));
        let obstacle = (std::iter::once(waiter.blocked_at).chain(viewed))
            .find(|&index| self.is_obstacle(now, waiter, waiter.key(index)))
            .or_else(|| self.first_obstacle(now, waiter, steps));
        let Some(index) = obstacle else {
            return (waiter.decision.mirrors && *steps > 0).then(|| Link {
                name: &waiter.names[waiter.blocked_at],
                blocker: Blocker::Key,
            });
        };
        let key = waiter.key(index);
        let hashed = self.table.hash_key(key);
        let load = self.table.get(&hashed).map_or(Load::NONE, Lock::load);
        let ahead = self.waiting.queue(key)?.just_ahead_of(waiter.place);
        let blocker = if self.recovery.closed_until(now, &hashed).is_some() {
            Blocker::Recovery
        } else if load.strictest == Limit::Closed {
            Blocker::Closed
        } else if !load.admits(waiter.decision.limit) {
            Blocker::Holder(self.holds(key).next()?.owner)
        } else if let Some(ahead) = ahead {
            Blocker::Waiter(Owner(&self.waiting.get(ahead)?.owner))
        } else {
            Blocker::Reserved
        };
        Some(Link {
            name: key.name,
            blocker,
        })
    }

    pub fn top(&mut self, now: Instant, by: RankBy, count: usize) -> Vec<Rank> {
        let mut keys: HashSet<KeyBuf> = match by {
            RankBy::Waiters => self
                .best_queues(count, |queue| queue.len() as u64)
                .collect(),
            RankBy::Wait => (self
                .best_queues(count, |queue| queue.head().map_or(0, |p| p.id.seniority())))
            .chain(self.insight.longest_waits.keys().cloned())
            .collect(),
            RankBy::Hold => (self.table.oldest(count, RANKING_STEPS).into_iter())
                .map(|(_, key)| key)
                .chain(self.insight.longest_holds.keys().cloned())
                .collect(),
        };
        let mut ranks: Vec<_> = keys.drain().map(|key| self.rank(now, key)).collect();
        ranks.sort_by_cached_key(|rank| {
            let measure = match by {
                RankBy::Waiters => rank.waiters,
                RankBy::Wait => rank.wait.0 as usize,
                RankBy::Hold => rank.hold.0 as usize,
            };
            (Reverse((measure, rank.wait)), rank.key.clone())
        });
        ranks.truncate(count);
        ranks
    }

    /// Among very many, it looks only at the likeliest.
    fn best_queues(
        &self,
        count: usize,
        score: impl Fn(&Queue) -> u64,
    ) -> impl Iterator<Item = KeyBuf> {
        let oldest = self.waiting.after(None).flat_map(Waiter::keys);
        let oldest = oldest.filter_map(|key| self.waiting.queue(key));
        let mut seen = HashSet::new();
        let mut scored: Vec<_> = (self.waiting.queues().take(RANKED_QUEUES))
            .chain(self.waiting.longest_queues().take(RANKED_QUEUES))
            .chain(oldest.take(RANKED_QUEUES))
            .filter(|queue| seen.insert(std::ptr::from_ref(*queue)))
            .map(|queue| (score(queue), &queue.key))
            .collect();
        if count < scored.len() {
            scored.select_nth_unstable_by_key(count, |(score, _)| Reverse(*score));
        }
        scored
            .into_iter()
            .take(count)
            .filter(|(score, _)| *score > 0)
            .map(|(_, key)| key.clone())
    }

    fn rank(&self, now: Instant, key: KeyBuf) -> Rank {
        let queue = self.waiting.queue(key.as_key());
        let head = queue
            .and_then(Queue::head)
            .and_then(|place| self.waiting.get(place.id));
        let holder = self
            .holds(key.as_key())
            .take(LISTED)
            .find(|hold| hold.lease.is_live(now));
        Rank {
            waiters: queue.map_or(0, Queue::len),
            wait: (head.map_or(Millis::ZERO, |waiter| now - waiter.arrived))
                .max(self.insight.longest_waits.get(key.as_key())),
            hold: (holder.map_or(Millis::ZERO, |hold| now - hold.lease.granted))
                .max(self.insight.longest_holds.get(key.as_key())),
            owner: holder.map(|hold| hold.owner.0.into()),
            key,
        }
    }
}
