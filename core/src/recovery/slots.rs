//! Sets of cluster slots.

use serde::{Deserialize, Serialize};

/// Some of the parts into which a cluster divides its names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slots(#[serde(with = "serde_bytes")] Vec<u8>);

impl Slots {
    pub fn insert(&mut self, slot: u16) {
        let byte = usize::from(slot / 8);
        self.0.resize(self.0.len().max(byte + 1), 0);
        self.0[byte] |= 1 << (slot % 8);
    }

    pub fn contains(&self, slot: u16) -> bool {
        (self.0.get(usize::from(slot / 8))).is_some_and(|byte| byte >> (slot % 8) & 1 == 1)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        (self.0.iter().zip(&other.0)).any(|(mine, theirs)| mine & theirs != 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> {
        (0..self.0.len() * 8)
            .map(|index| index as u16)
            .filter(|&slot| self.contains(slot))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.iter().all(|&byte| byte == 0)
    }

    /// Says whether any of the other's were new.
    pub(super) fn add(&mut self, other: &Self) -> bool {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        let pairs = self.0.iter_mut().zip(&other.0);
        pairs.fold(false, |grew, (mine, theirs)| {
            grew | (std::mem::replace(mine, *mine | theirs) != *mine)
        })
    }

    pub(super) fn subtract(&mut self, other: &Self) {
        (self.0.iter_mut().zip(&other.0)).for_each(|(mine, theirs)| *mine &= !theirs);
    }
}

impl FromIterator<u16> for Slots {
    fn from_iter<I: IntoIterator<Item = u16>>(slots: I) -> Self {
        let mut all = Self::default();
        slots.into_iter().for_each(|slot| all.insert(slot));
        all
    }
}
