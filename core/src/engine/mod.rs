//! The lock's state machine.
//!
//! One name, a set, a shared lock and a semaphore are all a request for room on some names. Every
//! command first ends the leases on its names that have run out, so no answer depends on a timer.
//!
//! Callers pass names of one database, sorted and without duplicates, within
//! the bounds of [`crate::bounds`].

mod acquire;
mod deadlock;
mod hand_off;
mod inspect;
mod invariants;
mod listing;
mod restart;
mod revocation;
mod tenure;
mod upkeep;

use smallvec::SmallVec;

pub use self::acquire::{Acquired, Patience, Request};
pub use self::revocation::{Next, Revocation};
use crate::bounds::STEP_WORK;
use crate::crowd::Load;
use crate::endings::Endings;
use crate::holdings::Holdings;
use crate::insight::{Event, Insight};
use crate::policy::{Facts, Objection, Policy};
use crate::recovery::{Ledger, Recovery};
use crate::table::{Lock, Spot, Table};
use crate::tokens::Tokens;
use crate::waiting::{Queue, Waiting};
use crate::{Db, Hold, Instant, Key, Lease, Limit, Millis, Owner, Refusal};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub default_ttl: Millis,
    pub max_ttl: Millis,
    /// A set counts once for each of its names.
    pub max_waiters: usize,
}

impl Settings {
    pub const DEFAULT: Self = Self {
        default_ttl: Millis(30_000),
        max_ttl: Millis(86_400_000),
        max_waiters: 100_000,
    };

    #[inline]
    fn check_ttl(&self, ttl: Option<Millis>) -> Result<(), Refusal> {
        match ttl {
            Some(ttl) if self.max_ttl < ttl => Err(Refusal::TtlTooLong(self.max_ttl)),
            _ => Ok(()),
        }
    }
}

pub struct Engine<P> {
    pub settings: Settings,
    pub policy: P,
    pub insight: Insight,
    table: Table,
    waiting: Waiting,
    tokens: Tokens,
    endings: Endings,
    holdings: Holdings,
    recovery: Recovery,
    /// What is left of this step's [`STEP_WORK`].
    work_left: usize,
}

impl<P: Policy> Engine<P> {
    /// `partition_of` says which part of a cluster a name is in.
    pub fn new(policy: P, ledger: Ledger, partition_of: fn(&[u8]) -> u16) -> Self {
        Self {
            settings: Settings::DEFAULT,
            policy,
            insight: Insight::default(),
            table: Table::new(ledger),
            waiting: Waiting::default(),
            tokens: Tokens::default(),
            endings: Endings::default(),
            holdings: Holdings::default(),
            recovery: Recovery::new(partition_of),
            work_left: 0,
        }
    }

