//! What the nodes of a cluster tell each other. Any message may be lost, late or repeated.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Slots, Title, Titles};
use crate::bounds::{DATABASES, NAME_BYTES};
use crate::record::{self, Damage};
use crate::{Db, Instant, Millis, Position, Token};

const VERSION: u8 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// From each primary to all, now and then.
    Announce {
        held: Slots,
        /// No lease of the sender's runs for longer, or is likely to.
        span: Millis,
        reading: Token,
    },
    /// To all: who has these slots? The sender's own titles come with it.
    Ask {
        round: u64,
        titles: Titles,
    },
    Report(Report),
    /// To the holder: stop granting in these slots, and send their locks from here on.
    Pull {
        session: u64,
        slots: Slots,
        from: Position,
    },
    Page(Page),
}

/// The answer to an [`Ask`](Message::Ask).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub round: u64,
    /// A replica's titles are only copies.
    pub is_replica: bool,
    pub titles: Titles,
    /// Slots that may be pulled from it.
    pub yields: Slots,
    /// Slots that it wants too.
    pub seeks: Slots,
    /// Hand-overs that it will never complete.
    pub refused: Vec<u64>,
    /// How long its own leases and holdbacks still run.
    pub own_left: Millis,
    /// The same, of leases whose node is gone or has let go of them.
    pub orphans_left: Millis,
    /// The highest token that it knows of.
    pub reading: Token,
}

/// The answer to a [`Pull`](Message::Pull).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub session: u64,
    pub number: u64,
    pub slots: Slots,
    pub from: Position,
    /// Each with its name and its record.
    pub locks: Vec<(Db, ByteBuf, ByteBuf)>,
    pub rest: Rest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Rest {
    /// It must be pulled.
    From(Position),
    /// Its first page is on its way.
    Follows(Position),
    /// No lock is left. This node record has the giver's tokens, and its holdbacks in these slots.
    Done(ByteBuf),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        record::append(&mut bytes, self);
        bytes
    }

    pub fn decode(bytes: &[u8], now: Instant) -> Result<Self, Damage> {
        let message: Self = match bytes.split_first() {
            Some((&VERSION, body)) => postcard::from_bytes(body)?,
            Some((&other, _)) => return Err(Damage::Version(other)),
            None => return Err(Damage::Garbled),
        };
        let is_possible = |token: &Token| record::check_token(*token, now).is_ok();
        let is_valid = match &message {
            Self::Announce { reading, .. } => is_possible(reading),
            Self::Ask { titles, .. } => titles.is_valid(),
            Self::Report(report) => report.titles.is_valid() && is_possible(&report.reading),
            Self::Pull { .. } => true,
            Self::Page(page) => {
                page.number < Title::NUMBERS
                    && (page.locks.iter())
                        .all(|(db, name, _)| db.0 < DATABASES && name.len() <= NAME_BYTES)
            }
        };
        is_valid.then_some(message).ok_or(Damage::Garbled)
    }
}
