//! Judges a history by the contract alone. It shares no code with the lock.
//!
//! An unanswered call may have been applied. So an owner's grant may date from its first
//! acquire, it stops relying on the lock at its first release, and only an answered renewal
//! lets it rely for longer.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::history::{Answer, EXCLUSIVE, Job, Moment, Name, Verb};

#[derive(Clone, Debug, PartialEq)]
pub enum Violation {
    /// More owners relied on a name at once than one of them allows.
    Overlap(Name, Vec<Hold>),
    /// The second grant shares the first one's token, or came later with a smaller one.
    TokenOrder(Name, Hold, Hold),
    Starved {
        owner: u64,
    },
    Unexpected {
        owner: u64,
        reply: Box<str>,
    },
}

/// A grant as its owner knew it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hold {
    pub owner: u64,
    pub token: u64,
    limit: u32,
    /// The grant was made between `asked` and `from`.
    asked: Moment,
    /// The owner relied on it from `from` to `until`, which is earlier if the answer came too late.
    from: Moment,
    until: Moment,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub grants: usize,
    pub violations: Vec<Violation>,
}

pub fn check(history: &[Job]) -> Verdict {
    let mut verdict = Verdict::default();
    let mut by_name: BTreeMap<Name, Vec<Hold>> = BTreeMap::new();
    for job in history {
        let owner = job.owner;
        for call in &job.calls {
            if let Answer::Unexpected(reply) = call.answer.clone() {
                let violation = Violation::Unexpected { owner, reply };
                verdict.violations.push(violation);
            }
        }
        if let Some(hold) = Hold::of(job) {
            verdict.grants += 1;
            for &name in &job.names {
                by_name.entry(name).or_default().push(hold);
            }
        } else if job.insists {
            verdict.violations.push(Violation::Starved { owner });
        }
    }
    for (name, mut holds) in by_name {
        holds.sort_by_key(|hold| hold.from);
        verdict.violations.extend(overlaps(name, &holds));
        verdict.violations.extend(disorders(name, &holds));
    }
    verdict
}

impl Hold {
    fn of(job: &Job) -> Option<Self> {
        let mut hold = job.calls.iter().find_map(|call| match call.answer {
            Answer::Granted { token, lease } => Some(Self {
                owner: job.owner,
                token,
                limit: job.limit,
                asked: job.calls[0].sent,
                from: call.ended,
                until: call.sent + lease,
            }),
            _ => None,
        })?;
        for call in &job.calls {
            match (call.verb, &call.answer) {
                (Verb::Renew, &Answer::Number(left_ms)) => {
                    hold.until = hold.until.max(call.sent + Duration::from_millis(left_ms));
                }
                (Verb::Release, _) => hold.until = hold.until.min(call.sent),
                _ => {}
            }
        }
        Some(hold)
    }

    fn relied_on(&self) -> bool {
        self.from <= self.until
    }
}

/// `holds` are in the order of `from`.
fn overlaps(name: Name, holds: &[Hold]) -> Vec<Violation> {
    let mut found = Vec::new();
    let mut live: Vec<Hold> = Vec::new();
    for hold in holds.iter().filter(|hold| hold.relied_on()) {
        live.retain(|earlier| earlier.until > hold.from);
        live.push(*hold);
        if live.iter().any(|each| (each.limit as usize) < live.len()) {
            found.push(Violation::Overlap(name, live.clone()));
        }
    }
    found
}

/// One grant is known to precede another if it was answered before the other was asked for, or
/// if both were relied on, it first, and either is exclusive. `holds` are in the order of `from`.
fn disorders(name: Name, holds: &[Hold]) -> Vec<Violation> {
    let raise = |highest: Option<Hold>, hold: &Hold| {
        highest.filter(|h| h.token > hold.token).or(Some(*hold))
    };
    let mut found = Vec::new();
    let mut by_token = BTreeMap::new();
    // The hold with the highest token among the first n answered, at index n.
    let mut answered = vec![None];
    let (mut relied, mut exclusive) = (None, None);
    for (index, hold) in holds.iter().enumerate() {
        let before_asked = holds[..index].partition_point(|earlier| earlier.from < hold.asked);
        let mut earlier = [
            by_token.insert(hold.token, *hold),
            answered[before_asked],
            None,
        ];
        answered.push(raise(answered[index], hold));
        if hold.relied_on() {
            earlier[2] = exclusive;
            if hold.limit == EXCLUSIVE {
                earlier[2] = relied;
                exclusive = raise(exclusive, hold);
            }
            relied = raise(relied, hold);
        }
        let above = earlier.iter().flatten().find(|e| e.token >= hold.token);
        found.extend(above.map(|above| Violation::TokenOrder(name, *above, *hold)));
    }
    found
}

impl Verdict {
    pub fn overlaps(&self) -> usize {
        self.count(|violation| matches!(violation, Violation::Overlap(..)))
    }

