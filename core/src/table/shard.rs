//! One part of one database's locks. A name is a single until a second holder joins, and then a
//! crowd until it is free.

use std::hash::BuildHasher;
use std::ops::ControlFlow;

use hashbrown::HashTable;

use super::lock::first_deadline;
use super::singles::Singles;
use super::{Lock, Spot};
use crate::crowd::Crowd;
use crate::{Hold, Instant, Token};

/// In each shard, for a scan.
pub const POSITIONS: u64 = 1 << 32;

#[derive(Default)]
pub struct Shard {
    singles: Singles,
    crowds: HashTable<Box<Crowd>>,
}

impl Shard {
    pub fn len(&self) -> usize {
        self.singles.len() + self.crowds.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Lock<'_>> {
        let crowds = self.crowds.iter().map(|crowd| Lock::Crowd(crowd));
        self.singles.iter().map(Lock::Single).chain(crowds)
    }

    /// Visits the locks from a position on, a bucket at a time until `visit` says that it has had
    /// enough, and gives the position that follows them.
    ///
    /// A lock's position is its hash's low bits, reversed. So each bucket has one stretch of
    /// positions, which a split only divides, and a position means the same however the table changes.
    pub fn scan<'a>(
        &'a self,
        from: u32,
        hasher: &impl BuildHasher,
        mut visit: impl FnMut(Lock<'a>) -> ControlFlow<()>,
    ) -> u64 {
        let position =
            |lock: &Lock<'_>| u64::from((hasher.hash_one(lock.name()) as u32).reverse_bits());
        let (start, mut end, mut is_enough) = (u64::from(from), u64::from(from), false);
        while end < POSITIONS && !is_enough {
            let (bucket, bits) = self.singles.bucket_at((end as u32).reverse_bits().into());
            for lock in bucket
                .map(Lock::Single)
                .filter(|lock| start <= position(lock))
            {
                is_enough |= visit(lock).is_break();
            }
            end = (end + 1).next_multiple_of(POSITIONS >> bits);
        }
        let crowds = self.crowds.iter().map(|crowd| Lock::Crowd(crowd));
        let others = self.singles.newest().map(Lock::Single).chain(crowds);
        (others.filter(|lock| (start..end).contains(&position(lock))))
            .for_each(|lock| _ = visit(lock));
        end
    }

    /// Reports the names that have a lease to end, and gives a time before which no lease ends.
    pub fn sweep(&mut self, now: Instant, overdue: &mut impl FnMut(&[u8])) -> Instant {
        let crowds = self.crowds.iter().map(|crowd| Lock::Crowd(crowd));
        first_deadline(crowds, now, overdue).min(self.singles.sweep(now, overdue))
    }

    #[inline(always)]
    pub fn get(&self, spot: &Spot<'_>) -> Option<Lock<'_>> {
        match self.singles.get(spot.hash, spot.key.name) {
            Some(single) => Some(Lock::Single(single)),
            None if self.crowds.is_empty() => None,
            None => self.crowd(spot).map(Lock::Crowd),
        }
    }

    #[inline(never)]
    fn crowd(&self, spot: &Spot<'_>) -> Option<&Crowd> {
        let crowd = self.crowds.find(spot.hash, |crowd| is_at(crowd, spot))?;
        Some(crowd)
    }

    /// Adds the first holder of a free name.
    #[inline(always)]
    pub fn start(&mut self, spot: &Spot<'_>, hold: Hold<'_>, hasher: &impl BuildHasher) {
        self.singles.insert(spot.hash, spot.key.name, hold, hasher);
    }

    /// Adds a further holder.
    #[inline(never)]
    pub fn join(&mut self, spot: &Spot<'_>, hold: Hold<'_>, hasher: &impl BuildHasher) {
        let entry = self.crowds.entry(
            spot.hash,
            |crowd| is_at(crowd, spot),
            |crowd| hasher.hash_one(&*crowd.name),
        );
        let name = spot.key.name;
        let crowd = entry
            .or_insert_with(|| Box::new(Crowd::new(name)))
            .into_mut();
        if let Some(first) = self.singles.get(spot.hash, name) {
            crowd.insert(first.hold());
            self.singles.remove(spot.hash, name);
        }
        crowd.insert(hold);
    }

    /// Removes a grant that the name has, and says whether that was its last.
    #[inline(always)]
    pub fn remove(&mut self, spot: &Spot<'_>, token: Token, hasher: &impl BuildHasher) -> bool {
        self.singles.remove(spot.hash, spot.key.name) || self.leave(spot, token, hasher)
    }

    #[inline(never)]
    fn leave(&mut self, spot: &Spot<'_>, token: Token, hasher: &impl BuildHasher) -> bool {
        let Ok(mut entry) = self
            .crowds
            .find_entry(spot.hash, |crowd| is_at(crowd, spot))
        else {
            return false;
        };
        if entry.get().load().count > 1 {
            entry.get_mut().remove(token);
            return false;
        }
        entry.remove();
        if self.crowds.len() * 4 <= self.crowds.capacity() {
            (self.crowds).shrink_to_fit(|crowd| hasher.hash_one(&*crowd.name));
        }
        true
    }
}

fn is_at(crowd: &Crowd, spot: &Spot<'_>) -> bool {
    *crowd.name == *spot.key.name
}
