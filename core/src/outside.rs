//! The seam between the lock logic and the server that runs it.

use crate::policy::Ending;
use crate::recovery::SyncId;
use crate::{Bytes, Db, Hold, Instant, Key, Millis, Owner, Refusal, Token};

/// One blocked command. The server chooses the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Caller(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub token: Token,
    /// Time left, as measured `at`.
    pub ttl: Millis,
    pub at: Instant,
    /// False for a resend, whose token an earlier reply may have carried.
    pub is_new: bool,
    /// Nobody may be told before this, or a power loss could free the name too soon.
    pub awaits: Option<SyncId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer<'a> {
    Granted {
        grant: Grant,
        db: Db,
        names: &'a [Bytes],
        owner: Owner<'a>,
    },
    NotGranted,
    Refused(Refusal),
}

/// A change to a lock that must be stored and replicated.
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    Granted(Hold<'a>),
    Renewed(Hold<'a>),
    /// No longer, but its owner is told its time again. A restart or a lagging link lengthens a lease
    /// on one node alone, and an heir or a snapshot that had the shorter would free the name too soon.
    Restated(Hold<'a>),
    /// The lease ended, and this closed one keeps everybody out for a while.
    Closed(Hold<'a>, Ending),
    /// The ending is `None` when it is a closure that ends.
    Ended(Hold<'a>, Option<Ending>),
}

impl<'a> Change<'a> {
    #[inline(always)]
    pub fn hold(self) -> Hold<'a> {
        match self {
            Self::Granted(hold)
            | Self::Renewed(hold)
            | Self::Restated(hold)
            | Self::Closed(hold, _)
            | Self::Ended(hold, _) => hold,
        }
    }
}

/// Whether names may be granted to a waiter, whose own command was checked long ago.
#[derive(Clone, Debug)]
pub enum Admission {
    Now,
    Later,
    Never(Refusal),
}

pub trait Outside {
    /// Asked before each hand-off. A set's writes names other than the one being worked on.
    fn admit(&mut self, db: Db, names: &[Bytes], mirrors: bool) -> Admission;

    /// Whether the keyspace has a key of this name, which a mirrored grant must wait out.
    fn has_key(&mut self, key: Key<'_>) -> bool;

    fn changed(&mut self, key: Key<'_>, change: Change<'_>);

    /// Called once for each caller that has not hung up, after the changes that it reports.
    fn answer(&mut self, caller: Caller, answer: Answer<'_>);
}
