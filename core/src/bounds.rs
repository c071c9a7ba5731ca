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
/// Far more than a server is given, and few enough to index.
pub const DATABASES: u32 = 1 << 20;
/// Lua and JavaScript hold integers exactly only below this.
pub const TOKENS: u64 = 1 << 53;

/// How far two clocks may differ without harm to a lease or a token.
pub const CLOCK_SKEW: Millis = Millis(5_000);
/// Time for a client to reconnect and resend without losing its place.
pub const RECONNECT_GRACE: Millis = Millis(2_000);

/// Ended grants remembered, to tell a resent release from a lost lease.
pub const ENDINGS: usize = 1 << 16;
/// Steps of one deadlock search. A cycle too large to find still ends with its leases.
pub const DEADLOCK_STEPS: usize = 10_000;
/// Edges that one `DEADLOCK` error spells out.
pub const DEADLOCK_EDGES: usize = 128;
/// Expiries or hand-offs on one name in one step. The rest follow on the next turn.
pub const BATCH: usize = 256;

/// Parts of the lock table. Each is swept alone, so ten million locks stall nobody.
pub const SHARDS: usize = 1 << 10;
/// Locks read at each tick to shorten the times in the recovery ledger: under a millisecond's work.
pub const TIGHTENING_STEPS: usize = 5_000;
/// Groups of names that recovery tells apart. A thousand leases touch 6% of them.
pub const CELLS: usize = 1 << 14;

/// Entries that `LOCK.LOG` keeps.
pub const LOG_ENTRIES: usize = 256;
/// The text of one of them. A long cycle is cut short.
pub const LOG_DETAIL_BYTES: usize = 2048;
/// Names that each ranking of `LOCK.TOP` keeps.
pub const RANKED_NAMES: usize = 128;
/// How long a finished wait or hold stays in `LOCK.TOP`.
pub const RANKED_FOR: Millis = Millis(600_000);
/// Locks that one `LOCK.TOP BY hold` may look at.
pub const RANKING_STEPS: usize = 20_000;
/// Holders, waiters and links of a chain that `LOCK.INFO` lists.
pub const LISTED: usize = 100;
