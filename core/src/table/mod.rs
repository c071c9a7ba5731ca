//! Every held lock. Each change also reaches the recovery ledger here, so the two cannot differ.
//!
//! Locks have no timers. Each segment knows only a time before which none of its leases ends, and
//! the sweep looks at a segment once that has passed.

mod lock;
mod packed;
mod run;
mod segment;
mod singles;

use std::cell::Cell;
use std::hash::BuildHasher;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

pub use self::lock::Lock;
use self::segment::{POSITIONS, Segment};
use crate::bounds::{CELLS, SEGMENTS, TIGHTENING_STEPS};
use crate::recovery::Ledger;
use crate::{Db, Hold, Instant, Key, KeyBuf, Lease};

#[cfg(not(feature = "tiny"))]
type Hasher = hashbrown::DefaultHashBuilder;
/// With no random seed, so that a simulation can be run again.
#[cfg(feature = "tiny")]
type Hasher = std::hash::BuildHasherDefault<std::hash::DefaultHasher>;

const CELLS_PER_SEGMENT: usize = CELLS / SEGMENTS;

/// A key with its hashes, computed once per request.
#[derive(Clone, Debug)]
pub struct HashedKey<'a> {
    pub key: Key<'a>,
    /// The same in every process, since recovery stores and replicates it.
    pub(crate) stable_hash: u64,
    /// Seeded, so that nobody can choose names that collide.
    hash: u64,
    /// The table's `era` when it last found this name free. A request asks that several times.
    free_in: Cell<u64>,
}

impl HashedKey<'_> {
    #[inline]
    pub(crate) fn cell(&self) -> usize {
        cell_of(self.stable_hash)
    }

    #[inline]
    fn segment(&self) -> usize {
        self.cell() / CELLS_PER_SEGMENT
    }
}

#[inline]
fn cell_of(stable_hash: u64) -> usize {
    stable_hash as usize % CELLS
}

/// Where a scan goes on. Any number is one, and zero is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor(pub u64);

/// The same, for a walk over all databases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(Db, Cursor);

/// Lower bounds for one segment, across databases.
#[derive(Clone, Copy)]
struct Earliest {
    sweep: Instant,
    grant: Instant,
}

impl Earliest {
    const NONE: Self = Self {
        sweep: Instant::NEVER,
        grant: Instant::NEVER,
    };
}

/// The locks of one database. It has no segments until its first lock.
#[derive(Default)]
pub struct Keyspace(Vec<Segment>);

pub struct Table {
    keyspaces: Vec<Keyspace>,
    earliest: Vec<Earliest>,
    hasher: Hasher,
    len: usize,
    /// Rises whenever a free name may have become held. Never zero.
    era: u64,
    next_to_sweep: usize,
    /// Segments in which the ledger may say that leases run for longer than they do.
    loose: Box<[bool; SEGMENTS]>,
    next_to_tighten: usize,
    pub ledger: Ledger,
}

impl Table {
    pub fn new(ledger: Ledger) -> Self {
        Self {
            keyspaces: Vec::new(),
            earliest: vec![Earliest::NONE; SEGMENTS],
            hasher: Hasher::default(),
            len: 0,
            era: 1,
            next_to_sweep: 0,
            loose: Box::new([false; SEGMENTS]),
            next_to_tighten: 0,
            ledger,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn hash_key<'a>(&self, key: Key<'a>) -> HashedKey<'a> {
        HashedKey {
            key,
            stable_hash: xxh3_64(key.name),
            hash: self.hasher.hash_one(key.name),
            free_in: Cell::new(0),
        }
    }

