//! Replies that cannot go out at once: a waiter's, and a grant's that has yet to be confirmed.

use std::time::Duration;

use fencepost_core::node::{Standing, Telling, Unconfirmed, Untold};
use fencepost_core::recovery::SyncId;
use fencepost_core::{Answer, Grant, Instant, Millis, Token, WaiterId};

use super::callers::ANSWERS_PER_TURN;
use super::{Module, Outcome};
use crate::error::Error;
use crate::ffi::{Ctx, Reply};

/// The longest that the main thread waits for one sync, and in one turn of the event loop.
const SYNC_PATIENCE: Millis = Millis(3);

#[inline]
pub fn grant_reply(grant: Grant, arrived: Instant) -> Reply {
    Reply::Triple([
        grant.token.0,
        grant.ttl.0.into(),
        (grant.at - arrived).0.into(),
    ])
}

impl Module {
    /// Blocks the command's client until the waiter has its answer.
    pub fn park(&mut self, ctx: Ctx<'_>, now: Instant, waiter: WaiterId) -> Reply {
        let client = ctx.block().expect("only a client that may block waits");
        let caller = self.callers.park(client, waiter, now);
        if let Some(displaced) = self.node.engine.attach(waiter, caller) {
            (self.callers).answer(displaced, Answer::NotGranted, &mut self.node.confirmations);
        }
        Reply::Later
    }

    /// Gives the reply to a grant or a renewal of this many names, now or once it is safe to.
    #[inline(always)]
    pub fn tell(
        &mut self,
        ctx: Ctx<'_>,
        (mut grant, names): (Grant, usize),
        reply: Reply,
        untold: impl FnOnce() -> Untold,
    ) -> Outcome {
        let sync = self.node.confirmations.awaited_sync(&grant);
        if sync.is_some_and(|sync| self.hurry_sync(ctx, sync, grant.at, names)) {
            grant.awaits = None;
        }
        match self
            .node
            .confirmations
            .decide(&grant, || ctx.may_block(), untold)
        {
            Telling::Now => Ok(reply),
            Telling::Later => {
                let client = ctx.block().expect("it may block");
                self.node.confirmations.hold((client, reply), &grant);
                Ok(Reply::Later)
            }
            Telling::Never(why) => {
                self.background.do_soon();
                Err(Error(self.describe(why)))
            }
        }
    }

    /// A client has shown or been given the token.
    #[inline]
    pub fn told(&mut self, token: Token) {
        self.node.confirmations.told(token);
    }

    /// Says whether the sync has ended, after waiting a moment for it. That is all that a client in
    /// `MULTI` can be given. It also spares others from being blocked, after which Valkey 9.1 can
    /// leave the rest of a long pipeline unread.
    #[cold]
    fn hurry_sync(&mut self, ctx: Ctx<'_>, sync: SyncId, arrived: Instant, names: usize) -> bool {
        // Reading a large set, and withdrawing it, take much of the turn already.
        let patience_ends = Instant((arrived + SYNC_PATIENCE).0 - 2 * names as u64);
        let turn_ends = *self.sync_patience_ends.get_or_insert(patience_ends);
        let (file, ledger) = (self.persistence.file_mut(), self.node.engine.ledger());
        loop {
            let now = self.clock.now();
            file.tend(ctx.locked(), now, ledger);
            let gives_up =
                (file.syncing_since()).map_or(now, |since| turn_ends.min(since + SYNC_PATIENCE));
            if ledger.disk.has_ended(sync) || gives_up <= now {
                return ledger.disk.has_ended(sync);
            }
            file.await_sync(ledger, Duration::from_micros(gives_up.micros_since(now)));
        }
    }

    /// Sends some of the held replies that need wait no longer.
    pub(super) fn send_replies(&mut self, now: Instant) {
        for _ in 0..ANSWERS_PER_TURN {
            match self.node.pop_reply(now) {
                None => return,
                Some(((client, reply), None)) => client.answer(reply),
                // Dropping it gives the error that says so.
                Some(_) if self.node.standing() == Standing::Stopped => {}
                Some(((client, _), Some(why))) => {
                    client.answer(Reply::Error(self.describe(why)));
                    self.background.do_soon();
                }
            }
        }
        self.background.do_soon();
    }

    #[cold]
    fn describe(&self, why: Unconfirmed) -> String {
        let timeout_ms = self.node.engine.settings.sync_timeout.0;
        let slow = "the recovery file was not synced in time for a lease this long";
        match why {
            Unconfirmed::Replicas => {
                format!("UNCONFIRMED replicas did not confirm this within {timeout_ms} ms")
            }
            Unconfirmed::Disk => format!("UNCONFIRMED {}", self.disk_problem().unwrap_or(slow)),
            Unconfirmed::Demoted => {
                "UNCONFIRMED this node was demoted before replicas confirmed this".into()
            }
        }
    }
}
