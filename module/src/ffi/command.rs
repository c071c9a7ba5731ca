//! Telling Redis about commands.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_int};
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};
use redis_module::raw;

use super::{Ctx, OK, Reply, Setup, Str, entry, guarded};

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

/// Redis gives a command's function no data of its own, so each command is a type.
pub trait Handler {
    fn run(ctx: Ctx<'_>, args: &[Str<'_>]) -> Reply;
}

/// What Redis calls for a command. Only [`Command::handled_by`] makes one.
#[derive(Clone, Copy)]
pub struct Entry(raw::RedisModuleCmdFunc);

impl Entry {
    /// For a command that only has subcommands.
    pub const NONE: Self = Self(None);
}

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
    pub entry: Entry,
    pub subcommands: &'static [Command],
}

impl Command {
    pub const fn handled_by<H: Handler>() -> Entry {
        Entry(Some(run::<H>))
    }
}

unsafe extern "C" fn run<H: Handler>(
    ctx: *mut raw::RedisModuleCtx,
    argv: *mut *mut raw::RedisModuleString,
    argc: c_int,
) -> c_int {
    let is_blocked = Cell::new(false);
    // SAFETY: Redis lends the context and arguments for this call.
    let (ctx, args) = unsafe { (Ctx::lent(ctx), entry::arguments(argv, argc)) };
    let ctx = Ctx(ctx.0, Some(&is_blocked));
    let reply = guarded(
        #[inline(always)]
        || H::run(ctx, args),
    );
    if !is_blocked.get() {
        guarded(|| ctx.conclude(reply.unwrap_or_else(entry::internal_error)));
    }
    OK
}

const UPDATED_KEY: u32 =
    raw::REDISMODULE_CMD_KEY_RW | raw::REDISMODULE_CMD_KEY_ACCESS | raw::REDISMODULE_CMD_KEY_UPDATE;
const READ_KEY: u32 = raw::REDISMODULE_CMD_KEY_RO | raw::REDISMODULE_CMD_KEY_ACCESS;

impl Setup<'_> {
    pub fn register_commands<'c>(self, commands: impl Iterator<Item = &'c Command>) -> Result<()> {
        // SAFETY: the context is live. Servers before Redis 7.4 lack the function.
        let has_category = unsafe {
            raw::RedisModule_AddACLCategory
                .is_some_and(|add| add(self.ctx().0, c"lock".as_ptr()) == OK)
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
        let flags = CString::new(command.flags)?;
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
            // The key specs take their place.
            let (first, last, step) = (0, 0, 0);
            let status = match parent {
                Some(parent) => api!(RedisModule_CreateSubcommand)(
                    get(self.ctx().0, parent.as_ptr()),
                    name,
                    command.entry.0,
                    flags.as_ptr(),
                    first,
                    last,
                    step,
                ),
                None => api!(RedisModule_CreateCommand)(
                    self.ctx().0,
                    name,
                    command.entry.0,
                    flags.as_ptr(),
                    first,
                    last,
                    step,
                ),
            };
            ensure!(status == OK, "the server refused the command {full_name:?}");
            let created = get(self.ctx().0, full_name.as_ptr());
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

/// The list ends with a zeroed entry.
///
/// Redis 7.0 and Valkey check ACLs by a spec with a count, but route only by a range, or else by
/// calling the module. Valkey makes that call on an I/O thread, where it races with the main thread
/// and kills the server. So a set also has a range that routes by its first name, and the command
/// checks that the others belong with it.
fn key_specs(command: &Command) -> [raw::RedisModuleCommandKeySpec; 3] {
    // SAFETY: zero is valid for every field.
    let blank: raw::RedisModuleCommandKeySpec = unsafe { std::mem::zeroed() };
    let starting_at = |position, flags: u32| {
        let mut spec = blank;
        spec.flags = flags.into();
        spec.begin_search_type = raw::RedisModuleKeySpecBeginSearchType_REDISMODULE_KSPEC_BS_INDEX;
        spec.bs.index.pos = position;
        spec
    };
    let range = |position, last, flags| {
        let mut spec = starting_at(position, flags);
        spec.find_keys_type = raw::RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_RANGE;
        spec.fk.range.lastkey = last;
        spec.fk.range.keystep = 1;
        spec
    };
    let access = match command.flags.contains("readonly") {
        true => READ_KEY,
        false => UPDATED_KEY,
    };
    match command.keys {
        Keys::None => [blank; 3],
        Keys::First => [range(1, 0, access), blank, blank],
        Keys::All => [range(1, -1, access), blank, blank],
        Keys::Counted => {
            let mut counted = starting_at(1, access);
            counted.find_keys_type =
                raw::RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_KEYNUM;
            counted.fk.keynum.firstkey = 1;
            counted.fk.keynum.keystep = 1;
            let route = range(2, 0, access | raw::REDISMODULE_CMD_KEY_NOT_KEY);
            [counted, route, blank]
        }
    }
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
