//! Who waits for which names, and in what order.
//!
//! A waiter has one [`Place`], the same in the queue of each of its names, and is served only at
//! the head of them all. Places are totally ordered, so the first of any group of waiters is
//! behind none of the others: waiting sets cannot deadlock, and nobody is overtaken.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::crowd::Occupants;
use crate::policy::Terms;
use crate::{Bytes, Caller, Db, Instant, Key, KeyBuf, Limit, Millis, Owner};

/// Rises with arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId(u64);

impl WaiterId {
    /// Larger for whoever came first.
    pub(crate) fn seniority(self) -> u64 {
        u64::MAX - self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Two policies' ranks cannot be compared, so the earlier policy's waiters go first.
    generation: u64,
    rank: i64,
    pub id: WaiterId,
}

impl Place {
    const FIRST: Self = Self {
        generation: 0,
        rank: i64::MIN,
        id: WaiterId(0),
    };
}

/// | State    | In line | Takes room | Ends by                                 |
/// |----------|---------|------------|-----------------------------------------|
/// | Blocked  | yes     | no         | its turn, its deadline, or a hang-up    |
/// | Polling  | yes     | no         | its turn, or not asking again in time   |
/// | Reserved | no      | yes        | a claim, or not claiming in time        |
/// | Absent   | no      | no         | a resend, or the end of the grace time  |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Blocked,
    Polling,
    Reserved,
    Absent,
}

/// What a request will be granted. It is decided on arrival, so a hand-off asks no policy.
#[derive(Clone, Debug)]
pub struct Decision {
    pub limit: Limit,
    pub ttl: Millis,
    /// One for each name.
    pub terms: SmallVec<[Terms; 1]>,
}

#[derive(Debug)]
pub struct Waiter {
    pub db: Db,
    pub names: SmallVec<[Bytes; 1]>,
    pub owner: Bytes,
    pub decision: Decision,
    pub place: Place,
    pub arrived: Instant,
    /// When the request gives up.
    pub deadline: Instant,
    pub state: State,
    /// When the present state lapses: the deadline, or sooner.
    pub lapses: Instant,
    pub callers: SmallVec<[Caller; 1]>,
    /// The name that held it up last time. Looking there first keeps a large set cheap.
    pub blocked_at: usize,
}

