//! How a command is described and called. `table.rs` lists them.

mod admin;
mod inspect;
mod internal;
mod lock;
pub mod parser;
mod policy;
mod table;

use std::ffi::CStr;

use fencepost_core::Instant;

pub use self::inspect::info_fields;
pub use self::table::{INTERNAL, PUBLIC};
use crate::error::Error;
use crate::ffi::{Command, Ctx, Keys, Reply, Str};
use crate::runtime::{self, Module, Outcome};

/// One command from a client.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub ctx: Ctx<'a>,
    pub now: Instant,
    /// The arguments after the command's name.
    pub args: &'a [Str<'a>],
}

/// The keys and entry point of a command that a `fn(&mut Module, Call) -> Outcome` handles.
macro_rules! handler {
    ($keys:expr, $function:expr) => {{
        struct This;
        impl $crate::ffi::Handler for This {
            #[inline(always)]
            fn run(ctx: $crate::ffi::Ctx<'_>, args: &[$crate::ffi::Str<'_>]) -> $crate::ffi::Reply {
                $crate::commands::run(ctx, args, $function)
            }
        }
        ($keys, $crate::ffi::Command::handled_by::<This>())
    }};
}
pub(crate) use handler;

pub const fn command(
    name: &'static CStr,
    summary: &'static CStr,
    arity: i32,
    flags: &'static str,
    categories: &'static str,
    (keys, entry): (Keys, crate::ffi::Entry),
) -> Command {
    Command {
        name,
        summary,
        arity,
        flags,
        categories,
        keys,
        args: &[],
        entry,
        subcommands: &[],
    }
}

#[inline(always)]
pub fn run(
    ctx: Ctx<'_>,
    args: &[Str<'_>],
    function: impl FnOnce(&mut Module, Call<'_>) -> Outcome,
) -> Reply {
    let outcome = runtime::with(
        ctx.locked(),
        #[inline(always)]
        |module| {
            module.ensure_started(ctx);
            let (now, args) = (module.now(), &args[1..]);
            let outcome = function(module, Call { ctx, now, args });
            module.arm_if_asleep(ctx);
            outcome
        },
    );
    let outcome =
        outcome.unwrap_or_else(|| Err(Error::new("lock commands cannot run inside one another")));
    outcome.unwrap_or_else(|Error(text)| Reply::Error(text))
}
