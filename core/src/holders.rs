//! The holders of a name that has several, indexed so that no operation visits them all.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;

use crate::{Hold, Instant, Lease, Limit, Owner, Token};

/// The limits of those who take up room on a name.
#[derive(Debug, Default)]
pub struct Occupants {
    count: usize,
    by_limit: BTreeMap<Limit, usize>,
}

impl Occupants {
    pub fn add(&mut self, limit: Limit) {
        self.count += 1;
        *self.by_limit.entry(limit).or_default() += 1;
    }

    pub fn remove(&mut self, limit: Limit) {
        let Some(alike) = self.by_limit.get_mut(&limit) else {
            return;
        };
        self.count -= 1;
        *alike -= 1;
        if *alike == 0 {
            self.by_limit.remove(&limit);
        }
    }

    pub fn load(&self) -> Load {
        Load {
            count: self.count,
            strictest: *self.by_limit.keys().next().unwrap_or(&Limit::Shared),
        }
    }
}

/// How full a name is.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub count: usize,
    pub strictest: Limit,
}

impl Load {
    pub const NONE: Self = Self {
        count: 0,
        strictest: Limit::Shared,
    };

    #[inline]
    pub fn one(limit: Limit) -> Self {
        Self {
            count: 1,
            strictest: limit,
        }
    }

    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            strictest: self.strictest.min(other.strictest),
        }
    }

    /// The one rule of exclusion: one more holder passes neither its own limit nor another's.
    #[inline]
    pub fn admits(self, limit: Limit) -> bool {
        self.count < self.strictest.most().min(limit.most()) as usize
    }
}

/// Its indexes are trees, since a large hash table stalls the server when it doubles.
#[derive(Debug)]
pub struct Holders {
    pub name: Box<[u8]>,
    by_token: BTreeMap<Token, (Box<[u8]>, Lease)>,
    by_owner_hash: BTreeSet<(u64, Token)>,
    by_deadline: BTreeSet<(Instant, Token)>,
    /// Only holds whose terms outlast their deadlines.
    by_reopening: BTreeSet<(Instant, Token)>,
    occupants: Occupants,
    hasher: DefaultHashBuilder,
}

impl Holders {
    pub fn new(name: &[u8]) -> Self {
        Self {
            name: name.into(),
            by_token: BTreeMap::new(),
            by_owner_hash: BTreeSet::new(),
            by_deadline: BTreeSet::new(),
            by_reopening: BTreeSet::new(),
            occupants: Occupants::default(),
            hasher: DefaultHashBuilder::default(),
        }
    }

    /// They must have neither this owner nor this token.
    pub fn insert(&mut self, Hold { owner, lease }: Hold<'_>) {
        (self.by_owner_hash).insert((self.hasher.hash_one(owner.0), lease.token));
        self.by_token.insert(lease.token, (owner.0.into(), lease));
        if lease.deadline < lease.reopens() {
            self.by_reopening.insert((lease.reopens(), lease.token));
        }
        self.by_deadline.insert((lease.deadline, lease.token));
        self.occupants.add(lease.limit);
    }

    pub fn remove(&mut self, token: Token) {
        if let Some((owner, lease)) = self.by_token.remove(&token) {
            (self.by_owner_hash).remove(&(self.hasher.hash_one(&*owner), token));
            self.by_reopening.remove(&(lease.reopens(), token));
            self.by_deadline.remove(&(lease.deadline, token));
            self.occupants.remove(lease.limit);
        }
    }

    pub fn load(&self) -> Load {
        self.occupants.load()
    }

    pub fn with_token(&self, token: Token) -> Option<Hold<'_>> {
        self.by_token.get(&token).map(as_hold)
    }

    pub fn of(&self, owner: Owner<'_>) -> Option<Hold<'_>> {
        let hash = self.hasher.hash_one(owner.0);
        let alike = self.by_owner_hash.range((hash, Token(0))..);
        (alike.take_while(|(other, _)| *other == hash))
            .filter_map(|&(_, token)| self.with_token(token))
            .find(|hold| hold.owner == owner)
    }

    pub fn first_to_end(&self) -> Option<Hold<'_>> {
        self.with_token(self.by_deadline.first()?.1)
    }

    pub fn last_to_end(&self) -> Option<Hold<'_>> {
        self.with_token(self.by_deadline.last()?.1)
    }

    pub fn last_deadline(&self) -> Instant {
        self.by_deadline.last().map_or(Instant(0), |last| last.0)
    }

    pub fn reopens(&self) -> Instant {
        let by_terms = self.by_reopening.last().map_or(Instant(0), |last| last.0);
        by_terms.max(self.last_deadline())
    }

    /// Oldest first.
    pub fn holds(&self) -> impl Iterator<Item = Hold<'_>> {
        self.by_token.values().map(as_hold)
    }
}

fn as_hold((owner, lease): &(Box<[u8]>, Lease)) -> Hold<'_> {
    Hold {
        owner: Owner(owner),
        lease: *lease,
    }
}
