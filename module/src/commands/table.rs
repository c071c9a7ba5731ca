//! Every command, as Redis is told of it.

use std::ffi::CStr;

use super::lock::{self, on_name, on_set};
use super::{admin, command, handler, inspect, internal, policy};
use crate::ffi::Arg::{self, After, Integer, Key, OneOf, Optional, Repeated, Text, Word};
use crate::ffi::{Command, Ctx, Entry, Keys};
use crate::replication::{APPLY, STATE};

const NAME: Arg = Key(c"name");
const NUMKEYS: Arg = Integer(c"numkeys");
const NAMES: Arg = Repeated(&NAME);
const OWNER: Arg = Text(c"owner");
const TOKEN: Arg = Integer(c"token");
const TTL: Arg = Optional(&After(c"TTL", &Integer(c"ttl-ms")));
const PATIENCE: Arg = Optional(&OneOf(
    c"patience",
    &[
        After(c"WAIT", &Integer(c"wait-ms")),
        After(c"QUEUE", &Integer(c"queue-ms")),
    ],
));
const MODE: Arg = Optional(&OneOf(
    c"mode",
    &[Word(c"SHARED"), After(c"LIMIT", &Integer(c"holders"))],
));
const PRIORITY: Arg = Optional(&After(c"PRIORITY", &Integer(c"priority")));
const MIRROR: Arg = Optional(&Word(c"MIRROR"));
const COUNT: Arg = Optional(&After(c"COUNT", &Integer(c"count")));
const PATTERN: Arg = Text(c"pattern");
const BY: Arg = Optional(&After(
    c"BY",
    &OneOf(
        c"measure",
        &[Word(c"WAITERS"), Word(c"WAIT"), Word(c"HOLD")],
    ),
));

/// Reading across names, which key permissions cannot limit, is for administrators.
const OVERVIEW: &str = "admin slow dangerous";

/// The handler of a lock command. It is compiled in one piece, so one name meets no loops.
macro_rules! lock_handler {
    ($keys:expr, $read_names:path, $body:path) => {
        handler!(
            $keys,
            #[inline(always)]
            |module, call| $read_names(
                module,
                call,
                #[inline(always)]
                |module, call, names, words| $body(module, call, names, words)
            )
        )
    };
}

macro_rules! for_name {
    ($body:path) => {
        lock_handler!(Keys::First, on_name, $body)
    };
}

macro_rules! for_set {
    ($body:path) => {
        lock_handler!(Keys::Counted, on_set, $body)
    };
}

const fn container(
    name: &'static CStr,
    summary: &'static CStr,
    subcommands: &'static [Command],
) -> Command {
    Command {
        subcommands,
        ..command(name, summary, -2, "", "slow", (Keys::None, Entry::NONE))
    }
}

