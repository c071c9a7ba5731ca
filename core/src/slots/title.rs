//! What a shard knows of its own right to a slot.

use serde::{Deserialize, Serialize};

use super::Slots;
use crate::bounds::SLOTS;

/// A shard's titles to one slot only ever rise, in this type's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Title {
    /// Names one hand-over. It is a token in milliseconds, so it rises through restarts and promotions.
    pub number: u64,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// This shard has a copy of the slot's locks, and the giver may or may not have let go.
    Prepared,
    Held,
    /// To whichever shard was prepared with this number.
    Given,
    Elsewhere,
}

/// Both the codes and their order are part of the recovery file's format.
const STORED_STAGES: [Stage; 4] = [Stage::Elsewhere, Stage::Prepared, Stage::Held, Stage::Given];

impl Title {
    /// As far as this shard knows, no shard has ever held the slot.
    pub const UNSEEN: Self = Self::new(Stage::Elsewhere, 0);
    /// Some other shard has.
    pub const SEEN: Self = Self::new(Stage::Elsewhere, 1);
    /// What the recovery file has room for. It lasts until the year 2109.
    pub(crate) const NUMBERS: u64 = 1 << 42;

    pub const fn new(stage: Stage, number: u64) -> Self {
        Self { number, stage }
    }

    /// Whether the slot's locks in this shard's table mean anything. With no title they may be from
    /// a backup, or from a release that had no titles.
    pub(crate) fn keeps_locks(self) -> bool {
        matches!(self.stage, Stage::Prepared | Stage::Held) || self == Self::UNSEEN
    }

    pub(crate) fn to_word(self) -> u64 {
        let code = STORED_STAGES.iter().position(|stage| *stage == self.stage);
        self.number << 2 | code.unwrap_or(0) as u64
    }

    pub(crate) fn from_word(word: u64) -> Self {
        Self::new(STORED_STAGES[word as usize % 4], word >> 2)
    }
}

/// The titles to some slots, as runs: the first slot, the last, and the title of them all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Titles(Vec<(u16, u16, Title)>);

impl Titles {
    pub fn iter(&self) -> impl Iterator<Item = (u16, Title)> {
        (self.0.iter()).flat_map(|&(first, last, title)| (first..=last).map(move |it| (it, title)))
    }

    pub fn slots(&self) -> Slots {
        self.iter().map(|(slot, _)| slot).collect()
    }

    pub fn get(&self, slot: u16) -> Option<Title> {
        let run = self.0.partition_point(|&(_, last, _)| last < slot);
        (self.0.get(run).filter(|run| run.0 <= slot)).map(|run| run.2)
    }

    pub(crate) fn is_valid(&self) -> bool {
        let fits = |&(first, last, title): &(u16, u16, Title)| {
            first <= last && usize::from(last) < SLOTS && title.number < Title::NUMBERS
        };
        self.0.iter().all(fits) && self.0.windows(2).all(|pair| pair[0].1 < pair[1].0)
    }
}

/// The slots must rise.
impl FromIterator<(u16, Title)> for Titles {
    fn from_iter<I: IntoIterator<Item = (u16, Title)>>(titles: I) -> Self {
        let mut runs: Vec<(u16, u16, Title)> = Vec::new();
        for (slot, title) in titles {
            match runs.last_mut() {
                Some((_, last, same)) if *last + 1 == slot && *same == title => *last = slot,
                _ => runs.push((slot, slot, title)),
            }
        }
        Self(runs)
    }
}
