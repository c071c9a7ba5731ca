//! One part of one database's locks. A name is a single until a second holder joins, and then has
//! indexed holders until it is free.

use std::hash::BuildHasher;

use hashbrown::HashTable;

use super::lock::first_deadline;
use super::singles::Singles;
use super::{HashedKey, Lock};
use crate::holders::Holders;
use crate::{Hold, Instant, Token};

/// In each segment, for a scan.
pub const POSITIONS: u64 = 1 << 32;

#[derive(Default)]
pub struct Segment {
    singles: Singles,
    several: HashTable<Box<Holders>>,
}

impl Segment {
    pub fn iter(&self) -> impl Iterator<Item = Lock<'_>> {
        let several = self.several.iter().map(|holders| Lock::Several(holders));
        self.singles.iter().map(Lock::Single).chain(several)
    }

    /// Visits the wanted locks in order from a position on, until `work` is done, and gives the
    /// position that follows them. `visit` says how much a lock was, and one that is passed over is 1.
    ///
    /// A lock's position is its hash's low bits, reversed. So each bucket has one stretch of
    /// positions, which a split only divides, and a position means the same however the table changes.
    pub fn scan<'a>(
        &'a self,
        (from, work): (u32, &mut usize),
        hasher: &impl BuildHasher,
        is_wanted: impl Fn(&[u8]) -> bool,
        mut visit: impl FnMut(Lock<'a>) -> usize,
    ) -> u64 {
        let place = |lock: Lock<'a>, work: &mut usize| {
            if !is_wanted(lock.name()) {
                *work = work.saturating_sub(1 + lock.name().len() / 64);
                return None;
            }
            let position = (hasher.hash_one(lock.name()) as u32).reverse_bits();
            (from <= position).then_some((u64::from(position), lock))
        };
        let several = self.several.iter().map(|holders| Lock::Several(holders));
        let unbucketed = self.singles.newest().map(Lock::Single).chain(several);
        let mut unbucketed: Vec<_> = unbucketed.filter_map(|lock| place(lock, work)).collect();
        let (mut end, mut stretch) = (u64::from(from), Vec::new());
        loop {
            let (bucket, bits) = self.singles.bucket_at((end as u32).reverse_bits().into());
            end = (end + 1).next_multiple_of(POSITIONS >> bits);
            stretch.clear();
            stretch.extend(bucket.filter_map(|lock| place(Lock::Single(lock), work)));
            stretch.extend(unbucketed.extract_if(.., |(position, _)| *position < end));
            stretch.sort_unstable_by_key(|(position, _)| *position);
            // A cursor cannot part locks that share a position.
            for alike in stretch.chunk_by(|a, b| a.0 == b.0) {
                *work = work.saturating_sub(alike.iter().map(|(_, lock)| visit(*lock)).sum());
                if *work == 0 {
                    return alike[0].0 + 1;
                }
            }
            if end == POSITIONS || *work == 0 {
                return end;
            }
        }
    }

    /// Reports the names that have a lease to end, and gives a time before which no lease ends.
    pub fn sweep(&mut self, now: Instant, overdue: &mut impl FnMut(&[u8])) -> Instant {
        let several = self.several.iter().map(|holders| Lock::Several(holders));
        first_deadline(several, now, overdue).min(self.singles.sweep(now, overdue))
    }

    #[inline(always)]
    pub fn get(&self, hashed: &HashedKey<'_>) -> Option<Lock<'_>> {
        match self.singles.get(hashed.hash, hashed.key.name) {
            Some(single) => Some(Lock::Single(single)),
            None if self.several.is_empty() => None,
            None => self.holders(hashed).map(Lock::Several),
        }
    }

    #[inline(never)]
    fn holders(&self, hashed: &HashedKey<'_>) -> Option<&Holders> {
        let holders = self
            .several
            .find(hashed.hash, |holders| is_at(holders, hashed))?;
        Some(holders)
    }

    /// Adds the first holder of a free name.
    #[inline(always)]
    pub fn start(&mut self, hashed: &HashedKey<'_>, hold: Hold<'_>, hasher: &impl BuildHasher) {
        self.singles
            .insert(hashed.hash, hashed.key.name, hold, hasher);
    }

    /// Adds a further holder.
    #[inline(never)]
    pub fn join(&mut self, hashed: &HashedKey<'_>, hold: Hold<'_>, hasher: &impl BuildHasher) {
        let entry = self.several.entry(
            hashed.hash,
            |holders| is_at(holders, hashed),
            |holders| hasher.hash_one(&*holders.name),
        );
        let name = hashed.key.name;
        let holders = entry
            .or_insert_with(|| Box::new(Holders::new(name)))
            .into_mut();
        if let Some(first) = self.singles.get(hashed.hash, name) {
            holders.insert(first.hold());
            self.singles.remove(hashed.hash, name);
        }
        holders.insert(hold);
    }

    /// Removes a grant that the name has, and says whether that was its last.
    #[inline(always)]
    pub fn remove(
        &mut self,
        hashed: &HashedKey<'_>,
        token: Token,
        hasher: &impl BuildHasher,
    ) -> bool {
        self.singles.remove(hashed.hash, hashed.key.name) || self.leave(hashed, token, hasher)
    }

    #[inline(never)]
    fn leave(&mut self, hashed: &HashedKey<'_>, token: Token, hasher: &impl BuildHasher) -> bool {
        let Ok(mut entry) = self
            .several
            .find_entry(hashed.hash, |holders| is_at(holders, hashed))
        else {
            return false;
        };
        if entry.get().load().count > 1 {
            entry.get_mut().remove(token);
            return false;
        }
        entry.remove();
        if self.several.len() * 4 <= self.several.capacity() {
            (self.several).shrink_to_fit(|holders| hasher.hash_one(&*holders.name));
        }
        true
    }
}

fn is_at(holders: &Holders, hashed: &HashedKey<'_>) -> bool {
    *holders.name == *hashed.key.name
}
