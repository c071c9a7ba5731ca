//! What each of the server's events means for the module.

use fencepost_core::Db;

use crate::ffi::{Ctx, Event};
use crate::node::Node;
use crate::settings;

impl Node {
    #[inline]
    pub fn handle(&mut self, ctx: Ctx<'_>, event: Event<'_>) {
        let replicas = &mut self.outputs.callers.confirmations.replicas;
        match event {
            Event::BeforeSleep => return self.before_sleep(ctx),
            Event::AfterSleep => self.background.is_asleep = false,
            Event::Cron => self.cron(ctx),
            Event::Timer => {
                self.background.timer_fired();
                self.run_background(ctx);
            }
            Event::HungUp(caller) => {
                if let Some(waiter) = self.outputs.callers.hung_up(caller) {
                    self.engine.hang_up(self.now(), waiter, caller);
                }
            }
            Event::Evicted(name) => self.evicted(ctx, name),
            Event::Gossip { sender, message } => self.hear_gossip(ctx, sender, message),
            Event::Promoted => self.promoted(ctx),
            Event::Demoted => self.demoted(),
            Event::ReplicasChanged => {
                replicas.may_be_online = true;
                replicas.may_be_heard = true;
                replicas.wants_poll = true;
                // It tells a replica that has restarted where its catching up ends.
                self.announce_soon();
            }
            Event::Forked => {
                replicas.may_be_heard = true;
                self.loading.has_forked = true;
                self.background.do_soon();
            }
            Event::Flushed(db) => self.flushed(db),
            Event::Swapped(first, second) => {
                self.engine.swap(first, second);
                self.outputs.keys.swap(first, second);
                for (revocation, _) in &mut self.revocations {
                    revocation.swap(first, second);
                }
            }
            Event::LoadStarted { from_primary } => self.loading.is_from_primary = from_primary,
            Event::LoadEnded => self.load_ended(ctx),
            Event::SideLoadStarted => self.side_load_started(),
            Event::SideLoadEnded { swapped_in } => self.side_load_ended(ctx, swapped_in),
            // Until the start, the file still has the last run's leases, and stays where it is.
            Event::Configured | Event::ShuttingDown if !self.has_started => {}
            Event::Configured => {
                let now = self.now();
                (self.recovery_file).reconfigured(ctx, now, self.engine.ledger());
            }
            Event::ShuttingDown => {
                self.account_for_panics();
                let now = self.now();
                (self.recovery_file).close(ctx.locked(), now, self.engine.ledger());
            }
        }
        self.arm_if_asleep(ctx);
    }

    #[inline]
    fn before_sleep(&mut self, ctx: Ctx<'_>) {
        if self.has_stopped() {
            self.let_clients_go(ctx);
        }
        self.ensure_started(ctx);
        self.sync_patience_ends = None;
        if !self.outputs.keys.delivered.is_empty() {
            self.adopt_delivered(ctx);
        }
        self.outputs
            .callers
            .confirmations
            .before_sleep(ctx, || self.clock.now());
        self.arm(ctx);
        if self
            .outputs
            .callers
            .linger
            .expects_hand_off(|| self.clock.now())
        {
            ctx.wake_loop();
        }
        self.background.is_asleep = true;
    }

    fn cron(&mut self, ctx: Ctx<'_>) {
        if !self.has_started {
            return;
        }
        self.account_for_panics();
        self.engine.settings = settings::for_engine();
        self.engine.tick(self.clock.both());
        self.outputs.callers.shrink();
        self.outputs.callers.confirmations.replicas.wants_poll = true;
        self.background.stop_timer(ctx);
        self.background.do_all_soon();
    }

    fn promoted(&mut self, ctx: Ctx<'_>) {
        self.is_primary = true;
        self.engine.take_over(self.now());
        self.outputs.callers.confirmations.replicas = Default::default();
        self.take_over_slots(ctx);
        self.announce_soon();
    }

    /// The background tasks then turn each waiter away.
    fn demoted(&mut self) {
        self.is_primary = false;
        self.outputs.callers.confirmations.abandon();
        self.engine.wake_all();
    }

    pub fn flushed(&mut self, db: Option<Db>) {
        let before = self.engine.lock_count();
        let locks = self.engine.flush(db);
        if self.engine.lock_count() < before {
            // Even one name can have a million holders to free.
            // If no thread can start, the closure is dropped here, which frees them too.
            _ = std::thread::Builder::new().spawn(move || drop(locks));
        }
        self.outputs
            .keys
            .evicted
            .retain(|key, _| db.is_some_and(|db| db != key.db));
    }
}
