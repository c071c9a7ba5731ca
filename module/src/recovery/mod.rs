//! The first moment of a server's life, and the recovery that may follow.

mod claim;
mod file;

use std::time::Duration;

use fencepost_core::recovery::{Holdback, Status, SyncId};
use fencepost_core::{Instant, Millis, Role, Token};

pub use self::file::RecoveryFile;
use crate::commands::Call;
use crate::ffi::{self, Ctx, Target};
use crate::node::Node;
use crate::slots::Shard;
use crate::{cluster, settings};

/// The longest that the main thread waits for one sync, and in one turn of the event loop.
const SYNC_PATIENCE: Millis = Millis(3);

impl Node {
    /// Runs once, after loading and before any grant.
    #[inline]
    pub fn ensure_started(&mut self, ctx: Ctx<'_>) {
        if !self.has_started {
            self.start(ctx);
        }
    }

    #[cold]
    fn start(&mut self, ctx: Ctx<'_>) {
        self.is_primary = ctx.flags().is_primary();
        if ctx.flags().is_loading() {
            return;
        }
        let clocks = self.clock.both();
        self.engine.settings = settings::for_engine();
        let shard = Shard::read(ctx);
        // Redis calls a cluster's replica a primary until it has connected the two.
        let role = match self.is_primary && shard.as_ref().is_none_or(|it| it.primary.is_none()) {
            true => Role::Primary,
            false => Role::Replica,
        };
        let mut doubted = Vec::new();
        if let Some(evidence) = self.evidence.take() {
            self.engine.resume_tokens(clocks.now, &evidence);
            if settings::recovery() {
                let (id, served) = (cluster::unique_id(), shard.map(|it| it.served()));
                self.own_holdback = Some((id, evidence.token_floor));
                doubted = (self.engine).recover(clocks.now, &evidence, id, (role, served));
            }
        }
        self.engine.tick(clocks);
        self.has_started = true;
        (self.recovery_file).take_over(ctx, clocks, self.engine.ledger());
        self.tend_cluster(ctx);
        for key in doubted {
            ctx.select(key.db);
            self.replicate_copy(
                ctx,
                Target::Both,
                key.as_key(),
                self.outputs.keys.is_keyless(key.as_key()),
            );
        }
        if self.log_recovery() && role == Role::Primary {
            self.announce_soon();
        }
    }

    /// Says whether the sync has ended, after waiting a moment for it. That is all that a client in
    /// `MULTI` can be given. It also spares others from being blocked, after which Valkey 9.1 can
    /// leave the rest of a long pipeline unread.
    #[cold]
    pub fn hurry_sync(&mut self, Call { ctx, now, args }: Call<'_>, sync: SyncId) -> bool {
        // Reading a large set, and withdrawing it, take much of the turn already.
        let patience_ends = Instant((now + SYNC_PATIENCE).0 - 2 * args.len() as u64);
        let turn_ends = *self.sync_patience_ends.get_or_insert(patience_ends);
        let (file, ledger) = (&mut self.recovery_file, self.engine.ledger());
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

    /// Says whether anything is held back.
    pub fn log_recovery(&self) -> bool {
        let log = |status: &Status| {
            ffi::warn(&format!(
                "recovery holds back {}% of names for up to {} ms, because {}; see LOCK.RECOVERY",
                status.percent,
                status.remaining.0,
                status.cause.describe()
            ))
        };
        self.recovery_status().inspect(log).is_some()
    }

    pub fn recovery_status(&self) -> Option<Status> {
        self.engine.recovery().status(self.now())
    }

    /// Takes in a primary's node record. A reading that the last run never saw comes after all that
    /// the restart lost.
    pub fn follow_primary(&mut self, (reading, holdbacks): (Token, Vec<Holdback>)) {
        let own = &mut self.own_holdback;
        match own.take_if(|(_, last_seen)| *last_seen < reading) {
            Some((id, _)) => {
                let now = self.now();
                self.engine.observe_token(now, reading);
                self.engine.catch_up(now, id, holdbacks);
            }
            None => self.learn((reading, holdbacks)),
        }
    }
}