    pub fn disorders(&self) -> usize {
        self.count(|violation| matches!(violation, Violation::TokenOrder(..)))
    }

    fn count(&self, kind: fn(&&Violation) -> bool) -> usize {
        self.violations.iter().filter(kind).count()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (overlaps, disorders) = (self.overlaps(), self.disorders());
        let others = self.violations.len() - overlaps - disorders;
        write!(
            f,
            "{} grants, {overlaps} overlaps, {disorders} tokens out of order, {others} other violations",
            self.grants
        )?;
        let mut first = self.violations.iter().take(8);
        first.try_for_each(|violation| write!(f, "\n  {violation:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::super::history::{Call, SHARED};
    use super::*;

    fn call(verb: Verb, sent: u64, ended: u64, answer: Answer) -> Call {
        Call {
            verb,
            sent: Duration::from_millis(sent),
            ended: Duration::from_millis(ended),
            answer,
        }
    }

    /// An exclusive grant of name 0, whose lease ends 100 ms after it was asked for.
    fn grant(token: u64, sent: u64, ended: u64) -> Job {
        let lease = Duration::from_millis(100);
        let answer = Answer::Granted { token, lease };
        Job {
            owner: sent,
            names: vec![0],
            limit: EXCLUSIVE,
            insists: true,
            calls: vec![call(Verb::Acquire, sent, ended, answer)],
        }
    }

    impl Job {
        fn then(mut self, verb: Verb, sent: u64, answer: Answer) -> Self {
            self.calls.push(call(verb, sent, sent + 50, answer));
            self.calls.sort_by_key(|call| call.sent);
            self
        }

        fn limit(self, limit: u32) -> Self {
            Self { limit, ..self }
        }

        fn names(self, names: &[Name]) -> Self {
            let names = names.to_vec();
            Self { names, ..self }
        }
    }

    #[test]
    #[rustfmt::skip]
    fn histories_get_their_verdicts() {
        use Answer::{Number, Unknown};
        use Verb::{Acquire, Release, Renew};
        let counted = |limit, at| grant(at, at, at + 1).limit(limit);
        let cases = [
            ("in turn", vec![grant(1, 0, 1), grant(2, 100, 101)], (0, 0)),
            ("inside a lease", vec![grant(1, 0, 1), grant(2, 98, 99)], (1, 0)),
            ("an unanswered release", vec![grant(1, 0, 1).then(Release, 10, Unknown), grant(2, 11, 12)], (0, 0)),
            ("an answered renewal", vec![grant(1, 0, 1).then(Renew, 50, Number(100)), grant(2, 120, 121)], (1, 0)),
            ("an unanswered renewal", vec![grant(1, 0, 1).then(Renew, 50, Unknown), grant(2, 120, 121)], (0, 0)),
            ("an answer after its lease", vec![grant(1, 0, 150), grant(2, 110, 111)], (0, 0)),
            ("a smaller token", vec![grant(2, 0, 1), grant(1, 200, 201)], (0, 1)),
            ("a token twice", vec![grant(1, 0, 5).limit(2), grant(1, 1, 6).limit(2)], (0, 1)),
            ("a waiter's smaller token", vec![grant(2, 1, 2).then(Release, 5, Unknown), grant(1, 0, 9)], (0, 1)),
            ("a resend learns an old token", vec![counted(2, 5), grant(1, 60, 61).limit(2).then(Acquire, 0, Unknown)], (0, 0)),
            ("a new reader's old token", vec![counted(2, 5), grant(1, 60, 61).limit(2)], (0, 1)),
            ("readers", vec![counted(SHARED, 1), counted(SHARED, 3), counted(SHARED, 5)], (0, 0)),
            ("a reader joins a writer", vec![counted(1, 1), counted(SHARED, 3)], (1, 0)),
            ("past a holder's limit", vec![counted(2, 1), counted(3, 3), counted(3, 5)], (1, 0)),
            ("disjoint sets", vec![counted(1, 1).names(&[0, 1]), counted(1, 3).names(&[2, 3])], (0, 0)),
            ("sets that meet", vec![counted(1, 1).names(&[0, 1]), counted(1, 3).names(&[1, 2])], (1, 0)),
        ];
        for (what, history, expected) in cases {
            let verdict = check(&history);
            assert_eq!((verdict.overlaps(), verdict.disorders()), expected, "{what}: {verdict}");
        }
    }

    #[test]
    fn a_waiter_never_served_and_a_strange_reply_are_violations() {
        let mut job = grant(1, 7, 8);
        job.calls[0].answer = Answer::Unexpected("DEADLOCK".into());
        let (owner, reply) = (7, "DEADLOCK".into());
        let expected = [
            Violation::Unexpected { owner, reply },
            Violation::Starved { owner },
        ];
        assert_eq!(check(&[job]).violations, expected);
    }
}
