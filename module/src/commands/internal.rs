//! Commands that the module sends itself.

use super::{Call, Error, Outcome};
use crate::ffi::{self, Ctx, Handler, Reply, Str};
use crate::node::Node;

pub fn apply(node: &mut Node, call: Call<'_>) -> Outcome {
    replay(call, || {
        node.apply(call.ctx, call.args[0], call.args[1].bytes())
    })
}

pub fn state(node: &mut Node, call: Call<'_>) -> Outcome {
    replay(call, || {
        node.apply_state(call.args[0].bytes(), call.args[1].bytes())
    })
}

fn replay(call: Call<'_>, apply: impl FnOnce() -> anyhow::Result<()>) -> Outcome {
    if !call.ctx.is_replayed() {
        return Err(Error::new("this command is internal to replication"));
    }
    if let Err(error) = apply() {
        let cause = format!("refused a replicated record: {error}");
        ffi::warn(&cause);
        return Err(Error::new(cause));
    }
    // For this node's own AOF, and for the replicas of a node that imports a slot.
    call.ctx.replicate_verbatim();
    Ok(Reply::OK)
}

/// Runs inside the module's own work, so it must not ask for the node.
pub struct Probe;

impl Handler for Probe {
    fn run(_: Ctx<'_>, _: &[Str<'_>]) -> Reply {
        Reply::OK
    }
}
