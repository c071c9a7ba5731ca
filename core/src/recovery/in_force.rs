//! The holdbacks that a node honours, and the lifts that have ended them.

use super::{Cause, Holdback, Slots};
use crate::bounds::CELLS;
use crate::table::HashedKey;
use crate::{Instant, Lease, Millis, Token};

#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub cause: Cause,
    pub remaining: Millis,
    /// Of the names that this node serves, rounded up.
    pub percent: usize,
}

pub struct Recovery {
    /// For each id, at most one holdback and one lift. The lift stays, to cancel late copies.
    holdbacks: Vec<Holdback>,
    /// What this node serves. `None` is every name.
    served: Option<Slots>,
    slot_of: fn(&[u8]) -> u16,
    /// On a replica that restarted from stale data: the newest grant that it can have had, and for
    /// each cell whether its data is stale.
    doubted: Option<(Token, Box<[bool]>)>,
}

impl Recovery {
    pub(crate) fn new(slot_of: fn(&[u8]) -> u16) -> Self {
        Self {
            holdbacks: Vec::new(),
            served: None,
            slot_of,
            doubted: None,
        }
    }

    #[inline]
    pub fn holdbacks(&self) -> &[Holdback] {
        &self.holdbacks
    }

    /// When the name opens, if it is held back now.
    #[inline]
    pub(crate) fn closed_until(&self, now: Instant, hashed: &HashedKey<'_>) -> Option<Instant> {
        if self.holdbacks.is_empty() {
            return None;
        }
        let slot = (self.slot_of)(hashed.key.name);
        (self.holdbacks.iter())
            .filter(|holdback| holdback.scope.as_ref().is_none_or(|s| s.contains(slot)))
            .filter_map(|holdback| holdback.until.get(hashed.cell()).copied())
            .max()
            .filter(|until| now < *until)
    }

    pub(crate) fn doubt(&mut self, newest: Token, cells: Box<[bool]>) {
        self.doubted = Some((newest, cells));
    }

    pub(crate) fn trust(&mut self) {
        self.doubted = None;
    }

    /// Whether the lease may have ended long ago.
    #[inline]
    pub(crate) fn doubts(&self, cell: usize, lease: &Lease) -> bool {
        lease.is_doubted()
            || (self.doubted.as_ref())
                .is_some_and(|(newest, cells)| lease.token <= *newest && cells[cell])
    }

    /// Those that close something which this node serves.
    fn here(&self) -> impl Iterator<Item = &Holdback> + Clone {
        (self.holdbacks.iter()).filter(|holdback| !holdback.is_lift() && self.touches(holdback))
    }

    fn touches(&self, holdback: &Holdback) -> bool {
        let scopes = holdback.scope.as_ref().zip(self.served.as_ref());
        scopes.is_none_or(|(scope, served)| scope.overlaps(served))
    }

    /// What other nodes must know, in case slots move to them.
    pub fn to_pass_on(&self) -> impl Iterator<Item = &Holdback> {
        self.holdbacks
            .iter()
            .filter(|holdback| match holdback.cause {
                Cause::HalfMove => false,
                // Its maker may not be serving the slots yet.
                Cause::LostImport => true,
                _ => self.touches(holdback),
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
    pub(crate) fn serve(&mut self, served: Option<Slots>) -> bool {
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
                *scope = scope.iter().filter(|&slot| served.contains(slot)).collect();
            }
        }
        self.served = served;
        true
    }

    /// Takes in a holdback or a lift, and says whether it was news.
    pub(crate) fn learn(&mut self, now: Instant, news: Holdback) -> bool {
        let (id, is_lift) = (news.id, news.is_lift());
        if news.ends <= now {
            return false;
        }
        match self.position(id, is_lift) {
            None => self.holdbacks.push(news),
            Some(known) if is_lift => {
                let grew = match (&mut self.holdbacks[known].scope, &news.scope) {
                    (Some(scope), Some(more)) => scope.add(more),
                    (scope, _) => scope.take().is_some(),
                };
                if !grew {
                    return false;
                }
            }
            Some(_) => return false,
        }
        self.apply_lift(id);
        self.position(id, is_lift).is_some()
    }

    fn position(&self, id: u64, is_lift: bool) -> Option<usize> {
        (self.holdbacks.iter()).position(|known| known.id == id && known.is_lift() == is_lift)
    }

    fn apply_lift(&mut self, id: u64) {
        let Some((holdback, lift)) = self.position(id, false).zip(self.position(id, true)) else {
            return;
        };
        let lifted = self.holdbacks[lift].scope.clone();
        if let (Some(scope), Some(lifted)) = (&mut self.holdbacks[holdback].scope, &lifted) {
            scope.subtract(lifted);
            if !scope.is_empty() {
                return;
            }
        }
        self.holdbacks.remove(holdback);
    }

    pub(crate) fn lift(&mut self, now: Instant, within: Option<&Slots>) {
        let lifts: Vec<_> = self.here().map(|holdback| holdback.lift(within)).collect();
        for lift in lifts {
            self.learn(now, lift);
        }
    }

    pub(crate) fn is_within(&self, hashed: &HashedKey<'_>, slots: Option<&Slots>) -> bool {
        slots.is_none_or(|some| some.contains((self.slot_of)(hashed.key.name)))
    }

    pub(crate) fn after_panic(&self, id: u64, until: Vec<Instant>) -> Holdback {
        let mut holdback = Holdback::new(id, Cause::Panic, until);
        holdback.scope = self.served.clone();
        holdback
    }

    pub(crate) fn forget(&mut self, id: u64) {
        self.holdbacks.retain(|holdback| holdback.id != id);
    }

    pub(crate) fn clear(&mut self) {
        self.holdbacks.clear();
        self.trust();
    }

    pub(crate) fn prune(&mut self, now: Instant) {
        self.holdbacks.retain(|holdback| now < holdback.ends);
    }

    pub fn serves(&self, slot: u16) -> bool {
        self.served
            .as_ref()
            .is_none_or(|served| served.contains(slot))
    }

    pub fn knows(&self, holdback: &Holdback) -> bool {
        self.position(holdback.id, holdback.is_lift()).is_some()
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
