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
mod revocations;
mod settings;
mod slots;
mod stop;
mod storage;

use anyhow::{Result, bail};

use crate::ffi::{Setup, Str};
use crate::node::Node;

/// As `MODULE LIST` shows it: major, minor and patch, two digits each.
const VERSION: i32 = 100;

fn load(setup: Setup<'_>, args: &[Str<'_>]) -> Result<()> {
    setup.require_supported_server()?;
    let is_uninstalling = match args {
        [] => false,
        [word] if word.bytes().eq_ignore_ascii_case(b"uninstall") => true,
        _ => bail!(
            "the only module argument is `uninstall`; settings go in the configuration, as fencepost.NAME"
        ),
    };
    setup.register_settings(settings::ALL)?;
    let node = Node::new(setup.ctx(), is_uninstalling)?;
    // Even to uninstall, since Redis does not start with an ACL that names a missing command.
    setup.register_commands(commands::PUBLIC.iter().chain(commands::INTERNAL))?;
    setup.attach(!is_uninstalling)?;
    node::install(setup.ctx().locked(), node);
    Ok(())
}
