//! What the lock asks of an operator's rules.
//!
//! A policy only advises. The engine bounds every answer, and asks nothing during a hand-off or
//! a release whose answer it would act on.

use serde::{Deserialize, Serialize};

use crate::{Instant, Limit, Millis, Owner};

/// What a hook is told about one name of a request, or about one lease.
#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub now: Instant,
    pub name: &'a [u8],
    pub owner: Owner<'a>,
    pub limit: Limit,
    /// The `TTL` that the client gave.
    pub requested_ttl: Option<Millis>,
    /// What applies if neither client nor policy chooses: `default-ttl` for a new request, and
    /// the grant's own TTL for a lease.
    pub default_ttl: Millis,
    pub max_ttl: Millis,
    pub priority: i32,
    /// The `WAIT` or `QUEUE` that the client gave. Zero for one try.
    pub wait: Millis,
    /// Whether the request cannot be granted at once and will join the queue.
    pub will_wait: bool,
    pub holders: u32,
    /// Requests in this name's queue, not counting this one.
    pub waiters: u32,
    /// Time since the grant. Zero for a new request.
    pub held: Millis,
}

impl Facts<'_> {
    /// The TTL that applies with no policy.
    #[inline]
    pub fn builtin_ttl(&self) -> Millis {
        self.requested_ttl.unwrap_or(self.default_ttl)
    }
}

/// Conditions that stay with a grant, whatever later becomes of the policy. Zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// No renewal reaches further than this from the grant.
    pub hold_max: Millis,
    /// The name stays closed until this long after the grant, even if released.
    pub hold_min: Millis,
    /// The name stays closed for this long after an expiry.
    pub expiry_delay: Millis,
}

/// A policy's yes to a new request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub ttl: Millis,
    pub terms: Terms,
}

/// A policy's no. Each reason is one line of printable text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Objection {
    Denied(String),
    QueueFull(String),
    Fault(String),
}

/// How a lease ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Released,
    Expired,
    /// By `LOCK.REVOKE`, `LOCK.PURGE` or `LOCK.RECOVERY END`.
    Revoked,
    /// Replicas did not confirm the grant, and nobody was told of it.
    Withdrawn,
}

/// An operator's rules. The provided methods are the behaviour with no policy.
pub trait Policy {
    /// Starts a budget of work, which all hooks share until the next call. `names` is how many the
    /// command has.
    fn begin(&mut self, _names: usize) {}

    /// Changes whenever earlier places from [`on_queue`](Self::on_queue) stop being comparable
    /// with later ones. It never falls.
    fn generation(&self) -> u64 {
        0
    }

    /// Whether to keep the index of each owner's holds that `on_nest` needs.
    fn watches_nesting(&self) -> bool {
        false
    }

    /// Whether [`on_nest`](Self::on_nest) can still make a difference to the current request.
    /// Once it cannot, nothing else would bound the walk over the owner's holds.
    fn checks_nesting(&self) -> bool {
        self.watches_nesting()
    }

    fn on_acquire(&mut self, facts: &Facts<'_>) -> Result<Offer, Objection> {
        Ok(Offer {
            ttl: facts.builtin_ttl(),
            terms: Terms::default(),
        })
    }

    /// Asked once for each lock, named `held`, that the owner already holds.
    fn on_nest(&mut self, _facts: &Facts<'_>, _held: &[u8]) -> Result<(), Objection> {
        Ok(())
    }

    /// The place in the queue: lowest first, ties by arrival. An objection means the back.
    fn on_queue(&mut self, _facts: &Facts<'_>) -> Result<i64, Objection> {
        Ok(0)
    }

    /// After a fault the grant's own TTL applies.
    fn on_renew(&mut self, facts: &Facts<'_>) -> Result<Millis, Objection> {
        Ok(facts.builtin_ttl())
    }

    /// Whether [`on_end`](Self::on_end) is worth calling.
    fn watches_endings(&self) -> bool {
        false
    }

    /// An objection is only logged.
    fn on_end(&mut self, _facts: &Facts<'_>, _ending: Ending) -> Result<(), Objection> {
        Ok(())
    }
}

/// The requested or default TTL, first come first served.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoPolicy;

impl Policy for NoPolicy {}
