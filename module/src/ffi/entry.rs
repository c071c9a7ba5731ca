//! Loading, and the server's events.

use std::ffi::{c_char, c_int, c_void};

use anyhow::{Result, ensure};
use fencepost_core::Caller;
use fencepost_core::slots::NodeId;
use redis_module::raw;

use super::callbacks::{CALLBACKS, Callbacks, callbacks};
use super::{Ctx, ERR, Locked, OK, Reply, Str, datatype, guarded, one_line, panics, warn};

/// The module's one type of cluster message. Type 1 was 0.1.0's.
pub(super) const MESSAGE: u8 = 2;

/// Valkey refuses atomic slot migration unless every module sets this.
const VALKEY_HANDLES_SLOT_MIGRATION: u32 = 1 << 5;

/// Redis 7.0.5, as the module API gives it. Before that a module cannot read a key's expiry time.
const OLDEST_SERVER: c_int = 0x07_00_05;

const OPTIONS: u32 = raw::REDISMODULE_OPTIONS_HANDLE_IO_ERRORS
    | raw::REDISMODULE_OPTIONS_HANDLE_REPL_ASYNC_LOAD
    | raw::REDISMODULE_OPTION_NO_IMPLICIT_SIGNAL_MODIFIED;

#[derive(Clone, Copy)]
pub enum Event<'a> {
    BeforeSleep,
    AfterSleep,
    Cron,
    Timer,
    HungUp(Caller),
    Message {
        sender: NodeId,
        message: &'a [u8],
    },
    Promoted,
    Demoted,
    ReplicasChanged,
    Forked,
    /// By `CONFIG SET`, which has yet to answer.
    Configured,
    /// In the forked child, before it writes anything.
    RewritingAof,
    LoadStarted {
        from_primary: bool,
    },
    LoadEnded,
    /// A replica loads into a second keyspace, and keeps its first until that has worked.
    SideLoadStarted,
    SideLoadEnded {
        swapped_in: bool,
    },
    ShuttingDown,
}

/// The context of `OnLoad`, the only time at which anything can be registered.
#[derive(Clone, Copy)]
pub struct Setup<'a>(Ctx<'a>);

/// # Safety
/// The first three arguments must be those that Redis gave `RedisModule_OnLoad`.
pub unsafe fn on_load(
    ctx: *mut raw::RedisModuleCtx,
    argv: *mut *mut raw::RedisModuleString,
    argc: c_int,
    version: c_int,
    load: fn(Setup<'_>, &[Str<'_>]) -> Result<()>,
) -> c_int {
    let (name, api) = (c"fencepost".as_ptr(), raw::REDISMODULE_APIVER_1 as c_int);
    // SAFETY: this comes first, and fills in the API. Redis lends the context and arguments.
    let (ctx, args) = unsafe {
        if raw::Export_RedisModule_Init(ctx, name, version, api) != OK {
            return ERR;
        }
        (Ctx::lent(ctx), arguments(argv, argc))
    };
    let load = || {
        panics::set_hook();
        load(Setup(ctx), args)
            .inspect_err(|error| warn(&format!("{error:#}")))
            .ok()
    };
    guarded(load).flatten().map_or(ERR, |()| OK)
}

/// # Safety
/// Redis must have lent `argc` strings at `argv` for `'a`.
#[inline]
pub(super) unsafe fn arguments<'a>(
    argv: *mut *mut raw::RedisModuleString,
    argc: c_int,
) -> &'a [Str<'a>] {
    match argc {
        0 => &[],
        // SAFETY: as the caller promises, and `Str` is a bare pointer.
        _ => unsafe { std::slice::from_raw_parts(argv.cast(), argc as usize) },
    }
}

impl<'a> Setup<'a> {
    pub fn ctx(self) -> Ctx<'a> {
        self.0
    }

    /// It must come first, since an older server lacks functions that the rest calls.
    pub fn require_supported_server(self) -> Result<()> {
        // SAFETY: it only reads a constant. Servers before Redis 6.0.9 lack the function.
        let version = unsafe { raw::RedisModule_GetServerVersion.map(|get| get()) };
        let shown = version.map_or("6.0 or earlier".into(), |version| {
            let [_, major, minor, patch] = version.to_be_bytes();
            format!("{major}.{minor}.{patch}")
        });
        ensure!(
            version >= Some(OLDEST_SERVER),
            "this server is Redis {shown}, and the module needs Redis 7.0.5 or later, or Valkey"
        );
        Ok(())
    }

    /// Registers the data type, and subscribes to every [`Event`].
    pub fn attach(self, callbacks: &'static Callbacks, saves_state: bool) -> Result<()> {
        CALLBACKS.get_or_init(|| callbacks);
        datatype::register(self, saves_state)?;
        let ctx = self.ctx();
        let options = match ctx.info(c"server").text("valkey_version") {
            Some(_) => OPTIONS | VALKEY_HANDLES_SLOT_MIGRATION,
            None => OPTIONS,
        };
        // SAFETY: the context is live, and each callback has the signature that Redis expects.
        unsafe {
            api!(RedisModule_SetModuleOptions)(ctx.0, options as c_int);
            api!(RedisModule_RegisterInfoFunc)(ctx.0, Some(info));
            api!(RedisModule_RegisterClusterMessageReceiver)(ctx.0, MESSAGE, Some(message));
            for id in [
                raw::REDISMODULE_EVENT_EVENTLOOP,
                raw::REDISMODULE_EVENT_CRON_LOOP,
                raw::REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED,
                raw::REDISMODULE_EVENT_REPLICA_CHANGE,
                raw::REDISMODULE_EVENT_FORK_CHILD,
                raw::REDISMODULE_EVENT_PERSISTENCE,
                raw::REDISMODULE_EVENT_LOADING,
                raw::REDISMODULE_EVENT_REPL_ASYNC_LOAD,
                raw::REDISMODULE_EVENT_CONFIG,
                raw::REDISMODULE_EVENT_SHUTDOWN,
            ] {
                let event = raw::RedisModuleEvent { id, dataver: 1 };
                let status =
                    api!(RedisModule_SubscribeToServerEvent)(ctx.0, event, Some(server_event));
                ensure!(status == OK, "the server lacks event {id}");
            }
        }
        Ok(())
    }
}

