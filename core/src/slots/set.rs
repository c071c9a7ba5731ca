//! Cluster slots, and sets of them.

use std::ops::{BitAnd, BitOrAssign, Sub, SubAssign};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::bounds::SLOTS;

#[inline]
pub fn slot_of(name: &[u8]) -> u16 {
    let after_brace = (name.iter().position(|&byte| byte == b'{')).map(|open| &name[open + 1..]);
    let tag =
        after_brace.and_then(|rest| Some(&rest[..rest.iter().position(|&byte| byte == b'}')?]));
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(name);
    crc16::State::<crc16::XMODEM>::calculate(hashed) % SLOTS as u16
}

const BYTES: usize = SLOTS / 8;

/// Stored as its bits, without the zero bytes at the end.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "ByteBuf", into = "ByteBuf")]
pub struct Slots(Box<[u8; BYTES]>);

impl Slots {
    pub fn all() -> Self {
        Self(Box::new([u8::MAX; BYTES]))
    }

    /// A number that is no slot is left out.
    pub fn insert(&mut self, slot: u16) {
        if let Some(byte) = self.0.get_mut(usize::from(slot / 8)) {
            *byte |= 1 << (slot % 8);
        }
    }

    pub fn remove(&mut self, slot: u16) {
        if let Some(byte) = self.0.get_mut(usize::from(slot / 8)) {
            *byte &= !(1 << (slot % 8));
        }
    }

    #[inline]
    pub fn contains(&self, slot: u16) -> bool {
        (self.0.get(usize::from(slot / 8))).is_some_and(|byte| byte >> (slot % 8) & 1 == 1)
    }

    pub fn is_empty(&self) -> bool {
        *self.0 == [0; BYTES]
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|byte| byte.count_ones() as usize).sum()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        !(self & other).is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> {
        let used = (0..).zip(self.0.iter()).filter(|(_, byte)| **byte != 0);
        (used.flat_map(|(index, _)| index * 8..index * 8 + 8)).filter(|&slot| self.contains(slot))
    }

    fn combine(&mut self, other: &Self, byte: impl Fn(u8, u8) -> u8) {
        for (mine, theirs) in self.0.iter_mut().zip(other.0.iter()) {
            *mine = byte(*mine, *theirs);
        }
    }
}

impl Default for Slots {
    fn default() -> Self {
        Self(Box::new([0; BYTES]))
    }
}

impl BitOrAssign<&Self> for Slots {
    fn bitor_assign(&mut self, other: &Self) {
        self.combine(other, |mine, theirs| mine | theirs);
    }
}

impl SubAssign<&Self> for Slots {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, |mine, theirs| mine & !theirs);
    }
}

impl Sub for &Slots {
    type Output = Slots;

    fn sub(self, other: Self) -> Slots {
        let mut rest = self.clone();
        rest -= other;
        rest
    }
}

impl BitAnd for &Slots {
    type Output = Slots;

    fn bitand(self, other: Self) -> Slots {
        let mut both = self.clone();
        both.combine(other, |mine, theirs| mine & theirs);
        both
    }
}

impl Extend<u16> for Slots {
    fn extend<I: IntoIterator<Item = u16>>(&mut self, slots: I) {
        slots.into_iter().for_each(|slot| self.insert(slot));
    }
}

impl FromIterator<u16> for Slots {
    fn from_iter<I: IntoIterator<Item = u16>>(slots: I) -> Self {
        let mut all = Self::default();
        all.extend(slots);
        all
    }
}

impl From<ByteBuf> for Slots {
    fn from(bytes: ByteBuf) -> Self {
        let mut slots = Self::default();
        (slots.0.iter_mut().zip(bytes)).for_each(|(mine, stored)| *mine = stored);
        slots
    }
}

impl From<Slots> for ByteBuf {
    fn from(slots: Slots) -> Self {
        let last = slots.0.iter().rposition(|byte| *byte != 0);
        Self::from(&slots.0[..last.map_or(0, |last| last + 1)])
    }
}

impl std::fmt::Debug for Slots {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_follow_hash_tags() {
        assert_eq!(slot_of(b"123456789"), 0x31C3);
        assert_eq!(slot_of(b"a{123456789}b{c}"), 0x31C3);
        assert_ne!(slot_of(b"{}123456789"), slot_of(b""));
    }
}
