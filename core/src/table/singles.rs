//! The locks that have one holder, which is nearly all of what may be millions.
//!
//! A general hash table would spend half as much again on pointers and empty slots, and would stop
//! to rehash. Here a few locks lie end to end in each bucket, and buckets split and merge one at a
//! time (linear hashing). A bucket has no spare room, so each change to one is a reallocation. Most
//! locks never cause one, as they are released while they are still among the few newest.

use std::hash::BuildHasher;
use std::iter;

use smallvec::SmallVec;

use super::packed::Packed;
use super::run::Run;
use crate::{Hold, Instant};

/// Locks to a bucket, on average. More would save a few bytes each, and lengthen every lookup.
const MOST_PER_BUCKET: usize = 4;
const FEWEST_PER_BUCKET: usize = 2;

/// The newest locks go into buckets once they fill this much.
const NEWEST_BYTES: usize = 256;
/// What stays allocated for them.
const KEPT_BYTES: usize = 2 * NEWEST_BYTES;

#[derive(Default)]
pub struct Singles {
    newest: Run,
    buckets: Vec<Run>,
    in_buckets: usize,
}

impl Singles {
    pub fn iter(&self) -> impl Iterator<Item = Packed<'_>> {
        (iter::once(&self.newest).chain(&self.buckets)).flat_map(Run::iter)
    }

    /// The locks that are not in buckets yet.
    pub fn newest(&self) -> impl Iterator<Item = Packed<'_>> {
        self.newest.iter()
    }

    /// The bucket for this hash, and how many of its low bits all locks there share.
    pub fn bucket_at(&self, hash: u64) -> (impl Iterator<Item = Packed<'_>>, u32) {
        let (index, count) = (self.bucket_of(hash), self.buckets.len());
        let bits = index.map_or(0, |index| {
            let unsplit = 1 << count.ilog2();
            count.ilog2() + u32::from(index % unsplit < count - unsplit)
        });
        (
            index
                .into_iter()
                .flat_map(|index| self.buckets[index].iter()),
            bits,
        )
    }

    #[inline(always)]
    pub fn get(&self, hash: u64, name: &[u8]) -> Option<Packed<'_>> {
        (self.newest.get(hash, name))
            .or_else(|| self.buckets[self.bucket_of(hash)?].get(hash, name))
    }

    /// The name must not be here yet. `hasher` is what gave its `hash`.
    #[inline(always)]
    pub fn insert(&mut self, hash: u64, name: &[u8], hold: Hold<'_>, hasher: &impl BuildHasher) {
        if self.newest.size() >= NEWEST_BYTES {
            self.file_newest(hasher);
        }
        self.newest.add(hash, name, hold);
    }

    /// Says whether the name was here.
    #[inline(always)]
    pub fn remove(&mut self, hash: u64, name: &[u8]) -> bool {
        self.newest.remove(hash, name, KEPT_BYTES) || self.remove_filed(hash, name)
    }

    /// As [`Run::sweep`]. It also frees what is kept for new locks, unless some are using it.
    pub fn sweep(&mut self, now: Instant, overdue: &mut impl FnMut(&[u8])) -> Instant {
        if self.newest.size() == 0 {
            self.newest.clear(0);
        }
        let runs = iter::once(&mut self.newest).chain(&mut self.buckets);
        runs.fold(Instant::NEVER, |first, run| {
            first.min(run.sweep(now, overdue))
        })
    }

    #[inline(always)]
    fn bucket_of(&self, hash: u64) -> Option<usize> {
        (!self.buckets.is_empty()).then(|| index_of(hash, self.buckets.len()))
    }

    #[inline(never)]
    fn file_newest(&mut self, hasher: &impl BuildHasher) {
        let mut newest = std::mem::take(&mut self.newest);
        for lock in newest.iter() {
            if self.in_buckets >= self.buckets.len() * MOST_PER_BUCKET {
                self.split(hasher);
            }
            let index = index_of(hasher.hash_one(lock.name()), self.buckets.len());
            self.buckets[index].extend(iter::once(lock));
            self.in_buckets += 1;
        }
        newest.clear(KEPT_BYTES);
        self.newest = newest;
    }

    #[inline(never)]
    fn remove_filed(&mut self, hash: u64, name: &[u8]) -> bool {
        let bucket = self.bucket_of(hash);
        if !bucket.is_some_and(|bucket| self.buckets[bucket].remove(hash, name, 0)) {
            return false;
        }
        self.in_buckets -= 1;
        if self.in_buckets == 0 {
            self.buckets = Vec::new();
        } else if self.in_buckets <= (self.buckets.len() - 1) * FEWEST_PER_BUCKET {
            self.merge();
        }
        true
    }

    /// Adds a bucket, and moves into it its share of its parent's locks.
    fn split(&mut self, hasher: &impl BuildHasher) {
        let added = self.buckets.len();
        let mut moved = Run::default();
        if added > 0 {
            let parent = &mut self.buckets[parent_of(added)];
            let both = std::mem::take(parent);
            let moves =
                |lock: &Packed<'_>| index_of(hasher.hash_one(lock.name()), added + 1) == added;
            let (moving, staying): (SmallVec<[_; 16]>, _) = both.iter().partition(moves);
            parent.extend(staying.iter().copied());
            moved.extend(moving.iter().copied());
        }
        if added == self.buckets.capacity() {
            self.buckets.reserve_exact(added / 4 + 1);
        }
        self.buckets.push(moved);
    }

    /// Undoes the last split.
    fn merge(&mut self) {
        let removed = self.buckets.pop().unwrap_or_default();
        let count = self.buckets.len();
        self.buckets[parent_of(count)].extend(removed.iter());
        if count * 2 <= self.buckets.capacity() {
            self.buckets.shrink_to_fit();
        }
    }
}

