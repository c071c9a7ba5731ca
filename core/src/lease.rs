//! One grant of one name.

use crate::policy::{Ending, Terms};
use crate::{Instant, Limit, Millis, Owner, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub token: Token,
    pub granted: Instant,
    pub deadline: Instant,
    /// What a renewal without `TTL` asks for.
    pub ttl: Millis,
    pub revision: Revision,
    pub limit: Limit,
    pub terms: Terms,
    /// A plain key of its name shows it to clients that lock with `SET NX`.
    pub is_mirrored: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Revision {
    /// Counts changes, so that recovery can tell a stale copy of this lease from a current one.
    Sound(u16),
    /// It was loaded from stale data.
    Doubted,
}

impl Revision {
    pub const FIRST: Self = Self::Sound(0);

    #[inline]
    pub fn from_stored(stored: u16) -> Self {
        match stored {
            u16::MAX => Self::Doubted,
            count => Self::Sound(count),
        }
    }

    #[inline]
    pub fn stored(self) -> u16 {
        match self {
            Self::Sound(count) => count,
            Self::Doubted => u16::MAX,
        }
    }
}

impl Lease {
    /// Whether its owner may still rely on it.
    #[inline]
    pub fn is_live(&self, now: Instant) -> bool {
        now < self.deadline && self.limit != Limit::Closed
    }

    /// No renewal reaches beyond this.
    pub fn cap(&self) -> Instant {
        match self.terms.hold_max {
            Millis::ZERO => Instant::NEVER,
            longest => self.granted + longest,
        }
    }

    pub fn until(self, deadline: Instant) -> Self {
        Self {
            deadline,
            revision: Revision::Sound(self.revision.stored().wrapping_add(1) % u16::MAX),
            ..self
        }
    }

    /// It may have ended long ago, so it keeps others out but its owner cannot rely on it.
    pub fn doubted(self, deadline: Instant) -> Self {
        Self {
            deadline,
            revision: Revision::Doubted,
            ..self
        }
    }

    #[inline]
    pub fn is_doubted(&self) -> bool {
        self.revision == Revision::Doubted
    }

    /// When the name is free again if the lease is left to run out. No other ending is later.
    #[inline]
    pub fn reopens(&self) -> Instant {
        if self.limit == Limit::Closed {
            return self.deadline;
        }
        (self.granted + self.terms.hold_min).max(self.deadline + self.terms.expiry_delay)
    }

    /// What keeps the name closed after this lease, if its terms say so.
    #[inline]
    pub fn closure(&self, now: Instant, ending: Ending) -> Option<Self> {
        let reopens = match ending {
            _ if self.limit == Limit::Closed || self.terms == Terms::default() => return None,
            Ending::Released => self.granted + self.terms.hold_min,
            Ending::Expired => self.reopens(),
            Ending::Revoked | Ending::Withdrawn => return None,
        };
        (now < reopens).then(|| Self {
            limit: Limit::Closed,
            ..self.until(reopens)
        })
    }
}

/// A lease and whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hold<'a> {
    pub owner: Owner<'a>,
    pub lease: Lease,
}
