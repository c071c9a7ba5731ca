//! What each owner holds. It is kept only while a policy has an `on_nest` hook.

use hashbrown::{HashMap, HashSet};

use crate::{Db, Key, KeyBuf, Owner};

#[derive(Default)]
pub struct Holdings(HashMap<Box<[u8]>, HashSet<KeyBuf>>);

impl Holdings {
    pub fn add(&mut self, owner: Owner<'_>, key: Key<'_>) {
        self.0.entry_ref(owner.0).or_default().insert(key.into());
    }

    #[inline]
    pub fn remove(&mut self, owner: Owner<'_>, key: Key<'_>) {
        if let Some(held) = self.0.get_mut(owner.0) {
            held.remove(&key);
            if held.is_empty() {
                self.0.remove(owner.0);
            }
        }
    }

    pub fn of(&self, owner: Owner<'_>) -> Option<&HashSet<KeyBuf>> {
        self.0.get(owner.0)
    }

    /// Follows a flush or a swap: `moved` says where a database's locks now are, if anywhere.
    pub fn relocate(&mut self, moved: impl Fn(Db) -> Option<Db>) {
        self.0.retain(|_, held| {
            *held = (held.drain())
                .filter_map(|key| moved(key.db).map(|db| KeyBuf { db, ..key }))
                .collect();
            !held.is_empty()
        });
    }

    pub fn shrink(&mut self) {
        if self.0.len() * 8 < self.0.capacity() {
            self.0.shrink_to_fit();
        }
    }
}
