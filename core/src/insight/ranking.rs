//! The names with the longest recent waits or holds.

use hashbrown::HashMap;

use crate::bounds::{RANKED_FOR, RANKED_NAMES};
use crate::{Instant, Key, KeyBuf, Millis};

#[derive(Default)]
pub struct Ranking {
    longest: HashMap<KeyBuf, (Millis, Instant)>,
    /// What a newcomer must beat. It turns nearly every offer away with one comparison.
    threshold: Millis,
}

impl Ranking {
    #[inline]
    pub fn offer(&mut self, now: Instant, key: Key<'_>, span: Millis) {
        if self.threshold < span {
            self.enter(now, key, span);
        }
    }

    fn enter(&mut self, now: Instant, key: Key<'_>, span: Millis) {
        if let Some(entry) = self.longest.get_mut(&key) {
            *entry = (span, now).max(*entry);
            return;
        }
        self.longest.insert(key.into(), (span, now));
        // Trimming only at twice the size keeps a run of ever longer spans cheap.
        if self.longest.len() == 2 * RANKED_NAMES {
            let mut entries: Vec<_> = self.longest.drain().collect();
            entries.sort_unstable_by_key(|(_, entry)| std::cmp::Reverse(*entry));
            self.threshold = entries[RANKED_NAMES].1.0;
            self.longest.extend(entries.into_iter().take(RANKED_NAMES));
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.longest.retain(|_, (_, at)| now < *at + RANKED_FOR);
        if self.longest.len() < RANKED_NAMES {
            self.threshold = Millis::ZERO;
        }
    }

    pub fn get(&self, key: Key<'_>) -> Millis {
        self.longest.get(&key).map_or(Millis::ZERO, |entry| entry.0)
    }

    pub fn keys(&self) -> impl Iterator<Item = &KeyBuf> {
        self.longest.keys()
    }
}
