//! Carrying tokens and recovery across restarts, promotions and nodes.

use super::{Engine, HoldBuf};
use crate::bounds::CELLS;
use crate::policy::Policy;
use crate::recovery::{Evidence, Holdback, Ledger, Recovery, Slots};
use crate::{Instant, KeyBuf, Role, Token};

impl<P: Policy> Engine<P> {
    pub fn ledger(&mut self) -> &mut Ledger {
        &mut self.table.ledger
    }

    pub fn recovery(&self) -> &Recovery {
        &self.recovery
    }

    /// No token so far is above this.
    pub fn token_reading(&self, now: Instant) -> Token {
        self.tokens.reading(now)
    }

    /// Stays above a token that a primary or a file reports.
    pub fn observe_token(&mut self, now: Instant, token: Token) {
        self.tokens.observe(now, token);
        self.table.ledger.note_token(token);
    }

    /// Runs level with another node of the cluster.
    pub fn keep_pace(&mut self, now: Instant, reading: Token) {
        self.tokens.keep_pace(now, reading);
    }

    /// This node has been promoted.
    pub fn take_over(&mut self, now: Instant) {
        self.tokens.take_over(now);
        self.table.ledger.note_token(self.tokens.reading(now));
    }

    /// Starts above the last run's tokens.
    pub fn resume_tokens(&mut self, now: Instant, evidence: &Evidence) {
        self.observe_token(now, evidence.token_floor);
    }

    /// Holds back whatever the loaded data cannot account for. `id` is unique to this start.
    ///
    /// Gives the locks that it has changed, which replicas must be sent. One that resumes from the
    /// same stale point would otherwise trust a released grant again once it is promoted.
    pub fn recover(
        &mut self,
        now: Instant,
        evidence: &Evidence,
        id: u64,
        (role, scope): (Role, Option<Slots>),
    ) -> Vec<KeyBuf> {
        let mut holdback = evidence.compare(&self.table.ledger, id);
        holdback.scope = scope;
        // Stale data may bring back a lease that was released long ago. A token that the last run
        // never reached is from another server's data, of which the ledger knows nothing.
        let ends: Vec<_> = (0..CELLS)
            .map(|cell| evidence.stale_leases_end(&self.table.ledger, cell))
            .collect();
        let changed = match role {
            _ if ends.iter().all(Option::is_none) => Vec::new(),
            Role::Primary => self.doubt_leases(evidence.token_floor, &ends),
            // Its primary still has the sound ones among these, and will never send them again. So
            // they stay as they are, and are doubted only until it has caught up. Cut short, one
            // would be missing when this node is promoted, and its name would get a second holder.
            Role::Replica => {
                let cells = ends.iter().map(Option::is_some).collect();
                self.recovery.doubt(evidence.token_floor, cells);
                Vec::new()
            }
        };
        self.learn_holdback(now, holdback);
        changed
    }

    /// Says whether it was news.
    pub fn learn_holdback(&mut self, now: Instant, holdback: Holdback) -> bool {
        let is_news = self.recovery.learn(now, holdback);
        if is_news {
            self.recovery_changed();
        }
        is_news
    }

    /// A replica that has taken a full copy answers for its primary's past, not its own.
    pub fn forget_holdbacks(&mut self) {
        self.recovery.clear();
        self.recovery_changed();
    }

    /// A replica that has caught up has every lease that its primary has. So the holdback from its
    /// own restart goes, unless it is among the primary's, which then copied the loss.
    pub fn catch_up(&mut self, now: Instant, own_id: u64, primarys: Vec<Holdback>) {
        self.recovery.forget(own_id);
        self.recovery.trust();
        for holdback in primarys {
            self.recovery.learn(now, holdback);
        }
        self.recovery_changed();
    }

    /// Tells recovery which parts of a cluster are this node's.
    pub fn serve_slots(&mut self, served: Option<Slots>) {
        if self.recovery.serve(served) {
            self.recovery_changed();
        }
    }

    /// Only once the grants of those names are revoked.
    pub(super) fn lift_recovery(&mut self, now: Instant, vouched_for: Option<&Slots>) {
        if self.recovery.status(now).is_some() {
            self.recovery.lift(now, vouched_for);
            self.recovery_changed();
        }
    }

    /// A step was cut short, so the table may lack a lease. Whoever starts from what this node saves
    /// must wait out any that it can have had. `id` is the same each time.
    pub fn distrust_table(&mut self, now: Instant, id: u64) {
        let until = self.table.ledger.leases_end(now);
        self.recovery.forget(id);
        self.learn_holdback(now, self.recovery.after_panic(id, until));
    }

    fn recovery_changed(&mut self) {
        for (cell, until) in self.recovery.cells().into_iter().enumerate() {
            self.table.ledger.hold_back(cell, until);
        }
        self.waiting.wake_all();
    }

    /// Doubts the grants up to `newest` in each cell that has an end, and brings their deadlines
    /// forward to it, for the sweep to act on.
    fn doubt_leases(&mut self, newest: Token, ends: &[Option<Instant>]) -> Vec<KeyBuf> {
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
