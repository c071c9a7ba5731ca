//! The replication stream and the cluster bus: what is sent on them, and how far replicas have come.

mod view;

use std::ffi::CStr;

use fencepost_core::record::Writer;
use fencepost_core::slots::Output;
use fencepost_core::{Change, Instant};

pub use self::view::read_view;
use crate::clock::with_wall;
use crate::ffi::{Ctx, Str, Target};
use crate::node::Node;

/// `LOCK.APPLY name record`: the outcome of a change to one lock.
pub const APPLY: &CStr = c"lock.apply";
/// `LOCK.STATE NODE|POLICY record`: what belongs to no lock.
pub const STATE: &CStr = c"lock.state";
pub const NODE: &[u8] = b"NODE";
pub const POLICY: &[u8] = b"POLICY";

pub struct Replication {
    /// The changes to one lock that have yet to be sent.
    record: Writer,
    /// False only if the server has no AOF, no replication backlog and no cluster. The first two
    /// start with a fork, whose snapshot has all earlier writes, so a fork sets this.
    may_be_heard: bool,
    wants_poll: bool,
    /// A node record has gone out since replicas were last asked for their offsets.
    has_unasked_record: bool,
}

/// Whether anything at all may be sent to replicas and the AOF.
pub fn may_replicate(ctx: Ctx<'_>) -> bool {
    let flags = ctx.flags();
    flags.is_primary() && !flags.is_loading() && !ctx.is_paused()
}

pub fn send_policies(ctx: Ctx<'_>, sources: &[u8]) {
    ctx.replicate_words(Target::Both, STATE, &[POLICY, sources]);
}

impl Replication {
    pub fn new() -> Self {
        Self {
            record: Writer::default(),
            may_be_heard: true,
            wants_poll: true,
            has_unasked_record: false,
        }
    }

    #[inline]
    pub fn may_be_heard(&self) -> bool {
        self.may_be_heard
    }

    /// A replica or an AOF may be about to start.
    pub fn expect_listener(&mut self) {
        (self.may_be_heard, self.wants_poll) = (true, true);
    }

    pub fn poll_soon(&mut self) {
        self.wants_poll = true;
    }

    #[inline]
    pub fn note(&mut self, now: Instant, change: Change<'_>) {
        self.record.change(with_wall(now), change);
    }

    /// Sends what has been noted, as a record about this name in the selected database.
    #[inline]
    pub fn send_noted(&mut self, ctx: Ctx<'_>, name: Str<'_>) {
        ctx.replicate(APPLY, name, self.record.bytes());
        self.record.clear();
    }

    pub fn forget_noted(&mut self) {
        self.record.clear();
    }

    /// Sends all that the node has put out. It may leave any database selected.
    pub fn carry_out(&mut self, ctx: Ctx<'_>, node: &mut Node) {
        while let Some(output) = node.pop_output() {
            match output {
                Output::Message(to, message) => ctx.send(to, &message),
                Output::Lock(key, record) if ctx.select(key.db) => {
                    ctx.replicate(APPLY, ctx.string(&key.name).as_str(), &record);
                }
                Output::Lock(..) => {}
                Output::Node(record) => {
                    ctx.replicate_words(Target::Both, STATE, &[NODE, &record]);
                    self.has_unasked_record = true;
                }
            }
        }
    }

    /// Reads the replicas' offsets if anything waits for them, and says whether it did. One request
    /// then asks for new ones, for all that this turn of the event loop has written.
    ///
    /// Nothing else may write in the same callback, or the request goes out inside a `MULTI` and
    /// replicas answer it a second late.
    #[inline]
    pub fn before_sleep(
        &mut self,
        ctx: Ctx<'_>,
        node: &mut Node,
        now: impl FnOnce() -> Instant,
    ) -> bool {
        let is_due = node.awaits_replicas() || self.wants_poll;
        if is_due {
            self.poll(ctx, node, now());
        }
        is_due
    }

    fn poll(&mut self, ctx: Ctx<'_>, node: &mut Node, now: Instant) {
        let has_unasked = node.confirmations.has_unasked()
            | (std::mem::take(&mut self.has_unasked_record) && node.awaits_replicas());
        let info = ctx.info(c"replication");
        let head = info.number("master_repl_offset").unwrap_or(u64::MAX);
        let count = info.number("connected_slaves").unwrap_or(0);
        let lines = (0..count).filter_map(|index| info.text(&format!("slave{index}")));
        node.observe_replicas(now, head, lines.filter_map(parse_online));
        self.carry_out(ctx, node);

        let (flags, has_backlog) = (ctx.flags(), info.number("repl_backlog_active") != Some(0));
        self.may_be_heard =
            has_backlog || flags.has_child() || flags.has_aof() || flags.in_cluster();
        let replicas = &node.confirmations.replicas;
        let is_probing =
            std::mem::take(&mut self.wants_poll) && replicas.in_sync() < replicas.online();
        if (has_unasked || is_probing) && replicas.online() > 0 && may_replicate(ctx) {
            ctx.replicate_words(Target::Replicas, c"REPLCONF", &[b"GETACK", b"*"]);
        }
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
