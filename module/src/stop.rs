//! Failing closed. A panic may have left the engine half changed, so after one this node decides
//! nothing until it restarts. It goes on following its primary and saving what it has.

use crate::cluster::unique_id;
use crate::ffi::{self, Ctx};
use crate::node::Node;

/// The holdback that keeps the next start from trusting what this run saves.
#[derive(Default)]
pub struct Distrust {
    id: Option<u64>,
    /// The panics that it accounts for. Each may have lost another lease.
    panics: u64,
}

impl Node {
    #[inline]
    pub fn has_stopped(&self) -> bool {
        ffi::panic_count() > 0
    }

    /// Runs at each cron, and before each save.
    pub fn account_for_panics(&mut self) {
        if std::mem::replace(&mut self.distrust.panics, ffi::panic_count()) != ffi::panic_count() {
            let id = *self.distrust.id.get_or_insert_with(unique_id);
            self.engine.distrust_table(self.now(), id);
        }
    }

    /// Gives blocked clients an error, without asking the engine who they are.
    #[cold]
    pub fn let_clients_go(&mut self, ctx: Ctx<'_>) {
        self.revocations.clear();
        if self.outputs.callers.drop_some() {
            ctx.wake_loop();
        }
    }
}