    #[inline(always)]
    pub fn get(&self, hashed: &HashedKey<'_>) -> Option<Lock<'_>> {
        if hashed.free_in.get() == self.era {
            return None;
        }
        self.look_up(hashed)
    }

    #[inline(never)]
    fn look_up(&self, hashed: &HashedKey<'_>) -> Option<Lock<'_>> {
        let keyspace = self.keyspaces.get(hashed.key.db.0 as usize);
        let lock = keyspace.and_then(|keyspace| keyspace.0.get(hashed.segment())?.get(hashed));
        if lock.is_none() {
            hashed.free_in.set(self.era);
        }
        lock
    }

    /// The lock must have neither this owner nor this token.
    #[inline(always)]
    pub fn insert(&mut self, hashed: &HashedKey<'_>, hold: Hold<'_>) {
        self.ledger.add(hashed, &hold.lease);
        let earliest = &mut self.earliest[hashed.segment()];
        earliest.sweep = earliest.sweep.min(hold.lease.deadline);
        earliest.grant = earliest.grant.min(hold.lease.granted);
        if self.get(hashed).is_some() {
            return segment_mut(&mut self.keyspaces, hashed).join(hashed, hold, &self.hasher);
        }
        segment_mut(&mut self.keyspaces, hashed).start(hashed, hold, &self.hasher);
        self.len += 1;
        self.era += 1;
    }

    /// Removes a lease that the lock has.
    #[inline(always)]
    pub fn remove(&mut self, hashed: &HashedKey<'_>, lease: &Lease) {
        self.loose[hashed.segment()] |= self.ledger.remove(hashed, lease);
        let segment = segment_mut(&mut self.keyspaces, hashed);
        if segment.remove(hashed, lease.token, &self.hasher) {
            self.len -= 1;
            hashed.free_in.set(self.era);
        }
    }

    /// Looks at the next segment that is due, and lists its locks that have a lease to end.
    pub fn sweep(&mut self, now: Instant) -> Option<Vec<KeyBuf>> {
        let segment =
            round_from(self.next_to_sweep).find(|&segment| self.earliest[segment].sweep <= now)?;
        self.next_to_sweep = segment + 1;

        let (mut overdue, mut first_deadline) = (Vec::new(), Instant::NEVER);
        for (keyspace, db) in self.keyspaces.iter_mut().zip((0..).map(Db)) {
            if let Some(locks) = keyspace.0.get_mut(segment) {
                let first = locks.sweep(now, &mut |name| overdue.push(Key { db, name }.into()));
                first_deadline = first_deadline.min(first);
            }
        }
        // Not `now`, so that a caller who cannot end them yet is not sent round in circles.
        self.earliest[segment].sweep = first_deadline.max(Instant(now.0 + 1));
        Some(overdue)
    }

    /// Brings some of the ledger's times down to the leases that are left, so that a crash holds
    /// names back for no longer than it must.
    pub fn tighten_ledger(&mut self) {
        let mut steps = 0;
        for segment in round_from(self.next_to_tighten) {
            if steps >= TIGHTENING_STEPS {
                self.next_to_tighten = segment;
                return;
            }
            if !std::mem::take(&mut self.loose[segment]) {
                continue;
            }
            let mut reopenings = [Instant(0); CELLS_PER_SEGMENT];
            for (key, lock) in self.segment(segment) {
                let last = &mut reopenings[cell_of(xxh3_64(key.name)) % CELLS_PER_SEGMENT];
                *last = lock.reopens().max(*last);
                steps += 1;
            }
            for (offset, last) in reopenings.into_iter().enumerate() {
                self.ledger
                    .tighten(segment * CELLS_PER_SEGMENT + offset, last);
            }
        }
    }

    /// The `count` locks held longest, as far as a look at about `steps` locks can tell.
    pub fn oldest(&mut self, count: usize, mut steps: usize) -> Vec<(Instant, KeyBuf)> {
        let mut segments: Vec<_> = (0..SEGMENTS).collect();
        segments.sort_by_key(|&segment| self.earliest[segment].grant);
        let mut oldest: Vec<(Instant, KeyBuf)> = Vec::new();
        let to_beat = |oldest: &[(Instant, KeyBuf)]| {
            (oldest.get(count.saturating_sub(1))).map_or(Instant::NEVER, |last| last.0)
        };
        for segment in segments {
            if steps == 0 || to_beat(&oldest) <= self.earliest[segment].grant {
                break;
            }
            let mut first_grant = Instant::NEVER;
            for (key, lock) in self.segment(segment) {
                steps = steps.saturating_sub(1);
                let granted = (lock.holds().next()).map_or(Instant::NEVER, |h| h.lease.granted);
                first_grant = first_grant.min(granted);
                if granted < to_beat(&oldest) {
                    let rank = oldest.partition_point(|older| older.0 <= granted);
                    oldest.insert(rank, (granted, key.into()));
                    oldest.truncate(count);
                }
            }
            self.earliest[segment].grant = first_grant;
        }
        oldest
    }

    /// Takes out every lock, for the caller to drop where it stalls nobody.
    ///
    /// Deadlines stay in the ledger until it is next tightened, in case the server dies in the load
    /// that follows.
    pub fn clear(&mut self) -> Vec<Keyspace> {
        self.len = 0;
        self.ledger.forget_digests();
        self.loose.fill(true);
        std::mem::take(&mut self.keyspaces)
    }

    /// Exchanges all but the ledgers.
    pub fn trade_locks(&mut self, other: &mut Self) {
        std::mem::swap(self, other);
        std::mem::swap(&mut self.ledger, &mut other.ledger);
        self.loose.fill(true);
    }

    /// A time before which the sweep passes over this name.
    pub fn next_sweep(&self, hashed: &HashedKey<'_>) -> Instant {
        self.earliest[hashed.segment()].sweep
    }

    /// As [`scan`](Self::scan), for one database after another.
    pub fn walk<'a>(
        &'a self,
        Position(db, cursor): Position,
        work: usize,
        is_wanted: impl Fn(&[u8]) -> bool,
        mut visit: impl FnMut(Db, Lock<'a>) -> usize,
    ) -> Option<Position> {
        if let Some(cursor) = self.scan((db, cursor), work, is_wanted, |lock| visit(db, lock)) {
            return Some(Position(db, cursor));
        }
        let mut later = self.keyspaces.iter().zip(0..).skip(db.0 as usize + 1);
        let (_, next) = later.find(|(keyspace, _)| !keyspace.0.is_empty())?;
        Some(Position(Db(next), Cursor::default()))
    }

    /// Visits one database's wanted locks until about `work` is done, by what `visit` says of each. Over a
    /// whole scan, a lock that is held throughout is visited once. `None` is the end.
    pub fn scan<'a>(
        &'a self,
        (db, Cursor(mut cursor)): (Db, Cursor),
        mut work: usize,
        is_wanted: impl Fn(&[u8]) -> bool,
        mut visit: impl FnMut(Lock<'a>) -> usize,
    ) -> Option<Cursor> {
        let segments = &self.keyspaces.get(db.0 as usize)?.0;
        while let Some(segment) = segments.get((cursor / POSITIONS) as usize) {
            if work == 0 {
                return Some(Cursor(cursor));
            }
            let next = segment.scan(
                (cursor as u32, &mut work),
                &self.hasher,
                &is_wanted,
                &mut visit,
            );
            cursor += next - cursor % POSITIONS;
        }
        None
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key<'_>, Lock<'_>)> {
        (0..SEGMENTS).flat_map(|segment| self.segment(segment))
    }

    pub fn segment(&self, segment: usize) -> impl Iterator<Item = (Key<'_>, Lock<'_>)> {
        (self.keyspaces.iter().zip(0..)).flat_map(move |(keyspace, index)| {
            (keyspace.0.get(segment).into_iter().flat_map(Segment::iter)).map(move |lock| {
                let (db, name) = (Db(index), lock.name());
                (Key { db, name }, lock)
            })
        })
    }
}

/// Every segment once, starting at `first`.
fn round_from(first: usize) -> impl Iterator<Item = usize> {
    (first..SEGMENTS).chain(0..first)
}

fn reach(keyspaces: &mut Vec<Keyspace>, db: Db) -> &mut Keyspace {
    let index = db.0 as usize;
    if keyspaces.len() <= index {
        keyspaces.resize_with(index + 1, Keyspace::default);
    }
    &mut keyspaces[index]
}

#[inline(always)]
fn segment_mut<'a>(keyspaces: &'a mut Vec<Keyspace>, hashed: &HashedKey<'_>) -> &'a mut Segment {
    let db = hashed.key.db;
    if (keyspaces.get(db.0 as usize)).is_none_or(|keyspace| keyspace.0.is_empty()) {
        add_segments(keyspaces, db);
    }
    &mut keyspaces[db.0 as usize].0[hashed.segment()]
}

#[cold]
fn add_segments(keyspaces: &mut Vec<Keyspace>, db: Db) {
    reach(keyspaces, db)
        .0
        .resize_with(SEGMENTS, Segment::default);
}
