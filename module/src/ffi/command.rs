//! Telling Redis about commands.

use std::ffi::{CStr, CString, c_int};
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};
use redis_module::raw;

use super::{Ctx, OK, entry, guarded};
use crate::commands::{self, Handler};

/// Where a command's lock names are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    None,
    First,
    /// A count, and then that many.
    Counted,
    All,
}

/// An argument, for `COMMAND DOCS`.
pub enum Arg {
    Key(&'static CStr),
    Text(&'static CStr),
    Integer(&'static CStr),
    Word(&'static CStr),
    /// A keyword and the argument after it.
    After(&'static CStr, &'static Arg),
    OneOf(&'static CStr, &'static [Arg]),
    Optional(&'static Arg),
    Repeated(&'static Arg),
}

pub type Entry = raw::RedisModuleCmdFunc;

pub struct Command {
    pub name: &'static CStr,
    pub summary: &'static CStr,
    /// Counts the name. Negative means at least that many.
    pub arity: c_int,
    pub flags: &'static str,
    /// ACL categories besides `lock`.
    pub categories: &'static str,
    pub keys: Keys,
    pub args: &'static [Arg],
    /// From [`Command::handled_by`]. `None` if it only has subcommands.
    pub entry: Entry,
    pub subcommands: &'static [Command],
}

impl Command {
    pub const fn handled_by<H: Handler>() -> Entry {
        Some(run::<H>)
    }
}

extern "C" fn run<H: Handler>(
    ctx: *mut raw::RedisModuleCtx,
    argv: *mut *mut raw::RedisModuleString,
    argc: c_int,
) -> c_int {
    // SAFETY: Redis lends the context and arguments for this call.
    let (ctx, args) = unsafe { (Ctx::lent(ctx), entry::arguments(argv, argc)) };
    let reply = guarded(
        #[inline(always)]
        || {
            // Redis 7.0 and Valkey route by this question, and not by a key spec with a count.
            // SAFETY: the context is live.
            let asks_for_keys = || unsafe { api!(RedisModule_IsKeysPositionRequest)(ctx.0) } != 0;
            if H::KEYS == Keys::Counted && asks_for_keys() {
                for position in commands::counted_key_positions(args) {
                    // SAFETY: the context is live, and the position is among the arguments.
                    unsafe {
                        api!(RedisModule_KeyAtPosWithFlags)(
                            ctx.0,
                            position as c_int,
                            UPDATED_KEY as c_int,
                        )
                    };
                }
                return super::Reply::Later;
            }
            H::run(ctx, args)
        },
    );
    guarded(|| ctx.conclude(reply.unwrap_or_else(entry::internal_error)));
    OK
}

const UPDATED_KEY: u32 =
    raw::REDISMODULE_CMD_KEY_RW | raw::REDISMODULE_CMD_KEY_ACCESS | raw::REDISMODULE_CMD_KEY_UPDATE;
const READ_KEY: u32 = raw::REDISMODULE_CMD_KEY_RO | raw::REDISMODULE_CMD_KEY_ACCESS;

impl Ctx<'_> {
    pub fn register_commands<'c>(self, commands: impl Iterator<Item = &'c Command>) -> Result<()> {
        // SAFETY: the context is live. Servers before Redis 7.4 lack the function.
        let has_category = unsafe {
            raw::RedisModule_AddACLCategory.is_some_and(|add| add(self.0, c"lock".as_ptr()) == OK)
        };
        for command in commands {
            self.register(None, command, has_category)?;
            for subcommand in command.subcommands {
                self.register(Some(command.name), subcommand, has_category)?;
            }
        }
        Ok(())
    }

    fn register(self, parent: Option<&CStr>, command: &Command, has_category: bool) -> Result<()> {
        let (first, last, step, more_flags) = match command.keys {
            Keys::None => (0, 0, 0, ""),
            Keys::First => (1, 1, 1, ""),
            Keys::Counted => (0, 0, 0, " getkeys-api"),
            Keys::All => (1, -1, 1, ""),
        };
        let flags = CString::new(format!("{}{more_flags}", command.flags))?;
        let own_category = if has_category { " lock" } else { "" };
        let categories = CString::new(format!("{}{own_category}", command.categories))?;
        let full_name = match parent {
            Some(parent) => CString::new([parent.to_bytes(), command.name.to_bytes()].join(&b'|'))?,
            None => command.name.into(),
        };
        let version = raw::RedisModuleCommandInfoVersion {
            version: 1,
            sizeof_historyentry: size_of::<raw::RedisModuleCommandHistoryEntry>(),
            sizeof_keyspec: size_of::<raw::RedisModuleCommandKeySpec>(),
            sizeof_arg: size_of::<raw::RedisModuleCommandArg>(),
        };
        let mut key_specs = key_specs(command);
        let mut arg_lists = Vec::new();
        let info = raw::RedisModuleCommandInfo {
            version: &version,
            summary: command.summary.as_ptr(),
            complexity: null(),
            since: c"0.1.0".as_ptr(),
            history: null_mut(),
            tips: null(),
            arity: command.arity,
            key_specs: if command.keys == Keys::None {
                null_mut()
            } else {
                key_specs.as_mut_ptr()
            },
            args: describe_all(command.args, &mut arg_lists),
        };
        // SAFETY: the context is live, Redis copies all that it is given, and each list ends with
        // a zeroed entry. Redis 7.0 cannot set categories.
        unsafe {
            let (name, get) = (command.name.as_ptr(), api!(RedisModule_GetCommand));
            let status = match parent {
                Some(parent) => api!(RedisModule_CreateSubcommand)(
                    get(self.0, parent.as_ptr()),
                    name,
                    command.entry,
                    flags.as_ptr(),
                    first,
                    last,
                    step,
                ),
                None => api!(RedisModule_CreateCommand)(
                    self.0,
                    name,
                    command.entry,
                    flags.as_ptr(),
                    first,
                    last,
                    step,
                ),
            };
            ensure!(status == OK, "the server refused the command {full_name:?}");
            let created = get(self.0, full_name.as_ptr());
            let described = api!(RedisModule_SetCommandInfo)(created, &info) == OK
                && raw::RedisModule_SetCommandACLCategories
                    .is_none_or(|set| set(created, categories.as_ptr()) == OK);
            ensure!(
                described,
                "the server refused the description of {full_name:?}"
            );
        }
        Ok(())
    }
}

fn key_specs(command: &Command) -> [raw::RedisModuleCommandKeySpec; 2] {
    // SAFETY: zero is valid for every field, and ends the list.
    let mut specs: [raw::RedisModuleCommandKeySpec; 2] = unsafe { std::mem::zeroed() };
    let spec = &mut specs[0];
    spec.flags = if command.flags.contains("readonly") {
        READ_KEY
    } else {
        UPDATED_KEY
    }
    .into();
    spec.begin_search_type = raw::RedisModuleKeySpecBeginSearchType_REDISMODULE_KSPEC_BS_INDEX;
    spec.bs.index.pos = 1;
    if command.keys == Keys::Counted {
        spec.find_keys_type = raw::RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_KEYNUM;
        spec.fk.keynum.firstkey = 1;
        spec.fk.keynum.keystep = 1;
    } else {
        spec.find_keys_type = raw::RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_RANGE;
        spec.fk.range.lastkey = if command.keys == Keys::All { -1 } else { 0 };
        spec.fk.range.keystep = 1;
    }
    specs
}

/// The result points into `lists`, which keeps it alive.
fn describe_all(
    args: &[Arg],
    lists: &mut Vec<Vec<raw::RedisModuleCommandArg>>,
) -> *mut raw::RedisModuleCommandArg {
    if args.is_empty() {
        return null_mut();
    }
    let mut list: Vec<_> = args.iter().map(|arg| describe(arg, lists)).collect();
    list.push(blank_arg());
    let start = list.as_mut_ptr();
    lists.push(list);
    start
}

fn blank_arg() -> raw::RedisModuleCommandArg {
    // SAFETY: zero is valid for every field.
    unsafe { std::mem::zeroed() }
}

fn describe(
    arg: &Arg,
    lists: &mut Vec<Vec<raw::RedisModuleCommandArg>>,
) -> raw::RedisModuleCommandArg {
    use raw::RedisModuleCommandArg as Described;
    let plain = |name: &CStr, type_| Described {
        name: name.as_ptr(),
        type_,
        key_spec_index: -1,
        ..blank_arg()
    };
    let flagged = |inner: Described, flag: u32| Described {
        flags: inner.flags | flag as c_int,
        ..inner
    };
    match *arg {
        Arg::Key(name) => Described {
            key_spec_index: 0,
            ..plain(
                name,
                raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_KEY,
            )
        },
        Arg::Text(name) => plain(
            name,
            raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_STRING,
        ),
        Arg::Integer(name) => plain(
            name,
            raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_INTEGER,
        ),
        Arg::Word(word) => Described {
            token: word.as_ptr(),
            ..plain(
                word,
                raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_PURE_TOKEN,
            )
        },
        Arg::After(word, inner) => Described {
            token: word.as_ptr(),
            ..describe(inner, lists)
        },
        Arg::OneOf(name, choices) => Described {
            subargs: describe_all(choices, lists),
            ..plain(
                name,
                raw::RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_ONEOF,
            )
        },
        Arg::Optional(inner) => flagged(describe(inner, lists), raw::REDISMODULE_CMD_ARG_OPTIONAL),
        Arg::Repeated(inner) => flagged(describe(inner, lists), raw::REDISMODULE_CMD_ARG_MULTIPLE),
    }
}