/// The bucket that the hash's low bits name, or its parent if that one is yet to be added.
#[inline(always)]
fn index_of(hash: u64, buckets: usize) -> usize {
    let mask = usize::MAX >> buckets.leading_zeros();
    match hash as usize & mask {
        index if index < buckets => index,
        index => index & mask >> 1,
    }
}

/// The index without its top bit.
fn parent_of(index: usize) -> usize {
    index - (1 << index.ilog2())
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use hashbrown::DefaultHashBuilder;
    use rand::prelude::*;

    use super::*;
    use crate::bounds::{NAME_BYTES, OWNER_BYTES, TOKENS};
    use crate::policy::Terms;
    use crate::{Lease, Limit, Millis, Owner, Token};

    fn any_lease(rng: &mut StdRng) -> Lease {
        let (granted, ttl) = (Instant(rng.random_range(0..TOKENS)), Millis(rng.random()));
        let mut lease = Lease {
            is_mirrored: rng.random(),
            token: Token(rng.random_range(0..TOKENS)),
            granted,
            deadline: granted + ttl,
            ttl,
            revision: crate::Revision::FIRST,
            limit: Limit::EXCLUSIVE,
            terms: Terms::default(),
        };
        for _ in 0..2 {
            match rng.random_range(0..8) {
                0 => lease.deadline = Instant(rng.random_range(0..TOKENS)),
                1 => lease.revision = crate::Revision::from_stored(rng.random()),
                2 => lease.limit = Limit::from(rng.random::<u32>()),
                3 => lease.terms.expiry_delay = Millis(rng.random()),
                _ => {}
            }
        }
        lease
    }

    #[test]
    fn it_agrees_with_a_map_as_it_grows_and_shrinks_and_then_keeps_next_to_nothing() {
        let (mut rng, hasher) = (StdRng::seed_from_u64(1), DefaultHashBuilder::default());
        let (mut singles, mut model) = (Singles::default(), BTreeMap::new());
        let name_of = |number: usize| match number % 100 {
            0 => vec![b'x'; number / 100],
            1 => format!("{number:NAME_BYTES$}").into_bytes(),
            _ => format!("name:{number}").into_bytes(),
        };
        for share_to_hold in [0.9, 0.1, 0.6, 0.0] {
            for _ in 0..40_000 {
                let name = name_of(rng.random_range(0..3000));
                let hash = hasher.hash_one(&*name);
                let expected = model.remove(&name);
                let found = singles.get(hash, &name).map(Packed::hold);
                assert_eq!(
                    found.map(|hold| (hold.owner.0.into(), hold.lease)),
                    expected
                );
                assert_eq!(singles.remove(hash, &name), expected.is_some());
                if rng.random_bool(share_to_hold) {
                    let owner = vec![rng.random::<u8>(); rng.random_range(1..=OWNER_BYTES)];
                    let lease = any_lease(&mut rng);
                    let hold = Hold {
                        owner: Owner(&owner),
                        lease,
                    };
                    singles.insert(hash, &name, hold, &hasher);
                    model.insert(name, (owner, lease));
                }
            }
            let (now, mut overdue) = (Instant(rng.random_range(0..TOKENS)), BTreeSet::new());
            let bound = singles.sweep(now, &mut |name| _ = overdue.insert(name.to_vec()));
            for (name, (_, lease)) in &model {
                assert!(
                    bound <= lease.deadline && overdue.contains(name) == (lease.deadline <= now)
                );
            }
            let mut names: Vec<_> = singles.iter().map(Packed::name).collect();
            names.sort();
            assert!(names.into_iter().eq(model.keys()) && singles.iter().count() == model.len());
        }
        assert!(singles.iter().count() == 0 && singles.buckets.capacity() == 0);
    }
}
