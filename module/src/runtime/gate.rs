//! Whether the module may write outside a command.
//!
//! Redis checks a command before it runs: role, pause, replica count, slot. Timers and callbacks
//! skip those checks, so they ask here.

use crate::ffi::{self, CallError, Ctx};
use crate::replication::may_replicate;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// Redis would send a client to another node for these names.
    Elsewhere,
    Shut,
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
