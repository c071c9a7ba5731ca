//! A few packed locks, end to end.

use std::iter;

use super::lock::{Lock, first_deadline};
use super::packed::Packed;
use crate::{Hold, Instant};

/// `due` counts in units of this many bits of microseconds: about a second.
const DUE_SHIFT: u32 = 20;

pub struct Run {
    bytes: Vec<u8>,
    /// A bit for each lock's tag, so that most searches for a free name touch none of the bytes.
    tags: u32,
    /// No lease here ends before this, so most sweeps touch none of them either.
    due: u32,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            tags: 0,
            due: u32::MAX,
        }
    }
}

impl Run {
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = Packed<'_>> + Clone {
        let mut rest = &self.bytes[..];
        iter::from_fn(move || Packed::split_off(&mut rest))
    }

    #[inline(always)]
    pub fn get(&self, hash: u64, name: &[u8]) -> Option<Packed<'_>> {
        let tag = tag_of(hash);
        if self.tags & bit_of(tag) == 0 {
            return None;
        }
        self.iter().find(|lock| lock.is(tag, name))
    }

    #[inline(always)]
    pub fn add(&mut self, hash: u64, name: &[u8], hold: Hold<'_>) {
        self.tags |= bit_of(tag_of(hash));
        self.due = self.due.min(due_of(hold.lease.deadline));
        Packed::append(&mut self.bytes, tag_of(hash), name, hold);
    }

    /// Grows by no more than it must.
    pub fn extend<'a>(&mut self, locks: impl Iterator<Item = Packed<'a>> + Clone) {
        (self.bytes).reserve_exact(locks.clone().map(Packed::size).sum());
        for lock in locks {
            self.tags |= bit_of(lock.tag());
            self.due = self.due.min(due_of(lock.hold().lease.deadline));
            lock.copy_to(&mut self.bytes);
        }
    }

    /// Says whether the name was here. Spare room beyond `kept_bytes` is freed.
    #[inline(always)]
    pub fn remove(&mut self, hash: u64, name: &[u8], kept_bytes: usize) -> bool {
        let tag = tag_of(hash);
        if self.tags & bit_of(tag) == 0 {
            return false;
        }
        let (mut found, mut end, mut other_tags) = (None, 0, 0);
        for lock in self.iter() {
            end += lock.size();
            match lock.is(tag, name) {
                true => found = Some(end - lock.size()..end),
                false => other_tags |= bit_of(lock.tag()),
            }
        }
        let Some(found) = found else {
            return false;
        };
        self.tags = other_tags;
        self.bytes.drain(found);
        self.bytes.shrink_to(kept_bytes);
        true
    }

    /// Reports the names whose leases have run out, and gives a time before which no lease ends.
    #[inline]
    pub fn sweep(&mut self, now: Instant, overdue: &mut impl FnMut(&[u8])) -> Instant {
        if due_of(now) < self.due {
            return Instant(u64::from(self.due) << DUE_SHIFT);
        }
        let first = first_deadline(self.iter().map(Lock::Single), now, overdue);
        self.due = due_of(first);
        first
    }

    pub fn clear(&mut self, kept_bytes: usize) {
        (self.tags, self.due) = (0, u32::MAX);
        self.bytes.clear();
        self.bytes.shrink_to(kept_bytes);
    }
}

/// The top of the hash, as its bottom chooses the bucket.
#[inline(always)]
fn tag_of(hash: u64) -> u8 {
    (hash >> 56) as u8
}

#[inline(always)]
fn bit_of(tag: u8) -> u32 {
    1 << (tag % 32)
}

#[inline(always)]
fn due_of(deadline: Instant) -> u32 {
    u32::try_from(deadline.0 >> DUE_SHIFT).unwrap_or(u32::MAX)
}
