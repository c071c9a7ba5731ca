//! What each owner holds, of the locks taken while a policy had an `on_nest` hook.
//!
//! There may be millions, so this is a tree, which never stops to rehash. It is ordered by hashes
//! and keeps no owners: the caller checks each name against the lock table.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;

use crate::{Db, Key, Owner};

/// Names, by the hash of their owner and then their own.
type Index = BTreeMap<(u64, u64), Box<[u8]>>;

#[derive(Default)]
pub struct Holdings {
    by_db: BTreeMap<Db, Index>,
    hasher: DefaultHashBuilder,
}

impl Holdings {
    fn position(&self, owner: Owner<'_>, key: Key<'_>) -> (u64, u64) {
        (
            self.hasher.hash_one(owner.0),
            self.hasher.hash_one(key.name),
        )
    }

    pub fn add(&mut self, owner: Owner<'_>, key: Key<'_>) {
        let position = self.position(owner, key);
        (self.by_db.entry(key.db).or_default()).insert(position, key.name.into());
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_db.is_empty()
    }

    pub fn remove(&mut self, owner: Owner<'_>, key: Key<'_>) {
        let position = self.position(owner, key);
        if let Some(index) = self.by_db.get_mut(&key.db) {
            index.remove(&position);
            if index.is_empty() {
                self.by_db.remove(&key.db);
            }
        }
    }

    pub fn of(&self, owner: Owner<'_>) -> impl Iterator<Item = Key<'_>> + use<'_> {
        let hash = self.hasher.hash_one(owner.0);
        self.by_db.iter().flat_map(move |(&db, index)| {
            let held = index.range((hash, 0)..=(hash, u64::MAX));
            held.map(move |(_, name)| Key { db, name })
        })
    }
}
