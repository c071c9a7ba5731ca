//! How recent grants ended, so that a late command can be told what happened.

use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;

use crate::bounds::ENDINGS;
use crate::policy::Ending;
use crate::table::HashedKey;
use crate::{Owner, Token};

#[derive(Clone, Copy)]
struct Entry {
    token: Token,
    name_hash: u32,
    owner_hash: u16,
    ending: Ending,
}

const BLOCK: usize = 128;
/// One more than it takes, as a block is forgotten whole when the ring comes round to it.
const BLOCKS: usize = ENDINGS / BLOCK + 1;

/// A ring that every release writes, and only a late or mistaken command reads. So it has no index,
/// but tokens end in nearly their order, and a search can pass over most blocks.
pub struct Endings {
    ring: Box<[Entry]>,
    /// The least and greatest token in each block, of those written since the ring last came to it.
    spans: Box<[(Token, Token)]>,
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
            ring: vec![blank; BLOCKS * BLOCK].into(),
            spans: vec![(Token(0), Token(0)); BLOCKS].into(),
            next: 0,
            hasher: DefaultHashBuilder::default(),
        }
    }
}

impl Endings {
    #[inline]
    pub fn note(&mut self, hashed: &HashedKey<'_>, owner: Owner<'_>, token: Token, ending: Ending) {
        self.ring[self.next] = Entry {
            token,
            name_hash: hashed.stable_hash as u32,
            owner_hash: self.hash(owner),
            ending,
        };
        let span = &mut self.spans[self.next / BLOCK];
        *span = match self.next % BLOCK {
            0 => (token, token),
            _ => (span.0.min(token), span.1.max(token)),
        };
        self.next = (self.next + 1) % (BLOCKS * BLOCK);
    }

    /// How this grant ended on each of `hashed_keys`. With no owner, anybody's grant counts.
    pub fn find(
        &self,
        hashed_keys: &[HashedKey<'_>],
        owner: Option<Owner<'_>>,
        token: Token,
    ) -> Vec<Option<Ending>> {
        let owner_hash = owner.map(|owner| self.hash(owner));
        let mut found = vec![None; hashed_keys.len()];
        let mut missing = hashed_keys.len();
        let name_hashes = hashed_keys.iter().map(|hashed| hashed.stable_hash as u32);
        let mut by_hash: Vec<(u32, usize)> = name_hashes.zip(0..).collect();
        by_hash.sort_unstable();
        for entry in self.newest_first(token) {
            if entry.token != token || owner_hash.is_some_and(|hash| hash != entry.owner_hash) {
                continue;
            }
            let first = by_hash.partition_point(|&(hash, _)| hash < entry.name_hash);
            let alike = by_hash[first..].iter();
            for &(_, index) in alike.take_while(|(hash, _)| *hash == entry.name_hash) {
                if found[index].is_none() {
                    found[index] = Some(entry.ending);
                    missing -= 1;
                }
            }
            if missing == 0 {
                break;
            }
        }
        found
    }

    /// The entries of the blocks that may have the token.
    fn newest_first(&self, token: Token) -> impl Iterator<Item = &Entry> {
        let current = self.next / BLOCK;
        let blocks = (0..=current).rev().chain((current + 1..BLOCKS).rev());
        let entries = move |block| match block == current {
            true => &self.ring[block * BLOCK..self.next],
            false => &self.ring[block * BLOCK..][..BLOCK],
        };
        blocks
            .filter(move |&block| (self.spans[block].0..=self.spans[block].1).contains(&token))
            .flat_map(move |block| entries(block).iter().rev())
    }

    #[inline]
    fn hash(&self, owner: Owner<'_>) -> u16 {
        self.hasher.hash_one(owner.0) as u16
    }
}
