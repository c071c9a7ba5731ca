//! A request arrives: it is a resend, or it is granted, queued or refused.

use smallvec::SmallVec;

use super::{Engine, HoldBuf};
use crate::bounds::{NESTING_STEPS, SET_NAMES};
use crate::policy::{Ending, Facts, Objection, Policy, Terms};
use crate::table::Spot;
use crate::waiting::{Decision, Place, State, Waiter};
use crate::{
    Answer, Change, Grant, Hold, Instant, Lease, Limit, Millis, Outside, Owner, Refusal, WaiterId,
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
        spots: &[Spot<'_>],
        request: &Request<'_>,
        out: &mut impl Outside,
    ) -> Result<Acquired, Refusal> {
        self.settings.check_ttl(request.ttl)?;
        self.begin_step(spots.len());
        let mut is_any_in_use = false;
        for spot in spots {
            is_any_in_use |= self.table.get(spot).is_some() || self.is_awaited(spot);
        }
        if is_any_in_use && let Some(acquired) = self.resend(now, spots, request, out)? {
            return Ok(acquired);
        }

        let is_open = (!is_any_in_use && self.recovery.holdbacks().is_empty())
            || self.is_turn_of(now, spots, request.limit, None);
        let will_wait = !is_open && request.patience != Patience::Try;
        let (decision, rank) = self.decide(now, request, spots, will_wait)?;
        if !is_open {
            let (state, patience) = match request.patience {
                Patience::Try => return Ok(Acquired::NotGranted),
                Patience::Wait(patience) => (State::Blocked, patience),
                Patience::Queue(patience) => (State::Polling, patience),
            };
            let place = self.waiting.next_place(self.policy.generation(), rank);
            if !self.is_turn_of(now, spots, request.limit, Some(place)) {
                let waiter = Waiter {
                    db: spots[0].key.db,
                    names: spots.iter().map(|spot| spot.key.name.into()).collect(),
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
                return self.enqueue(now, waiter, spots);
            }
        }
        let grant = self.grant(now, spots, request.owner, &decision, out);
        Ok(Acquired::Granted(grant))
    }

    /// Brings the names up to date, and answers the request if it repeats an earlier one.
    fn resend(
        &mut self,
        now: Instant,
        spots: &[Spot<'_>],
        request: &Request<'_>,
        out: &mut impl Outside,
    ) -> Result<Option<Acquired>, Refusal> {
        self.settle_all(now, spots, out);
        if let Some(grant) = self.resend_by_holder(now, request, spots)? {
            return Ok(Some(Acquired::Granted(grant)));
        }
        let waiter = self.resend_by_waiter(now, request, spots, out)?;
        (waiter.map(|id| self.ask_again(now, id, request.patience, spots, out))).transpose()
    }

    #[inline]
    pub(super) fn is_awaited(&self, spot: &Spot<'_>) -> bool {
        self.waiting.queue(spot.key).is_some()
    }

    /// Whether each name has room, and nobody in line ahead of `place`. `None` is the very back.
    #[inline]
    pub(super) fn is_turn_of(
        &self,
        now: Instant,
        spots: &[Spot<'_>],
        limit: Limit,
        place: Option<Place>,
    ) -> bool {
        spots.iter().all(|spot| {
            let head = self.waiting.queue(spot.key).and_then(|queue| queue.head());
            head.is_none_or(|head| place.is_some_and(|place| place <= head))
                && self.has_room(now, spot, limit)
        })
    }

    /// The one place where a lease begins.
    #[inline(always)]
    pub(super) fn grant(
        &mut self,
        now: Instant,
        spots: &[Spot<'_>],
        owner: Owner<'_>,
        decision: &Decision,
        out: &mut impl Outside,
    ) -> Grant {
        let (token, ttl) = (self.tokens.next(now), decision.ttl);
        let mut reopens = now;
        for (spot, &terms) in spots.iter().zip(&decision.terms) {
            if self.table.get(spot).is_some() {
                self.withdraw_lapsed(now, spot, owner, out);
            }
            let lease = Lease {
                token,
                granted: now,
                deadline: now + ttl,
                ttl,
                revision: 0,
                limit: decision.limit,
                terms,
            };
            reopens = reopens.max(lease.reopens());
            self.insert_hold(spot, Hold { owner, lease });
            out.changed(spot.key, Change::Granted(Hold { owner, lease }));
        }
        self.insight.grants += 1;
        if !self.waiting.is_empty() && spots.iter().any(|spot| self.is_awaited(spot)) {
            spots.iter().for_each(|spot| self.schedule(now, spot));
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

    /// A crowd's expiries end a batch at a time, so this owner's may still be there.
    fn withdraw_lapsed(
        &mut self,
        now: Instant,
        spot: &Spot<'_>,
        owner: Owner<'_>,
        out: &mut impl Outside,
    ) {
        if let Some(lapsed) = self.table.get(spot).and_then(|lock| lock.of(owner)) {
            let lapsed = HoldBuf::from(lapsed);
            self.end(now, spot, lapsed.as_hold(), Ending::Withdrawn, out);
        }
    }

    fn resend_by_holder(
        &mut self,
        now: Instant,
        request: &Request<'_>,
        spots: &[Spot<'_>],
    ) -> Result<Option<Grant>, Refusal> {
        let held: SmallVec<[Lease; 1]> = (spots.iter())
            .filter_map(|spot| self.trusted_lease_of(now, spot, request.owner))
            .collect();
        let Some(first) = held.iter().min_by_key(|lease| lease.deadline) else {
            return Ok(None);
        };
        if held.len() < spots.len() || held.iter().any(|lease| lease.token != first.token) {
            return Err(Refusal::Overlap);
        }
        if first.limit != request.limit {
            return Err(Refusal::OtherLimit(first.limit));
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
        spots: &[Spot<'_>],
        out: &mut impl Outside,
    ) -> Result<Option<WaiterId>, Refusal> {
        let awaited_before = self.waiting.name_count();
        for spot in spots {
            let id = self
                .waiting
                .queue(spot.key)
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
                .eq(spots.iter().map(|spot| spot.key.name));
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
        spots: &[Spot<'_>],
        out: &mut impl Outside,
    ) -> Result<Acquired, Refusal> {
        let Some(waiter) = self.waiting.get_mut(id) else {
            return Ok(Acquired::NotGranted);
        };
        let (was, limit, place) = (waiter.state, waiter.decision.limit, waiter.place);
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
            State::Reserved => spots.iter().all(|spot| self.has_room(now, spot, limit)),
            _ => self.is_turn_of(now, spots, limit, Some(place)),
        };
        if is_its_turn && let Some(grant) = self.grant_waiter(now, id, now, out) {
            return Ok(Acquired::Granted(grant));
        }
        if state != was {
            self.refuse_if_deadlocked(now, id)?;
            spots.iter().for_each(|spot| self.schedule(now, spot));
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
        spots: &[Spot<'_>],
    ) -> Result<Acquired, Refusal> {
        let most = self.settings.max_waiters;
        if self.waiting.name_count() + spots.len() > most {
            return Err(Refusal::QueueFull(format!(
                "this would pass fencepost.max-waiters ({most}), where a set counts for each name"
            )));
        }
        let (id, state) = (waiter.place.id, waiter.state);
        self.waiting.insert(waiter);
        self.refuse_if_deadlocked(now, id)?;
        spots.iter().for_each(|spot| self.schedule(now, spot));
        Ok(match state {
            State::Blocked => Acquired::Waiting(id),
            _ => Acquired::NotGranted,
        })
    }

    /// Asks the policy about each name. Any objection wins; the least TTL and latest rank apply.
    #[inline(always)]
    fn decide(
        &mut self,
        now: Instant,
        request: &Request<'_>,
        spots: &[Spot<'_>],
        will_wait: bool,
    ) -> Result<(Decision, i64), Refusal> {
        let max_ttl = self.settings.max_ttl;
        let mut decision = Decision {
            limit: request.limit,
            ttl: max_ttl,
            terms: SmallVec::new(),
        };
        if spots.len() > 1 {
            decision.terms.grow(spots.len());
        }
        let mut rank = i64::MIN;
        let mut nesting_steps = NESTING_STEPS;
        for spot in spots {
            let facts = Facts {
                limit: request.limit,
                requested_ttl: request.ttl,
                priority: request.priority,
                wait: match request.patience {
                    Patience::Try => Millis::ZERO,
                    Patience::Wait(patience) | Patience::Queue(patience) => patience,
                },
                will_wait,
                ..self.facts(now, spot, request.owner)
            };
            if self.policy.checks_nesting()
                && let Err(objection) = self.check_nesting(&facts, &mut nesting_steps)
            {
                return Err(self.note_objection(spot.key.db, &facts, objection));
            }
            let offer = (self.policy.on_acquire(&facts))
                .map_err(|objection| self.note_objection(spot.key.db, &facts, objection))?;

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
                    self.note_objection(spot.key.db, &facts, objection);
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
            let spot = self.table.spot(held);
            if self
                .trusted_lease_of(facts.now, &spot, facts.owner)
                .is_some()
            {
                self.policy.on_nest(facts, held.name)?;
            }
        }
        Ok(())
    }
}
