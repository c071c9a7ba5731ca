//! Waiters get their turn, give up or go away.
//!
//! No wake-up is missed. A waiter's turn can only come when room appears on one of its names, or a
//! waiter ahead of it leaves. Commands that make room serve the name before they return. Everything
//! else that does either, time included, leaves a wake on the name, and the server settles each
//! woken name.

use super::{Engine, HoldBuf};
use crate::bounds::{BATCH, RECONNECT_GRACE};
use crate::policy::{Ending, Policy};
use crate::table::Spot;
use crate::waiting::{State, Waiter};
use crate::{
    Admission, Answer, Caller, Grant, Instant, Key, KeyBuf, Millis, Outside, Owner, Refusal, Token,
    WaiterId,
};

/// How soon to try again a name that could not be written.
const RETRY: Millis = Millis(5);

impl<P: Policy> Engine<P> {
    /// Adds a blocked command to those that get this waiter's answer.
    pub fn attach(&mut self, id: WaiterId, caller: Caller) {
        if let Some(waiter) = self.waiting.get_mut(id) {
            waiter.callers.push(caller);
        }
    }

    /// A caller's connection has closed. This grants nothing, so it is safe at any moment.
    pub fn hang_up(&mut self, now: Instant, id: WaiterId, caller: Caller) {
        let Some(waiter) = self.waiting.get_mut(id) else {
            return;
        };
        waiter.callers.retain(|attached| *attached != caller);
        if waiter.callers.is_empty() {
            self.step_out_of_line(now, id, State::Absent, now + RECONNECT_GRACE);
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
        if let Some(id) = self
            .waiting
            .queue(key)
            .and_then(|queue| queue.member(owner))
        {
            self.dismiss(now, id, Answer::NotGranted, out);
        }
        self.settle(now, key, out);
        let lease = self.live_lease(now, &self.table.spot(key), owner)?;
        Some(lease.token)
    }

    /// When [`time_out_one`](Self::time_out_one) or [`pop_woken`](Self::pop_woken) next has work.
    #[inline]
    pub fn next_due(&self) -> Instant {
        self.waiting.next_due()
    }

    /// Drops a waiter whose time is up, if there is one. It writes nothing.
    pub fn time_out_one(&mut self, now: Instant, out: &mut impl Outside) -> bool {
        let lapsed = self.waiting.first_lapsed(now);
        lapsed
            .inspect(|&id| self.dismiss(now, id, Answer::NotGranted, out))
            .is_some()
    }

    /// A name that the server must [settle](Self::settle), [postpone](Self::postpone) or
    /// [turn away](Self::turn_away).
    pub fn pop_woken(&mut self, now: Instant) -> Option<KeyBuf> {
        self.waiting.pop_woken(now)
    }

    pub fn postpone(&mut self, now: Instant, key: Key<'_>) {
        self.waiting.wake_by(key, now + RETRY);
    }

    /// Refuses everybody who waits for one name, or for any.
    pub fn turn_away(
        &mut self,
        now: Instant,
        key: Option<Key<'_>>,
        why: &Refusal,
        out: &mut impl Outside,
    ) {
        let ids: Vec<_> = match key.map(|key| self.waiting.queue(key)) {
            Some(queue) => queue
                .into_iter()
                .flat_map(|queue| queue.members())
                .collect(),
            None => self.waiting.ids().collect(),
        };
        for id in ids {
            self.dismiss(now, id, Answer::Refused(why.clone()), out);
        }
    }

    /// Ends the name's leases that have run out, and serves its queue.
    pub fn settle(&mut self, now: Instant, key: Key<'_>, out: &mut impl Outside) {
        self.settle_all(now, &[self.table.spot(key)], out);
    }

    pub(super) fn settle_all(&mut self, now: Instant, spots: &[Spot<'_>], out: &mut impl Outside) {
        for spot in spots {
            for _ in 0..BATCH {
                let first = self.table.get(spot).and_then(|lock| lock.first_to_end());
                let Some(lapsed) = first.filter(|hold| hold.lease.deadline <= now) else {
                    break;
                };
                self.end(
                    now,
                    spot,
                    HoldBuf::from(lapsed).as_hold(),
                    Ending::Expired,
                    out,
                );
            }
        }
        self.serve_all(now, spots, out);
    }

    #[inline]
    pub(super) fn serve_all(&mut self, now: Instant, spots: &[Spot<'_>], out: &mut impl Outside) {
        if !self.waiting.is_empty() {
            spots.iter().for_each(|spot| self.serve(now, spot, out));
        }
    }

    fn serve(&mut self, now: Instant, spot: &Spot<'_>, out: &mut impl Outside) {
        for _ in 0..BATCH {
            if !self.serve_head(now, spot, out) {
                return self.schedule(now, spot);
            }
        }
        self.waiting.wake_by(spot.key, now);
    }

    /// Says whether the head of the queue has left it.
    fn serve_head(&mut self, now: Instant, spot: &Spot<'_>, out: &mut impl Outside) -> bool {
        let head = self.waiting.queue(spot.key).and_then(|queue| queue.head());
        let Some(waiter) = head.and_then(|place| self.waiting.get(place.id)) else {
            return false;
        };
        let id = waiter.place.id;
        if waiter.lapses <= now {
            self.dismiss(now, id, Answer::NotGranted, out);
            return true;
        }
        if !self.has_room(now, spot, waiter.decision.limit) {
            return false;
        }
        let (state, ttl) = (waiter.state, waiter.decision.ttl);
        if waiter.names.len() > 1 {
            if let Some(index) = self.first_obstacle(now, waiter) {
                self.waiting
                    .get_mut(id)
                    .into_iter()
                    .for_each(|set| set.blocked_at = index);
                return false;
            }
            match out.admit(waiter.db, &waiter.names) {
                Admission::Now => {}
                Admission::Later => {
                    self.postpone(now, spot.key);
                    return false;
                }
                Admission::Never(why) => {
                    self.dismiss(now, id, Answer::Refused(why), out);
                    return true;
                }
            }
        }
        match state {
            State::Polling => self.step_out_of_line(now, id, State::Reserved, now + ttl),
            _ => drop(self.grant_waiter(now, id, out)),
        }
        true
    }

    /// The index of a name on which it is not this waiter's turn.
    pub(super) fn first_obstacle(&self, now: Instant, waiter: &Waiter) -> Option<usize> {
        let mut indexes = (waiter.blocked_at..waiter.names.len()).chain(0..waiter.blocked_at);
        indexes.find(|&index| {
            let spots = self.spots(waiter.db, &waiter.names[index..=index]);
            !self.is_turn_of(now, &spots, waiter.decision.limit, Some(waiter.place))
        })
    }

    pub(super) fn grant_waiter(
        &mut self,
        now: Instant,
        id: WaiterId,
        out: &mut impl Outside,
    ) -> Option<Grant> {
        let waiter = self.waiting.remove(id)?;
        let (db, names) = (waiter.db, &*waiter.names);
        let spots = self.spots(db, names);
        let grant = self.grant(now, &spots, Owner(&waiter.owner), &waiter.decision, out);
        self.insight.waited(now, spots[0].key, waiter.arrived);
        if spots.len() > 1 {
            self.wake_names_of(now, &waiter);
        }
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
        let Some(waiter) = self.waiting.remove(id) else {
            return;
        };
        self.wake_names_of(now, &waiter);
        self.insight.timeouts += u64::from(waiter.lapses <= now);
        if let Some(key) = waiter.keys().nth(waiter.blocked_at) {
            self.insight.waited(now, key, waiter.arrived);
        }
        for &caller in &waiter.callers {
            out.answer(caller, answer.clone());
        }
    }

    fn step_out_of_line(&mut self, now: Instant, id: WaiterId, state: State, until: Instant) {
        self.waiting.set_state(id, state, until);
        let keys: Vec<KeyBuf> = (self.waiting.get(id).into_iter())
            .flat_map(|waiter| waiter.keys().map(KeyBuf::from))
            .collect();
        for key in keys {
            self.waiting.wake_by(key.as_key(), now);
        }
    }

    pub(super) fn wake_names_of(&mut self, now: Instant, waiter: &Waiter) {
        waiter.keys().for_each(|key| self.waiting.wake_by(key, now));
    }

    /// Leaves a wake for when time alone will next make room on the name.
    pub(super) fn schedule(&mut self, now: Instant, spot: &Spot<'_>) {
        let lease_ends =
            (self.table.get(spot)).map_or(Instant::NEVER, |lock| lock.first_deadline());
        let recovery_ends = self
            .recovery
            .closed_until(now, spot)
            .unwrap_or(Instant::NEVER);
        self.waiting
            .wake_by(spot.key, lease_ends.min(recovery_ends));
    }
}
