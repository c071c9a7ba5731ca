//! The stored form of what belongs to no lock.

use crate::record::{self, Damage};
use crate::recovery::{Holdback, StoredHoldback};
use crate::slots::Titles;
use crate::{Clocks, Token};

#[derive(Debug)]
pub struct NodeRecord {
    /// No token so far is above this.
    pub reading: Token,
    /// All that are in force.
    pub holdbacks: Vec<Holdback>,
    /// All, or those that have changed. With none the record ends before them.
    pub titles: Titles,
    /// The writer's wall clock.
    pub stamp: u64,
}

impl NodeRecord {
    pub fn encode(
        clocks: Clocks,
        reading: Token,
        holdbacks: &[Holdback],
        titles: &Titles,
    ) -> Vec<u8> {
        let stored: Vec<_> = holdbacks.iter().map(|it| it.store(clocks.now)).collect();
        let mut bytes = Vec::new();
        record::begin(&mut bytes, clocks);
        record::append(&mut bytes, &(reading, stored));
        if *titles != Titles::default() {
            record::append(&mut bytes, titles);
        }
        bytes
    }

    pub fn decode(bytes: &[u8], clocks: Clocks) -> Result<Self, Damage> {
        let (stamp, body) = record::open(bytes)?;
        let ((reading, stored), rest): ((Token, Vec<StoredHoldback>), _) =
            postcard::take_from_bytes(body)?;
        let titles: Titles = match rest {
            [] => Titles::default(),
            _ => postcard::from_bytes(rest)?,
        };
        if !titles.is_valid() {
            return Err(Damage::Impossible("title"));
        }
        let holdbacks =
            (stored.into_iter()).filter_map(|it| it.localise(stamp, clocks).transpose());
        Ok(Self {
            reading: record::check_token(reading, clocks.now)?,
            holdbacks: holdbacks.collect::<Result<_, _>>()?,
            titles,
            stamp,
        })
    }
}
