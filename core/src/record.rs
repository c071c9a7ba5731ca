//! The stored form of locks: one format for replication, the AOF, snapshots and hand-overs.
//!
//! A record is a version byte, a wall stamp and a run of steps, in postcard's encoding. The types
//! here are the format: add variants at the end, and change nothing else without a new version.

use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::bounds::{OWNER_BYTES, TOKENS};
use crate::holders::Load;
use crate::policy::{Ending, Terms};
use crate::{Change, Clocks, Hold, Instant, Lease, Limit, Millis, Owner, Revision, Token};

const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum Damage {
    #[error("it is empty, cut short or garbled")]
    Garbled,
    #[error("it has format version {0}, and this release reads version {VERSION}")]
    Version(u8),
    #[error("it has an impossible {0}")]
    Impossible(&'static str),
}

impl From<postcard::Error> for Damage {
    fn from(_: postcard::Error) -> Self {
        Self::Garbled
    }
}

/// One step of a record about one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// Drops every hold, ahead of a full copy.
    Clear,
    /// Adds a hold, or replaces the one with its owner or token.
    Put(Hold<'a>),
    Remove(Token),
    /// Tells how a grant ended, ahead of its removal or closure.
    Ended(Token, Ending),
}

#[derive(Serialize, Deserialize)]
enum StoredStep<'a> {
    Clear,
    Put(#[serde(borrow)] StoredHold<'a>),
    Remove(Token),
    Ended(Token, Ending),
    /// Found only in what 0.1.0 stored. It changes no lock.
    Evicted,
    PutMirrored(StoredHold<'a>),
}

#[derive(Serialize, Deserialize)]
struct StoredHold<'a> {
    #[serde(with = "serde_bytes")]
    owner: &'a [u8],
    token: Token,
    left_us: u64,
    held_us: u64,
    ttl: Millis,
    revision: u16,
    limit: Limit,
    terms: Terms,
}

/// Appends the version and the stamp, which start every stored format.
pub(crate) fn begin(bytes: &mut Vec<u8>, clocks: Clocks) {
    append(bytes, &(VERSION, clocks.stamp()));
}

/// Gives the stamp, and what follows it.
pub(crate) fn open(bytes: &[u8]) -> Result<(u64, &[u8]), Damage> {
    match bytes.split_first() {
        Some((&VERSION, rest)) => Ok(postcard::take_from_bytes(rest)?),
        Some((&other, _)) => Err(Damage::Version(other)),
        None => Err(Damage::Garbled),
    }
}

pub(crate) fn append(bytes: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, bytes).expect("a Vec takes any write");
}

/// The bound rises with the clock, as tokens do. With a fixed one, a token just under it would be
/// followed by others that this very server could not load again.
pub(crate) fn check_token(token: Token, now: Instant) -> Result<Token, Damage> {
    let is_possible = (1..TOKENS.min(now.0 + TOKENS / 2)).contains(&token.0);
    is_possible
        .then_some(token)
        .ok_or(Damage::Impossible("token"))
}

pub(crate) fn check_span(micros: u64) -> Result<u64, Damage> {
    let is_possible = micros <= 2 * Millis::MAX.micros();
    is_possible
        .then_some(micros)
        .ok_or(Damage::Impossible("time"))
}

/// Builds records in a buffer that it reuses.
#[derive(Default)]
pub struct Writer(Vec<u8>);

impl Writer {
    pub fn step(&mut self, clocks: Clocks, step: Step<'_>) {
        if self.0.is_empty() {
            begin(&mut self.0, clocks);
        }
        let stored = match step {
            Step::Clear => StoredStep::Clear,
            Step::Put(hold) if hold.lease.is_mirrored => {
                StoredStep::PutMirrored(StoredHold::new(clocks.now, hold))
            }
            Step::Put(hold) => StoredStep::Put(StoredHold::new(clocks.now, hold)),
            Step::Remove(token) => StoredStep::Remove(token),
            Step::Ended(token, ending) => StoredStep::Ended(token, ending),
        };
        append(&mut self.0, &stored);
    }

