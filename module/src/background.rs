//! All work outside commands. Callbacks only leave notes; this runs from one timer, asks the gate
//! before it writes, and begins no further step after half a millisecond.

use fencepost_core::insight::Event;
use fencepost_core::policy::Ending;
use fencepost_core::{Db, Instant, Key, KeyBuf, Millis, Owner, Refusal};

use crate::callers::ANSWERS_PER_TURN;
use crate::effects::Effects;
use crate::ffi::{self, Ctx, Timer};
use crate::gate::{Gate, Gatekeeper, may_replicate};
use crate::keys::Missing;
use crate::node::Node;

const SLICE_US: u64 = 500;
/// How often to look whether a sync has ended.
const SYNC_POLL: Millis = Millis(1);
/// How soon to look again at work that could not be done.
pub const RETRY: Millis = Millis(5);

#[derive(Default)]
pub struct Background {
    /// When there is work besides the engine's and the confirmations' deadlines.
    due: Option<Instant>,
    timer: Option<(Timer, Instant)>,
    /// The event loop has run its before-sleep hook, and will not again until something wakes it.
    pub is_asleep: bool,
    /// Names that a sweep found to have a lease to end.
    overdue: Vec<KeyBuf>,
    /// Where the search for locks that have moved away goes on.
    next_part: usize,
    /// Set by cron, and for as long as the sweep ends leases.
    wants_routine: bool,
    /// Tasks take turns to go first, so that a long one starves none.
    rounds: usize,
}

impl Background {
    pub fn do_soon(&mut self) {
        self.due = Some(Instant(0));
    }

    /// Gives the routine tasks a slice too.
    pub fn do_all_soon(&mut self) {
        self.wants_routine = true;
        self.do_soon();
    }

    pub fn do_by(&mut self, at: Instant) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    /// A step of the wall clock can delay a timer by as much, so cron starts it afresh.
    pub fn stop_timer(&mut self, ctx: Ctx<'_>) {
        if let Some((timer, _)) = self.timer.take() {
            ctx.stop_timer(timer);
        }
    }

    pub fn timer_fired(&mut self) {
        self.timer = None;
    }
}

/// One run of the background tasks.
pub struct Round<'a> {
    pub ctx: Ctx<'a>,
    gate: Gatekeeper,
    ends: Instant,
    last_answer: usize,
    /// Whether the sweep has leases that it can end, and so deserves more than cron's share of time.
    is_productive: bool,
}

impl Round<'_> {
    /// Selects the key's database too.
    pub fn gate(&mut self, key: Key<'_>) -> Gate {
        self.ctx.select(key.db);
        self.gate.ask(self.ctx, key.name)
    }

    fn missing(&self, gate: Gate) -> Missing {
        match gate != Gate::Elsewhere && self.ctx.flags().is_primary() {
            true => Missing::Deleted,
            false => Missing::Forgotten,
        }
    }
}

