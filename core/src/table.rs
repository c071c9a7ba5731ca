//! Every held lock. Each change also reaches the recovery ledger here, so the two cannot differ.
//!
//! Locks have no timers. Each shard knows only a time before which none of its leases ends, and
//! the sweep looks at a shard once that has passed.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use xxhash_rust::xxh3::xxh3_64;

use crate::bounds::{CELLS, SHARDS};
use crate::lock::Lock;
use crate::recovery::Ledger;
use crate::{Db, Hold, Instant, Key, KeyBuf, Lease};

const CELLS_PER_SHARD: usize = CELLS / SHARDS;

/// A shard this small is not worth an early sweep to shrink it.
const KEPT_CAPACITY: usize = 7;

/// A key with its hashes, computed once per request.
#[derive(Clone, Copy, Debug)]
pub struct Spot<'a> {
    pub key: Key<'a>,
    /// The same in every process, since recovery stores and replicates it.
    pub stable_hash: u64,
    /// Seeded, so that nobody can choose names that collide.
    hash: u64,
}

impl Spot<'_> {
    #[inline]
    pub fn cell(&self) -> usize {
        cell_of(self.stable_hash)
    }

    #[inline]
    fn shard(&self) -> usize {
        self.cell() / CELLS_PER_SHARD
    }
}

#[inline]
fn cell_of(stable_hash: u64) -> usize {
    stable_hash as usize % CELLS
}

/// Lower bounds for one shard, across databases.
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

/// The locks of one database. It has no shards until its first lock.
#[derive(Default)]
pub struct Keyspace(Vec<HashTable<Lock>>);

pub struct Table {
    keyspaces: Vec<Keyspace>,
    earliest: Vec<Earliest>,
    hasher: DefaultHashBuilder,
    len: usize,
    next_to_sweep: usize,
    pub ledger: Ledger,
}

impl Table {
    pub fn new(ledger: Ledger) -> Self {
        Self {
            keyspaces: Vec::new(),
            earliest: vec![Earliest::NONE; SHARDS],
            hasher: DefaultHashBuilder::default(),
            len: 0,
            next_to_sweep: 0,
            ledger,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn spot<'a>(&self, key: Key<'a>) -> Spot<'a> {
        Spot {
            key,
            stable_hash: xxh3_64(key.name),
            hash: self.hasher.hash_one(key.name),
        }
    }

    #[inline(always)]
    pub fn get(&self, spot: &Spot<'_>) -> Option<&Lock> {
        let keyspace = self.keyspaces.get(spot.key.db.0 as usize)?;
        let locks = keyspace
            .0
            .get(spot.shard())
            .filter(|locks| !locks.is_empty())?;
        find(locks, spot)
    }

    /// The lock must have neither this owner nor this token.
    #[inline]
    pub fn insert(&mut self, spot: &Spot<'_>, hold: Hold<'_>) {
        self.ledger.add(spot, &hold.lease);
        let earliest = &mut self.earliest[spot.shard()];
        earliest.sweep = earliest.sweep.min(hold.lease.deadline);
        earliest.grant = earliest.grant.min(hold.lease.granted);

        let locks = shard_mut(&mut self.keyspaces, spot);
        let is_it = |lock: &Lock| lock.name() == spot.key.name;
        match (!locks.is_empty())
            .then(|| locks.find_mut(spot.hash, is_it))
            .flatten()
        {
            Some(lock) => lock.insert(hold),
            None => {
                let rehash = |lock: &Lock| self.hasher.hash_one(lock.name());
                locks.insert_unique(spot.hash, Lock::new(spot.key.name, hold), rehash);
                self.len += 1;
            }
        }
    }

    /// Removes a lease that the lock has, and says whether that was its last.
    #[inline]
    pub fn remove(&mut self, spot: &Spot<'_>, lease: &Lease) -> bool {
        if self.ledger.remove(spot, lease) {
            self.earliest[spot.shard()].sweep = Instant(0);
        }
        let locks = shard_mut(&mut self.keyspaces, spot);
        let Ok(mut entry) = locks.find_entry(spot.hash, |lock| lock.name() == spot.key.name) else {
            return true;
        };
        let was_last = entry.get().load().count == 1;
        if was_last {
            entry.remove();
            self.len -= 1;
            if is_sparse(locks) && locks.capacity() > KEPT_CAPACITY {
                self.earliest[spot.shard()].sweep = Instant(0);
            }
        } else {
            entry.get_mut().remove(lease.token);
        }
        was_last
    }

