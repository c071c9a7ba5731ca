//! Names that count as held because a lease on them may have been lost.

use serde::{Deserialize, Serialize};

use crate::bounds::CELLS;
use crate::record::{self, Damage};
use crate::table::Spot;
use crate::{Clocks, Instant, Millis, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Crash,
    Reboot,
    Damage,
    /// The leases are on the node to which the slots were moving.
    HalfMove,
    /// The leases had moved in, and were lost with the former primary.
    LostImport,
}

impl Cause {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Crash => "a server restarted without some leases that may still be running",
            Self::Reboot => "a machine restarted with no clean shutdown and may have lost leases",
            Self::Damage => "a server restarted with a damaged recovery file",
            Self::HalfMove => "a failover interrupted a slot move, so leases may be missing here",
            Self::LostImport => "a failover may have lost leases that had just moved to its shard",
        }
    }
}

/// Some of the parts into which a cluster divides its names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partitions(#[serde(with = "serde_bytes")] Vec<u8>);

impl Partitions {
    pub fn insert(&mut self, partition: u16) {
        let byte = usize::from(partition / 8);
        self.0.resize(self.0.len().max(byte + 1), 0);
        self.0[byte] |= 1 << (partition % 8);
    }

    pub fn contains(&self, partition: u16) -> bool {
        (self.0.get(usize::from(partition / 8)))
            .is_some_and(|byte| byte >> (partition % 8) & 1 == 1)
    }

