//! How recent grants ended, so that a late command can be told what happened.

use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;

use crate::bounds::ENDINGS;
use crate::policy::Ending;
use crate::table::Spot;
use crate::{Owner, Token};

#[derive(Clone, Copy)]
struct Entry {
    token: Token,
    name_hash: u32,
    owner_hash: u16,
    ending: Ending,
}

/// A ring with no index: every release writes it, and only a late or mistaken command reads it.
pub struct Endings {
    ring: Box<[Entry]>,
    next: usize,
    hasher: DefaultHashBuilder,
}

impl Default for Endings {
    fn default() -> Self {
        // No grant has token zero.
        let blank = Entry {
            token: Token(0),
            name_hash: 0,
            owner_hash: 0,
            ending: Ending::Withdrawn,
        };
        Self {
            ring: vec![blank; ENDINGS].into(),
            next: 0,
            hasher: DefaultHashBuilder::default(),
        }
    }
}

impl Endings {
    #[inline]
    pub fn note(&mut self, spot: &Spot<'_>, owner: Owner<'_>, token: Token, ending: Ending) {
        self.ring[self.next] = Entry {
            token,
            name_hash: spot.stable_hash as u32,
            owner_hash: self.hash(owner),
            ending,
        };
        self.next = (self.next + 1) % ENDINGS;
    }

    /// How this grant ended on each of `spots`. With no owner, anybody's grant counts.
    pub fn find(
        &self,
        spots: &[Spot<'_>],
        owner: Option<Owner<'_>>,
        token: Token,
    ) -> Vec<Option<Ending>> {
        let owner_hash = owner.map(|owner| self.hash(owner));
        let mut found = vec![None; spots.len()];
        let mut missing = spots.len();
        let (newer, older) = self.ring.split_at(self.next);
        for entry in newer.iter().rev().chain(older.iter().rev()) {
            if entry.token != token || owner_hash.is_some_and(|hash| hash != entry.owner_hash) {
                continue;
            }
            for (spot, ending) in spots.iter().zip(&mut found) {
                if spot.stable_hash as u32 == entry.name_hash && ending.is_none() {
                    *ending = Some(entry.ending);
                    missing -= 1;
                }
            }
            if missing == 0 {
                break;
            }
        }
        found
    }

    #[inline]
    fn hash(&self, owner: Owner<'_>) -> u16 {
        self.hasher.hash_one(owner.0) as u16
    }
}
