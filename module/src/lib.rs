//! Fencepost as a Redis module. `docs/architecture.md` is the map.

mod clock;
mod commands;
mod error;
mod ffi;
mod node;
mod persistence;
mod replication;
mod runtime;
mod settings;

use anyhow::{Result, bail};

use crate::ffi::{Callbacks, Setup, Str};
use crate::runtime::Module;

/// As `MODULE LIST` shows it: major, minor and patch, two digits each.
const VERSION: i32 = 100;

ffi::entry_point!(VERSION, load);

static CALLBACKS: Callbacks = Callbacks {
    handle: |ctx, event| _ = runtime::with(ctx.locked(), |module| module.handle(ctx, event)),
    info_fields: |locked| runtime::with(locked, |it| commands::info_fields(it)).unwrap_or_default(),
    load_state: runtime::load_state,
    save_state: runtime::save_state,
    load_key: runtime::load_key,
    save_key: persistence::save_key,
    rewrite_key: runtime::rewrite_key,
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
    let module = Module::new(setup.ctx(), is_uninstalling)?;
    // Even to uninstall, since Redis does not start with an ACL that names a missing command.
    setup.register_commands(commands::PUBLIC.iter().chain(commands::INTERNAL))?;
    setup.attach(&CALLBACKS, !is_uninstalling)?;
    runtime::install(setup.ctx().locked(), module);
    Ok(())
}
