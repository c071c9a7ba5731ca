//! Every fixed bound of the lock logic, with its reason.

use std::ops::RangeInclusive;

use crate::Millis;

const fn unless_tiny(usual: usize, tiny: usize) -> usize {
    if cfg!(feature = "tiny") { tiny } else { usual }
}

/// A name is copied into a policy's frame, so it must be small.
pub const NAME_BYTES: usize = 1024;
/// Room for a host name, a process id and a UUID.
pub const OWNER_BYTES: usize = 256;
/// A set is granted in one step of the server's only thread.
pub const SET_NAMES: usize = 1024;
/// All the names of a set. That step hashes, compares and copies each several times.
pub const SET_BYTES: usize = 256 << 10;
/// The largest `LIMIT`. Beyond it, `SHARED` says what is meant.
pub const PERMITS: u32 = 100_000;
/// The longest `QUEUE`. Nothing else frees the place of a client that has gone.
pub const QUEUE_PATIENCE: Millis = Millis(600_000);
/// A pattern is matched against each name in time that grows with both their lengths.
pub const PATTERN_BYTES: usize = 256;
/// Far more than a server is given, and few enough to index.
pub const DATABASES: u32 = 1 << 20;
/// Lua and JavaScript hold integers exactly only below this.
pub const TOKENS: u64 = 1 << 53;

/// How far two clocks may differ without harm to a lease or a token.
pub const CLOCK_SKEW: Millis = Millis(5_000);
/// How far tokens leap after a power loss, which may have undone their ceiling's last moves.
pub const UNSYNCED_TOKENS: Millis = Millis(120_000);
/// Time for a client to reconnect and resend without losing its place.
pub const RECONNECT_GRACE: Millis = Millis(2_000);

/// The first and the longest pause between looks at a key that is in a mirror's way.
pub const KEY_PAUSES: RangeInclusive<Millis> = Millis(5)..=Millis(100);

/// Open connections on which one request can wait, having been resent. All are answered at once.
pub const CALLERS: usize = 16;

/// Ended grants remembered, to tell a resent release from a lost lease.
pub const ENDINGS: usize = unless_tiny(1 << 16, 64);
/// Steps of one deadlock search. A cycle too large to find still ends with its leases.
pub const DEADLOCK_STEPS: usize = 3_000;
/// Edges that one `DEADLOCK` error spells out.
pub const DEADLOCK_EDGES: usize = 128;
/// The text of one. Its edges may have very long names.
pub const DEADLOCK_BYTES: usize = 32 << 10;
/// Held locks that one request's names are compared with, in all. A policy's fuel ends sooner.
pub const NESTING_STEPS: usize = 8_000;

/// The work after which a step takes on no more, in names: its own, and those that it ends or hands
/// on. A set is never split, so a step does at most this and one set. The rest follows in the next.
pub const STEP_WORK: usize = 256;
/// What answering a blocked client counts for, since the server then writes to its socket.
pub const ANSWER_WORK: usize = 2;
/// Steps of a deadlock search that count as one name.
pub const SEARCH_STEPS_PER_WORK: usize = 4;

/// Parts of the lock table, and of the queues. Each grows and is swept alone, so ten million locks stall nobody.
pub const SEGMENTS: usize = unless_tiny(1 << 10, 4);
/// Locks read at each tick to shorten the times in the recovery ledger: under a millisecond's work.
pub const TIGHTENING_STEPS: usize = 5_000;
/// Groups of names that recovery tells apart. A thousand leases touch 6% of them.
pub const CELLS: usize = unless_tiny(1 << 14, 16);

/// As Redis Cluster has.
pub const SLOTS: usize = unless_tiny(1 << 14, 8);
/// Locks that one step of a walk over the table looks at.
pub const WALK_WORK: usize = unless_tiny(8_000, 2);
/// What copying or dropping a hold counts for there.
pub const COPY_WORK: usize = unless_tiny(32, 1);
/// How often a node reads the cluster's state unasked. In a large cluster, less often.
pub const VIEW_PERIOD: Millis = Millis(100);
pub const VIEW_PAUSE_PER_NODE: Millis = Millis(10);
/// How often a primary tells the other nodes how long its leases are.
pub const ANNOUNCE_PERIOD: Millis = Millis(1_000);
/// The first and the longest pause between questions about slots. The other end of a move mostly
/// learns of it within the first.
pub const ASK_PAUSES: RangeInclusive<Millis> = Millis(5)..=Millis(250);
/// Pages of locks that are sent unasked, one after another. Redis leaves Nagle's algorithm on for
/// the cluster bus, so any round trip may cost 40 ms.
pub const PAGES_PER_PULL: usize = unless_tiny(64, 2);
/// After this a page of locks is asked for again.
pub const PULL_PAUSE: Millis = Millis(200);
/// After this much silence either side may give a hand-over up.
pub const HANDOVER_PATIENCE: Millis = Millis(1_000);
/// How long slots that have never been held wait for nodes that may not run the module.
pub const FIRST_POLL_PATIENCE: Millis = Millis(2_000);
/// How long a primary that has lost its last slot keeps their locks for the new owners to pull.
pub const REMNANT_LIFE: Millis = Millis(60_000);
/// A shorter stall is no absence, since no cluster gives a node up so soon.
pub const ABSENCE: Millis = Millis(5_000);
/// How long after an absence a node may still learn that the cluster has given it up.
pub const RETURN_PERIOD: Millis = Millis(10_000);
/// Messages that wait while a node cannot write. Older ones are dropped, and sent again.
pub const QUEUED_MESSAGES: usize = 512;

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
/// Queues that one `LOCK.TOP` may look at, of each kind: the longest, the oldest and any.
pub const RANKED_QUEUES: usize = 1_000;
/// Locks that one page of `LOCK.LIST` looks at, whatever its `COUNT`.
pub const PAGE_LOCKS: usize = 500;
/// Comparisons with a pattern that count as looking at one lock more.
pub const MATCH_STEPS_PER_LOCK: usize = 512;
/// Holders, waiters and links of a chain that `LOCK.INFO` lists.
pub const LISTED: usize = 100;
/// Links that it lists in all, beyond each waiter's first.
pub const LISTED_LINKS: usize = 200;
/// Names of sets that it looks at in all, to find what they wait for.
pub const LISTING_STEPS: usize = 2 * SET_NAMES;
