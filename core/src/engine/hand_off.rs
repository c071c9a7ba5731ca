//! Waiters get their turn, give up or go away.
//!
//! No wake-up is missed. A waiter's turn can only come when room appears on one of its names, or a
//! waiter ahead of it leaves. Commands that make room serve the name before they return. Everything
//! else that does either, time included, leaves a wake on the name, and the server serves each
//! woken name.
//!
//! A step that runs out of work leaves a wake too. Nobody can barge in meanwhile, since the waiter
//! is still at the head of the queue.

use super::{Engine, HoldBuf};
use crate::bounds::{ANSWER_WORK, CALLERS, KEY_PAUSES, RECONNECT_GRACE};
use crate::policy::{Ending, Policy};
use crate::table::HashedKey;
use crate::waiting::{State, Waiter};
use crate::{
    Admission, Answer, Caller, Grant, Instant, Key, KeyBuf, Millis, Outside, Owner, Refusal, Token,
    WaiterId,
};

/// How soon to try again a name that could not be written.
const RETRY: Millis = Millis(5);

impl<P: Policy> Engine<P> {
    /// Adds a blocked command to those that get this waiter's answer. If that makes too many, it
    /// gives the oldest, which the server must answer as not granted.
    pub fn attach(&mut self, id: WaiterId, caller: Caller) -> Option<Caller> {
        let callers = &mut self.waiting.get_mut(id)?.callers;
        callers.push(caller);
        (callers.len() > CALLERS).then(|| callers.remove(0))
    }

    /// A caller's connection has closed. This grants nothing, so it is safe at any moment. It only
    /// makes the wait lapse, since a hundred large sets can hang up at once.
    pub fn hang_up(&mut self, now: Instant, id: WaiterId, caller: Caller) {
        let Some(waiter) = self.waiting.get_mut(id) else {
            return;
        };
        waiter.callers.retain(|attached| *attached != caller);
        if waiter.callers.is_empty() {
            self.waiting.set_state(id, State::Blocked, now);
        }
    }

    /// Drops the owner's place, and gives its token if it turns out to hold the name.
    pub fn cancel(
        &mut self,
        now: Instant,
        key: Key<'_>,
        owner: Owner<'_>,
        out: &mut impl Outside,
    ) -> Option<Token> {
        self.begin_step(1);
        if let Some(id) = self
            .waiting
            .queue(key)
            .and_then(|queue| queue.member(owner))
        {
            self.dismiss(now, id, Answer::NotGranted, out);
        }
        let hashed_keys = [self.table.hash_key(key)];
        self.expire_and_serve_all(now, &hashed_keys, out);
        let lease = self.live_lease(now, &hashed_keys[0], owner)?;
        Some(lease.token)
    }

    /// When [`time_out_one`](Self::time_out_one) or [`pop_woken`](Self::pop_woken) next has work.
    #[inline]
    pub fn next_due(&self) -> Instant {
        self.waiting.next_due()
    }

    /// Deals with a waiter whose time is up, if there is one. It writes nothing.
    pub fn time_out_one(&mut self, now: Instant, out: &mut impl Outside) -> bool {
        let lapsed = self.waiting.first_lapsed(now);
        lapsed.is_some_and(|id| self.lapse_if_due(now, id, out))
    }

    /// Says whether the waiter's state had lapsed. One that has hung up keeps its place for a while.
    pub(super) fn lapse_if_due(
        &mut self,
        now: Instant,
        id: WaiterId,
        out: &mut impl Outside,
    ) -> bool {
        let Some(waiter) = self.waiting.get(id).filter(|waiter| waiter.lapses <= now) else {
            return false;
        };
        let grace_ends = (waiter.lapses + RECONNECT_GRACE).min(waiter.deadline);
        match waiter.state == State::Blocked && now < grace_ends {
            true => self.step_out_of_line(now, id, State::Absent, grace_ends),
            false => self.dismiss(now, id, Answer::NotGranted, out),
        }
        true
    }

