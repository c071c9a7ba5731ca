//! Putting a made-up question to a policy, and describing what it decides.

use std::fmt;

use fencepost_abi::Hook;
use fencepost_core::Millis;
use fencepost_core::policy::{Ending, Facts, Objection, Offer, Policy};

use crate::Loaded;

/// A hook, with what it is told beyond the facts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question<'a> {
    Acquire,
    Renew,
    Queue,
    Nest(&'a [u8]),
    End(Ending),
}

impl Question<'_> {
    pub fn hook(self) -> Hook {
        match self {
            Self::Acquire => Hook::Acquire,
            Self::Renew => Hook::Renew,
            Self::Queue => Hook::Queue,
            Self::Nest(_) => Hook::Nest,
            Self::End(_) => Hook::End,
        }
    }
}

/// The answer of any hook.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Grant(Offer),
    Renew(Millis),
    Place(i64),
    Allow,
    Object(Objection),
}

impl Decision {
    pub(crate) fn of<T>(answer: Result<T, Objection>, yes: impl FnOnce(T) -> Self) -> Self {
        answer.map_or_else(Self::Object, yes)
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Grant(Offer { ttl, terms }) => {
                write!(f, "grant ttl_ms={}", ttl.0)?;
                [
                    ("hold_max_ms", terms.hold_max.0),
                    ("hold_min_ms", terms.hold_min.0),
                    ("expiry_delay_ms", terms.expiry_delay.0),
                ]
                .into_iter()
                .filter(|&(_, ms)| ms > 0)
                .try_for_each(|(term, ms)| write!(f, " {term}={ms}"))
            }
            Self::Renew(ttl) => write!(f, "renew ttl_ms={}", ttl.0),
            Self::Place(place) => write!(f, "place {place}"),
            Self::Allow => f.write_str("ok"),
            Self::Object(Objection::Denied(why)) => write!(f, "POLICYDENIED {why}"),
            Self::Object(Objection::QueueFull(why)) => write!(f, "QUEUEFULL {why}"),
            Self::Object(Objection::Fault(why)) => write!(f, "POLICYFAULT {why}"),
        }
    }
}

/// A decision and what it cost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub decision: Decision,
    pub fuel: u64,
}

impl Loaded {
    /// Asks one hook as a request of its own. The policy may learn from it, so to try a policy
    /// that is in use, ask a [`fresh`](Self::fresh) copy.
    pub fn answer(&mut self, question: Question<'_>, facts: &Facts<'_>) -> Verdict {
        let (fuel, faults) = (self.stats().fuel, self.stats().faults);
        self.begin(1);
        let decision = match question {
            Question::Acquire => Decision::of(self.on_acquire(facts), Decision::Grant),
            Question::Renew => Decision::of(self.on_renew(facts), Decision::Renew),
            Question::Queue => Decision::of(self.on_queue(facts), Decision::Place),
            Question::Nest(held) => Decision::of(self.on_nest(facts, held), |()| Decision::Allow),
            Question::End(how) => Decision::of(self.on_end(facts, how), |()| Decision::Allow),
        };
        let stats = self.stats();
        Verdict {
            // A trial shows even a fault that `ONFAULT BUILTIN` would hide from the client.
            decision: match &stats.last_fault {
                Some(why) if stats.faults > faults => {
                    Decision::Object(Objection::Fault(why.clone()))
                }
                _ => decision,
            },
            fuel: stats.fuel - fuel,
        }
    }
}
