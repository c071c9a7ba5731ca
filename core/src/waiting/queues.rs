//! Each awaited name's queue.
//!
//! Commands that do not wait read this too, so it is a hash table. One table would stall the server
//! each time that it doubled, so it is many small ones.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::Queue;
use crate::bounds::SEGMENTS;
use crate::{Key, KeyBuf};

/// It keeps the hash, so that doubling reads no names.
type Entry = (u64, Box<Queue>);

pub struct Queues {
    tables: Box<[HashTable<Entry>]>,
    len: usize,
    hasher: DefaultHashBuilder,
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            tables: (0..SEGMENTS).map(|_| HashTable::new()).collect(),
            len: 0,
            hasher: DefaultHashBuilder::default(),
        }
    }
}

impl Queues {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = &Queue> {
        self.tables.iter().flatten().map(|(_, queue)| &**queue)
    }

    /// The hash, and a table chosen by bits of it that the table itself does not use.
    #[inline]
    fn locate(&self, key: Key<'_>) -> (u64, usize) {
        let hash = self.hasher.hash_one(key);
        (hash, (hash >> 32) as usize % SEGMENTS)
    }

    pub fn get(&self, key: Key<'_>) -> Option<&Queue> {
        let (hash, table) = self.locate(key);
        Some(&self.tables[table].find(hash, is_for(key))?.1)
    }

    pub fn get_mut(&mut self, key: Key<'_>) -> Option<&mut Queue> {
        let (hash, table) = self.locate(key);
        Some(&mut self.tables[table].find_mut(hash, is_for(key))?.1)
    }

    pub fn get_or_add(&mut self, key: &KeyBuf) -> &mut Queue {
        let (hash, table) = self.locate(key.as_key());
        let entry = self.tables[table].entry(hash, is_for(key.as_key()), |entry| entry.0);
        let entry = entry.or_insert_with(|| {
            self.len += 1;
            (hash, Box::new(Queue::new(key.clone())))
        });
        &mut entry.into_mut().1
    }

    pub fn remove(&mut self, key: Key<'_>) -> Option<Box<Queue>> {
        let (hash, table) = self.locate(key);
        let table = &mut self.tables[table];
        let ((_, queue), _) = table.find_entry(hash, is_for(key)).ok()?.remove();
        self.len -= 1;
        if table.len() * 8 < table.capacity() {
            table.shrink_to_fit(|entry| entry.0);
        }
        Some(queue)
    }
}

fn is_for(key: Key<'_>) -> impl Fn(&Entry) -> bool {
    move |(_, queue)| queue.key.as_key() == key
}