    /// A name that the server must [serve](Self::expire_and_serve), [postpone](Self::postpone) or
    /// [turn away](Self::turn_away).
    pub fn pop_woken(&mut self, now: Instant) -> Option<KeyBuf> {
        self.waiting.pop_woken(now)
    }

    pub fn postpone(&mut self, now: Instant, key: Key<'_>) {
        self.waiting.wake_by(key, now + RETRY);
    }

    /// Has every awaited name [woken](Self::pop_woken) soon.
    pub fn wake_all(&mut self) {
        self.waiting.wake_all();
    }

    /// Refuses some of those who wait for the name, and wakes it if any are left.
    pub fn turn_away(&mut self, now: Instant, key: Key<'_>, why: &Refusal, out: &mut impl Outside) {
        self.begin_step(1);
        while self.work_left > 0
            && let Some(id) = (self.waiting.queue(key)).and_then(|queue| queue.members().next())
        {
            self.dismiss(now, id, Answer::Refused(why.clone()), out);
        }
    }

    /// Ends the name's leases that have run out, and serves its queue.
    pub fn expire_and_serve(&mut self, now: Instant, key: Key<'_>, out: &mut impl Outside) {
        self.begin_step(1);
        self.expire_and_serve_all(now, &[self.table.hash_key(key)], out);
    }

    /// Each name gets one expiry whatever work is left, so that a lone holder's is never late.
    pub(super) fn expire_and_serve_all(
        &mut self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        out: &mut impl Outside,
    ) {
        for hashed in hashed_keys {
            while let Some(lapsed) = (self.table.get(hashed).and_then(|lock| lock.first_to_end()))
                .filter(|hold| hold.lease.deadline <= now)
            {
                let lapsed = HoldBuf::from(lapsed);
                self.end(now, hashed, lapsed.as_hold(), Ending::Expired, out);
                self.spend(1);
                if self.work_left == 0 {
                    break;
                }
            }
        }
        self.serve_all(now, hashed_keys, out);
    }

    #[inline]
    pub(super) fn serve_all(
        &mut self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        out: &mut impl Outside,
    ) {
        if !self.waiting.is_empty() {
            hashed_keys
                .iter()
                .for_each(|hashed| self.serve(now, hashed, out));
        }
    }

    fn serve(&mut self, now: Instant, hashed: &HashedKey<'_>, out: &mut impl Outside) {
        while let Some(head) = self
            .waiting
            .queue(hashed.key)
            .and_then(|queue| queue.head())
        {
            if self.work_left == 0 {
                return self.waiting.wake_by(hashed.key, now);
            }
            if !self.lapse_if_due(now, head.id, out) && !self.serve_head(now, hashed, head.id, out)
            {
                break;
            }
        }
        self.schedule(now, hashed);
    }

    /// Says whether the head of the queue has left it.
    fn serve_head(
        &mut self,
        now: Instant,
        hashed: &HashedKey<'_>,
        id: WaiterId,
        out: &mut impl Outside,
    ) -> bool {
        let has_room = |waiter: &&Waiter| self.has_room(now, hashed, waiter.decision.limit);
        let Some(waiter) = self.waiting.get(id).filter(has_room) else {
            return false;
        };
        let (state, ttl, names) = (waiter.state, waiter.decision.ttl, waiter.names.len());
        let mut steps = names;
        if names > 1
            && let Some(index) = self.first_obstacle(now, waiter, &mut steps)
        {
            self.spend(names - steps);
            if let Some(set) = self.waiting.get_mut(id) {
                set.blocked_at = index;
            }
            return false;
        }
        let mirrors = waiter.decision.mirrors;
        let admission = out.admit(waiter.db, &waiter.names, mirrors);
        let looks = mirrors && matches!(admission, Admission::Now);
        let taken = looks.then(|| waiter.keys().position(|key| out.has_key(key)));
        if let (Some(index), Some(waiter)) = (taken.flatten(), self.waiting.get_mut(id)) {
            waiter.blocked_at = index;
            let pause = Millis((now - waiter.arrived).0 / 8);
            let pause = pause.clamp(*KEY_PAUSES.start(), *KEY_PAUSES.end());
            self.spend(names);
            self.waiting.wake_by(hashed.key, now + pause);
            return false;
        }
        match (admission, state) {
            (Admission::Later, _) => {
                self.spend(names);
                self.postpone(now, hashed.key);
                return false;
            }
            (Admission::Never(why), _) => self.dismiss(now, id, Answer::Refused(why), out),
            (Admission::Now, State::Polling) => {
                self.step_out_of_line(now, id, State::Reserved, now + ttl);
            }
            (Admission::Now, _) => {
                // The caller goes on serving this name, but not a set's others.
                let wakes = if names > 1 { now } else { Instant::NEVER };
                self.grant_waiter(now, id, wakes, out);
            }
        }
        true
    }

