//! All work outside commands. Callbacks only leave notes; this runs from one timer, asks the gate
//! before it writes, and begins no further step after half a millisecond.

use fencepost_core::insight::Event;
use fencepost_core::node::Standing;
use fencepost_core::policy::Ending;
use fencepost_core::{Instant, Key, KeyBuf, Millis, Owner, Refusal};

use super::Module;
use super::callers::ANSWERS_PER_TURN;
use super::events::role;
use super::gate::{Gate, Gatekeeper};
use crate::clock::with_wall;
use crate::ffi::{Ctx, Timer};
use crate::replication::{may_replicate, read_view};

const SLICE_US: u64 = 500;
/// How often to look whether a sync has ended.
const SYNC_POLL: Millis = Millis(1);
/// How soon to look again at work that could not be done.
pub const RETRY: Millis = Millis(5);
/// The same, if the cluster's state could not be read.
const VIEW_RETRY: Millis = Millis(100);

#[derive(Default)]
pub struct Background {
    /// When there is work besides the node's own deadlines.
    due: Option<Instant>,
    timer: Option<(Timer, Instant)>,
    /// The event loop has run its before-sleep hook, and will not again until something wakes it.
    is_asleep: bool,
    /// The node's steps could not be taken, and wait until this.
    node_rests_until: Instant,
    is_view_unreadable: bool,
    /// Names that a sweep found to have a lease to end.
    overdue: Vec<KeyBuf>,
    /// Set by cron, and for as long as the sweep ends leases.
    wants_sweep: bool,
    /// Tasks take turns to go first, so that a long one starves none.
    rounds: usize,
}

impl Background {
    pub fn do_soon(&mut self) {
        self.due = Some(Instant(0));
    }

