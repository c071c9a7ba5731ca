//! A request arrives: it is a resend, or it is granted, queued or refused.

use smallvec::SmallVec;

use super::{Engine, HoldBuf};
use crate::bounds::{NESTING_STEPS, SET_NAMES};
use crate::policy::{Ending, Facts, Objection, Policy, Terms};
use crate::table::HashedKey;
use crate::waiting::{Decision, Place, State, Waiter};
use crate::{
    Answer, Change, Grant, Hold, Instant, Lease, Limit, Millis, Outside, Owner, Refusal, Revision,
    WaiterId,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    Try,
    /// Blocks for up to this long.
    Wait(Millis),
    /// Answers at once, and keeps its place if it asks again within this long.
    Queue(Millis),
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub owner: Owner<'a>,
    pub ttl: Option<Millis>,
    pub patience: Patience,
    pub limit: Limit,
    pub priority: i32,
    /// `MIRROR`: it waits for keys of its names to go, and then keeps its own there.
    pub mirrors: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acquired {
    Granted(Grant),
    NotGranted,
    /// The caller blocks, and then calls [`Engine::attach`].
    Waiting(WaiterId),
}

impl<P: Policy> Engine<P> {
    /// Inlined with all that a free name needs, so that a caller with one name has no loops.
    #[inline(always)]
    pub fn acquire(
        &mut self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        request: &Request<'_>,
        out: &mut impl Outside,
    ) -> Result<Acquired, Refusal> {
        self.settings.check_ttl(request.ttl)?;
        self.begin_step(hashed_keys.len());
        let mut is_any_in_use = false;
        for hashed in hashed_keys {
            is_any_in_use |= self.table.get(hashed).is_some() || self.is_awaited(hashed);
        }
        if is_any_in_use && let Some(acquired) = self.resend(now, hashed_keys, request, out)? {
            return Ok(acquired);
        }

        let meets_key = request.mirrors && meets_key(hashed_keys, out);
        let is_open = !meets_key
            && ((!is_any_in_use && self.recovery.holdbacks().is_empty())
                || self.is_turn_of(now, hashed_keys, request.limit, None));
        let will_wait = !is_open && request.patience != Patience::Try;
        let (decision, rank) = self.ask_policy(now, request, hashed_keys, will_wait)?;
        if !is_open {
            let (state, patience) = match request.patience {
                Patience::Try => return Ok(Acquired::NotGranted),
                Patience::Wait(patience) => (State::Blocked, patience),
                Patience::Queue(patience) => (State::Polling, patience),
            };
            let place = self.waiting.next_place(self.policy.generation(), rank);
            if meets_key || !self.is_turn_of(now, hashed_keys, request.limit, Some(place)) {
                let waiter = Waiter {
                    db: hashed_keys[0].key.db,
                    names: hashed_keys
                        .iter()
                        .map(|hashed| hashed.key.name.into())
                        .collect(),
                    owner: request.owner.0.into(),
                    decision,
                    place,
                    arrived: now,
                    deadline: now + patience,
                    state,
                    lapses: now + patience,
                    callers: SmallVec::new(),
                    blocked_at: 0,
                };
                let acquired = self.enqueue(now, waiter, hashed_keys);
                if meets_key {
                    self.postpone(now, hashed_keys[0].key);
                }
                return acquired;
            }
        }
        let grant = self.grant(now, hashed_keys, request.owner, &decision, out);
        Ok(Acquired::Granted(grant))
    }

    /// Brings the names up to date, and answers the request if it repeats an earlier one.
    fn resend(
        &mut self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        request: &Request<'_>,
        out: &mut impl Outside,
    ) -> Result<Option<Acquired>, Refusal> {
        self.expire_and_serve_all(now, hashed_keys, out);
        if let Some(grant) = self.resend_by_holder(now, request, hashed_keys, out)? {
            return Ok(Some(Acquired::Granted(grant)));
        }
        let waiter = self.resend_by_waiter(now, request, hashed_keys, out)?;
        (waiter.map(|id| self.ask_again(now, id, request.patience, hashed_keys, out))).transpose()
    }

    #[inline]
    pub(super) fn is_awaited(&self, hashed: &HashedKey<'_>) -> bool {
        self.waiting.queue(hashed.key).is_some()
    }

    /// Whether each name has room, and nobody in line ahead of `place`. `None` is the very back.
    #[inline]
    pub(super) fn is_turn_of(
        &self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        limit: Limit,
        place: Option<Place>,
    ) -> bool {
        hashed_keys.iter().all(|hashed| {
            let head = self
                .waiting
                .queue(hashed.key)
                .and_then(|queue| queue.head());
            head.is_none_or(|head| place.is_some_and(|place| place <= head))
                && self.has_room(now, hashed, limit)
        })
    }

    /// The one place where a lease begins.
    #[inline(always)]
    pub(super) fn grant(
        &mut self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        owner: Owner<'_>,
        decision: &Decision,
        out: &mut impl Outside,
    ) -> Grant {
        let (token, ttl) = (self.tokens.next(now), decision.ttl);
        let mut reopens = now;
        for (hashed, &terms) in hashed_keys.iter().zip(&decision.terms) {
            if self.table.get(hashed).is_some() {
                self.withdraw_lapsed(now, hashed, owner, out);
            }
            let lease = Lease {
                token,
                granted: now,
                deadline: now + ttl,
                ttl,
                revision: Revision::FIRST,
                limit: decision.limit,
                terms,
                is_mirrored: decision.mirrors,
            };
            reopens = reopens.max(lease.reopens());
            self.insert_hold(hashed, Hold { owner, lease });
            out.changed(hashed.key, Change::Granted(Hold { owner, lease }));
        }
        self.insight.grants += 1;
        if !self.waiting.is_empty() && hashed_keys.iter().any(|hashed| self.is_awaited(hashed)) {
            hashed_keys
                .iter()
                .for_each(|hashed| self.schedule(now, hashed));
            self.break_cycles_through(now, owner, out);
        }
        Grant {
            token,
            ttl,
            at: now,
            is_new: true,
            awaits: self.table.ledger.cover(now, reopens),
        }
    }

    /// A shared name's expiries end a batch at a time, so this owner's may still be there.
    fn withdraw_lapsed(
        &mut self,
        now: Instant,
        hashed: &HashedKey<'_>,
        owner: Owner<'_>,
        out: &mut impl Outside,
    ) {
        if let Some(lapsed) = self.table.get(hashed).and_then(|lock| lock.of(owner)) {
            let lapsed = HoldBuf::from(lapsed);
            self.end(now, hashed, lapsed.as_hold(), Ending::Withdrawn, out);
        }
    }

    fn resend_by_holder(
        &mut self,
        now: Instant,
        request: &Request<'_>,
        hashed_keys: &[HashedKey<'_>],
        out: &mut impl Outside,
    ) -> Result<Option<Grant>, Refusal> {
        let held: SmallVec<[Lease; 1]> = (hashed_keys.iter())
            .filter_map(|hashed| self.trusted_lease_of(now, hashed, request.owner))
            .collect();
        let Some(first) = held.iter().min_by_key(|lease| lease.deadline) else {
            // A new grant would replace its doubted one, on which it may still rely for longer.
            let would_replace = |hashed| {
                self.live_lease(now, hashed, request.owner).is_some()
                    && self.has_room(now, hashed, request.limit)
            };
            return match hashed_keys.iter().any(would_replace) {
                true => Err(Refusal::Overlap),
                false => Ok(None),
            };
        };
        if held.len() < hashed_keys.len() || held.iter().any(|lease| lease.token != first.token) {
            return Err(Refusal::Overlap);
        }
        if first.limit != request.limit {
            return Err(Refusal::OtherLimit(first.limit));
        }
        for (hashed, &old) in hashed_keys.iter().zip(&held) {
            let (owner, lease) = (request.owner, old.until(old.deadline));
            self.replace_lease(hashed, Hold { owner, lease: old }, lease);
            out.changed(hashed.key, Change::Restated(Hold { owner, lease }));
        }
        let reopens = held.iter().map(Lease::reopens).fold(now, Instant::max);
        Ok(Some(Grant {
            token: first.token,
            ttl: first.deadline - now,
            at: now,
            is_new: false,
            awaits: self.table.ledger.cover(now, reopens),
        }))
    }

    /// The waiter that this request repeats, if any.
    fn resend_by_waiter(
        &mut self,
        now: Instant,
        request: &Request<'_>,
        hashed_keys: &[HashedKey<'_>],
        out: &mut impl Outside,
    ) -> Result<Option<WaiterId>, Refusal> {
        let awaited_before = self.waiting.name_count();
        for hashed in hashed_keys {
            let id = self
                .waiting
                .queue(hashed.key)
                .and_then(|q| q.member(request.owner));
            if id.is_some() && awaited_before - self.waiting.name_count() > SET_NAMES {
                // This step has cleared away enough of the owner's old places. The rest lapse soon.
                return Err(Refusal::Overlap);
            }
            id.inspect(|&id| _ = self.lapse_if_due(now, id, out));
            let Some(waiter) = id.and_then(|id| self.waiting.get(id)) else {
                continue;
            };
            let same_names = waiter
                .names
                .iter()
                .map(|name| &**name)
                .eq(hashed_keys.iter().map(|hashed| hashed.key.name));
            let (id, limit) = (waiter.place.id, waiter.decision.limit);
            if same_names && limit == request.limit {
                return Ok(Some(id));
            } else if waiter.state == State::Absent {
                // Its client has moved on to something else.
                self.dismiss(now, id, Answer::NotGranted, out);
            } else if same_names {
                return Err(Refusal::OtherLimit(limit));
            } else {
                return Err(Refusal::Overlap);
            }
        }
        Ok(None)
    }

    /// A waiter claims its turn, or keeps its place.
    fn ask_again(
        &mut self,
        now: Instant,
        id: WaiterId,
        patience: Patience,
        hashed_keys: &[HashedKey<'_>],
        out: &mut impl Outside,
    ) -> Result<Acquired, Refusal> {
        let Some(waiter) = self.waiting.get_mut(id) else {
            return Ok(Acquired::NotGranted);
        };
        let (was, limit, place) = (waiter.state, waiter.decision.limit, waiter.place);
        let meets_key = waiter.decision.mirrors && meets_key(hashed_keys, out);
        let state = match (was, patience) {
            (State::Blocked, _) | (State::Absent | State::Polling, Patience::Try) => was,
            (State::Absent, Patience::Wait(_)) => State::Blocked,
            (_, Patience::Wait(patience)) => {
                waiter.deadline = now + patience;
                State::Blocked
            }
            (_, Patience::Queue(patience)) => {
                waiter.deadline = now + patience;
                State::Polling
            }
            (State::Reserved, Patience::Try) => State::Polling,
        };
        if state != State::Absent {
            self.waiting.set_state(id, state, Instant::NEVER);
        }

        let is_its_turn = match was {
            State::Reserved => hashed_keys
                .iter()
                .all(|hashed| self.has_room(now, hashed, limit)),
            _ => self.is_turn_of(now, hashed_keys, limit, Some(place)),
        };
        if meets_key {
            self.postpone(now, hashed_keys[0].key);
        } else if is_its_turn && let Some(grant) = self.grant_waiter(now, id, now, out) {
            return Ok(Acquired::Granted(grant));
        }
        if state != was {
            self.refuse_if_deadlocked(now, id)?;
            hashed_keys
                .iter()
                .for_each(|hashed| self.schedule(now, hashed));
        }
        Ok(match patience {
            Patience::Wait(_) => Acquired::Waiting(id),
            _ => Acquired::NotGranted,
        })
    }

    fn enqueue(
        &mut self,
        now: Instant,
        waiter: Waiter,
        hashed_keys: &[HashedKey<'_>],
    ) -> Result<Acquired, Refusal> {
        let most = self.settings.max_waiters;
        if self.waiting.name_count() + hashed_keys.len() > most {
            return Err(Refusal::QueueFull(format!(
                "this would pass fencepost.max-waiters ({most}), where a set counts for each name"
            )));
        }
        let (id, state) = (waiter.place.id, waiter.state);
        self.waiting.insert(waiter);
        self.refuse_if_deadlocked(now, id)?;
        hashed_keys
            .iter()
            .for_each(|hashed| self.schedule(now, hashed));
        Ok(match state {
            State::Blocked => Acquired::Waiting(id),
            _ => Acquired::NotGranted,
        })
    }

    /// Asks the policy about each name. Any objection wins; the least TTL and latest rank apply.
    #[inline(always)]
    fn ask_policy(
        &mut self,
        now: Instant,
        request: &Request<'_>,
        hashed_keys: &[HashedKey<'_>],
        will_wait: bool,
    ) -> Result<(Decision, i64), Refusal> {
        let max_ttl = self.settings.max_ttl;
        let mut decision = Decision {
            limit: request.limit,
            ttl: max_ttl,
            mirrors: request.mirrors,
            terms: SmallVec::new(),
        };
        if hashed_keys.len() > 1 {
            decision.terms.grow(hashed_keys.len());
        }
        let mut rank = i64::MIN;
        let mut nesting_steps = NESTING_STEPS;
        for hashed in hashed_keys {
            let facts = Facts {
                limit: request.limit,
                requested_ttl: request.ttl,
                priority: request.priority,
                wait: match request.patience {
                    Patience::Try => Millis::ZERO,
                    Patience::Wait(patience) | Patience::Queue(patience) => patience,
                },
                will_wait,
                ..self.facts(now, hashed, request.owner)
            };
            if self.policy.checks_nesting()
                && let Err(objection) = self.check_nesting(&facts, &mut nesting_steps)
            {
                return Err(self.note_objection(hashed.key.db, &facts, objection));
            }
            let offer = (self.policy.on_acquire(&facts))
                .map_err(|objection| self.note_objection(hashed.key.db, &facts, objection))?;

            let terms = Terms {
                hold_min: offer.terms.hold_min.min(max_ttl),
                expiry_delay: offer.terms.expiry_delay.min(max_ttl),
                ..offer.terms
            };
            decision.terms.push(terms);
            decision.ttl = decision.ttl.min(offer.ttl.max(Millis(1)));
            if terms.hold_max != Millis::ZERO {
                decision.ttl = decision.ttl.min(terms.hold_max);
            }
            if will_wait {
                rank = rank.max(self.policy.on_queue(&facts).unwrap_or_else(|objection| {
                    self.note_objection(hashed.key.db, &facts, objection);
                    i64::MAX
                }));
            }
        }
        Ok((decision, rank))
    }

    /// Fuel alone would not bound this, since leases that have run out cost none.
    fn check_nesting(&mut self, facts: &Facts<'_>, steps: &mut usize) -> Result<(), Objection> {
        for held in self.holdings.of(facts.owner).take(*steps) {
            *steps -= 1;
            let hashed = self.table.hash_key(held);
            if self
                .trusted_lease_of(facts.now, &hashed, facts.owner)
                .is_some()
            {
                self.policy.on_nest(facts, held.name)?;
            }
        }
        Ok(())
    }
}

/// Nothing says when such a key goes, so a waiter that meets one is looked at again and again.
fn meets_key(hashed_keys: &[HashedKey<'_>], out: &mut impl Outside) -> bool {
    hashed_keys.iter().any(|hashed| out.has_key(hashed.key))
}
