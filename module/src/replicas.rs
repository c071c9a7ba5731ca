//! What this primary knows of its replicas.

use fencepost_core::Instant;

use crate::ffi::{Ctx, Target};
use crate::gate::may_replicate;
use crate::settings;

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

pub struct Replicas {
    online: Vec<Replica>,
    /// False only if no replica is online.
    pub may_be_online: bool,
    /// False only if the server has no AOF, no replication backlog and no cluster. The first two
    /// start with a fork, whose snapshot has all earlier writes, so a fork sets this.
    pub may_be_heard: bool,
    pub wants_poll: bool,
    /// Something other than a reply waits for a confirmation.
    pub wants_offsets: bool,
}

impl Default for Replicas {
    fn default() -> Self {
        Self {
            online: Vec::new(),
            may_be_online: true,
            may_be_heard: true,
            wants_poll: true,
            wants_offsets: false,
        }
    }
}

impl Replicas {
    /// Reads each replica's offset, and gives the primary's.
    pub fn poll(&mut self, ctx: Ctx<'_>, now: Instant) -> u64 {
        let info = ctx.info(c"replication");
        let head = info.number("master_repl_offset").unwrap_or(u64::MAX);
        let count = info.number("connected_slaves").unwrap_or(0);
        let lines = (0..count).filter_map(|index| info.text(&format!("slave{index}")));
        let mut known = std::mem::take(&mut self.online);
        for (address, offset) in lines.filter_map(parse_online) {
            // An offset that has fallen is a new connection's.
            let same = known
                .iter()
                .position(|r| r.address == address && r.offset <= offset);
            let restart = Progress::CatchingUp {
                target: head.max(1),
                since: now,
            };
            let progress = match same.map(|index| known.remove(index).progress) {
                Some(Progress::CatchingUp { target, since }) if target <= offset => {
                    match now - since <= settings::sync_timeout() {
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
        self.may_be_online = !self.online.is_empty();
        let (flags, has_backlog) = (ctx.flags(), info.number("repl_backlog_active") != Some(0));
        self.may_be_heard =
            has_backlog || flags.has_child() || flags.has_aof() || flags.in_cluster();
        head
    }

    /// Asks replicas for their offsets, if a reply waits or one of them is not yet in sync.
    pub fn ask(&mut self, ctx: Ctx<'_>, reply_waits: bool) {
        let is_probing = std::mem::take(&mut self.wants_poll)
            && (self.wants_offsets || self.in_sync() < self.online.len());
        if (reply_waits || is_probing) && may_replicate(ctx) {
            ctx.replicate(
                Target::Replicas,
                c"REPLCONF",
                ctx.string(b"GETACK").as_str(),
                b"*",
            );
        }
    }

    /// The offset that `count` replicas have reached, or with `None`, all that are counted.
    pub fn confirmed_offset(&self, count: Option<usize>) -> u64 {
        let required =
            |r: &&Replica| count.is_some() || matches!(r.progress, Progress::Counted { .. });
        let mut offsets: Vec<_> = self
            .online
            .iter()
            .filter(required)
            .map(|r| r.offset)
            .collect();
        offsets.sort_unstable_by(|a, b| b.cmp(a));
        match count.unwrap_or(offsets.len()) {
            0 => u64::MAX,
            count => offsets.get(count - 1).copied().unwrap_or(0),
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

/// From `ip=...,port=...,state=online,offset=...,lag=...`.
fn parse_online(line: &str) -> Option<(&str, u64)> {
    let (address, rest) = line.split_once(",state=online,")?;
    let offset = rest
        .split(',')
        .find_map(|field| field.strip_prefix("offset="))?;
    Some((address, offset.parse().ok()?))
}