impl Waiter {
    pub fn keys(&self) -> impl Iterator<Item = Key<'_>> {
        self.names.iter().map(|name| Key { db: self.db, name })
    }

    fn kind(&self) -> Kind {
        match self.names.len() {
            1 => Kind::Single(self.decision.limit),
            _ => Kind::Set,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Set,
    Single(Limit),
}

#[derive(Debug)]
pub struct Queue {
    line: BTreeSet<Place>,
    line_by_kind: BTreeSet<(Kind, Place)>,
    /// Waiters in every state.
    members: HashMap<Bytes, WaiterId>,
    pub reserved: Occupants,
    /// When to look at this name again. It may be early, never late.
    wakes: Instant,
}

impl Queue {
    fn wake_by(&mut self, key: &KeyBuf, at: Instant, wakes: &mut BTreeSet<(Instant, KeyBuf)>) {
        if at < self.wakes {
            wakes.remove(&(self.wakes, key.clone()));
            wakes.insert((at, key.clone()));
            self.wakes = at;
        }
    }

    pub fn head(&self) -> Option<Place> {
        self.line.first().copied()
    }

    pub fn tail(&self) -> Option<Place> {
        self.line.last().copied()
    }

    /// No waiter in line has a stricter limit.
    pub fn strictest(&self) -> Limit {
        match self.line_by_kind.first() {
            Some((Kind::Single(limit), _)) => *limit,
            Some((Kind::Set, _)) => Limit::EXCLUSIVE,
            None => Limit::SHARED,
        }
    }

    pub fn len(&self) -> usize {
        self.line.len()
    }

    pub fn line(&self) -> impl Iterator<Item = WaiterId> {
        self.line.iter().map(|place| place.id)
    }

    pub fn member(&self, owner: Owner<'_>) -> Option<WaiterId> {
        self.members.get(owner.0).copied()
    }

    pub fn members(&self) -> impl ExactSizeIterator<Item = WaiterId> {
        self.members.values().copied()
    }

    pub fn just_ahead_of(&self, place: Place) -> Option<WaiterId> {
        self.line.range(..place).next_back().map(|ahead| ahead.id)
    }

    pub fn has_sets(&self) -> bool {
        matches!(self.line_by_kind.first(), Some((Kind::Set, _)))
    }

    /// Waiters ahead of `place`, such that if any waiter ahead is stuck then one of these is.
    ///
    /// Single names with one limit are all stuck or none is, so the first stands for the rest.
    /// The nearest set stands for earlier sets, since it is behind them.
    pub fn standing_for_those_ahead(&self, place: Place) -> impl Iterator<Item = WaiterId> {
        let sets = (Kind::Set, Place::FIRST)..(Kind::Set, place);
        let nearest_set = self.line_by_kind.range(sets).next_back();
        let first_from = |limit| {
            let from = (Kind::Single(Limit(limit)), Place::FIRST);
            self.line_by_kind.range(from..).next()
        };
        let firsts = std::iter::successors(first_from(0), move |(kind, _)| match kind {
            Kind::Single(limit) => first_from(limit.0.checked_add(1)?),
            Kind::Set => None,
        });
        (nearest_set.into_iter().chain(firsts))
            .filter(move |(_, ahead)| *ahead < place)
            .map(|(_, ahead)| ahead.id)
    }
}

/// Trees and boxes, since a large hash table stalls the server when it doubles. Only `queues` is
/// read by commands that do not wait, and so must be a hash table.
#[derive(Default)]
pub struct Waiting {
    waiters: BTreeMap<WaiterId, Box<Waiter>>,
    queues: HashMap<KeyBuf, Box<Queue>>,
    /// Only waiters that are in line.
    by_owner: BTreeMap<Bytes, SmallVec<[WaiterId; 1]>>,
    lapses: BTreeSet<(Instant, WaiterId)>,
    wakes: BTreeSet<(Instant, KeyBuf)>,
    arrivals: u64,
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.waiters.len()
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

    pub fn ids(&self) -> impl Iterator<Item = WaiterId> {
        self.waiters.keys().copied()
    }

    #[inline]
    pub fn queue(&self, key: Key<'_>) -> Option<&Queue> {
        if self.is_empty() {
            return None;
        }
        self.queues.get(&key).map(Box::as_ref)
    }

    pub fn queues(&self) -> impl ExactSizeIterator<Item = (&KeyBuf, &Queue)> {
        self.queues.iter().map(|(key, queue)| (key, &**queue))
    }

    #[inline]
    pub fn of(&self, owner: Owner<'_>) -> &[WaiterId] {
        self.by_owner.get(owner.0).map_or(&[], |ids| ids)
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
            let key = KeyBuf {
                db: waiter.db,
                name: name.clone(),
            };
            let queue = self.queues.entry(key).or_insert_with(|| {
                Box::new(Queue {
                    line: BTreeSet::new(),
                    line_by_kind: BTreeSet::new(),
                    members: HashMap::new(),
                    reserved: Occupants::default(),
                    wakes: Instant::NEVER,
                })
            });
            queue.members.insert(waiter.owner.clone(), id);
        }
        self.enter_state(&waiter);
        self.waiters.insert(id, waiter.into());
    }

    pub fn remove(&mut self, id: WaiterId) -> Option<Box<Waiter>> {
        let waiter = self.waiters.remove(&id)?;
        self.leave_state(&waiter);
        for key in waiter.keys() {
            let Some(queue) = self.queues.get_mut(&key) else {
                continue;
            };
            queue.members.remove(&waiter.owner);
            if queue.members.is_empty()
                && let Some((key, queue)) = self.queues.remove_entry(&key)
            {
                self.wakes.remove(&(queue.wakes, key));
            }
        }
        Some(waiter)
    }

    /// The state lapses at `until` or at the waiter's deadline, whichever is first.
    pub fn set_state(&mut self, id: WaiterId, state: State, until: Instant) {
        if let Some(mut waiter) = self.waiters.remove(&id) {
            self.leave_state(&waiter);
            waiter.state = state;
            waiter.lapses = until.min(waiter.deadline);
            self.enter_state(&waiter);
            self.waiters.insert(id, waiter);
        }
    }

    fn enter_state(&mut self, waiter: &Waiter) {
        self.lapses.insert((waiter.lapses, waiter.place.id));
        match waiter.state {
            State::Blocked | State::Polling => {
                self.each_queue(waiter, |queue| {
                    queue.line.insert(waiter.place);
                    queue.line_by_kind.insert((waiter.kind(), waiter.place));
                });
                let ids = self.by_owner.entry(waiter.owner.clone()).or_default();
                ids.push(waiter.place.id);
            }
            State::Reserved => self.each_queue(waiter, |q| q.reserved.add(waiter.decision.limit)),
            State::Absent => {}
        }
    }

    fn leave_state(&mut self, waiter: &Waiter) {
        self.lapses.remove(&(waiter.lapses, waiter.place.id));
        match waiter.state {
            State::Blocked | State::Polling => {
                self.each_queue(waiter, |queue| {
                    queue.line.remove(&waiter.place);
                    queue.line_by_kind.remove(&(waiter.kind(), waiter.place));
                });
                if let Some(ids) = self.by_owner.get_mut(&*waiter.owner) {
                    ids.retain(|id| *id != waiter.place.id);
                    if ids.is_empty() {
                        self.by_owner.remove(&waiter.owner);
                    }
                }
            }
            State::Reserved => {
                self.each_queue(waiter, |queue| queue.reserved.remove(waiter.decision.limit));
            }
            State::Absent => {}
        }
    }

    fn each_queue(&mut self, waiter: &Waiter, mut visit: impl FnMut(&mut Queue)) {
        for key in waiter.keys() {
            if let Some(queue) = self.queues.get_mut(&key) {
                visit(queue);
            }
        }
    }

    /// Has the name looked at again by `at`, if anybody waits for it.
    pub fn wake_by(&mut self, key: Key<'_>, at: Instant) {
        if let Some((key, queue)) = self.queues.get_key_value_mut(&key) {
            queue.wake_by(key, at, &mut self.wakes);
        }
    }

    pub fn wake_all(&mut self, now: Instant, is_affected: impl Fn(Db) -> bool) {
        for (key, queue) in (self.queues.iter_mut()).filter(|(key, _)| is_affected(key.db)) {
            queue.wake_by(key, now, &mut self.wakes);
        }
    }

    pub fn pop_woken(&mut self, now: Instant) -> Option<KeyBuf> {
        self.wakes.first().filter(|(at, _)| *at <= now)?;
        let (_, key) = self.wakes.pop_first()?;
        self.queues.get_mut(&key)?.wakes = Instant::NEVER;
        Some(key)
    }

    pub fn first_lapsed(&self, now: Instant) -> Option<WaiterId> {
        let &(at, id) = self.lapses.first()?;
        (at <= now).then_some(id)
    }

    #[inline]
    pub fn next_due(&self) -> Instant {
        let lapse = self.lapses.first().map_or(Instant::NEVER, |first| first.0);
        lapse.min(self.wakes.first().map_or(Instant::NEVER, |first| first.0))
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        if self.queues.len() * 8 + 64 < self.queues.capacity() {
            self.queues.shrink_to_fit();
        }
    }
}
