//! Whether the module may write outside a command.
//!
//! Redis checks a command before it runs: role, pause, replica count, slot. Timers and callbacks
//! skip those checks, so they ask here.

use crate::ffi::{self, CallError, Ctx};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// The names are another cluster node's, or on their way to one.
    Elsewhere,
    Shut,
}

/// Whether anything at all may be sent to replicas and the AOF.
pub fn may_replicate(ctx: Ctx<'_>) -> bool {
    let flags = ctx.flags();
    flags.is_primary() && !flags.is_loading() && !ctx.is_paused()
}

/// For names in the selected database.
pub fn gate(ctx: Ctx<'_>, names: &[impl AsRef<[u8]>]) -> Gate {
    if !may_replicate(ctx) || ffi::panic_count() > 0 {
        return Gate::Shut;
    }
    match ctx.probe(names) {
        Ok(()) => Gate::Open,
        Err(CallError::NotLocal) => Gate::Elsewhere,
        Err(CallError::Other) => Gate::Shut,
    }
}

/// Asks the gate name by name in a cluster, and only once elsewhere, where names do not matter.
#[derive(Default)]
pub struct Gatekeeper(Option<Gate>);

impl Gatekeeper {
    pub fn ask(&mut self, ctx: Ctx<'_>, name: &[u8]) -> Gate {
        self.0.unwrap_or_else(|| {
            let answer = gate(ctx, &[name]);
            self.0 = Some(answer).filter(|_| !ctx.flags().in_cluster());
            answer
        })
    }
}
