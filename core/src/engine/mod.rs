//! The lock's state machine.
//!
//! One name, a set, a shared lock and a semaphore are all a request for room on some names. Every
//! command first ends the leases on its names that have run out, so no answer depends on a timer.
//!
//! Callers pass names of one database, sorted and without duplicates, within
//! the bounds of [`crate::bounds`].

mod acquire;
mod copies;
mod deadlock;
mod hand_off;
mod inspect;
mod invariants;
mod leases;
mod listing;
mod maintenance;
mod restart;
mod revocation;

use smallvec::SmallVec;

pub use self::acquire::{Acquired, Patience, Request};
pub use self::revocation::{Next, Revocation};
use crate::bounds::STEP_WORK;
use crate::endings::Endings;
use crate::holders::Load;
use crate::holdings::Holdings;
use crate::insight::{Event, Insight};
use crate::node::SyncReplicas;
use crate::policy::{Facts, Objection, Policy};
use crate::recovery::{Ledger, Recovery};
use crate::table::{HashedKey, Lock, Table};
use crate::tokens::Tokens;
use crate::waiting::{Queue, Waiting};
use crate::{Db, Hold, Instant, Key, Lease, Limit, Millis, Owner, Refusal, Token};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub default_ttl: Millis,
    pub max_ttl: Millis,
    /// A set counts once for each of its names.
    pub max_waiters: usize,
    pub sync_replicas: SyncReplicas,
    pub sync_timeout: Millis,
    pub recovery: bool,
}

impl Settings {
    pub const DEFAULT: Self = Self {
        default_ttl: Millis(30_000),
        max_ttl: Millis(86_400_000),
        max_waiters: 100_000,
        sync_replicas: SyncReplicas::Auto,
        sync_timeout: Millis(1_000),
        recovery: true,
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
    /// On a replica that has restarted, the newest grant that it may doubt.
    newest_loaded: Token,
    /// What is left of this step's [`STEP_WORK`].
    work_left: usize,
}

impl<P: Policy> Engine<P> {
    pub fn new(policy: P, ledger: Ledger) -> Self {
        Self {
            settings: Settings::DEFAULT,
            policy,
            insight: Insight::default(),
            table: Table::new(ledger),
            waiting: Waiting::default(),
            tokens: Tokens::default(),
            endings: Endings::default(),
            holdings: Holdings::default(),
            recovery: Recovery::default(),
            newest_loaded: Token::default(),
            work_left: 0,
        }
    }

    /// What a command calls a name, once it is hashed.
    #[inline(always)]
    pub fn hash_key<'a>(&self, key: Key<'a>) -> HashedKey<'a> {
        self.table.hash_key(key)
    }

    pub fn hash_keys<'a>(
        &self,
        db: Db,
        names: &'a [impl AsRef<[u8]>],
    ) -> SmallVec<[HashedKey<'a>; 1]> {
        let keys = names.iter().map(AsRef::as_ref).map(|name| Key { db, name });
        keys.map(|key| self.hash_key(key)).collect()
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
    fn live_lease(&self, now: Instant, hashed: &HashedKey<'_>, owner: Owner<'_>) -> Option<Lease> {
        let lease = self.table.get(hashed)?.of(owner)?.lease;
        lease.is_live(now).then_some(lease)
    }

    /// A lease under recovery still keeps others out, but its owner must treat it as lost.
    #[inline]
    fn is_trusted(&self, now: Instant, hashed: &HashedKey<'_>, lease: &Lease) -> bool {
        lease.is_live(now)
            && !lease.is_doubted()
            && self.recovery.closed_until(now, hashed).is_none()
    }

    #[inline]
    fn trusted_lease_of(
        &self,
        now: Instant,
        hashed: &HashedKey<'_>,
        owner: Owner<'_>,
    ) -> Option<Lease> {
        self.live_lease(now, hashed, owner)
            .filter(|lease| self.is_trusted(now, hashed, lease))
    }

    /// Whether one more holder fits, the queue aside.
    #[inline]
    fn has_room(&self, now: Instant, hashed: &HashedKey<'_>, limit: Limit) -> bool {
        let held = self.table.get(hashed).map_or(Load::NONE, Lock::load);
        let reserved = (self.waiting.queue(hashed.key)).map_or(Load::NONE, |q| q.reserved.load());
        held.and(reserved).admits(limit) && self.recovery.closed_until(now, hashed).is_none()
    }

    /// Adds a hold that shares neither owner nor token with another on the name.
    #[inline(always)]
    fn insert_hold(&mut self, hashed: &HashedKey<'_>, hold: Hold<'_>) {
        self.table.insert(hashed, hold);
        if self.policy.watches_nesting() {
            self.holdings.add(hold.owner, hashed.key);
        }
    }

    #[inline(always)]
    fn remove_hold(&mut self, hashed: &HashedKey<'_>, hold: Hold<'_>) {
        if !self.holdings.is_empty() {
            self.holdings.remove(hold.owner, hashed.key);
        }
        self.table.remove(hashed, &hold.lease);
    }

    fn replace_lease(&mut self, hashed: &HashedKey<'_>, old: Hold<'_>, lease: Lease) {
        self.table.ledger.toggle_placeholder(hashed);
        self.table.remove(hashed, &old.lease);
        self.table.insert(hashed, Hold { lease, ..old });
        self.table.ledger.toggle_placeholder(hashed);
    }

    /// What is true of a name whichever hook asks.
    #[inline(always)]
    fn facts<'a>(&self, now: Instant, hashed: &HashedKey<'a>, owner: Owner<'a>) -> Facts<'a> {
        Facts {
            now,
            name: hashed.key.name,
            owner,
            limit: Limit::EXCLUSIVE,
            requested_ttl: None,
            default_ttl: self.settings.default_ttl.min(self.settings.max_ttl),
            max_ttl: self.settings.max_ttl,
            priority: 0,
            wait: Millis::ZERO,
            will_wait: false,
            holders: self.table.get(hashed).map_or(0, |lock| lock.load().count) as u32,
            waiters: self.waiting.queue(hashed.key).map_or(0, Queue::len) as u32,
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
