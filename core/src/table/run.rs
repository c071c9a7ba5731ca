//! A few packed locks, end to end.

use std::iter;

use super::packed::Packed;
use crate::Hold;

#[derive(Default)]
pub struct Run {
    bytes: Vec<u8>,
    /// A bit for each lock's tag, so that most searches for a free name touch none of the bytes.
    tags: u64,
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
        Packed::append(&mut self.bytes, tag_of(hash), name, hold);
    }

    /// Grows by no more than it must.
    pub fn extend<'a>(&mut self, locks: impl Iterator<Item = Packed<'a>> + Clone) {
        (self.bytes).reserve_exact(locks.clone().map(Packed::size).sum());
        for lock in locks {
            self.tags |= bit_of(lock.tag());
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

    pub fn clear(&mut self, kept_bytes: usize) {
        self.tags = 0;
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
fn bit_of(tag: u8) -> u64 {
    1 << (tag % 64)
}
