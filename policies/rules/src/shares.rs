//! Weighted fair queueing between tenants, one queue at a time.
//!
//! A tenant's waiters get places `TURN / weight` apart, so a tenant with three times the weight
//! has three times as many in any stretch of the queue. A tenant with nobody waiting starts from
//! the place now being served: it earns no credit while idle, and pays nothing for having had the
//! lock to itself. No hook sees a hand-off, so that place is worked out from the queue's length.

use std::hash::{DefaultHasher, Hasher};

use fencepost_policy::Request;

use crate::config::Share;

/// The distance between the places of a tenant of weight 1.
const TURN: i64 = 10_000;
/// Queues remembered. A fixed table, since growing one would spend a request's fuel.
const QUEUES: usize = 2048;
/// Slots in which a queue may sit. A newcomer takes the one that has been quiet the longest.
const WAYS: usize = 8;

#[derive(Default)]
pub struct Queues(Vec<Queue>);

#[derive(Clone, Default)]
struct Queue {
    name_hash: u64,
    used_ms: i64,
    /// When the queue was last empty. Places count from here.
    start_us: i64,
    /// Each tenant's latest place, and then that of the owners who match no tenant.
    latest: Vec<i64>,
}

impl Queues {
    pub fn new() -> Self {
        Self(vec![Queue::default(); QUEUES])
    }

    pub fn place(&mut self, shares: &[Share], request: &Request) -> i64 {
        let mut hasher = DefaultHasher::new();
        hasher.write(request.name);
        let name_hash = hasher.finish();
        let ways = &mut self.0[name_hash as usize % (QUEUES / WAYS) * WAYS..][..WAYS];
        let queue = (ways.iter_mut())
            .min_by_key(|it| (it.name_hash != name_hash, it.used_ms))
            .expect("there are several ways");
        if request.waiters == 0 || queue.name_hash != name_hash {
            queue.name_hash = name_hash;
            queue.start_us = request.now_ms * 1000;
            queue.latest.clear();
        }
        queue.latest.resize(shares.len() + 1, 0);
        queue.used_ms = request.now_ms;

        let weight = |tenant: usize| shares.get(tenant).map_or(1, |it| i64::from(it.weight));
        let tenant = (0..shares.len())
            .filter(|&it| {
                request
                    .owner
                    .starts_with(shares[it].owner_prefix.as_bytes())
            })
            .max_by_key(|&it| shares[it].owner_prefix.len())
            .unwrap_or(shares.len());
        let serving = now_serving(&queue.latest, weight, request.waiters);
        queue.latest[tenant] = queue.latest[tenant].max(serving) + TURN / weight(tenant);
        queue.start_us + queue.latest[tenant]
    }
}

/// The place beyond which exactly `waiters` places have been given out.
fn now_serving(latest: &[i64], weight: impl Fn(usize) -> i64, waiters: u32) -> i64 {
    // Each round leaves out the tenants whom the last estimate had passed, and so raises it.
    let mut serving = i64::MIN;
    loop {
        let (mut places, mut weights) = (0, 0);
        for (tenant, &place) in latest.iter().enumerate() {
            if place > serving {
                places += place * weight(tenant);
                weights += weight(tenant);
            }
        }
        match (places - i64::from(waiters) * TURN).checked_div(weights) {
            Some(estimate) if estimate > serving => serving = estimate,
            _ => return serving,
        }
    }
}
