//! The words of the lock, as types.

use std::ops::{Add, Sub};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::bounds;

/// A span of time, as clients give it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Millis(pub u32);

impl Millis {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u32::MAX);

    #[inline]
    pub const fn micros(self) -> u64 {
        self.0 as u64 * 1000
    }

    /// Rounds down, and saturates.
    #[inline]
    pub fn from_micros(micros: u64) -> Self {
        u32::try_from(micros / 1000).map_or(Self::MAX, Self)
    }
}

/// Microseconds on a clock that starts at Unix time and then never steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(pub u64);

impl Instant {
    pub const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub fn micros_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    /// The time until this, rounded up.
    pub fn left_at(self, now: Self) -> Millis {
        Millis::from_micros(self.micros_since(now).saturating_add(999))
    }
}

impl Add<Millis> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, span: Millis) -> Self {
        Self(self.0.saturating_add(span.micros()))
    }
}

impl Sub for Instant {
    type Output = Millis;

    /// Rounds down, and is zero if `earlier` is in fact later.
    #[inline]
    fn sub(self, earlier: Self) -> Millis {
        Millis::from_micros(self.micros_since(earlier))
    }
}

/// Names one grant. Each is larger than all before it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Token(pub u64);

/// How many holders a request will share a name with, itself included. The strictest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "u32", into = "u32")]
pub enum Limit {
    /// Of a hold that has ended, but keeps everyone out for a while longer.
    Closed,
    Holders(u32),
    Shared,
}

impl Limit {
    pub const EXCLUSIVE: Self = Self::Holders(1);

    /// It is stored, and shown to a policy, as this.
    #[inline]
    pub const fn most(self) -> u32 {
        match self {
            Self::Closed => 0,
            Self::Holders(count) => count,
            Self::Shared => u32::MAX,
        }
    }

    pub fn is_valid(self) -> bool {
        self.most() <= bounds::PERMITS || self == Self::Shared
    }
}

impl From<u32> for Limit {
    #[inline]
    fn from(most: u32) -> Self {
        match most {
            0 => Self::Closed,
            u32::MAX => Self::Shared,
            count => Self::Holders(count),
        }
    }
}

impl From<Limit> for u32 {
    fn from(limit: Limit) -> Self {
        limit.most()
    }
}

impl std::fmt::Display for Limit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Closed => f.write_str("closed"),
            Self::EXCLUSIVE => f.write_str("exclusive"),
            Self::Holders(count) => write!(f, "limit {count}"),
            Self::Shared => f.write_str("shared"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Primary,
    Replica,
}

/// Bytes that several indexes share.
pub type Bytes = Arc<[u8]>;

/// One unit of work, the same across the locks that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner<'a>(pub &'a [u8]);

/// A numbered keyspace. Equal names in two of them are different locks.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Db(pub u32);

/// Identifies a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key<'a> {
    pub db: Db,
    pub name: &'a [u8],
}

/// A [`Key`] that can be kept.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyBuf {
    pub db: Db,
    pub name: Bytes,
}

impl KeyBuf {
    #[inline]
    pub fn as_key(&self) -> Key<'_> {
        Key {
            db: self.db,
            name: &self.name,
        }
    }
}

impl From<Key<'_>> for KeyBuf {
    fn from(key: Key<'_>) -> Self {
        Self {
            db: key.db,
            name: key.name.into(),
        }
    }
}

impl std::hash::Hash for KeyBuf {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.as_key().hash(state);
    }
}

impl hashbrown::Equivalent<KeyBuf> for Key<'_> {
    #[inline]
    fn equivalent(&self, kept: &KeyBuf) -> bool {
        *self == kept.as_key()
    }
}

/// Shows users' bytes in quotes, with everything but printable ASCII escaped.
pub struct Quoted<'a>(pub &'a [u8]);

impl std::fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

/// One reading of both clocks, for times that leave this process.
///
/// Either clock may be the wrong one, so a writer stamps the later and a reader believes the
/// earlier. A lease in transit can then only seem to have more time left, never less.
#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    pub now: Instant,
    pub wall_us: u64,
}

impl Clocks {
    #[inline]
    pub fn stamp(self) -> u64 {
        self.wall_us.max(self.now.0)
    }

    /// The local deadline of what had `left_us` to run at another process's `stamp`.
    pub fn deadline(self, stamp: u64, left_us: u64) -> Instant {
        let surely_passed = (self.wall_us.min(self.now.0))
            .saturating_sub(stamp)
            .saturating_sub(bounds::CLOCK_SKEW.micros());
        Instant(self.now.0 + left_us.saturating_sub(surely_passed))
    }
}