    /// Gives the sweep a slice too.
    pub fn do_all_soon(&mut self) {
        self.wants_sweep = true;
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

    pub fn is_view_unreadable(&self) -> bool {
        self.is_view_unreadable
    }

    pub fn sleep(&mut self) {
        self.is_asleep = true;
    }

    pub fn wake(&mut self) {
        self.is_asleep = false;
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
}

/// Does one small piece of a task, and says whether there may be more.
type Task = fn(&mut Module, &mut Round<'_>, Instant) -> bool;

const URGENT: &[Task] = &[
    Module::step_node,
    Module::withdraw,
    Module::time_out_waiter,
    Module::serve_woken,
    Module::advance_revocation,
];

impl Module {
    /// Sees to it that the event loop wakes for whatever is next due.
    #[inline]
    pub(super) fn arm(&mut self, ctx: Ctx<'_>) {
        if self.has_started
            && self
                .persistence
                .file()
                .is_sync_due(self.node.engine.ledger())
        {
            self.background.do_soon();
        }
        let waiters_due = match self.node.standing() {
            Standing::Stopped => Instant::NEVER,
            _ => self.node.engine.next_due(),
        };
        let due = (waiters_due.min(self.node.next_reply_due()))
            .min(self.node.next_due().max(self.background.node_rests_until))
            .min(self.background.due.unwrap_or(Instant::NEVER));
        if due < (self.background.timer.as_ref()).map_or(Instant::NEVER, |(_, at)| *at) {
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
            if self.node.confirmations.has_unasked() {
                ctx.wake_loop();
            }
        }
    }

    pub(super) fn run_background(&mut self, ctx: Ctx<'_>) {
        let now = self.now();
        (self.background.timer, self.background.due) = (None, None);
        self.background.rounds = self.background.rounds.wrapping_add(1);
        self.tend_disk(ctx, now);
        self.send_replies(now);
        self.tend_policies(ctx);
        if self.node.standing() == Standing::Stopped {
            return;
        }
        let round = &mut Round {
            ctx,
            gate: Gatekeeper::default(),
            ends: Instant(now.0 + SLICE_US),
            last_answer: self.callers.answered() + ANSWERS_PER_TURN,
            is_productive: false,
        };
        // Now and then the sweep goes first, or a steady queue would keep leases from ending.
        let is_sweeps_turn =
            self.background.wants_sweep && self.background.rounds.is_multiple_of(7);
        let is_behind = is_sweeps_turn || !self.take_turns(round, URGENT);
        if is_behind {
            self.background.do_soon();
        }
        // It never runs out of places to look, so it gets a slice at each cron, and more only while
        // it ends leases.
        if (is_sweeps_turn || !is_behind)
            && std::mem::take(&mut self.background.wants_sweep)
            && !self.take_turns(round, &[Self::sweep])
            && round.is_productive
        {
            self.background.do_all_soon();
        }
    }

    /// Says whether all of them are done.
    fn take_turns(&mut self, round: &mut Round<'_>, tasks: &[Task]) -> bool {
        let mut now = self.now();
        let (later, first) = tasks.split_at(self.background.rounds % tasks.len());
        for task in first.iter().chain(later) {
            while task(self, round, now) {
                now = self.now();
                if round.ends <= now || round.last_answer <= self.callers.answered() {
                    return false;
                }
            }
        }
        true
    }

    fn tend_disk(&mut self, ctx: Ctx<'_>, now: Instant) {
        let file = self.persistence.file_mut();
        if self.has_started {
            file.tend(ctx.locked(), now, self.node.engine.ledger());
        }
        if file.syncing_since().is_some() {
            self.background.do_by(now + SYNC_POLL);
        }
    }

    /// Says whether the node has as recent a view of its cluster as it wants.
    pub(super) fn refresh_view(&mut self, ctx: Ctx<'_>) -> bool {
        if !self.node.wants_view(self.now()) {
            return true;
        }
        let Some(view) = read_view(ctx) else {
            return false;
        };
        self.node.set_role(self.now(), role(ctx, Some(&view)));
        self.node.see(self.clock.both(), view);
        true
    }

    pub(super) fn step_node(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let ctx = round.ctx;
        if now < self.node.next_due() {
            return false;
        }
        // With no view the node leaves its slots as they are, and still writes its records.
        self.background.is_view_unreadable = !self.refresh_view(ctx);
        if self.background.is_view_unreadable {
            self.background.node_rests_until = now + VIEW_RETRY;
        }
        if self.node.standing() == Standing::Primary && !may_replicate(ctx) {
            self.background.node_rests_until = now + RETRY;
            self.node.announce_if_due(now);
            self.replication.carry_out(ctx, &mut self.node);
            return false;
        }
        let had_holdbacks = self.node.engine.has_holdbacks();
        let may_have_more = self.node.step(with_wall(self.now()));
        self.replication.carry_out(ctx, &mut self.node);
        if !had_holdbacks {
            self.log_recovery();
        }
        may_have_more
    }

    fn withdraw(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some(untold) = self.node.confirmations.pop_withdrawal() else {
            return false;
        };
        let first = Key {
            db: untold.db,
            name: &untold.names[0],
        };
        if !self.serves(first) {
            // It has gone with its slot, and runs out there.
            return true;
        }
        if round.gate(first) == Gate::Shut {
            self.node.confirmations.withdraw_soon(untold);
            self.background.do_by(now + RETRY);
            return false;
        }
        let (engine, mut effects) = self.split(round.ctx, now, None);
        let hashed_keys = engine.hash_keys(untold.db, &untold.names);
        engine.revoke(
            now,
            &hashed_keys,
            (untold.token, Ending::Withdrawn),
            &mut effects,
        );
        let detail = format!("token {} was withdrawn", untold.token.0);
        (engine.insight).note(now, Event::Unconfirmed, first, Owner(&untold.owner), detail);
        true
    }

    fn time_out_waiter(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let (engine, mut effects) = self.split(round.ctx, now, None);
        engine.time_out_one(now, &mut effects)
    }

    fn serve_woken(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let woken = self.node.engine.pop_woken(now);
        woken
            .inspect(|key| self.serve_name(round, now, key.as_key()))
            .is_some()
    }

    /// Ends the name's lapsed leases and serves its queue, if it may.
    fn serve_name(&mut self, round: &mut Round<'_>, now: Instant, key: Key<'_>) {
        let gate = self.serves(key).then(|| round.gate(key));
        let (engine, mut effects) = self.split(round.ctx, now, None);
        match gate {
            None => engine.turn_away(now, key, &Refusal::Moved, &mut effects),
            Some(Gate::Shut) => engine.postpone(now, key),
            Some(Gate::Open | Gate::Elsewhere) => engine.expire_and_serve(now, key, &mut effects),
        }
    }

    fn may_write(&self, round: &mut Round<'_>, key: Key<'_>) -> bool {
        self.serves(key) && round.gate(key) != Gate::Shut
    }

    fn sweep(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        // A replica's leases end when its primary says so.
        if self.node.standing() != Standing::Primary {
            return false;
        }
        let Some(overdue) = self.background.overdue.pop() else {
            let found = self.node.engine.sweep(now);
            let has_more = found.is_some();
            let found = found.unwrap_or_default();
            round.is_productive |=
                (found.last()).is_some_and(|key| self.may_write(round, key.as_key()));
            self.background.overdue = found;
            return has_more;
        };
        let key = overdue.as_key();
        if self.may_write(round, key) {
            self.serve_name(round, now, key);
            round.is_productive = true;
            if (self.node.engine.deadlines(key)).is_some_and(|(first, _)| first <= now) {
                self.background.overdue.push(overdue);
            }
        }
        true
    }
}