    /// The index of a name on which it is not this waiter's turn, if `steps` names reach one.
    pub(super) fn first_obstacle(
        &self,
        now: Instant,
        waiter: &Waiter,
        steps: &mut usize,
    ) -> Option<usize> {
        let indexes = (waiter.blocked_at..waiter.names.len()).chain(0..waiter.blocked_at);
        indexes.take(*steps).find(|&index| {
            *steps -= 1;
            self.is_obstacle(now, waiter, waiter.key(index))
        })
    }

    pub(super) fn is_obstacle(&self, now: Instant, waiter: &Waiter, key: Key<'_>) -> bool {
        let hashed_keys = [self.table.hash_key(key)];
        !self.is_turn_of(now, &hashed_keys, waiter.decision.limit, Some(waiter.place))
    }

    /// Takes a waiter out for good. Its names are looked at again by `wakes`.
    pub(super) fn remove_waiter(&mut self, id: WaiterId, wakes: Instant) -> Option<Box<Waiter>> {
        let waiter = self.waiting.remove(id, wakes)?;
        self.spend(waiter.names.len() + waiter.callers.len() * ANSWER_WORK);
        Some(waiter)
    }

    pub(super) fn grant_waiter(
        &mut self,
        now: Instant,
        id: WaiterId,
        wakes: Instant,
        out: &mut impl Outside,
    ) -> Option<Grant> {
        let waiter = self.remove_waiter(id, wakes)?;
        let (db, names) = (waiter.db, &*waiter.names);
        let hashed_keys = self.hash_keys(db, names);
        let grant = self.grant(
            now,
            &hashed_keys,
            Owner(&waiter.owner),
            &waiter.decision,
            out,
        );
        self.insight.waited(now, hashed_keys[0].key, waiter.arrived);
        for &caller in &waiter.callers {
            out.answer(
                caller,
                Answer::Granted {
                    grant,
                    db,
                    names,
                    owner: Owner(&waiter.owner),
                },
            );
        }
        Some(grant)
    }

    pub(super) fn dismiss(
        &mut self,
        now: Instant,
        id: WaiterId,
        answer: Answer<'_>,
        out: &mut impl Outside,
    ) {
        let Some(waiter) = self.remove_waiter(id, now) else {
            return;
        };
        self.insight.timeouts += u64::from(waiter.lapses <= now);
        (self.insight).waited(now, waiter.key(waiter.blocked_at), waiter.arrived);
        for &caller in &waiter.callers {
            out.answer(caller, answer.clone());
        }
    }

    fn step_out_of_line(&mut self, now: Instant, id: WaiterId, state: State, until: Instant) {
        self.waiting.set_state(id, state, until);
        self.waiting.wake_names_of(id, now);
        self.spend(self.waiting.get(id).map_or(0, |waiter| waiter.names.len()));
    }

    /// Leaves a wake for when time alone will next make room on the name.
    pub(super) fn schedule(&mut self, now: Instant, hashed: &HashedKey<'_>) {
        if (self.waiting.queue(hashed.key)).is_none_or(|queue| queue.is_woken(now)) {
            return;
        }
        let lease_ends =
            (self.table.get(hashed)).map_or(Instant::NEVER, |lock| lock.first_deadline());
        let recovery_ends = self
            .recovery
            .closed_until(now, hashed)
            .unwrap_or(Instant::NEVER);
        self.waiting
            .wake_by(hashed.key, lease_ends.min(recovery_ends));
    }
}
