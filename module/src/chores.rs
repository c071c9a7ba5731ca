//! All work outside commands. Callbacks only leave notes; this runs from one timer and from cron,
//! asks the gate before it writes, and stops after a millisecond.

use fencepost_core::insight::Event;
use fencepost_core::policy::Ending;
use fencepost_core::{Db, Instant, Key, KeyBuf, Millis, Owner, Refusal};

use crate::effects::Effects;
use crate::ffi::{self, Ctx, Timer};
use crate::gate::{Gate, Gatekeeper, may_replicate};
use crate::keys::Missing;
use crate::node::Node;

const SLICE: Millis = Millis(1);
/// How soon to look again at work that could not be done.
pub const RETRY: Millis = Millis(5);

#[derive(Default)]
pub struct Chores {
    /// When there is work besides the engine's and the confirmations' deadlines.
    due: Option<Instant>,
    timer: Option<(Timer, Instant)>,
    /// The event loop has run its before-sleep hook, and will not again until something wakes it.
    pub is_asleep: bool,
    /// Names that a sweep found to have a lease to end.
    overdue: Vec<KeyBuf>,
    /// Where the search for locks that have moved away goes on.
    next_part: usize,
}

impl Chores {
    pub fn do_soon(&mut self) {
        self.due = Some(Instant(0));
    }

