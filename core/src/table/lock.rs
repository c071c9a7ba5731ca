//! A held name and its holders.

use super::packed::Packed;
use crate::holders::{Holders, Load};
use crate::{Hold, Instant, Owner, Token};

#[derive(Clone, Copy, Debug)]
pub enum Lock<'a> {
    Single(Packed<'a>),
    Several(&'a Holders),
}

impl<'a> Lock<'a> {
    #[inline]
    pub fn name(self) -> &'a [u8] {
        match self {
            Self::Single(packed) => packed.name(),
            Self::Several(holders) => &holders.name,
        }
    }

    #[inline]
    pub fn load(self) -> Load {
        match self {
            Self::Single(packed) => Load::one(packed.hold().lease.limit),
            Self::Several(holders) => holders.load(),
        }
    }

    #[inline(always)]
    pub fn of(self, owner: Owner<'_>) -> Option<Hold<'a>> {
        match self {
            Self::Single(packed) => Some(packed.hold()).filter(|hold| hold.owner == owner),
            Self::Several(holders) => holders.of(owner),
        }
    }

    #[inline]
    pub fn with_token(self, token: Token) -> Option<Hold<'a>> {
        match self {
            Self::Single(packed) => Some(packed.hold()).filter(|hold| hold.lease.token == token),
            Self::Several(holders) => holders.with_token(token),
        }
    }

    #[inline]
    pub fn first_to_end(self) -> Option<Hold<'a>> {
        match self {
            Self::Single(packed) => Some(packed.hold()),
            Self::Several(holders) => holders.first_to_end(),
        }
    }

    pub fn last_to_end(self) -> Option<Hold<'a>> {
        match self {
            Self::Single(packed) => Some(packed.hold()),
            Self::Several(holders) => holders.last_to_end(),
        }
    }

    #[inline]
    pub fn first_deadline(self) -> Instant {
        (self.first_to_end()).map_or(Instant::NEVER, |hold| hold.lease.deadline)
    }

    #[inline]
    pub fn last_deadline(self) -> Instant {
        match self {
            Self::Single(packed) => packed.hold().lease.deadline,
            Self::Several(holders) => holders.last_deadline(),
        }
    }

    /// When the name is free again if every lease is left to run out.
    pub fn reopens(self) -> Instant {
        match self {
            Self::Single(packed) => packed.hold().lease.reopens(),
            Self::Several(holders) => holders.reopens(),
        }
    }

    /// Oldest first.
    pub fn holds(self) -> impl Iterator<Item = Hold<'a>> {
        let (single, holders) = match self {
            Self::Single(packed) => (Some(packed.hold()), None),
            Self::Several(holders) => (None, Some(holders.holds())),
        };
        single.into_iter().chain(holders.into_iter().flatten())
    }
}

/// When the first of these locks' leases ends. Names with one that has are reported on the way.
pub fn first_deadline<'a>(
    locks: impl Iterator<Item = Lock<'a>>,
    now: Instant,
    overdue: &mut impl FnMut(&[u8]),
) -> Instant {
    let mut first = Instant::NEVER;
    for lock in locks {
        let deadline = lock.first_deadline();
        first = first.min(deadline);
        if deadline <= now {
            overdue(lock.name());
        }
    }
    first
}