pub const PUBLIC: &[Command] = &[
    Command {
        args: &[NAME, OWNER, TTL, PATIENCE, MODE, PRIORITY, MIRROR],
        ..command(
            c"lock.acquire",
            c"Takes a lock, and gives its token, TTL and the time waited.",
            -3,
            "write deny-oom fast",
            "write fast blocking",
            for_name!(lock::acquire),
        )
    },
    Command {
        args: &[NAME, OWNER, TOKEN, TTL],
        ..command(
            c"lock.renew",
            c"Extends a lease, and gives the time left.",
            -4,
            "write fast",
            "write fast",
            for_name!(lock::renew),
        )
    },
    Command {
        args: &[NAME, OWNER, TOKEN],
        ..command(
            c"lock.release",
            c"Ends a grant, and hands the lock to the next waiter.",
            4,
            "write fast",
            "write fast",
            for_name!(lock::release),
        )
    },
    Command {
        args: &[NAME, OWNER],
        ..command(
            c"lock.cancel",
            c"Leaves the queue, and gives the token if the owner holds the lock.",
            3,
            "write fast",
            "write fast",
            for_name!(lock::cancel),
        )
    },
    Command {
        args: &[NAME, TOKEN],
        ..command(
            c"lock.check",
            c"Gives the time left on a grant, or fails.",
            3,
            "readonly fast",
            "read fast",
            for_name!(lock::check),
        )
    },
    Command {
        args: &[NUMKEYS, NAMES, OWNER, TTL, PATIENCE, MODE, PRIORITY, MIRROR],
        ..command(
            c"lock.macquire",
            c"Takes all of a set of locks or none, under one token.",
            -4,
            "write deny-oom",
            "write slow blocking",
            for_set!(lock::acquire),
        )
    },
    Command {
        args: &[NUMKEYS, NAMES, OWNER, TOKEN, TTL],
        ..command(
            c"lock.mrenew",
            c"Extends all of a set's leases or none.",
            -5,
            "write",
            "write slow",
            for_set!(lock::renew),
        )
    },
    Command {
        args: &[NUMKEYS, NAMES, OWNER, TOKEN],
        ..command(
            c"lock.mrelease",
            c"Ends a set's grant.",
            -5,
            "write",
            "write slow",
            for_set!(lock::release),
        )
    },
    Command {
        args: &[NAME],
        ..command(
            c"lock.info",
            c"Shows who holds a lock, who waits, and for whom.",
            2,
            "readonly",
            "read slow",
            handler!(Keys::First, inspect::info),
        )
    },
    Command {
        args: &[
            Integer(c"cursor"),
            Optional(&After(c"MATCH", &PATTERN)),
            COUNT,
        ],
        ..command(
            c"lock.list",
            c"Pages through this database's held locks.",
            -2,
            "admin allow-stale",
            OVERVIEW,
            handler!(Keys::None, inspect::page),
        )
    },
    Command {
        args: &[BY, COUNT],
        ..command(
            c"lock.top",
            c"Lists the most contended or longest held names.",
            -1,
            "admin allow-stale",
            OVERVIEW,
            handler!(Keys::None, inspect::top),
        )
    },
    Command {
        args: &[COUNT],
        ..command(
            c"lock.log",
            c"Lists recent expiries, revocations, deadlocks, denials and faults.",
            -1,
            "admin allow-stale",
            OVERVIEW,
            handler!(Keys::None, inspect::log),
        )
    },
    Command {
        args: &[NAME, TOKEN],
        ..command(
            c"lock.revoke",
            c"Ends one grant, whoever holds it.",
            3,
            "write admin fast",
            "admin write fast dangerous",
            for_name!(lock::revoke),
        )
    },
    Command {
        args: &[PATTERN],
        ..command(
            c"lock.purge",
            c"Revokes this database's locks that match, and turns their waiters away.",
            2,
            "write admin",
            "admin write slow dangerous",
            handler!(Keys::None, admin::purge),
        )
    },
    command(
        c"lock.doctor",
        c"Says what weakens the lock's promises on this server.",
        1,
        "admin allow-stale",
        OVERVIEW,
        handler!(Keys::None, admin::doctor),
    ),
    container(
        c"lock.recovery",
        c"Shows or ends recovery after a restart.",
        &[
            command(
                c"status",
                c"Shows what recovery holds back, and for how long.",
                2,
                "admin allow-stale",
                OVERVIEW,
                handler!(Keys::None, admin::recovery_status),
            ),
            command(
                c"end",
                c"Opens every name that recovery holds back.",
                2,
                "write admin",
                "admin write slow dangerous",
                handler!(Keys::None, admin::recovery_end),
            ),
            command(
                c"help",
                c"Lists the subcommands.",
                2,
                "allow-stale",
                "slow",
                handler!(Keys::None, admin::recovery_help),
            ),
        ],
    ),
    container(
        c"lock.policy",
        c"Manages the rules for TTLs and ordering.",
        policy::SUBCOMMANDS,
    ),
];

pub const INTERNAL: &[Command] = &[
    command(
        APPLY,
        c"Internal: replicates a change to a lock.",
        3,
        "write deny-script",
        "admin write fast dangerous",
        handler!(Keys::First, internal::apply),
    ),
    command(
        STATE,
        c"Internal: replicates tokens, recovery, slots and policies.",
        3,
        "write deny-script",
        "admin write slow dangerous",
        handler!(Keys::None, internal::state),
    ),
    command(
        Ctx::PROBE,
        c"Internal: a write that does nothing.",
        -2,
        "write fast no-monitor no-slowlog",
        "write fast",
        (Keys::All, Command::handled_by::<internal::Probe>()),
    ),
];
