//! Fencepost as a Redis module. `docs/architecture.md` is the map.

mod background;
mod callers;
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

use crate::ffi::{Callbacks, Setup, Str};
use crate::node::Node;

/// As `MODULE LIST` shows it: major, minor and patch, two digits each.
const VERSION: i32 = 100;

ffi::entry_point!(VERSION, load);

static CALLBACKS: Callbacks = Callbacks {
    handle: |ctx, event| _ = node::with(ctx.locked(), |node| node.handle(ctx, event)),
    info_fields: |locked| node::with(locked, |node| node.info_fields()).unwrap_or_default(),
    load_lock: storage::load_lock,
    load_state: storage::load_state,
    copy_lock: storage::copy_lock,
    copy_state: storage::copy_state,
    apply_command: storage::APPLY,
    memory_bytes: |locked, key| {
        node::with(locked, |node| node.engine.memory_bytes(key)).unwrap_or(0)
    },
    // The module's own deletions find the node busy, and so are passed over.
    unlinked: |locked, key, loaded| _ = node::with(locked, |node| node.unlinked(key, loaded)),
};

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
    setup.attach(&CALLBACKS, !is_uninstalling)?;
    node::install(setup.ctx().locked(), node);
    Ok(())
}
