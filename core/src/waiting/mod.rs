//! Who waits for which names, and in what order.
//!
//! A waiter has one [`Place`], the same in the queue of each of its names, and is served only at
//! the head of them all. Places are totally ordered, so the first of any group of waiters is
//! behind none of the others: waiting sets cannot deadlock, and nobody is overtaken.

mod invariants;
mod queue;
mod queues;
mod waiter;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

pub use self::queue::Queue;
use self::queues::Queues;
pub use self::waiter::{Decision, Place, State, Waiter, WaiterId};
use crate::{Bytes, Instant, Key, KeyBuf, Owner};

/// Trees and boxes, since a large hash table stalls the server when it doubles.
#[derive(Default)]
pub struct Waiting {
    waiters: BTreeMap<WaiterId, Box<Waiter>>,
    /// The sum of the waiters' numbers of names. Memory goes by this.
    names: usize,
    queues: Queues,
    by_size_class: BTreeSet<(u32, KeyBuf)>,
    /// Only waiters that are in line.
    by_owner: BTreeMap<Bytes, BTreeSet<WaiterId>>,
    lapses: BTreeSet<(Instant, WaiterId)>,
    wakes: BTreeSet<(Instant, KeyBuf)>,
    waking_all: Option<Pass>,
    arrivals: u64,
}

