//! Carrying tokens and recovery across restarts and promotions.

use super::{Engine, HoldBuf};
use crate::bounds::CELLS;
use crate::policy::Policy;
use crate::recovery::{Cause, Evidence, Holdback, Ledger, Status};
use crate::slots::{Slots, Title};
use crate::{Instant, KeyBuf, Millis, Role, Token};

impl<P: Policy> Engine<P> {
    pub fn ledger(&mut self) -> &mut Ledger {
        &mut self.table.ledger
    }

    pub fn has_holdbacks(&self) -> bool {
        !self.recovery.holdbacks().is_empty()
    }

    /// What is held back in the slots that this shard has.
    pub fn recovery_status(&self, now: Instant) -> Option<Status> {
        if !self.has_holdbacks() {
            return None;
        }
        let has = |slot: &u16| self.table.ledger.title(*slot).keeps_locks();
        (self.recovery).status(now, &Slots::all().iter().filter(has).collect())
    }

    /// No token so far is above this.
    pub fn token_reading(&self, now: Instant) -> Token {
        self.tokens.reading(now)
    }

    /// Stays above a token that another node or a file reports.
    pub(crate) fn observe_token(&mut self, now: Instant, token: Token) {
        self.tokens.observe(now, token);
        self.table.ledger.note_leap(now, token);
    }

    /// Rises above the tokens of a node that may have issued some unheard.
    pub(crate) fn take_over(&mut self, now: Instant) {
        self.tokens.take_over(now);
        self.table.ledger.note_leap(now, self.tokens.reading(now));
    }

    /// For a replica that is promoted before it has caught up. Gives the locks that it has changed.
    pub(crate) fn keep_doubts(&mut self) -> Vec<KeyBuf> {
        let mut ends = vec![None; CELLS];
        for cell in self.table.ledger.doubt(Vec::new()) {
            ends[cell] = Some(Instant::NEVER);
        }
        self.doubt_leases(self.newest_loaded, &ends)
    }

    /// Starts above the last run's tokens, with its titles, and holds back whatever the loaded data
    /// cannot account for.
    ///
    /// Gives the locks that it has changed, which replicas must be sent. One that resumes from the
    /// same stale point would otherwise trust a released grant again once it is promoted.
    pub fn resume(&mut self, now: Instant, evidence: &Evidence, role: Role) -> Vec<KeyBuf> {
        // A token that the last run never reached is from another server's data, of which the
        // ledger knows nothing.
        let newest = evidence.token_floor.min(self.tokens.last());
        self.observe_token(now, evidence.token_floor);
        self.take_titles(&evidence.titles, |_, stored| stored);
        if now < evidence.orphans_end {
            self.table.ledger.note_orphans(evidence.orphans_end);
        }
        if !self.settings.recovery {
            return Vec::new();
        }
        let holdbacks = evidence.compare(&self.table.ledger, now.0);
        // Stale data may bring back a lease that was released long ago.
        let ends: Vec<_> = (0..CELLS)
            .map(|cell| evidence.stale_leases_end(&self.table.ledger, cell))
            .collect();
        let changed = match role {
            Role::Primary => self.doubt_leases(newest, &ends),
            // Its primary still has the sound ones among these, and will never send them again. So
            // they stay as they are, and are doubted only until it has caught up. Cut short, one
            // would be missing when this node is promoted, and its name would get a second holder.
            Role::Replica => {
                let stale = (0..CELLS).filter(|&cell| ends[cell].is_some());
                self.table.ledger.doubt(stale.collect());
                self.newest_loaded = newest;
                Vec::new()
            }
        };
        self.change_holdbacks(now, &Slots::default(), holdbacks);
        changed
    }

    pub(crate) fn trust_loaded_leases(&mut self) {
        self.table.ledger.doubt(Vec::new());
    }

    /// Forgets its own holdbacks, doubts and titles.
    pub(crate) fn forget_past(&mut self) {
        self.table.ledger.doubt(Vec::new());
        self.change_holdbacks(Instant(0), &Slots::all(), Vec::new());
        for slot in Slots::all().iter() {
            self.table.ledger.set_title(slot, Title::UNSEEN);
        }
    }

    /// A step was cut short, so the table may lack a lease.
    pub(crate) fn distrust_table(&mut self, now: Instant) {
        let (id, until) = (now.0, self.table.ledger.leases_end(now));
        (self.recovery).add(
            now,
            Holdback::of_cells(id, Cause::Panic, Slots::all(), until),
        );
        self.recovery.store_in(&mut self.table.ledger);
    }

    pub(crate) fn waits_out_panic(&self, now: Instant) -> bool {
        self.recovery.has_cause(now, Cause::Panic)
    }

    /// Ends every holdback within `lifted`, and then adds some.
    pub(super) fn change_holdbacks(&mut self, now: Instant, lifted: &Slots, added: Vec<Holdback>) {
        if self.recovery.holdbacks().is_empty() && added.is_empty() {
            return;
        }
        self.recovery.lift(lifted);
        (added.into_iter()).for_each(|holdback| self.recovery.add(now, holdback));
        self.recovery.store_in(&mut self.table.ledger);
        self.waiting.wake_all();
    }

    pub(crate) fn longest_recent_lease(&self) -> Millis {
        self.table.ledger.longest()
    }

    /// Until every lease and holdback that this node knows of is over.
    pub(crate) fn time_to_last_end(&self, now: Instant) -> Millis {
        (self.table.ledger.last_end().max(self.recovery.ends())).left_at(now)
    }

    /// Doubts the grants up to `newest` in each cell that has an end, and brings their deadlines
    /// forward to it, for the sweep to act on.
    fn doubt_leases(&mut self, newest: Token, ends: &[Option<Instant>]) -> Vec<KeyBuf> {
        if ends.iter().all(Option::is_none) {
            return Vec::new();
        }
        let mut doubts = Vec::new();
        for (key, lock) in self.table.iter() {
            if let Some(end) = ends[self.table.hash_key(key).cell()] {
                let holds = lock.holds().filter(|hold| hold.lease.token <= newest);
                doubts.extend(holds.map(|hold| (KeyBuf::from(key), HoldBuf::from(hold), end)));
            }
        }
        let mut changed = Vec::new();
        for (key, hold, end) in doubts {
            let lease = hold.lease.doubted(end.min(hold.lease.deadline));
            self.replace_lease(&self.table.hash_key(key.as_key()), hold.as_hold(), lease);
            changed.push(key);
        }
        changed.dedup();
        changed
    }
}