    /// They then run at every turn of the event loop, and cron need not add a slice of its own.
    pub fn is_behind(&self) -> bool {
        self.due == Some(Instant(0))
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

/// One run of the chores.
struct Round<'a> {
    ctx: Ctx<'a>,
    gate: Gatekeeper,
    /// Whether the sweep has ended any lease, and so deserves more than cron's share of time.
    is_productive: bool,
}

impl Round<'_> {
    /// Selects the key's database too.
    fn gate(&mut self, key: Key<'_>) -> Gate {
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

/// Does one small piece of a chore, and says whether there may be more.
type Chore = fn(&mut Node, &mut Round<'_>, Instant) -> bool;

impl Node {
    /// Sees to it that the event loop wakes for whatever is next due.
    #[inline]
    pub fn arm(&mut self, ctx: Ctx<'_>) {
        let due = (self.engine.next_due())
            .min(self.site.callers.confirmations.next_due())
            .min(self.chores.due.unwrap_or(Instant::NEVER));
        if due
            < self
                .chores
                .timer
                .as_ref()
                .map_or(Instant::NEVER, |(_, at)| *at)
        {
            self.chores.stop_timer(ctx);
            // The event loop rounds up too, so round down and, if that is early, go round again.
            let after_us = due.micros_since(self.now());
            let after_ms = (after_us / 1000).max((after_us > 0).into());
            self.chores.timer = Some((ctx.start_timer(after_ms), due));
            // Redis 7.0 has already chosen how long to sleep.
            ctx.wake_loop();
        }
    }

    /// For commands and callbacks that may run after the before-sleep hook.
    #[inline]
    pub fn arm_if_asleep(&mut self, ctx: Ctx<'_>) {
        if self.chores.is_asleep {
            self.arm(ctx);
            if self.site.callers.confirmations.has_unasked() {
                ctx.wake_loop();
            }
        }
    }

    pub fn do_chores(&mut self, ctx: Ctx<'_>) {
        let mut now = self.now();
        self.chores.due = None;
        self.site.callers.confirmations.time_out(now);
        self.tend_policies(ctx);
        self.announce(ctx);
        self.tend_cluster(ctx);

        let mut round = Round {
            ctx,
            gate: Gatekeeper::default(),
            is_productive: false,
        };
        let urgent: [Chore; 4] = [
            Self::clear_suspect,
            Self::withdraw,
            Self::time_out_waiter,
            Self::serve_woken,
        ];
        let ends = now + SLICE;
        let mut run = |node: &mut Self, round: &mut Round<'_>, chore: Chore| {
            while chore(node, round, now) {
                now = node.now();
                if ends <= now {
                    return true;
                }
            }
            false
        };
        let mut has_more = false;
        for chore in urgent {
            has_more |= run(self, &mut round, chore);
        }
        has_more |= !self.site.keys.evicted.is_empty()
            && self.has_room_for_keys(ctx)
            && run(self, &mut round, Self::restore_evicted);
        has_more |= run(self, &mut round, Self::sweep) && round.is_productive;
        run(self, &mut round, Self::check_slot);
        run(self, &mut round, Self::forget_moved);
        run(self, &mut round, |node, round, _| {
            node.scan_for_strays(round.ctx)
        });
        if has_more {
            self.chores.do_soon();
        }
    }

    fn clear_suspect(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some(suspect) = self.site.keys.suspects.pop_front() else {
            self.site.keys.suspects.shrink_to(64);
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
        let Some(untold) = self.site.callers.confirmations.pop_withdrawal() else {
            return false;
        };
        let keys = || {
            untold.names.iter().map(|name| Key {
                db: untold.db,
                name,
            })
        };
        if keys().any(|key| round.gate(key) == Gate::Shut) {
            self.site.callers.confirmations.postpone_withdrawal(untold);
            self.chores.do_by(now + RETRY);
            return false;
        }
        for key in keys() {
            if round.gate(key) == Gate::Open
                && self
                    .reconcile_name(round.ctx, now, key, Missing::Deleted)
                    .is_ok()
            {
                let mut effects = Effects::in_background(round.ctx, &mut self.site, now);
                self.engine
                    .revoke(now, key, (untold.token, Ending::Withdrawn), &mut effects);
            }
        }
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
            &mut Effects::in_background(round.ctx, &mut self.site, now),
        )
    }

    fn serve_woken(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let woken = self.engine.pop_woken(now);
        woken
            .inspect(|key| _ = self.settle(round, now, key.as_key()))
            .is_some()
    }

    /// Ends the name's lapsed leases and serves its queue, or does what the gate leaves.
    fn settle(&mut self, round: &mut Round<'_>, now: Instant, key: Key<'_>) -> Gate {
        let gate = round.gate(key);
        let exists = self.reconcile_name(round.ctx, now, key, round.missing(gate));
        let effects = &mut Effects::in_background(round.ctx, &mut self.site, now);
        match (gate, exists) {
            (Gate::Elsewhere, _) => self
                .engine
                .turn_away(now, Some(key), &Refusal::Moved, effects),
            (_, Err(why)) => self.engine.turn_away(now, Some(key), &why, effects),
            (Gate::Shut, _) => self.engine.postpone(now, key),
            (Gate::Open, _) => self.engine.settle(now, key, effects),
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
        let batch: Vec<_> = self.site.keys.evicted.keys().take(64).cloned().collect();
        for key in &batch {
            round.ctx.select(key.db);
            _ = self.reconcile_name(round.ctx, now, key.as_key(), Missing::Deleted);
            self.rewrite(round.ctx, key.as_key());
        }
        !self.site.keys.evicted.is_empty() && self.has_room_for_keys(round.ctx)
    }

    fn sweep(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some(overdue) = self.chores.overdue.pop() else {
            let found = self.engine.sweep(now);
            let has_more = found.is_some();
            self.chores.overdue = found.unwrap_or_default();
            return has_more;
        };
        let key = overdue.as_key();
        if round.gate(key) == Gate::Open {
            self.settle(round, now, key);
            round.is_productive = true;
            if self
                .engine
                .deadlines(key)
                .is_some_and(|(first, _)| first <= now)
            {
                self.chores.overdue.push(overdue);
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
        if has_ended && !self.site.keys.is_keyless(key) {
            _ = self.reconcile_name(round.ctx, now, key, Missing::Forgotten);
            round.is_productive |= !self.engine.has_lock(key);
        }
    }

    /// Redis 8.8 drops a moved slot's keys without a word, which leaves more locks than keys.
    fn forget_moved(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let keys = ffi::live_values() + self.site.keys.evicted.len();
        if self.engine.lock_count() <= keys || !round.ctx.flags().in_cluster() {
            return false;
        }
        self.chores.next_part = self.chores.next_part.wrapping_add(1);
        for held in self.engine.held_names(self.chores.next_part) {
            let gate = round.gate(held.as_key());
            _ = self.reconcile_name(round.ctx, now, held.as_key(), round.missing(gate));
        }
        true
    }

    /// Nothing announces that a slot has moved, so a cluster node looks at each awaited name.
    fn check_slot(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some(awaited) = self.cluster.unchecked.pop() else {
            return false;
        };
        if round.gate(awaited.as_key()) == Gate::Elsewhere {
            self.settle(round, now, awaited.as_key());
        }
        true
    }
}
