//! The holdbacks that a node honours.

use super::holdback::Cells;
use super::{Cause, Holdback, Ledger};
use crate::bounds::{CELLS, SLOTS};
use crate::slots::{Slots, slot_of};
use crate::table::HashedKey;
use crate::{Instant, Millis};

#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub cause: Cause,
    pub remaining: Millis,
    /// Of the names that this node serves, rounded up.
    pub percent: usize,
}

#[derive(Clone, Default)]
pub struct Recovery {
    holdbacks: Vec<Holdback>,
}

impl Recovery {
    #[inline]
    pub fn holdbacks(&self) -> &[Holdback] {
        &self.holdbacks
    }

    /// When the name opens, if it is held back now.
    #[inline]
    pub fn closed_until(&self, now: Instant, hashed: &HashedKey<'_>) -> Option<Instant> {
        if self.holdbacks.is_empty() {
            return None;
        }
        let slot = slot_of(hashed.key.name);
        (self.holdbacks.iter())
            .filter(|holdback| holdback.scope.contains(slot))
            .map(|holdback| holdback.until(hashed.cell()))
            .max()
            .filter(|until| now < *until)
    }

    pub fn add(&mut self, now: Instant, news: Holdback) {
        let is_in_force = now < news.ends && !news.scope.is_empty();
        if is_in_force && !self.holdbacks.iter_mut().any(|known| known.absorb(&news)) {
            self.holdbacks.push(news);
        }
    }

    pub fn lift(&mut self, slots: &Slots) {
        self.holdbacks.retain_mut(|holdback| {
            holdback.scope -= slots;
            !holdback.scope.is_empty()
        });
    }

    pub fn prune(&mut self, now: Instant) {
        self.holdbacks.retain(|holdback| now < holdback.ends);
    }

    pub fn has_cause(&self, now: Instant, cause: Cause) -> bool {
        (self.holdbacks.iter()).any(|holdback| holdback.cause == cause && now < holdback.ends)
    }

    pub fn ends(&self) -> Instant {
        let ends = self.holdbacks.iter().map(|holdback| holdback.ends);
        ends.max().unwrap_or_default()
    }

    /// Whole slots are stored apart from cells. Else a restart would close every name for them.
    pub fn store_in(&self, ledger: &mut Ledger) {
        let (mut by_cell, mut by_slot) = (vec![Instant(0); CELLS], vec![Instant(0); SLOTS]);
        let mut scope_of_cells = Slots::default();
        for holdback in &self.holdbacks {
            let raise = |time: &mut Instant, until: Instant| *time = until.max(*time);
            match &holdback.cells {
                Cells::All => (holdback.scope.iter())
                    .for_each(|slot| raise(&mut by_slot[usize::from(slot)], holdback.ends)),
                Cells::Each(until) => {
                    (by_cell.iter_mut().zip(until)).for_each(|(time, until)| raise(time, *until));
                    scope_of_cells |= &holdback.scope;
                }
            }
        }
        ledger.hold_back(&by_cell, &scope_of_cells, &by_slot);
    }

    pub fn status(&self, now: Instant, served: &Slots) -> Option<Status> {
        let here = (self.holdbacks.iter()).filter(|it| now < it.ends && it.scope.overlaps(served));
        let closed = here.clone().map(|holdback| {
            let cells = (0..CELLS).filter(|&cell| now < holdback.until(cell));
            cells.count() as u64 * (&holdback.scope & served).len() as u64
        });
        let percent = (closed.sum::<u64>() * 100).div_ceil((CELLS * served.len().max(1)) as u64);
        let last = here.max_by_key(|holdback| holdback.ends)?;
        Some(Status {
            cause: last.cause,
            remaining: last.ends.left_at(now),
            percent: percent.min(100) as usize,
        })
    }
}
