//! What each of the server's events means for the module.

use fencepost_core::Role;
use fencepost_core::node::Standing;
use fencepost_core::slots::View;

use super::{Module, discard};
use crate::ffi::{self, Ctx, Event};
use crate::replication::read_view;
use crate::settings;

/// Redis calls a cluster's replica a primary until it has connected the two.
pub(super) fn role(ctx: Ctx<'_>, view: Option<&View>) -> Role {
    match ctx.flags().is_primary() && view.is_none_or(|view| view.primary.is_none()) {
        true => Role::Primary,
        false => Role::Replica,
    }
}

impl Module {
    #[inline]
    pub fn handle(&mut self, ctx: Ctx<'_>, event: Event<'_>) {
        match event {
            Event::BeforeSleep => return self.before_sleep(ctx),
            Event::AfterSleep => self.background.wake(),
            Event::Cron => self.cron(ctx),
            Event::Timer => self.run_background(ctx),
            Event::HungUp(caller) => {
                if let Some(waiter) = self.callers.hung_up(caller) {
                    self.node.engine.hang_up(self.now(), waiter, caller);
                }
            }
            Event::Message { sender, message } => self.node.receive(self.now(), sender, message),
            Event::Promoted => {
                self.node.set_role(self.now(), Role::Primary);
                self.replication.expect_listener();
            }
            Event::Demoted => self.node.set_role(self.now(), Role::Replica),
            Event::ReplicasChanged => {
                self.node.replicas_changed(self.now());
                self.replication.expect_listener();
            }
            Event::Forked => self.replication.expect_listener(),
            Event::RewritingAof if self.node.standing() == Standing::Uninstalling => return,
            Event::RewritingAof => {
                return self
                    .persistence
                    .begin_rewrite(ctx, self.node.engine.ledger());
            }
            Event::LoadStarted { from_primary } => {
                // A demoted primary may have locks to hand over, which the load would wipe out.
                self.refresh_view(ctx);
                self.load_started(from_primary);
            }
            Event::LoadEnded => self.load_ended(ctx),
            Event::SideLoadStarted => self.persistence.begin_load_aside(),
            Event::SideLoadEnded { swapped_in } => self.load_aside_ended(swapped_in),
            // Until the start, the file still has the last run's leases, and stays where it is.
            Event::Configured | Event::ShuttingDown if !self.has_started => {}
            Event::Configured => {
                self.read_settings(ctx);
                let (now, ledger) = (self.clock.now(), self.node.engine.ledger());
                self.persistence.file_mut().reconfigured(ctx, now, ledger);
                self.background.do_soon();
            }
            Event::ShuttingDown => {
                let (now, ledger) = (self.clock.now(), self.node.engine.ledger());
                self.persistence.file_mut().close(ctx.locked(), now, ledger);
            }
        }
        self.arm_if_asleep(ctx);
    }

    /// Runs once, after loading and before any grant.
    #[inline]
    pub fn ensure_started(&mut self, ctx: Ctx<'_>) {
        if !self.has_started && !ctx.flags().is_loading() {
            self.start(ctx);
        }
    }

    #[cold]
    fn start(&mut self, ctx: Ctx<'_>) {
        self.read_settings(ctx);
        let view = (ctx.flags().in_cluster()).then(|| read_view(ctx).unwrap_or_default());
        let (clocks, evidence) = (self.clock.both(), self.persistence.take_evidence());
        self.node
            .start(clocks, evidence.as_ref(), role(ctx, view.as_ref()), view);
        self.has_started = true;
        (self.persistence.file_mut()).take_over(ctx, clocks, self.node.engine.ledger());
        self.log_recovery();
    }

    fn read_settings(&mut self, ctx: Ctx<'_>) {
        self.node.configure(settings::read());
        self.persistence.read_settings(ctx);
    }

    pub(super) fn log_recovery(&self) {
        if let Some(status) = self.node.engine.recovery_status(self.now()) {
            ffi::warn(&format!(
                "recovery holds back {}% of names for up to {} ms, because {}; see LOCK.RECOVERY",
                status.percent,
                status.remaining.0,
                status.cause.describe()
            ));
        }
    }

    #[inline]
    fn before_sleep(&mut self, ctx: Ctx<'_>) {
        if self.node.standing() == Standing::Stopped {
            self.let_clients_go(ctx);
        }
        self.ensure_started(ctx);
        self.sync_patience_ends = None;
        self.persistence.markers().delete_all(ctx);
        if (self.replication).before_sleep(ctx, &mut self.node, || self.clock.now()) {
            self.send_replies(self.now());
        }
        self.arm(ctx);
        if self.callers.expects_hand_off(|| self.clock.now()) {
            ctx.wake_loop();
        }
        self.background.sleep();
    }

    /// Gives blocked clients an error, without asking the engine who they are.
    #[cold]
    fn let_clients_go(&mut self, ctx: Ctx<'_>) {
        self.revocations.clear();
        if self.callers.drop_some() {
            ctx.wake_loop();
        }
    }

    fn cron(&mut self, ctx: Ctx<'_>) {
        if !self.has_started {
            return;
        }
        if let Some(unused) = self.node.tick(self.clock.both()) {
            discard(unused);
        }
        self.callers.shrink();
        self.replication.poll_soon();
        self.background.stop_timer(ctx);
        self.background.do_all_soon();
    }
}
