//! The waiters for one name.

use std::collections::{BTreeMap, BTreeSet};

use super::waiter::Kind;
use super::{Place, WaiterId};
use crate::holders::Occupants;
use crate::{Bytes, Instant, KeyBuf, Limit, Owner};

#[derive(Debug)]
pub struct Queue {
    pub key: KeyBuf,
    pub(super) line: BTreeSet<Place>,
    pub(super) line_by_kind: BTreeSet<(Kind, Place)>,
    /// Waiters in every state, by owner.
    pub(super) members: BTreeMap<Bytes, WaiterId>,
    pub reserved: Occupants,
    /// When to look at this name again. It may be early, never late.
    pub(super) wakes: Instant,
}

impl Queue {
    pub(super) fn new(key: KeyBuf) -> Self {
        Self {
            key,
            line: BTreeSet::new(),
            line_by_kind: BTreeSet::new(),
            members: BTreeMap::new(),
            reserved: Occupants::default(),
            wakes: Instant::NEVER,
        }
    }

    /// The logarithm of the number of members, if there are several.
    pub(super) fn size_class(&self) -> Option<u32> {
        (self.members.len().checked_ilog2()).filter(|&class| class > 0)
    }

    pub fn is_woken(&self, now: Instant) -> bool {
        self.wakes <= now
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
            None => Limit::Shared,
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
            let from = (Kind::Single(Limit::from(limit)), Place::FIRST);
            self.line_by_kind.range(from..).next()
        };
        let firsts = std::iter::successors(first_from(0), move |(kind, _)| match kind {
            Kind::Single(limit) => first_from(limit.most().checked_add(1)?),
            Kind::Set => None,
        });
        (nearest_set.into_iter().chain(firsts))
            .filter(move |(_, ahead)| *ahead < place)
            .map(|(_, ahead)| ahead.id)
    }
}