    /// What a command calls a name, once it is hashed.
    #[inline(always)]
    pub fn spot<'a>(&self, key: Key<'a>) -> Spot<'a> {
        self.table.spot(key)
    }

    pub fn spots<'a>(&self, db: Db, names: &'a [impl AsRef<[u8]>]) -> SmallVec<[Spot<'a>; 1]> {
        let keys = names.iter().map(AsRef::as_ref).map(|name| Key { db, name });
        keys.map(|key| self.spot(key)).collect()
    }

    /// Starts a step: one command, or one piece of background work, on this many names.
    #[inline(always)]
    fn begin_step(&mut self, names: usize) {
        self.work_left = STEP_WORK.saturating_sub(names);
        self.policy.begin(names);
    }

    fn spend(&mut self, work: usize) {
        self.work_left = self.work_left.saturating_sub(work);
    }

    #[inline(always)]
    fn live_lease(&self, now: Instant, spot: &Spot<'_>, owner: Owner<'_>) -> Option<Lease> {
        let lease = self.table.get(spot)?.of(owner)?.lease;
        lease.is_live(now).then_some(lease)
    }

    /// A lease under recovery still keeps others out, but its owner must treat it as lost.
    #[inline]
    fn is_trusted(&self, now: Instant, spot: &Spot<'_>, lease: &Lease) -> bool {
        lease.is_live(now)
            && !self.recovery.doubts(spot.cell(), lease)
            && self.recovery.closed_until(now, spot).is_none()
    }

    #[inline]
    fn trusted_lease_of(&self, now: Instant, spot: &Spot<'_>, owner: Owner<'_>) -> Option<Lease> {
        self.live_lease(now, spot, owner)
            .filter(|lease| self.is_trusted(now, spot, lease))
    }

    /// Whether one more holder fits, the queue aside.
    #[inline]
    fn has_room(&self, now: Instant, spot: &Spot<'_>, limit: Limit) -> bool {
        let held = self.table.get(spot).map_or(Load::NONE, Lock::load);
        let reserved = (self.waiting.queue(spot.key)).map_or(Load::NONE, |q| q.reserved.load());
        held.and(reserved).admits(limit) && self.recovery.closed_until(now, spot).is_none()
    }

    /// Adds a hold that shares neither owner nor token with another on the name.
    #[inline(always)]
    fn insert_hold(&mut self, spot: &Spot<'_>, hold: Hold<'_>) {
        self.table.insert(spot, hold);
        if self.policy.watches_nesting() {
            self.holdings.add(hold.owner, spot.key);
        }
    }

    /// Says whether that was the name's last hold.
    #[inline(always)]
    fn remove_hold(&mut self, spot: &Spot<'_>, hold: Hold<'_>) -> bool {
        if !self.holdings.is_empty() {
            self.holdings.remove(hold.owner, spot.key);
        }
        self.table.remove(spot, &hold.lease)
    }

    fn replace_lease(&mut self, spot: &Spot<'_>, old: Hold<'_>, lease: Lease) {
        self.table.ledger.toggle_placeholder(spot);
        self.table.remove(spot, &old.lease);
        self.table.insert(spot, Hold { lease, ..old });
        self.table.ledger.toggle_placeholder(spot);
    }

    /// What is true of a name whichever hook asks.
    #[inline(always)]
    fn facts<'a>(&self, now: Instant, spot: &Spot<'a>, owner: Owner<'a>) -> Facts<'a> {
        Facts {
            now,
            name: spot.key.name,
            owner,
            limit: Limit::EXCLUSIVE,
            requested_ttl: None,
            default_ttl: self.settings.default_ttl.min(self.settings.max_ttl),
            max_ttl: self.settings.max_ttl,
            priority: 0,
            wait: Millis::ZERO,
            will_wait: false,
            holders: self.table.get(spot).map_or(0, |lock| lock.load().count) as u32,
            waiters: self.waiting.queue(spot.key).map_or(0, Queue::len) as u32,
            held: Millis::ZERO,
        }
    }

    #[cold]
    fn note_objection(&mut self, db: Db, facts: &Facts<'_>, objection: Objection) -> Refusal {
        let (event, reason) = match &objection {
            Objection::Denied(reason) | Objection::QueueFull(reason) => (Event::Denied, reason),
            Objection::Fault(reason) => (Event::Fault, reason),
        };
        let name = facts.name;
        (self.insight).note(
            facts.now,
            event,
            Key { db, name },
            facts.owner,
            reason.clone(),
        );
        objection.into()
    }
}

/// A hold copied out of the table, so that the table can change.
struct HoldBuf {
    owner: SmallVec<[u8; 64]>,
    lease: Lease,
}

impl HoldBuf {
    fn as_hold(&self) -> Hold<'_> {
        Hold {
            owner: Owner(&self.owner),
            lease: self.lease,
        }
    }
}

impl From<Hold<'_>> for HoldBuf {
    fn from(hold: Hold<'_>) -> Self {
        Self {
            owner: SmallVec::from_slice(hold.owner.0),
            lease: hold.lease,
        }
    }
}
