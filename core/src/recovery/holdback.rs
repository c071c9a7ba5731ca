//! Names that count as held because a lease on them may have been lost.

use serde::{Deserialize, Serialize};

use crate::bounds::CELLS;
use crate::record::{self, Damage};
use crate::slots::Slots;
use crate::{Clocks, Instant};

/// Its order is part of the node record's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Crash,
    Reboot,
    Damage,
    /// Found only in what 0.1.0 stored.
    HalfMove,
    LostShard,
    Panic,
}

impl Cause {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Crash => "a server restarted without some leases that may still be running",
            Self::Reboot => "a machine restarted with no clean shutdown and may have lost leases",
            Self::Damage => "a server restarted with a damaged recovery file",
            Self::HalfMove => "a failover interrupted a slot move, so leases may be missing here",
            Self::LostShard => "the shard that last had these slots never handed over their locks",
            Self::Panic => "an internal error may have lost leases",
        }
    }
}

/// A name is held back if its slot is in `scope`, until the time of its cell.
#[derive(Clone, Debug)]
pub struct Holdback {
    /// When it began. It is the same in each part of one loss, wherever its slots have moved.
    pub(super) id: u64,
    pub(super) scope: Slots,
    pub(super) cause: Cause,
    pub(super) cells: Cells,
    pub(super) ends: Instant,
}

#[derive(Clone, Debug)]
pub(super) enum Cells {
    /// Until it ends.
    All,
    Each(Vec<Instant>),
}

#[derive(Serialize, Deserialize)]
pub struct StoredHoldback {
    id: u64,
    /// `None` is every slot.
    scope: Option<Slots>,
    cause: Cause,
    ends_in_ms: u64,
    /// For a lost shard the first cell stands for all.
    left_ms_by_cell: Vec<(u16, u64)>,
}

impl Holdback {
    pub(crate) fn of_cells(id: u64, cause: Cause, scope: Slots, until: Vec<Instant>) -> Self {
        Self {
            id,
            scope,
            cause,
            ends: until.iter().copied().max().unwrap_or_default(),
            cells: Cells::Each(until),
        }
    }

    pub(crate) fn of_slots(id: u64, scope: Slots, ends: Instant) -> Self {
        Self {
            id,
            scope,
            cause: Cause::LostShard,
            cells: Cells::All,
            ends,
        }
    }

    #[inline]
    pub(super) fn until(&self, cell: usize) -> Instant {
        match &self.cells {
            Cells::All => self.ends,
            Cells::Each(until) => until[cell],
        }
    }

    /// Takes in another if that holds no name back for longer than one of the two did.
    pub(super) fn absorb(&mut self, other: &Self) -> bool {
        if self.id != other.id && self.scope != other.scope {
            return false;
        }
        match (&mut self.cells, &other.cells) {
            (Cells::All, Cells::All) => {}
            (Cells::Each(mine), Cells::Each(theirs)) => {
                (mine.iter_mut().zip(theirs)).for_each(|(mine, theirs)| *mine = *theirs.max(mine));
            }
            _ => return false,
        }
        // A panic is remembered over any other cause, since catching up does not make up for it.
        if (self.cause == Cause::Panic, self.ends) < (other.cause == Cause::Panic, other.ends) {
            self.cause = other.cause;
        }
        self.ends = self.ends.max(other.ends);
        // It is no longer the loss that its id named, of which more slots may yet arrive.
        if self.id != other.id {
            self.id = self.id.wrapping_add(other.id);
        }
        self.scope |= &other.scope;
        true
    }

    pub(crate) fn within(&self, slots: &Slots) -> Option<Self> {
        self.scope.overlaps(slots).then(|| Self {
            scope: &self.scope & slots,
            ..self.clone()
        })
    }

    pub(crate) fn store(&self, now: Instant) -> StoredHoldback {
        let left_ms = |until: Instant| until.micros_since(now).div_ceil(1000);
        let cells = match self.cells {
            Cells::All => 1,
            Cells::Each(_) => CELLS,
        };
        StoredHoldback {
            id: self.id,
            scope: Some(self.scope.clone()).filter(|scope| *scope != Slots::all()),
            cause: self.cause,
            ends_in_ms: left_ms(self.ends),
            left_ms_by_cell: (0..cells)
                .map(|cell| (cell as u16, left_ms(self.until(cell))))
                .filter(|(_, left)| *left > 0)
                .collect(),
        }
    }
}

impl StoredHoldback {
    /// `None` if it has no cells, as when 0.1.0 noted that a holdback had been lifted.
    pub(crate) fn localise(self, stamp: u64, clocks: Clocks) -> Result<Option<Holdback>, Damage> {
        let deadline = |left_ms: u64| {
            record::check_span(left_ms.saturating_mul(1000)).map(|us| clocks.deadline(stamp, us))
        };
        let scope = self.scope.unwrap_or_else(Slots::all);
        if self.left_ms_by_cell.is_empty() {
            return Ok(None);
        }
        if matches!(self.cause, Cause::LostShard | Cause::HalfMove) {
            let ends = deadline(self.ends_in_ms)?;
            return Ok(Some(Holdback::of_slots(self.id, scope, ends)));
        }
        let mut until = vec![Instant(0); CELLS];
        for (cell, left_ms) in self.left_ms_by_cell {
            *(until.get_mut(usize::from(cell))).ok_or(Damage::Impossible("cell"))? =
                deadline(left_ms)?;
        }
        Ok(Some(Holdback::of_cells(self.id, self.cause, scope, until)))
    }
}