    pub fn change(&mut self, clocks: Clocks, change: Change<'_>) {
        match change {
            Change::Granted(hold) | Change::Renewed(hold) | Change::Restated(hold) => {
                self.step(clocks, Step::Put(hold))
            }
            Change::Closed(hold, ending) => {
                self.step(clocks, Step::Ended(hold.lease.token, ending));
                self.step(clocks, Step::Put(hold));
            }
            Change::Ended(hold, ending) => {
                let token = hold.lease.token;
                if let Some(ending) = ending {
                    self.step(clocks, Step::Ended(token, ending));
                }
                self.step(clocks, Step::Remove(token));
            }
        }
    }

    /// A full copy of a lock.
    pub fn copy<'a>(&mut self, clocks: Clocks, holds: impl Iterator<Item = Hold<'a>>) {
        self.step(clocks, Step::Clear);
        holds.for_each(|hold| self.step(clocks, Step::Put(hold)));
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// Reads a whole record, with its times on the local clock.
pub fn read(bytes: &[u8], clocks: Clocks) -> Result<Vec<Step<'_>>, Damage> {
    let (stamp, mut rest) = open(bytes)?;
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let stored: StoredStep<'_>;
        (stored, rest) = postcard::take_from_bytes(rest)?;
        steps.push(match stored {
            StoredStep::Clear => Step::Clear,
            StoredStep::Put(hold) => Step::Put(hold.localise(stamp, clocks, false)?),
            StoredStep::PutMirrored(hold) => Step::Put(hold.localise(stamp, clocks, true)?),
            StoredStep::Remove(token) => Step::Remove(token),
            StoredStep::Ended(token, ending) => Step::Ended(token, ending),
            StoredStep::Evicted => continue,
        });
    }
    Ok(steps)
}

/// Reads a record that must be a full copy of a lock whose holders fit together.
pub fn read_copy(bytes: &[u8], clocks: Clocks) -> Result<Vec<Step<'_>>, Damage> {
    let steps = read(bytes, clocks)?;
    let Some((Step::Clear, holds)) = steps.split_first() else {
        return Err(Damage::Garbled);
    };
    let mut load = Load::NONE;
    for step in holds {
        match step {
            Step::Put(hold) if hold.lease.limit == Limit::Closed => {}
            Step::Put(hold) if load.admits(hold.lease.limit) => {
                load = load.and(Load::one(hold.lease.limit));
            }
            _ => return Err(Damage::Impossible("set of holders")),
        }
    }
    Ok(steps)
}

impl<'a> StoredHold<'a> {
    fn new(now: Instant, Hold { owner, lease }: Hold<'a>) -> Self {
        Self {
            owner: owner.0,
            token: lease.token,
            left_us: lease.deadline.micros_since(now),
            held_us: now.micros_since(lease.granted),
            ttl: lease.ttl,
            revision: lease.revision.stored(),
            limit: lease.limit,
            terms: lease.terms,
        }
    }

    fn localise(self, stamp: u64, clocks: Clocks, is_mirrored: bool) -> Result<Hold<'a>, Damage> {
        if !(1..=OWNER_BYTES).contains(&self.owner.len()) {
            return Err(Damage::Impossible("owner"));
        }
        if !self.limit.is_valid() || self.ttl == Millis::ZERO {
            return Err(Damage::Impossible("limit or TTL"));
        }
        let deadline = clocks.deadline(stamp, check_span(self.left_us)?);
        let length_us = self.held_us.saturating_add(self.left_us);
        Ok(Hold {
            owner: Owner(self.owner),
            lease: Lease {
                token: check_token(self.token, clocks.now)?,
                granted: Instant(deadline.0.saturating_sub(length_us)),
                deadline,
                ttl: self.ttl,
                revision: Revision::from_stored(self.revision),
                limit: self.limit,
                terms: self.terms,
                is_mirrored,
            },
        })
    }
}
