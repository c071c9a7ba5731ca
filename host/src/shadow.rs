//! A policy on trial: it is asked what the active one is asked, and only its dissent is kept.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use fencepost_abi::Hook;
use fencepost_core::policy::{Facts, Objection, Policy};

use crate::limits::StepFuel;
use crate::{Decision, Loaded, limits};

/// Names whose latest waiter is remembered.
const QUEUES: usize = 256;

/// A request that the shadow would have decided otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub hook: Hook,
    pub name: Vec<u8>,
    pub owner: Vec<u8>,
    pub active: String,
    pub shadow: String,
}

/// How a shadow compares with the active policy, since either was last changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Comparison {
    pub decisions: u64,
    pub differences: u64,
    /// The latest differences, newest first.
    pub samples: VecDeque<Difference>,
}

#[derive(Clone, Copy)]
struct Waiter {
    name_hash: u64,
    active_place: i64,
    shadow_place: i64,
}

pub(crate) struct Shadow {
    pub policy: Loaded,
    pub comparison: Comparison,
    latest: Vec<Option<Waiter>>,
    /// The fuel that the current step's differences count for.
    recording_fuel: u64,
}

impl Shadow {
    pub fn new(policy: Loaded) -> Self {
        Self {
            policy,
            comparison: Comparison::default(),
            latest: vec![None; QUEUES],
            recording_fuel: 0,
        }
    }

    pub fn begin(&mut self, names: usize) {
        self.policy.begin(names);
        self.recording_fuel = 0;
    }

    /// Itself, unless it has had its share of the current step. It must not double a large request.
    pub fn if_fuelled(&mut self) -> Option<&mut Self> {
        self.policy.may_call(self.has_fuel()).then_some(self)
    }

    fn has_fuel(&self) -> bool {
        self.policy.spent() + self.recording_fuel < StepFuel::of(self.policy.backend()).shadow
    }

    pub fn checks_nesting(&self) -> bool {
        self.policy.checks_nesting() && self.has_fuel()
    }

    /// Two refusals of one kind agree, whatever their words.
    pub fn compare(&mut self, hook: Hook, facts: &Facts<'_>, active: Decision, shadow: Decision) {
        self.comparison.decisions += 1;
        let agree = match (&active, &shadow) {
            (Decision::Object(a), Decision::Object(b)) => {
                std::mem::discriminant(a) == std::mem::discriminant(b)
            }
            _ => active == shadow,
        };
        if !agree {
            self.record(hook, facts, active.to_string(), shadow.to_string());
        }
    }

    /// Two policies' places mean nothing to each other. What can be compared is whether each puts
    /// this waiter ahead of the one that last joined the same queue.
    pub fn compare_places(
        &mut self,
        facts: &Facts<'_>,
        active: &Result<i64, Objection>,
        shadow: &Result<i64, Objection>,
    ) {
        self.comparison.decisions += 1;
        let mut hasher = DefaultHasher::new();
        facts.name.hash(&mut hasher);
        let this = Waiter {
            name_hash: hasher.finish(),
            active_place: *active.as_ref().unwrap_or(&i64::MAX),
            shadow_place: *shadow.as_ref().unwrap_or(&i64::MAX),
        };
        let last = self.latest[this.name_hash as usize % QUEUES].replace(this);
        let Some(last) = last.filter(|it| it.name_hash == this.name_hash && facts.waiters > 0)
        else {
            return;
        };
        let ahead = this.active_place < last.active_place;
        if ahead != (this.shadow_place < last.shadow_place) {
            let words = |ahead| match ahead {
                true => "ahead of the previous waiter".to_owned(),
                false => "behind the previous waiter".to_owned(),
            };
            self.record(Hook::Queue, facts, words(ahead), words(!ahead));
        }
    }

    fn record(&mut self, hook: Hook, facts: &Facts<'_>, active: String, shadow: String) {
        self.recording_fuel += limits::DIFFERENCE_COST;
        self.comparison.differences += 1;
        self.comparison.samples.truncate(limits::SHADOW_SAMPLES - 1);
        self.comparison.samples.push_front(Difference {
            hook,
            name: facts.name.to_vec(),
            owner: facts.owner.0.to_vec(),
            active,
            shadow,
        });
    }
}
