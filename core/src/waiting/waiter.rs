//! One request that waits.

use smallvec::SmallVec;

use crate::policy::Terms;
use crate::{Bytes, Caller, Db, Instant, Key, Limit, Millis};

/// Rises with arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId(pub(super) u64);

impl WaiterId {
    /// Larger for whoever came first.
    pub(crate) fn seniority(self) -> u64 {
        u64::MAX - self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Two policies' ranks cannot be compared, so the earlier policy's waiters go first.
    pub(super) generation: u64,
    pub(super) rank: i64,
    pub id: WaiterId,
}

impl Place {
    pub(super) const FIRST: Self = Self {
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
    pub mirrors: bool,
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

    pub fn key(&self, index: usize) -> Key<'_> {
        let (db, name) = (self.db, &self.names[index]);
        Key { db, name }
    }

    pub fn is_in_line(&self) -> bool {
        matches!(self.state, State::Blocked | State::Polling)
    }

    pub(super) fn kind(&self) -> Kind {
        match self.names.len() {
            1 => Kind::Single(self.decision.limit),
            _ => Kind::Set,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Set,
    Single(Limit),
}
