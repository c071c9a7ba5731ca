//! A grant is renewed, checked or ended.

use smallvec::SmallVec;

use super::{Engine, HoldBuf};
use crate::insight::Event;
use crate::policy::{Ending, Facts, Objection, Policy};
use crate::table::HashedKey;
use crate::{
    Change, Grant, Hold, Instant, Lease, Limit, Loss, Millis, Outside, Owner, Refusal, Token,
};

impl<P: Policy> Engine<P> {
    /// Extends every lease or none, and gives the least time left as the grant's `ttl`.
    pub fn renew(
        &mut self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        (owner, token): (Owner<'_>, Token),
        ttl: Option<Millis>,
        out: &mut impl Outside,
    ) -> Result<Grant, Refusal> {
        self.settings.check_ttl(ttl)?;
        self.begin_step(hashed_keys.len());
        self.expire_and_serve_all(now, hashed_keys, out);
        let leases = (hashed_keys.iter())
            .map(|hashed| self.trusted_lease(now, hashed, Some(owner), token))
            .collect::<Result<SmallVec<[Lease; 1]>, _>>()?;

        let mut deadline = now + self.settings.max_ttl;
        for (hashed, &lease) in hashed_keys.iter().zip(&leases) {
            let facts = Facts {
                requested_ttl: ttl,
                ..self.lease_facts(now, hashed, Hold { owner, lease })
            };
            let wanted = match self.policy.on_renew(&facts) {
                Ok(ttl) => now + ttl,
                Err(fault @ Objection::Fault(_)) => {
                    self.note_objection(hashed.key.db, &facts, fault);
                    now + lease.ttl
                }
                Err(denial) => return Err(self.note_objection(hashed.key.db, &facts, denial)),
            };
            if lease.cap() <= lease.deadline && lease.deadline < wanted {
                let denial = Objection::Denied(format!(
                    "the longest hold allowed is {} ms; the lease ends in {} ms",
                    lease.terms.hold_max.0,
                    (lease.deadline - now).0
                ));
                return Err(self.note_objection(hashed.key.db, &facts, denial));
            }
            deadline = deadline.min(wanted).min(lease.cap());
        }

        self.insight.renewals += 1;
        let (mut least, mut reopens) = (Instant::NEVER, now);
        for (hashed, &old) in hashed_keys.iter().zip(&leases) {
            let lease = old.until(deadline.max(old.deadline));
            (least, reopens) = (least.min(lease.deadline), reopens.max(lease.reopens()));
            self.replace_lease(hashed, Hold { owner, lease: old }, lease);
            let change = match old.deadline < deadline {
                true => Change::Renewed,
                false => Change::Restated,
            };
            out.changed(hashed.key, change(Hold { owner, lease }));
        }
        Ok(Grant {
            token,
            ttl: least - now,
            at: now,
            is_new: false,
            awaits: self.table.ledger.cover(now, reopens),
        })
    }

    /// Frees what the grant still holds. False means that all of it was released before.
    #[inline(always)]
    pub fn release(
        &mut self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        (owner, token): (Owner<'_>, Token),
        out: &mut impl Outside,
    ) -> Result<bool, Refusal> {
        self.begin_step(hashed_keys.len());
        let mut missing = Vec::new();
        for hashed in hashed_keys {
            match self.live_lease(now, hashed, owner) {
                Some(lease) if lease.token == token => {
                    self.end(now, hashed, Hold { owner, lease }, Ending::Released, out);
                }
                _ => missing.push(hashed.clone()),
            }
        }
        let released_any = missing.len() < hashed_keys.len();
        self.insight.releases += u64::from(released_any);
        if missing.is_empty() {
            self.serve_all(now, hashed_keys, out);
            return Ok(true);
        }
        self.expire_and_serve_all(now, hashed_keys, out);
        let losses = self.losses(now, &missing, Some(owner), token);
        match losses.into_iter().find(|loss| *loss != Loss::Released) {
            Some(loss) => Err(Refusal::NotHeld(loss)),
            None => Ok(released_any),
        }
    }

    /// Time left. It changes nothing.
    pub fn check(
        &self,
        now: Instant,
        hashed: &HashedKey<'_>,
        token: Token,
    ) -> Result<Millis, Refusal> {
        let lease = self.trusted_lease(now, hashed, None, token)?;
        Ok(lease.deadline - now)
    }

    /// Ends one grant, or the closure that it left, and says whether there was one.
    pub fn revoke(
        &mut self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        (token, ending): (Token, Ending),
        out: &mut impl Outside,
    ) -> bool {
        self.begin_step(hashed_keys.len());
        self.expire_and_serve_all(now, hashed_keys, out);
        let mut revoked_any = false;
        for hashed in hashed_keys {
            if let Some(hold) = self
                .table
                .get(hashed)
                .and_then(|lock| lock.with_token(token))
            {
                self.end(now, hashed, HoldBuf::from(hold).as_hold(), ending, out);
                revoked_any = true;
            }
        }
        self.serve_all(now, hashed_keys, out);
        revoked_any
    }

    /// The one place where a lease ends.
    #[inline(always)]
    pub(super) fn end(
        &mut self,
        now: Instant,
        hashed: &HashedKey<'_>,
        hold: Hold<'_>,
        ending: Ending,
        out: &mut impl Outside,
    ) {
        let was_open = hold.lease.limit != Limit::Closed;
        let change = match hold.lease.closure(now, ending) {
            Some(lease) => {
                self.replace_lease(hashed, hold, lease);
                Change::Closed(Hold { lease, ..hold }, ending)
            }
            None => {
                self.remove_hold(hashed, hold);
                Change::Ended(hold, was_open.then_some(ending))
            }
        };
        out.changed(hashed.key, change);
        if was_open {
            self.note_ending(now, hashed, hold, ending);
        }
    }

    #[inline(always)]
    fn note_ending(
        &mut self,
        now: Instant,
        hashed: &HashedKey<'_>,
        hold: Hold<'_>,
        ending: Ending,
    ) {
        let Hold { owner, lease } = hold;
        let ended = now.min(lease.deadline);
        self.endings.note(hashed, owner, lease.token, ending);
        self.insight.held(ended, hashed.key, lease.granted);
        if ending != Ending::Released || self.policy.watches_endings() {
            self.report_ending(now, hashed, hold, ending);
        }
    }

    /// Tells the log and the policy.
    fn report_ending(
        &mut self,
        now: Instant,
        hashed: &HashedKey<'_>,
        hold: Hold<'_>,
        ending: Ending,
    ) {
        let Hold { owner, lease } = hold;
        let held = now.min(lease.deadline) - lease.granted;
        let event = match ending {
            Ending::Released => None,
            Ending::Expired => Some(Event::Expired),
            Ending::Revoked => Some(Event::Revoked),
            Ending::Withdrawn => return,
        };
        if let Some(event) = event {
            let detail = format!("token {}, held for {} ms", lease.token.0, held.0);
            self.insight.note(now, event, hashed.key, owner, detail);
        }
        if self.policy.watches_endings() {
            let facts = Facts {
                held,
                ..self.lease_facts(now, hashed, hold)
            };
            if let Err(objection) = self.policy.on_end(&facts, ending) {
                self.note_objection(hashed.key.db, &facts, objection);
            }
        }
    }

    fn lease_facts<'a>(&self, now: Instant, hashed: &HashedKey<'a>, hold: Hold<'a>) -> Facts<'a> {
        Facts {
            limit: hold.lease.limit,
            default_ttl: hold.lease.ttl,
            held: now - hold.lease.granted,
            ..self.facts(now, hashed, hold.owner)
        }
    }

    fn trusted_lease(
        &self,
        now: Instant,
        hashed: &HashedKey<'_>,
        owner: Option<Owner<'_>>,
        token: Token,
    ) -> Result<Lease, Refusal> {
        let hold = self
            .table
            .get(hashed)
            .and_then(|lock| lock.with_token(token));
        hold.filter(|hold| owner.is_none_or(|owner| owner == hold.owner))
            .filter(|hold| self.is_trusted(now, hashed, &hold.lease))
            .map(|hold| hold.lease)
            .ok_or_else(|| {
                Refusal::NotHeld(self.losses(now, std::slice::from_ref(hashed), owner, token)[0])
            })
    }

    /// For each name, the first known reason why this grant does not hold it.
    #[cold]
    fn losses(
        &self,
        now: Instant,
        hashed_keys: &[HashedKey<'_>],
        owner: Option<Owner<'_>>,
        token: Token,
    ) -> Vec<Loss> {
        let endings = self.endings.find(hashed_keys, owner, token);
        let loss = |(hashed, ending): (&HashedKey<'_>, Option<Ending>)| {
            let lock = self.table.get(hashed);
            let own = lock.and_then(|lock| lock.with_token(token));
            let own = own.filter(|hold| owner.is_none_or(|owner| owner == hold.owner));
            let is_anothers = |hold: Hold<'_>| hold.lease.is_live(now) && Some(hold.owner) != owner;
            match ending.map(Loss::from).filter(|loss| *loss != Loss::Unknown) {
                Some(loss) => loss,
                None if own.is_some_and(|hold| hold.lease.deadline <= now) => Loss::Expired,
                None if own.is_some_and(|hold| hold.lease.is_doubted()) => Loss::Recovery,
                None if self.recovery.closed_until(now, hashed).is_some() => Loss::Recovery,
                None if lock.is_some_and(|l| l.holds().take(2).any(is_anothers)) => {
                    Loss::OtherOwner
                }
                None => Loss::Unknown,
            }
        };
        hashed_keys.iter().zip(endings).map(loss).collect()
    }
}