pub(super) fn internal_error() -> Reply {
    Reply::Error(fencepost_core::Refusal::Stopped.to_string())
}

#[inline]
pub(super) fn dispatch(ctx: Ctx<'_>, event: Event<'_>) {
    guarded(|| (callbacks().handle)(ctx, event));
}

unsafe extern "C" fn server_event(
    ctx: *mut raw::RedisModuleCtx,
    event: raw::RedisModuleEvent,
    sub: u64,
    _: *mut c_void,
) {
    let event = match (event.id, sub) {
        (raw::REDISMODULE_EVENT_EVENTLOOP, raw::REDISMODULE_SUBEVENT_EVENTLOOP_BEFORE_SLEEP) => {
            Event::BeforeSleep
        }
        (raw::REDISMODULE_EVENT_EVENTLOOP, _) => Event::AfterSleep,
        (raw::REDISMODULE_EVENT_CRON_LOOP, _) => Event::Cron,
        (
            raw::REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED,
            raw::REDISMODULE_EVENT_REPLROLECHANGED_NOW_MASTER,
        ) => Event::Promoted,
        (raw::REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED, _) => Event::Demoted,
        (raw::REDISMODULE_EVENT_REPLICA_CHANGE, _) => Event::ReplicasChanged,
        (raw::REDISMODULE_EVENT_FORK_CHILD, raw::REDISMODULE_SUBEVENT_FORK_CHILD_BORN) => {
            Event::Forked
        }
        (raw::REDISMODULE_EVENT_PERSISTENCE, raw::REDISMODULE_SUBEVENT_PERSISTENCE_AOF_START) => {
            Event::RewritingAof
        }
        (
            raw::REDISMODULE_EVENT_LOADING,
            raw::REDISMODULE_SUBEVENT_LOADING_ENDED | raw::REDISMODULE_SUBEVENT_LOADING_FAILED,
        ) => Event::LoadEnded,
        (raw::REDISMODULE_EVENT_LOADING, _) => Event::LoadStarted {
            from_primary: sub == raw::REDISMODULE_SUBEVENT_LOADING_REPL_START,
        },
        (
            raw::REDISMODULE_EVENT_REPL_ASYNC_LOAD,
            raw::REDISMODULE_SUBEVENT_REPL_ASYNC_LOAD_STARTED,
        ) => Event::SideLoadStarted,
        (raw::REDISMODULE_EVENT_REPL_ASYNC_LOAD, _) => Event::SideLoadEnded {
            swapped_in: sub == raw::REDISMODULE_SUBEVENT_REPL_ASYNC_LOAD_COMPLETED,
        },
        (raw::REDISMODULE_EVENT_CONFIG, _) => Event::Configured,
        (raw::REDISMODULE_EVENT_SHUTDOWN, _) => Event::ShuttingDown,
        _ => return,
    };
    // SAFETY: Redis lends the context for this call.
    dispatch(unsafe { Ctx::lent(ctx) }, event);
}

pub(super) unsafe extern "C" fn timer(ctx: *mut raw::RedisModuleCtx, _: *mut c_void) {
    // SAFETY: Redis lends the context for this call.
    dispatch(unsafe { Ctx::lent(ctx) }, Event::Timer);
}

unsafe extern "C" fn message(
    ctx: *mut raw::RedisModuleCtx,
    sender: *const c_char,
    _: u8,
    start: *const u8,
    len: u32,
) {
    // SAFETY: Redis lends the context, a node's id and `len` bytes for this call.
    let (ctx, sender, message) = unsafe {
        (
            Ctx::lent(ctx),
            *sender.cast::<NodeId>(),
            std::slice::from_raw_parts(start, len as usize),
        )
    };
    dispatch(ctx, Event::Message { sender, message });
}

unsafe extern "C" fn info(info: *mut raw::RedisModuleInfoCtx, for_crash_report: c_int) {
    if for_crash_report != 0 {
        // That comes from whichever thread crashed, without Redis's lock.
        return;
    }
    // SAFETY: Redis has its lock, lends the context for this call, and copies each string.
    guarded(|| unsafe {
        if api!(RedisModule_InfoAddSection)(info, c"".as_ptr()) != OK {
            return;
        }
        for (name, value) in (callbacks().info_fields)(Locked::assume()) {
            api!(RedisModule_InfoAddFieldCString)(
                info,
                one_line(name).as_ptr(),
                one_line(&value).as_ptr(),
            );
        }
    });
}