/// A walk over the waiters that wakes their names.
#[derive(Default)]
struct Pass {
    last: Option<WaiterId>,
    /// Starting over at each request instead would never reach the last waiters.
    repeats: bool,
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn name_count(&self) -> usize {
        self.names
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn get(&self, id: WaiterId) -> Option<&Waiter> {
        self.waiters.get(&id).map(Box::as_ref)
    }

    /// State and lapse change only through [`set_state`](Self::set_state).
    pub fn get_mut(&mut self, id: WaiterId) -> Option<&mut Waiter> {
        self.waiters.get_mut(&id).map(Box::as_mut)
    }

    /// In order of arrival, from the first with `None`.
    pub fn after(&self, last: Option<WaiterId>) -> impl Iterator<Item = &Waiter> {
        let start = last.map_or(Bound::Unbounded, Bound::Excluded);
        (self.waiters.range((start, Bound::Unbounded))).map(|(_, waiter)| &**waiter)
    }

    #[inline]
    pub fn queue(&self, key: Key<'_>) -> Option<&Queue> {
        if self.is_empty() {
            return None;
        }
        self.queues.get(key)
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.iter()
    }

    /// The queues with several members. None is followed by one of twice its size.
    pub fn longest_queues(&self) -> impl Iterator<Item = &Queue> {
        let keys = self.by_size_class.iter().rev();
        keys.filter_map(|(_, key)| self.queue(key.as_key()))
    }

    /// The owner's waiters that are in line, oldest first.
    #[inline]
    pub fn of(&self, owner: Owner<'_>) -> impl Iterator<Item = WaiterId> + use<'_> {
        self.by_owner.get(owner.0).into_iter().flatten().copied()
    }

    pub fn owners(&self) -> impl ExactSizeIterator<Item = Owner<'_>> {
        self.by_owner.keys().map(|owner| Owner(owner))
    }

    pub fn next_place(&mut self, generation: u64, rank: i64) -> Place {
        self.arrivals += 1;
        Place {
            generation,
            rank,
            id: WaiterId(self.arrivals),
        }
    }

    pub fn insert(&mut self, waiter: Waiter) {
        let id = waiter.place.id;
        for name in &waiter.names {
            let queue = self.queues.get_or_add(&KeyBuf {
                db: waiter.db,
                name: name.clone(),
            });
            let class = queue.size_class();
            queue.members.insert(waiter.owner.clone(), id);
            reclassify(&mut self.by_size_class, queue, class);
            enter_queue(queue, &waiter);
        }
        self.names += waiter.names.len();
        self.index(&waiter);
        self.waiters.insert(id, waiter.into());
    }

    /// Each of its names that others still await is looked at again by `wakes`.
    pub fn remove(&mut self, id: WaiterId, wakes: Instant) -> Option<Box<Waiter>> {
        let waiter = self.waiters.remove(&id)?;
        self.names -= waiter.names.len();
        self.unindex(&waiter);
        for key in waiter.keys() {
            let Some(queue) = self.queues.get_mut(key) else {
                continue;
            };
            let class = queue.size_class();
            queue.members.remove(&waiter.owner);
            reclassify(&mut self.by_size_class, queue, class);
            if !queue.members.is_empty() {
                leave_queue(queue, &waiter);
                wake_by(&mut self.wakes, queue, wakes);
            } else if let Some(queue) = self.queues.remove(key) {
                self.wakes.remove(&(queue.wakes, queue.key));
            }
        }
        Some(waiter)
    }

    /// The state lapses at `until` or at the waiter's deadline, whichever is first.
    pub fn set_state(&mut self, id: WaiterId, state: State, until: Instant) {
        if let Some(mut waiter) = self.waiters.remove(&id) {
            self.unindex(&waiter);
            if waiter.state != state {
                self.each_queue(&waiter, leave_queue);
                waiter.state = state;
                self.each_queue(&waiter, enter_queue);
            }
            waiter.lapses = until.min(waiter.deadline);
            self.index(&waiter);
            self.waiters.insert(id, waiter);
        }
    }

    fn index(&mut self, waiter: &Waiter) {
        self.lapses.insert((waiter.lapses, waiter.place.id));
        if waiter.is_in_line() {
            let ids = self.by_owner.entry(waiter.owner.clone()).or_default();
            ids.insert(waiter.place.id);
        }
    }

    fn unindex(&mut self, waiter: &Waiter) {
        self.lapses.remove(&(waiter.lapses, waiter.place.id));
        if let Some(ids) = self.by_owner.get_mut(&*waiter.owner) {
            ids.remove(&waiter.place.id);
            if ids.is_empty() {
                self.by_owner.remove(&waiter.owner);
            }
        }
    }

    fn each_queue(&mut self, waiter: &Waiter, visit: fn(&mut Queue, &Waiter)) {
        for key in waiter.keys() {
            if let Some(queue) = self.queues.get_mut(key) {
                visit(queue, waiter);
            }
        }
    }

    /// Has the name looked at again by `at`, if anybody waits for it.
    pub fn wake_by(&mut self, key: Key<'_>, at: Instant) {
        if let Some(queue) = self.queues.get_mut(key) {
            wake_by(&mut self.wakes, queue, at);
        }
    }

    pub fn wake_names_of(&mut self, id: WaiterId, at: Instant) {
        for key in self.waiters.get(&id).into_iter().flat_map(|it| it.keys()) {
            if let Some(queue) = self.queues.get_mut(key) {
                wake_by(&mut self.wakes, queue, at);
            }
        }
    }

    /// Has every name looked at soon, one waiter's at a time.
    pub fn wake_all(&mut self) {
        match &mut self.waking_all {
            Some(pass) => pass.repeats |= pass.last.is_some(),
            None => self.waking_all = Some(Pass::default()),
        }
    }

    pub fn pop_woken(&mut self, now: Instant) -> Option<KeyBuf> {
        while self.wakes.first().is_none_or(|(at, _)| now < *at) {
            let pass = self.waking_all.take()?;
            let next = self.after(pass.last).next().map(|waiter| waiter.place.id);
            self.waking_all = match next {
                Some(_) => Some(Pass { last: next, ..pass }),
                None => pass.repeats.then(Pass::default),
            };
            next.inspect(|&id| self.wake_names_of(id, now));
        }
        let (_, key) = self.wakes.pop_first()?;
        self.queues.get_mut(key.as_key())?.wakes = Instant::NEVER;
        Some(key)
    }

    pub fn first_lapsed(&self, now: Instant) -> Option<WaiterId> {
        let &(at, id) = self.lapses.first()?;
        (at <= now).then_some(id)
    }

    #[inline]
    pub fn next_due(&self) -> Instant {
        if self.waking_all.is_some() {
            return Instant(0);
        }
        let lapse = self.lapses.first().map_or(Instant::NEVER, |first| first.0);
        lapse.min(self.wakes.first().map_or(Instant::NEVER, |first| first.0))
    }
}

fn enter_queue(queue: &mut Queue, waiter: &Waiter) {
    if waiter.is_in_line() {
        queue.line.insert(waiter.place);
        queue.line_by_kind.insert((waiter.kind(), waiter.place));
    } else if waiter.state == State::Reserved {
        queue.reserved.add(waiter.decision.limit);
    }
}

fn leave_queue(queue: &mut Queue, waiter: &Waiter) {
    if waiter.is_in_line() {
        queue.line.remove(&waiter.place);
        queue.line_by_kind.remove(&(waiter.kind(), waiter.place));
    } else if waiter.state == State::Reserved {
        queue.reserved.remove(waiter.decision.limit);
    }
}

fn wake_by(wakes: &mut BTreeSet<(Instant, KeyBuf)>, queue: &mut Queue, at: Instant) {
    if at < queue.wakes {
        if queue.wakes != Instant::NEVER {
            wakes.remove(&(queue.wakes, queue.key.clone()));
        }
        wakes.insert((at, queue.key.clone()));
        queue.wakes = at;
    }
}

fn reclassify(index: &mut BTreeSet<(u32, KeyBuf)>, queue: &Queue, was: Option<u32>) {
    if queue.size_class() != was {
        let entry = |class| (class, queue.key.clone());
        was.map(|class| index.remove(&entry(class)));
        index.extend(queue.size_class().map(entry));
    }
}
