//! How a command is described and called. `table.rs` lists them.

mod admin;
mod error;
mod inspect;
mod internal;
mod lock;
pub mod parser;
mod table;

use std::ffi::CStr;

use fencepost_core::{Instant, Refusal};

pub use self::error::Error;
pub use self::table::{INTERNAL, PUBLIC};
use crate::ffi::{Command, Ctx, Keys, Reply, Str};
use crate::node::{self, Node};
use crate::settings;

/// One command from a client.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub ctx: Ctx<'a>,
    pub now: Instant,
    /// The arguments after the command's name.
    pub args: &'a [Str<'a>],
}

impl Node {
    /// Whether this node may decide anything. A writable replica may not.
    #[inline]
    pub fn require_primary(&self) -> Result<(), Error> {
        if self.has_stopped() {
            Err(Refusal::Stopped.into())
        } else if self.is_uninstalling {
            Err(Error::new("the module was loaded with `uninstall`"))
        } else if !self.is_primary {
            Err(Error("READONLY only a primary answers this command".into()))
        } else {
            Ok(())
        }
    }
}

pub type Outcome = Result<Reply, Error>;

/// The keys and entry point of a command that a `fn(&mut Node, Call) -> Outcome` handles.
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
    function: impl FnOnce(&mut Node, Call<'_>) -> Outcome,
) -> Reply {
    let outcome = node::with(
        ctx.locked(),
        #[inline(always)]
        |node| {
            node.ensure_started(ctx);
            node.engine.settings = settings::for_engine();
            let call = Call {
                ctx,
                now: node.now(),
                args: &args[1..],
            };
            let outcome = function(node, call);
            node.arm_if_asleep(ctx);
            outcome
        },
    );
    let outcome =
        outcome.unwrap_or_else(|| Err(Error::new("lock commands cannot run inside one another")));
    outcome.unwrap_or_else(|Error(text)| Reply::Error(text))
}
