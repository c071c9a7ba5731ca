//! What operators can see of the lock's past: counters, percentiles, a log and rankings.
//! All of it has a fixed size.

mod ranking;
mod views;

use std::collections::VecDeque;

use hdrhistogram::Histogram;

pub(crate) use self::ranking::Ranking;
pub use self::views::{Blocker, Link, Listed, LockView, Rank, RankBy, WaiterView};
use crate::bounds::{LOG_DETAIL_BYTES, LOG_ENTRIES};
use crate::{Instant, Key, KeyBuf, Millis, Owner};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Expired,
    Revoked,
    Deadlock,
    Denied,
    Fault,
    Unconfirmed,
}

impl Event {
    pub fn name(self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::Revoked => "revoked",
            Self::Deadlock => "deadlock",
            Self::Denied => "denied",
            Self::Fault => "fault",
            Self::Unconfirmed => "unconfirmed",
        }
    }
}

#[derive(Debug)]
pub struct LogEntry {
    pub id: u64,
    pub at: Instant,
    pub event: Event,
    pub key: KeyBuf,
    pub owner: Box<[u8]>,
    pub detail: String,
}

/// A distribution of durations, to two significant digits.
pub struct Durations(Histogram<u64>);

impl Default for Durations {
    fn default() -> Self {
        Self(Histogram::new_with_max(Millis::MAX.micros(), 2).expect("the bounds are valid"))
    }
}

impl Durations {
    pub fn quantile_us(&self, quantile: f64) -> u64 {
        self.0.value_at_quantile(quantile)
    }
}

#[derive(Default)]
pub struct Insight {
    pub grants: u64,
    pub renewals: u64,
    pub releases: u64,
    pub timeouts: u64,
    /// Of requests that joined a queue, granted or not.
    pub waits: Durations,
    pub holds: Durations,
    pub(crate) longest_waits: Ranking,
    pub(crate) longest_holds: Ranking,
    events: [u64; Event::Unconfirmed as usize + 1],
    log: VecDeque<LogEntry>,
}

impl Insight {
    pub fn count(&self, event: Event) -> u64 {
        self.events[event as usize]
    }

    /// Newest first.
    pub fn log(&self) -> impl ExactSizeIterator<Item = &LogEntry> {
        self.log.iter()
    }

    pub fn note(
        &mut self,
        at: Instant,
        event: Event,
        key: Key<'_>,
        owner: Owner<'_>,
        mut detail: String,
    ) {
        detail.truncate(detail.floor_char_boundary(LOG_DETAIL_BYTES));
        detail.shrink_to_fit();
        self.events[event as usize] += 1;
        let id = self.log.front().map_or(0, |newest| newest.id + 1);
        self.log.truncate(LOG_ENTRIES - 1);
        self.log.push_front(LogEntry {
            id,
            at,
            event,
            key: key.into(),
            owner: owner.0.into(),
            detail,
        });
    }

    pub(crate) fn waited(&mut self, now: Instant, key: Key<'_>, since: Instant) {
        self.waits.0.saturating_record(now.micros_since(since));
        self.longest_waits.offer(now, key, now - since);
    }

    #[inline]
    pub(crate) fn held(&mut self, until: Instant, key: Key<'_>, since: Instant) {
        self.holds.0.saturating_record(until.micros_since(since));
        self.longest_holds.offer(until, key, until - since);
    }
}
