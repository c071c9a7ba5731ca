//! What clients sent and what they were told, on one monotonic clock. No conclusions.

use std::time::Duration;

/// Time since the run began.
pub type Moment = Duration;

/// A lock's index in the workload's pool.
pub type Name = u16;

/// The limit of an exclusive request.
pub const EXCLUSIVE: u32 = 1;
/// The limit of a shared request.
pub const SHARED: u32 = u32::MAX;

/// Everything that one owner did: it asks for its names, perhaps renews, perhaps releases.
#[derive(Clone, Debug)]
pub struct Job {
    pub owner: u64,
    pub names: Vec<Name>,
    /// The most holders that this owner tolerates, itself included.
    pub limit: u32,
    /// It asks until it is served, so it must end with a grant.
    pub insists: bool,
    pub calls: Vec<Call>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub verb: Verb,
    /// Taken before the first byte is sent.
    pub sent: Moment,
    /// Taken after the answer is read, or given up on.
    pub ended: Moment,
    pub answer: Answer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Acquire,
    Renew,
    Release,
    Cancel,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// `lease` is `waited + ttl`: it counts from `sent`.
    Granted { token: u64, lease: Duration },
    /// The time left after a renewal, or the result of a release or cancel.
    Number(u64),
    /// Nil, or `NOTHELD`.
    No,
    /// No answer, or an error that invites a resend. The call may have been applied.
    Unknown,
    /// A reply that the contract does not allow for this workload.
    Unexpected(Box<str>),
}