    /// Looks at the next shard that is due, and lists its locks that have a lease to end.
    pub fn sweep(&mut self, now: Instant) -> Option<Vec<KeyBuf>> {
        let shard = (self.next_to_sweep..SHARDS)
            .chain(0..self.next_to_sweep)
            .find(|&shard| self.earliest[shard].sweep <= now)?;
        self.next_to_sweep = (shard + 1) % SHARDS;

        let mut overdue = Vec::new();
        let mut first_deadline = Instant::NEVER;
        let mut last_deadlines = [Instant(0); CELLS_PER_SHARD];
        for (key, lock) in self.shard(shard) {
            let last = &mut last_deadlines[cell_of(xxh3_64(key.name)) % CELLS_PER_SHARD];
            *last = lock.last_deadline().max(*last);
            first_deadline = first_deadline.min(lock.first_deadline());
            if lock.first_deadline() <= now {
                overdue.push(key.into());
            }
        }
        for (offset, last) in last_deadlines.into_iter().enumerate() {
            self.ledger.tighten(shard * CELLS_PER_SHARD + offset, last);
        }
        // Not `now`, so that a caller who cannot end them yet is not sent round in circles.
        self.earliest[shard].sweep = first_deadline.max(Instant(now.0 + 1));
        for locks in self.keyspaces.iter_mut().filter_map(|k| k.0.get_mut(shard)) {
            if is_sparse(locks) {
                locks.shrink_to_fit(|lock| self.hasher.hash_one(lock.name()));
            }
        }
        Some(overdue)
    }

    /// The `count` locks held longest, as far as a look at about `steps` locks can tell.
    pub fn oldest(&mut self, count: usize, mut steps: usize) -> Vec<(Instant, KeyBuf)> {
        let mut shards: Vec<_> = (0..SHARDS).collect();
        shards.sort_by_key(|&shard| self.earliest[shard].grant);
        let mut oldest: Vec<(Instant, KeyBuf)> = Vec::new();
        let to_beat = |oldest: &[(Instant, KeyBuf)]| {
            (oldest.get(count.saturating_sub(1))).map_or(Instant::NEVER, |last| last.0)
        };
        for shard in shards {
            if steps == 0 || to_beat(&oldest) <= self.earliest[shard].grant {
                break;
            }
            let mut first_grant = Instant::NEVER;
            for (key, lock) in self.shard(shard) {
                steps = steps.saturating_sub(1);
                let granted = (lock.holds().next()).map_or(Instant::NEVER, |h| h.lease.granted);
                first_grant = first_grant.min(granted);
                if granted < to_beat(&oldest) {
                    let rank = oldest.partition_point(|older| older.0 <= granted);
                    oldest.insert(rank, (granted, key.into()));
                    oldest.truncate(count);
                }
            }
            self.earliest[shard].grant = first_grant;
        }
        oldest
    }

    /// Takes out one database's locks, or all, for the caller to drop where it stalls nobody.
    pub fn flush(&mut self, db: Option<Db>) -> Vec<Keyspace> {
        let flushed: Vec<_> = (self.keyspaces.iter_mut().zip(0..))
            .filter(|(_, index)| db.is_none_or(|db| db.0 == *index))
            .map(|(keyspace, _)| std::mem::take(keyspace))
            .collect();
        let shards = flushed.iter().flat_map(|keyspace| &keyspace.0);
        let removed: usize = shards.map(HashTable::len).sum();
        if removed > 0 {
            self.len -= removed;
            self.recount_ledger();
        }
        flushed
    }

    /// Deadlines stay in the ledger until the next sweep, in case a reload follows the flush and
    /// the server dies in between.
    fn recount_ledger(&mut self) {
        self.ledger.forget_digests();
        let shards = self.keyspaces.iter().flat_map(|keyspace| &keyspace.0);
        for lock in shards.flatten() {
            let spot = self.spot(Key {
                db: Db(0),
                name: lock.name(),
            });
            for hold in lock.holds() {
                self.ledger.add(&spot, &hold.lease);
            }
        }
        for earliest in &mut self.earliest {
            earliest.sweep = Instant(0);
        }
    }

    pub fn swap(&mut self, first: Db, second: Db) {
        reach(&mut self.keyspaces, first.max(second));
        self.keyspaces.swap(first.0 as usize, second.0 as usize);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key<'_>, &Lock)> {
        (0..SHARDS).flat_map(|shard| self.shard(shard))
    }

    pub fn shard(&self, shard: usize) -> impl Iterator<Item = (Key<'_>, &Lock)> {
        (self.keyspaces.iter().zip(0..)).flat_map(move |(keyspace, index)| {
            (keyspace.0.get(shard).into_iter().flatten()).map(move |lock| {
                let (db, name) = (Db(index), lock.name());
                (Key { db, name }, lock)
            })
        })
    }
}

fn find<'a>(locks: &'a HashTable<Lock>, spot: &Spot<'_>) -> Option<&'a Lock> {
    locks.find(spot.hash, |lock| lock.name() == spot.key.name)
}

#[inline]
fn is_sparse(locks: &HashTable<Lock>) -> bool {
    locks.len() * 4 <= locks.capacity()
}

#[inline]
fn reach(keyspaces: &mut Vec<Keyspace>, db: Db) -> &mut Keyspace {
    let index = db.0 as usize;
    if keyspaces.len() <= index {
        keyspaces.resize_with(index + 1, Keyspace::default);
    }
    &mut keyspaces[index]
}

#[inline]
fn shard_mut<'a>(keyspaces: &'a mut Vec<Keyspace>, spot: &Spot<'_>) -> &'a mut HashTable<Lock> {
    let shards = &mut reach(keyspaces, spot.key.db).0;
    if shards.is_empty() {
        shards.resize_with(SHARDS, HashTable::new);
    }
    &mut shards[spot.shard()]
}
