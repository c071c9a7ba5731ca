//! What a primary knows of its replicas.

use crate::{Instant, Millis};

/// The setting `sync-replicas`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncReplicas {
    /// All that are connected and have once caught up.
    Auto,
    Count(usize),
}

#[derive(Clone, Copy)]
enum Progress {
    /// Redis calls a replica online while it still loads, so it must first reach `target` within
    /// `sync-timeout` of `since`. Until then it holds up no grant.
    CatchingUp { target: u64, since: Instant },
    /// Every reply from this offset on waits for it.
    Counted { from: u64 },
}

struct Replica {
    address: String,
    offset: u64,
    progress: Progress,
}

#[derive(Default)]
pub struct Replicas {
    online: Vec<Replica>,
    /// False from when one may have connected until the server has next been asked.
    is_current: bool,
}

impl Replicas {
    /// One has connected or gone.
    pub fn changed(&mut self) {
        self.is_current = false;
    }

    /// Takes in the primary's offset, and each online replica's address and offset.
    pub(super) fn observe<'a>(
        &mut self,
        now: Instant,
        head: u64,
        online: impl Iterator<Item = (&'a str, u64)>,
        sync_timeout: Millis,
    ) {
        let mut known = std::mem::take(&mut self.online);
        for (address, offset) in online {
            // An offset that has fallen is a new connection's.
            let same = (known.iter()).position(|r| r.address == address && r.offset <= offset);
            let restart = Progress::CatchingUp {
                target: head.max(1),
                since: now,
            };
            let progress = match same.map(|index| known.remove(index).progress) {
                Some(Progress::CatchingUp { target, since }) if target <= offset => {
                    match now - since <= sync_timeout {
                        true => Progress::Counted { from: head },
                        false => restart,
                    }
                }
                known => known.unwrap_or(restart),
            };
            self.online.push(Replica {
                address: address.into(),
                offset,
                progress,
            });
        }
        self.is_current = true;
    }

    /// Whether a reply must wait to see if they have its record.
    #[inline]
    pub(super) fn are_needed(&self, rule: SyncReplicas) -> bool {
        match rule {
            SyncReplicas::Auto => !self.is_current || !self.online.is_empty(),
            SyncReplicas::Count(count) => count > 0,
        }
    }

    /// Whether enough of them have the stream up to `offset`.
    pub(super) fn confirm(&self, offset: u64, rule: SyncReplicas) -> bool {
        let has_it = |replica: &&Replica| offset <= replica.offset;
        match rule {
            SyncReplicas::Count(count) => count <= self.online.iter().filter(has_it).count(),
            SyncReplicas::Auto => (self.online.iter())
                .all(|it| has_it(&it) || matches!(it.progress, Progress::CatchingUp { .. })),
        }
    }

    pub fn online(&self) -> usize {
        self.online.len()
    }

    /// Those that have every grant that was ever answered.
    pub fn in_sync(&self) -> usize {
        let has_all =
            |r: &&Replica| matches!(r.progress, Progress::Counted { from } if from <= r.offset);
        self.online.iter().filter(has_all).count()
    }
}
