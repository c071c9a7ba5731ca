//! Fencepost as a Redis module. `docs/architecture.md` is the map.

mod callers;
mod chores;
mod clock;
mod cluster;
mod commands;
mod confirm;
mod effects;
mod events;
mod ffi;
mod gate;
mod keys;
mod linger;
mod node;
mod policy;
mod recovery;
mod replicas;
mod settings;
mod slots;
mod storage;

use anyhow::{Result, bail};

use crate::ffi::{Ctx, Str};
use crate::node::Node;

/// As `MODULE LIST` shows it: major, minor and patch, two digits each.
const VERSION: i32 = 100;

fn load(ctx: Ctx<'_>, args: &[Str<'_>]) -> Result<()> {
    let is_uninstalling = match args {
        [] => false,
        [word] if word.bytes().eq_ignore_ascii_case(b"uninstall") => true,
        _ => bail!(
            "the only module argument is `uninstall`; settings go in the configuration, as fencepost.NAME"
        ),
    };
    ctx.require_redis_7()?;
    ctx.register_settings(settings::ALL)?;
    let node = Node::new(ctx, is_uninstalling)?;
    let public = commands::PUBLIC.iter().filter(|_| !is_uninstalling);
    ctx.register_commands(public.chain(commands::INTERNAL))?;
    ctx.attach(!is_uninstalling)?;
    node::install(node);
    Ok(())
}