/// Does one small piece of a task, and says whether there may be more.
type Task = fn(&mut Node, &mut Round<'_>, Instant) -> bool;

impl Node {
    /// Sees to it that the event loop wakes for whatever is next due.
    #[inline]
    pub fn arm(&mut self, ctx: Ctx<'_>) {
        if self.has_started && self.recovery_file.is_sync_due(self.engine.ledger()) {
            self.background.do_soon();
        }
        let waiters_due = match self.has_stopped() {
            true => Instant::NEVER,
            false => self.engine.next_due(),
        };
        let due = waiters_due
            .min(self.outputs.callers.confirmations.next_due())
            .min(self.background.due.unwrap_or(Instant::NEVER));
        if due
            < self
                .background
                .timer
                .as_ref()
                .map_or(Instant::NEVER, |(_, at)| *at)
        {
            self.background.stop_timer(ctx);
            // The event loop rounds up too, so round down and, if that is early, go round again.
            let after_us = due.micros_since(self.now());
            let after_ms = (after_us / 1000).max((after_us > 0).into());
            self.background.timer = Some((ctx.start_timer(after_ms), due));
            // Redis 7.0 has already chosen how long to sleep.
            ctx.wake_loop();
        }
    }

    /// For commands and callbacks that may run after the before-sleep hook.
    #[inline]
    pub fn arm_if_asleep(&mut self, ctx: Ctx<'_>) {
        if self.background.is_asleep {
            self.arm(ctx);
            if self.outputs.callers.confirmations.has_unasked() {
                ctx.wake_loop();
            }
        }
    }

    pub fn run_background(&mut self, ctx: Ctx<'_>) {
        let now = self.now();
        self.background.due = None;
        self.background.rounds = self.background.rounds.wrapping_add(1);
        self.tend_confirmations(ctx, now);
        self.tend_policies(ctx);
        self.announce(ctx);
        self.tend_cluster(ctx);

        let round = &mut Round {
            ctx,
            gate: Gatekeeper::default(),
            ends: Instant(now.0 + SLICE_US),
            last_answer: self.outputs.callers.answered + ANSWERS_PER_TURN,
            is_productive: false,
        };
        let urgent: &[Task] = match self.has_stopped() {
            true => &[Self::clear_suspect, Self::restore_evicted],
            false => &[
                Self::clear_suspect,
                Self::withdraw,
                Self::time_out_waiter,
                Self::serve_woken,
                Self::advance_revocation,
                Self::restore_evicted,
            ],
        };
        // Now and then the routine ones go first, or a steady queue would keep leases from ending.
        let is_routines_turn =
            self.background.wants_routine && self.background.rounds.is_multiple_of(7);
        let is_behind = is_routines_turn || !self.take_turns(round, urgent);
        if is_behind {
            self.background.do_soon();
        }
        if (is_routines_turn || !is_behind) && std::mem::take(&mut self.background.wants_routine) {
            self.do_routine(round);
        }
        // At once, since a renamed key must be swept before its name is locked again.
        self.take_turns(round, &[|node, round, _| node.scan_for_strays(round.ctx)]);
    }

    /// These never run out of places to look, so they get a slice at each cron, and more only
    /// while the sweep ends leases.
    fn do_routine(&mut self, round: &mut Round<'_>) {
        if !self.take_turns(round, &[Self::sweep]) && round.is_productive {
            self.background.do_all_soon();
        }
        // Each takes a step even if the slice is over.
        self.take_turns(round, &[Self::check_slot]);
        self.take_turns(round, &[Self::forget_moved]);
    }

    /// Says whether all of them are done.
    fn take_turns(&mut self, round: &mut Round<'_>, tasks: &[Task]) -> bool {
        let mut now = self.now();
        let (later, first) = tasks.split_at(self.background.rounds % tasks.len());
        for task in first.iter().chain(later) {
            while task(self, round, now) {
                now = self.now();
                if round.ends <= now || round.last_answer <= self.outputs.callers.answered {
                    return false;
                }
            }
        }
        true
    }

    fn tend_confirmations(&mut self, ctx: Ctx<'_>, now: Instant) {
        let (file, ledger) = (&mut self.recovery_file, self.engine.ledger());
        if self.has_started {
            file.tend(ctx.locked(), now, ledger);
        }
        let confirmations = &mut self.outputs.callers.confirmations;
        if confirmations.after_sync(&ledger.disk, now) {
            return self.background.do_soon();
        }
        confirmations.time_out(now, file.problem());
        if file.syncing_since().is_some() {
            self.background.do_by(now + SYNC_POLL);
        }
    }

    fn clear_suspect(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some(suspect) = self.outputs.keys.suspects.pop_front() else {
            self.outputs.keys.suspects.shrink_to(64);
            return false;
        };
        let key = suspect.as_key();
        let gate = round.gate(key);
        let exists = self.reconcile_name(round.ctx, now, key, round.missing(gate));
        if exists == Ok(true) && gate == Gate::Open && !self.engine.has_lock(key) {
            self.rewrite(round.ctx, key);
        }
        true
    }

    fn withdraw(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some(untold) = self.outputs.callers.confirmations.pop_withdrawal() else {
            return false;
        };
        let keys = || {
            untold.names.iter().map(|name| Key {
                db: untold.db,
                name,
            })
        };
        if keys().any(|key| round.gate(key) == Gate::Shut) {
            self.outputs.callers.confirmations.withdraw_soon(untold);
            self.background.do_by(now + RETRY);
            return false;
        }
        let mut hashed_keys = Vec::new();
        for key in keys() {
            if round.gate(key) == Gate::Open
                && (self.reconcile_name(round.ctx, now, key, Missing::Deleted)).is_ok()
            {
                hashed_keys.push(self.engine.hash_key(key));
            }
        }
        let effects = &mut Effects::in_background(round.ctx, &mut self.outputs, now);
        (self.engine).revoke(
            now,
            &hashed_keys,
            (untold.token, Ending::Withdrawn),
            effects,
        );
        if let Some(key) = keys().next() {
            let detail = format!("token {} was withdrawn", untold.token.0);
            self.engine
                .insight
                .note(now, Event::Unconfirmed, key, Owner(&untold.owner), detail);
        }
        true
    }

    fn time_out_waiter(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        self.engine.time_out_one(
            now,
            &mut Effects::in_background(round.ctx, &mut self.outputs, now),
        )
    }

    fn serve_woken(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let woken = self.engine.pop_woken(now);
        woken
            .inspect(|key| _ = self.serve_name(round, now, key.as_key()))
            .is_some()
    }

    /// Ends the name's lapsed leases and serves its queue, or does what the gate leaves.
    fn serve_name(&mut self, round: &mut Round<'_>, now: Instant, key: Key<'_>) -> Gate {
        let gate = round.gate(key);
        let exists = self.reconcile_name(round.ctx, now, key, round.missing(gate));
        let effects = &mut Effects::in_background(round.ctx, &mut self.outputs, now);
        match (gate, exists) {
            _ if gate == Gate::Elsewhere || !self.is_primary => {
                self.engine.turn_away(now, key, &Refusal::Moved, effects);
            }
            (_, Err(why)) => self.engine.turn_away(now, key, &why, effects),
            (Gate::Open, _) => self.engine.expire_and_serve(now, key, effects),
            _ => self.engine.postpone(now, key),
        }
        gate
    }

    /// A cluster needs every key in place, or a slot would move without it.
    fn has_room_for_keys(&self, ctx: Ctx<'_>) -> bool {
        let flags = ctx.flags();
        may_replicate(ctx)
            && (flags.in_cluster() || !self.has_only_locks(ctx, Db(0)) || ctx.has_memory_to_spare())
    }

    fn restore_evicted(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        if self.outputs.keys.evicted.is_empty() || !self.has_room_for_keys(round.ctx) {
            return false;
        }
        let batch: Vec<_> = self.outputs.keys.evicted.keys().take(64).cloned().collect();
        for key in &batch {
            round.ctx.select(key.db);
            _ = self.reconcile_name(round.ctx, now, key.as_key(), Missing::Deleted);
            self.rewrite(round.ctx, key.as_key());
        }
        true
    }

    fn sweep(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some(overdue) = self.background.overdue.pop() else {
            let found = self.engine.sweep(now);
            let has_more = found.is_some();
            self.background.overdue = found.unwrap_or_default();
            let first = self.background.overdue.last();
            round.is_productive |= first.is_some_and(|key| round.gate(key.as_key()) == Gate::Open);
            return has_more;
        };
        let key = overdue.as_key();
        if round.gate(key) == Gate::Open {
            self.serve_name(round, now, key);
            round.is_productive = true;
            if self
                .engine
                .deadlines(key)
                .is_some_and(|(first, _)| first <= now)
            {
                self.background.overdue.push(overdue);
            }
        } else {
            self.forget_if_gone(round, now, key);
        }
        true
    }

    /// Drops an ended lock that no primary will send word of, as after a slot has moved away.
    fn forget_if_gone(&mut self, round: &mut Round<'_>, now: Instant, key: Key<'_>) {
        let has_ended = self
            .engine
            .deadlines(key)
            .is_some_and(|(_, last)| last <= now);
        if has_ended && !self.outputs.keys.is_keyless(key) {
            _ = self.reconcile_name(round.ctx, now, key, Missing::Forgotten);
            round.is_productive |= !self.engine.has_lock(key);
        }
    }

    /// Redis 8.8 drops a moved slot's keys without a word, which leaves more locks than keys.
    fn forget_moved(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let keys = ffi::live_values() + self.outputs.keys.evicted.len();
        if self.engine.lock_count() <= keys || !round.ctx.flags().in_cluster() {
            return false;
        }
        self.background.next_part = self.background.next_part.wrapping_add(1);
        for held in self.engine.held_names(self.background.next_part) {
            let gate = round.gate(held.as_key());
            _ = self.reconcile_name(round.ctx, now, held.as_key(), round.missing(gate));
        }
        true
    }

    /// Nothing announces that a slot has moved, so a cluster node looks at each waiter's.
    fn check_slot(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        if !round.ctx.flags().in_cluster() || self.has_stopped() {
            return false;
        }
        let next = self.engine.waiter_after(self.cluster.last_checked);
        self.cluster.last_checked = next.as_ref().map(|(id, _)| *id);
        let Some((_, awaited)) = next else {
            return false;
        };
        if round.gate(awaited.as_key()) == Gate::Elsewhere {
            self.serve_name(round, now, awaited.as_key());
        }
        true
    }
}
