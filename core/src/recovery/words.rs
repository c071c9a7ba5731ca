//! The recovery file's format.
//!
//! Every field is one little-endian word, 44 bits of value under a 20-bit check, so a crash between
//! two stores leaves nothing half-written and damage shows. Times are in milliseconds.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::bounds::{CELLS, SLOTS};

pub(super) const VERSION: u64 = 2;
const VALUE_BITS: u32 = 44;
pub(super) const VALUE_MASK: u64 = (1 << VALUE_BITS) - 1;

/// Each word's index.
pub(super) mod word {
    pub const VERSION: usize = 0;
    /// Identifies the boot of the machine, since a power loss takes unwritten pages with it.
    pub const BOOT: usize = 1;
    /// 1 once every page is known to be on disk and nothing more will change.
    pub const CLOSED: usize = 2;
    /// A recent time on the writer's own clock.
    pub const HEARTBEAT: usize = 3;
    /// How far the writer's wall stamp is ahead of that clock.
    pub const WALL_LEAD: usize = 4;
    pub const TOKEN_CEILING: usize = 5;
    pub const LONGEST_RECENT_LEASE: usize = 6;
    /// When leases that no node has any more are over. Version 1 has zero here.
    pub const ORPHANS_END: usize = 7;
    pub const HEADER_LEN: usize = 8;
    /// Version 1 ends before the slots' words, and is otherwise the same.
    pub const COUNT_IN_VERSION_1: usize = held_back_until(super::CELLS);
    pub const COUNT: usize = slot_holdback(super::SLOTS);

    pub const fn digest(cell: usize) -> usize {
        HEADER_LEN + 2 * cell
    }

    pub const fn leased_until(cell: usize) -> usize {
        digest(cell) + 1
    }

    pub const fn held_back_until(cell: usize) -> usize {
        digest(super::CELLS) + cell
    }

    pub const fn title(slot: usize) -> usize {
        COUNT_IN_VERSION_1 + slot
    }

    /// A [`SlotHoldback`](super::SlotHoldback).
    pub const fn slot_holdback(slot: usize) -> usize {
        title(super::SLOTS) + slot
    }
}

#[derive(Clone, Copy)]
pub(super) struct SlotHoldback {
    /// Every name of the slot is held back until this.
    pub until_ms: u64,
    /// What the cells hold back does not apply to it.
    pub is_spared: bool,
}

impl SlotHoldback {
    pub fn from_word(word: u64) -> Self {
        Self {
            until_ms: word >> 1,
            is_spared: word & 1 == 1,
        }
    }

    pub fn to_word(self) -> u64 {
        self.until_ms.min(VALUE_MASK >> 1) << 1 | u64::from(self.is_spared)
    }
}

/// The words, and their copy in the file. Nothing is ever taken from that copy, since any process
/// can change or truncate it.
pub(super) struct Words {
    own: Box<[u64; word::COUNT]>,
    /// Empty until there is a file.
    file: &'static [AtomicU64],
}

impl Words {
    pub fn zeroed() -> Self {
        let own: Box<[u64]> = (0..word::COUNT).map(|index| seal(index, 0)).collect();
        Self {
            own: own.try_into().expect("it has that many"),
            file: &[],
        }
    }

    pub fn without_file(&self) -> Self {
        Self {
            own: self.own.clone(),
            file: &[],
        }
    }

    #[inline]
    pub fn get(&self, index: usize) -> u64 {
        self.own[index] & VALUE_MASK
    }

    /// The stores reach the file in order, since a crash can come between any two.
    #[inline]
    pub fn set(&mut self, index: usize, value: u64) {
        self.own[index] = seal(index, value.min(VALUE_MASK));
        self.copy_out(index);
    }

    #[inline]
    fn copy_out(&self, index: usize) {
        if let Some(stored) = self.file.get(index) {
            stored.store(self.own[index].to_le(), Release);
        }
    }

    /// The header goes last, so that it never vouches for words that are yet to come.
    pub fn keep_in(&mut self, file: &'static [AtomicU64]) {
        self.file = file;
        (0..word::COUNT)
            .rev()
            .for_each(|index| self.copy_out(index));
    }

    #[inline]
    pub fn is_in_file(&self, index: usize) -> bool {
        (self.file.get(index)).is_some_and(|stored| stored.load(Relaxed) == self.own[index].to_le())
    }

    pub fn bytes(&self) -> Vec<u8> {
        let words: Vec<_> = self.own.iter().map(|word| word.to_le_bytes()).collect();
        words.into_flattened()
    }
}

/// A folded multiplication. It is part of the format.
#[inline]
pub(super) fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9E37_79B9_7F4A_7C15;
    product as u64 ^ (product >> 64) as u64
}

/// The top two bits are fixed, so neither a zeroed nor an erased page passes.
#[inline]
fn seal(index: usize, value: u64) -> u64 {
    let check = mix(value ^ ((index as u64 + 1) << VALUE_BITS)) >> (VALUE_BITS + 2);
    (1 << 63) | (check << VALUE_BITS) | value
}

/// A word of a file's bytes, unless it is damaged.
pub(super) fn checked(bytes: &[u8], index: usize) -> Option<u64> {
    let raw = u64::from_le_bytes(bytes.as_chunks().0[index]);
    Some(raw & VALUE_MASK).filter(|&value| raw == seal(index, value))
}

/// A file's bytes with the words that its version lacks, unless it has the wrong size or version.
pub(super) fn complete(bytes: &[u8]) -> Option<Vec<u8>> {
    let has = |count: usize| bytes.len() == count * 8;
    if !has(word::COUNT) && !has(word::COUNT_IN_VERSION_1) {
        return None;
    }
    match checked(bytes, word::VERSION)? {
        // It is longer if a run died while it rewrote the file.
        1 => {
            let rest = (word::COUNT_IN_VERSION_1..word::COUNT).map(|index| seal(index, 0));
            let mut bytes = bytes[..word::COUNT_IN_VERSION_1 * 8].to_vec();
            bytes.extend(rest.flat_map(u64::to_le_bytes));
            Some(bytes)
        }
        VERSION => has(word::COUNT).then(|| bytes.to_vec()),
        _ => None,
    }
}

pub(super) fn put(bytes: &mut [u8], index: usize, value: u64) {
    bytes.as_chunks_mut().0[index] = seal(index, value).to_le_bytes();
}

pub(super) fn boot_value(boot: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(boot) & VALUE_MASK
}
