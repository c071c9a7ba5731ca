//! Every fixed bound of the lock logic, with its reason.

use crate::Millis;

/// A name is copied into a policy's frame, so it must be small.
pub const NAME_BYTES: usize = 1024;
/// Room for a host name, a process id and a UUID.
pub const OWNER_BYTES: usize = 256;
/// A set is granted in one step of the server's only thread.
pub const SET_NAMES: usize = 1024;
/// The largest `LIMIT`. Beyond it, `SHARED` says what is meant.
pub const PERMITS: u32 = 100_000;
/// Lua and JavaScript hold integers exactly only below this.
pub const TOKENS: u64 = 1 << 53;

/// How far two clocks may differ without harm to a lease or a token.
pub const CLOCK_SKEW: Millis = Millis(5_000);
/// Time for a client to reconnect and resend without losing its place.
pub const RECONNECT_GRACE: Millis = Millis(2_000);

/// Ended grants remembered, to tell a resent release from a lost lease.
pub const ENDINGS: usize = 1 << 15;
/// Steps of one deadlock search. A cycle too large to find still ends with its leases.
pub const DEADLOCK_STEPS: usize = 10_000;
/// Holds of one owner that `on_nest` is asked about. An owner with more is refused.
pub const NESTED_HOLDS: usize = 4 * SET_NAMES;

/// Entries that `LOCK.LOG` keeps.
pub const LOG_ENTRIES: usize = 256;
/// Names that each ranking of `LOCK.TOP` keeps.
pub const RANKED_NAMES: usize = 128;