    fn overlaps(&self, other: &Self) -> bool {
        (self.0.iter().zip(&other.0)).any(|(mine, theirs)| mine & theirs != 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> {
        (0..self.0.len() * 8)
            .map(|index| index as u16)
            .filter(|&partition| self.contains(partition))
    }

    fn subtract(&mut self, other: &Self) {
        (self.0.iter_mut().zip(&other.0)).for_each(|(mine, theirs)| *mine &= !theirs);
    }
}

impl FromIterator<u16> for Partitions {
    fn from_iter<I: IntoIterator<Item = u16>>(partitions: I) -> Self {
        let mut all = Self::default();
        partitions
            .into_iter()
            .for_each(|partition| all.insert(partition));
        all
    }
}

/// The outcome of one restart or promotion of one server.
#[derive(Clone, Debug)]
pub struct Holdback {
    pub id: u64,
    /// In a cluster, what that server served. `None` is every name.
    pub scope: Option<Partitions>,
    cause: Cause,
    /// For each cell. Emptied when an operator ends it; the rest stays, to ignore late copies.
    until: Vec<Instant>,
    ends: Instant,
}

#[derive(Serialize, Deserialize)]
struct StoredHoldback {
    id: u64,
    scope: Option<Partitions>,
    cause: Cause,
    ends_in_ms: u64,
    left_ms_by_cell: Vec<(u16, u64)>,
}

impl Holdback {
    pub(super) fn new(id: u64, cause: Cause, until: Vec<Instant>) -> Self {
        Self {
            id,
            scope: None,
            cause,
            ends: until.iter().copied().max().unwrap_or_default(),
            until,
        }
    }

    /// Every name of some partitions, for a node that was promoted while they moved.
    pub fn after_slot_move(id: u64, cause: Cause, scope: Partitions, until: Instant) -> Self {
        Self {
            scope: Some(scope),
            ..Self::new(id, cause, vec![until; CELLS])
        }
    }

    /// A restarted server may have been replaced while it was down. Partitions that another node
    /// has already came to it by that failover, with their leases.
    pub fn spare(&mut self, taken_over: &Partitions) {
        if let (Some(scope), false) = (&mut self.scope, self.cause == Cause::LostImport) {
            scope.subtract(taken_over);
        }
    }

    pub fn is_lifted(&self) -> bool {
        self.until.is_empty()
    }

    /// A node's own state: its token reading and some holdbacks.
    pub fn encode<'a>(
        clocks: Clocks,
        reading: Token,
        holdbacks: impl Iterator<Item = &'a Self>,
    ) -> Vec<u8> {
        let left_ms = |until: Instant| until.micros_since(clocks.now).div_ceil(1000);
        let stored = holdbacks.map(|holdback| StoredHoldback {
            id: holdback.id,
            scope: holdback.scope.clone(),
            cause: holdback.cause,
            ends_in_ms: left_ms(holdback.ends),
            left_ms_by_cell: ((0..).zip(&holdback.until))
                .map(|(cell, until)| (cell, left_ms(*until)))
                .filter(|(_, left)| *left > 0)
                .collect(),
        });
        let mut bytes = Vec::new();
        record::begin(&mut bytes, clocks);
        record::append(&mut bytes, &(reading, stored.collect::<Vec<_>>()));
        bytes
    }

    pub fn decode(bytes: &[u8], clocks: Clocks) -> Result<(Token, Vec<Self>), Damage> {
        let (stamp, body) = record::open(bytes)?;
        let (reading, stored): (Token, Vec<StoredHoldback>) = postcard::from_bytes(body)?;
        let deadline = |left_ms: u64| {
            record::check_span(left_ms.saturating_mul(1000)).map(|us| clocks.deadline(stamp, us))
        };
        let holdbacks = stored.into_iter().map(|stored| {
            let mut until = Vec::new();
            for (cell, left_ms) in stored.left_ms_by_cell {
                until.resize(CELLS, Instant(0));
                *(until.get_mut(usize::from(cell))).ok_or(Damage::Impossible("cell"))? =
                    deadline(left_ms)?;
            }
            Ok(Self {
                scope: stored.scope,
                ends: deadline(stored.ends_in_ms)?,
                ..Self::new(stored.id, stored.cause, until)
            })
        });
        let holdbacks = holdbacks.collect::<Result<_, Damage>>()?;
        Ok((record::check_token(reading)?, holdbacks))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub cause: Cause,
    pub remaining: Millis,
    /// Of the names that this node serves, rounded up.
    pub percent: usize,
}

/// Every holdback that this node honours.
pub struct Recovery {
    holdbacks: Vec<Holdback>,
    /// What this node serves. `None` is every name.
    served: Option<Partitions>,
    partition_of: fn(&[u8]) -> u16,
}

impl Recovery {
    pub(crate) fn new(partition_of: fn(&[u8]) -> u16) -> Self {
        Self {
            holdbacks: Vec::new(),
            served: None,
            partition_of,
        }
    }

    #[inline]
    pub fn holdbacks(&self) -> &[Holdback] {
        &self.holdbacks
    }

    /// When the name opens, if it is held back now.
    #[inline]
    pub(crate) fn closed_until(&self, now: Instant, spot: &Spot<'_>) -> Option<Instant> {
        if self.holdbacks.is_empty() {
            return None;
        }
        let partition = (self.partition_of)(spot.key.name);
        (self.holdbacks.iter())
            .filter(|holdback| {
                holdback
                    .scope
                    .as_ref()
                    .is_none_or(|s| s.contains(partition))
            })
            .filter_map(|holdback| holdback.until.get(spot.cell()).copied())
            .max()
            .filter(|until| now < *until)
    }

    /// Those that touch what this node serves.
    fn here(&self) -> impl Iterator<Item = &Holdback> + Clone {
        (self.holdbacks.iter()).filter(|holdback| self.is_here(holdback))
    }

    fn is_here(&self, holdback: &Holdback) -> bool {
        let scopes = holdback.scope.as_ref().zip(self.served.as_ref());
        !holdback.is_lifted() && scopes.is_none_or(|(scope, served)| scope.overlaps(served))
    }

    /// Those that other nodes must know, in case partitions move to them. Only the node that made
    /// a holdback, one of `own`, also tells them when it is lifted.
    pub fn to_pass_on(&self, own: [Option<u64>; 2]) -> impl Iterator<Item = &Holdback> {
        self.holdbacks.iter().filter(move |holdback| {
            own.contains(&Some(holdback.id))
                || holdback.cause != Cause::HalfMove && self.is_here(holdback)
        })
    }

    /// When each cell opens.
    pub(crate) fn cells(&self) -> Vec<Instant> {
        self.here()
            .fold(vec![Instant(0); CELLS], |mut cells, holdback| {
                (cells.iter_mut().zip(&holdback.until))
                    .for_each(|(cell, until)| *cell = *until.max(cell));
                cells
            })
    }

    /// Says whether that is news.
    pub(crate) fn serve(&mut self, served: Option<Partitions>) -> bool {
        if self.served == served {
            return false;
        }
        // Once a move has been completed, the other node has the leases.
        for holdback in self
            .holdbacks
            .iter_mut()
            .filter(|h| h.cause == Cause::HalfMove)
        {
            if let (Some(scope), Some(served)) = (&mut holdback.scope, &served) {
                *scope = scope
                    .iter()
                    .filter(|&partition| served.contains(partition))
                    .collect();
            }
        }
        self.served = served;
        true
    }

    /// Takes in a new holdback, or news that a known one was lifted. Says whether it was news.
    pub(crate) fn learn(&mut self, now: Instant, holdback: Holdback) -> bool {
        match self
            .holdbacks
            .iter_mut()
            .find(|known| known.id == holdback.id)
        {
            Some(known) if holdback.is_lifted() && !known.is_lifted() => known.until = Vec::new(),
            None if now < holdback.ends => self.holdbacks.push(holdback),
            _ => return false,
        }
        true
    }

    pub(crate) fn lift(&mut self, is_over: impl Fn(u64) -> bool) {
        for holdback in self
            .holdbacks
            .iter_mut()
            .filter(|holdback| is_over(holdback.id))
        {
            holdback.until = Vec::new();
        }
    }

    pub(crate) fn clear(&mut self) {
        self.holdbacks.clear();
    }

    pub(crate) fn prune(&mut self, now: Instant) {
        self.holdbacks.retain(|holdback| now < holdback.ends);
    }

    pub fn serves(&self, partition: u16) -> bool {
        self.served
            .as_ref()
            .is_none_or(|served| served.contains(partition))
    }

    pub fn knows(&self, id: u64) -> bool {
        self.holdbacks.iter().any(|known| known.id == id)
    }

    pub fn status(&self, now: Instant) -> Option<Status> {
        let last = self
            .here()
            .filter(|holdback| now < holdback.ends)
            .max_by_key(|holdback| holdback.ends)?;
        let closed = self.cells().into_iter().filter(|until| now < *until);
        let (within, served) = match (&last.scope, &self.served) {
            (Some(scope), Some(served)) => (
                served.iter().filter(|&part| scope.contains(part)).count(),
                served.iter().count(),
            ),
            _ => (1, 1),
        };
        Some(Status {
            cause: last.cause,
            remaining: (last.ends - now).max(Millis(1)),
            percent: (closed.count() * within * 100).div_ceil(CELLS * served.max(1)),
        })
    }
}
