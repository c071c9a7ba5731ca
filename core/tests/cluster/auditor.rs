//! Judges only what clients were told. It shares no logic with the nodes.

use std::collections::BTreeMap;

/// Times are true ones, in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub name: usize,
    pub token: u64,
    pub is_shared: bool,
    /// When the request was sent.
    pub sent: u64,
    pub until: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    Overlap,
    FallingToken,
    /// With no fault that excuses it.
    LostLease,
    ClosedName,
    /// A lock or a holdback outlived every lease.
    Leftover,
}

#[derive(Default)]
pub struct Auditor {
    relied_on: Vec<Lease>,
    /// For each name, every lease that was told, and when.
    history: BTreeMap<usize, Vec<(u64, Lease)>>,
    pub grants: usize,
}

impl Auditor {
    /// A grant, a renewal or a resend. Its holder relies on it unless it has sent a release.
    pub fn told(&mut self, now: u64, lease: Lease, relies: bool) -> Result<(), Violation> {
        self.grants += 1;
        let conflicts = |other: &Lease| {
            (other.name, other.token != lease.token) == (lease.name, true)
                && !(other.is_shared && lease.is_shared)
        };
        let history = self.history.entry(lease.name).or_default();
        let is_superseded = (history.iter()).any(|(told, other)| {
            *told < lease.sent && conflicts(other) && lease.token < other.token
        });
        history.push((now, lease));
        self.relied_on.retain(|other| now < other.until);
        if relies && now < lease.until {
            if self.relied_on.iter().any(conflicts) {
                return Err(Violation::Overlap);
            }
            self.relied_on.push(lease);
        }
        if is_superseded {
            Err(Violation::FallingToken)
        } else {
            Ok(())
        }
    }

    pub fn released(&mut self, name: usize, token: u64) {
        (self.relied_on).retain(|lease| (lease.name, lease.token) != (name, token));
    }

    pub fn is_relied_on(&self, now: u64, name: usize, token: u64) -> bool {
        (self.relied_on.iter()).any(|it| (it.name, it.token) == (name, token) && now < it.until)
    }
}
