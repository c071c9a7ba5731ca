//! `LOCK.POLICY`. `change.rs` swaps policies, and `show.rs` reports on them.

mod change;
mod show;

use std::ffi::CStr;

pub use self::show::findings;
use super::{command, handler};
use crate::ffi::Arg::{self, After, OneOf, Optional, Repeated, Text, Word};
use crate::ffi::{Command, Entry, Keys};

const SHADOW: Arg = Optional(&Word(c"SHADOW"));
const SLOT: Arg = Optional(&OneOf(
    c"slot",
    &[Word(c"ACTIVE"), Word(c"SHADOW"), Word(c"PREVIOUS")],
));

const fn changes(
    (name, args, arity): (&'static CStr, &'static [Arg], i32),
    summary: &'static CStr,
    handler: (Keys, Entry),
) -> Command {
    let (flags, categories) = ("write admin deny-script", "admin write slow dangerous");
    Command {
        args,
        ..command(name, summary, arity, flags, categories, handler)
    }
}

const fn shows(
    (name, args, arity): (&'static CStr, &'static [Arg], i32),
    summary: &'static CStr,
    handler: (Keys, Entry),
) -> Command {
    let (flags, categories) = ("admin allow-stale", "admin slow dangerous");
    Command {
        args,
        ..command(name, summary, arity, flags, categories, handler)
    }
}

const LOAD: &[Arg] = &[
    Optional(&After(c"CONFIG", &Text(c"json"))),
    SHADOW,
    Optional(&After(
        c"ONFAULT",
        &OneOf(c"on-fault", &[Word(c"DENY"), Word(c"BUILTIN")]),
    )),
    Text(c"module"),
];
const TEST: &[Arg] = &[
    SLOT,
    Text(c"hook"),
    Text(c"name"),
    Text(c"owner"),
    Optional(&Repeated(&Text(c"fact"))),
];

pub const SUBCOMMANDS: &[Command] = &[
    changes(
        (c"load", LOAD, -3),
        c"Compiles a WebAssembly module, and makes it the active or the shadow policy.",
        handler!(Keys::None, change::load),
    ),
    changes(
        (c"config", &[SHADOW, Text(c"json")], -3),
        c"Gives a loaded module a new config, with no recompile.",
        handler!(Keys::None, change::config),
    ),
    changes(
        (c"promote", &[], 2),
        c"Makes the shadow policy active.",
        handler!(Keys::None, change::promote),
    ),
    changes(
        (c"rollback", &[], 2),
        c"Exchanges the active and the previous policy.",
        handler!(Keys::None, change::rollback),
    ),
    changes(
        (c"unload", &[SHADOW], -2),
        c"Returns to the built-in behaviour, or drops the shadow policy.",
        handler!(Keys::None, change::unload),
    ),
    shows(
        (c"info", &[], 2),
        c"Shows each policy's id, hooks and counters, and where the shadow differs.",
        handler!(Keys::None, show::info),
    ),
    shows(
        (c"dump", &[SLOT], -2),
        c"Gives a policy's module and config.",
        handler!(Keys::None, show::dump),
    ),
    shows(
        (c"test", TEST, -5),
        c"Asks a fresh copy of a policy about a made-up request.",
        handler!(Keys::None, show::test),
    ),
    shows(
        (c"help", &[], 2),
        c"Shows this list.",
        handler!(Keys::None, show::help),
    ),
];
