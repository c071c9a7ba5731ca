//! Commands that the module sends itself.

use super::{Call, Error, Outcome};
use crate::ffi::{self, Ctx, Handler, Reply, Str};
use crate::runtime::Module;

pub fn apply(module: &mut Module, call: Call<'_>) -> Outcome {
    replay(call, || {
        module.apply(call.ctx, call.args[0], call.args[1].bytes())
    })
}

pub fn state(module: &mut Module, call: Call<'_>) -> Outcome {
    replay(call, || {
        module.apply_state(call.ctx, call.args[0].bytes(), call.args[1].bytes())
    })
}

fn replay(call: Call<'_>, apply: impl FnOnce() -> anyhow::Result<()>) -> Outcome {
    if !call.ctx.is_replayed() {
        return Err(Error::new("this command is internal to replication"));
    }
    // An atomic slot move forwards the source's records. Its locks come by a hand-over instead, and
    // one that was applied here too could outlive its release.
    if call.ctx.flags().is_primary() && !call.ctx.is_from_aof() {
        return Ok(Reply::OK);
    }
    if let Err(error) = apply() {
        let cause = format!("refused a replicated record: {error}");
        ffi::warn(&cause);
        return Err(Error::new(cause));
    }
    // For this node's own AOF.
    call.ctx.replicate_verbatim();
    Ok(Reply::OK)
}

/// Runs inside the module's own work, so it must not ask for its state.
pub struct Probe;

impl Handler for Probe {
    fn run(_: Ctx<'_>, _: &[Str<'_>]) -> Reply {
        Reply::OK
    }
}
