//! Names that count as held because a lease on them may have been lost.

use serde::{Deserialize, Serialize};

use super::Slots;
use crate::bounds::CELLS;
use crate::record::{self, Damage};
use crate::{Clocks, Instant, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Crash,
    Reboot,
    Damage,
    /// The leases are on the node to which the slots were moving.
    HalfMove,
    /// The leases had moved in, and were lost with the former primary. Every node repeats such a
    /// holdback, and its cells are all alike, so only the first is stored.
    LostImport,
    Panic,
}

impl Cause {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Crash => "a server restarted without some leases that may still be running",
            Self::Reboot => "a machine restarted with no clean shutdown and may have lost leases",
            Self::Damage => "a server restarted with a damaged recovery file",
            Self::HalfMove => "a failover interrupted a slot move, so leases may be missing here",
            Self::LostImport => "a failover may have lost leases that had just moved to its shard",
            Self::Panic => "an internal error may have lost leases",
        }
    }
}

/// The outcome of one restart or promotion of one server.
///
/// With no cells it is a *lift*: word that the holdback with this id is over within `scope`.
#[derive(Clone, Debug)]
pub struct Holdback {
    pub id: u64,
    /// In a cluster, what that server served. `None` is every name.
    pub scope: Option<Slots>,
    pub(super) cause: Cause,
    /// For each cell.
    pub(super) until: Vec<Instant>,
    pub(super) ends: Instant,
}

#[derive(Serialize, Deserialize)]
struct StoredHoldback {
    id: u64,
    scope: Option<Slots>,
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

    /// Every name of some slots, for a node that was promoted while they moved.
    pub fn after_slot_move(id: u64, cause: Cause, scope: Slots, until: Instant) -> Self {
        Self {
            scope: Some(scope),
            ..Self::new(id, cause, vec![until; CELLS])
        }
    }

    /// A restarted server may have been replaced while it was down. Slots that another node
    /// has already came to it by that failover, with their leases.
    pub fn spare(&mut self, taken_over: &Slots) {
        let is_restart =
            !self.is_lift() && !matches!(self.cause, Cause::HalfMove | Cause::LostImport);
        if let (Some(scope), true) = (&mut self.scope, is_restart) {
            scope.subtract(taken_over);
        }
    }

    pub fn is_lift(&self) -> bool {
        self.until.is_empty()
    }

    /// Its lift, for as much of it as is `within` those slots.
    pub(super) fn lift(&self, within: Option<&Slots>) -> Self {
        Self {
            scope: within.cloned(),
            until: Vec::new(),
            ..*self
        }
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
                .take(if holdback.cause == Cause::LostImport {
                    1
                } else {
                    CELLS
                })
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
            if let Some(&first) = until.first().filter(|_| stored.cause == Cause::LostImport) {
                until.fill(first);
            }
            Ok(Self {
                scope: stored.scope,
                ends: deadline(stored.ends_in_ms)?,
                ..Self::new(stored.id, stored.cause, until)
            })
        });
        let holdbacks = holdbacks.collect::<Result<_, Damage>>()?;
        Ok((record::check_token(reading, clocks.now)?, holdbacks))
    }
}
