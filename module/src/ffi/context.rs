//! What can be asked of Redis during one call from it.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::io::ErrorKind;
use std::ptr::null_mut;

use fencepost_core::Db;
use fencepost_core::slots::NodeId;
use redis_module::raw;

use super::{Locked, OwnedStr, Str, entry, one_line};

/// Valid for one callback, which is as long as `'a` lasts.
#[derive(Clone, Copy)]
pub struct Ctx<'a>(
    pub(super) *mut raw::RedisModuleCtx,
    /// In a command, whether its client has been blocked.
    pub(super) Option<&'a Cell<bool>>,
);

#[derive(Clone, Copy)]
pub struct Flags(u32);

impl Flags {
    #[inline]
    fn any(self, bits: u32) -> bool {
        self.0 & bits != 0
    }

    #[inline]
    pub fn is_primary(self) -> bool {
        self.any(raw::REDISMODULE_CTX_FLAGS_MASTER)
    }

    #[inline]
    pub fn is_loading(self) -> bool {
        self.any(raw::REDISMODULE_CTX_FLAGS_LOADING | raw::REDISMODULE_CTX_FLAGS_ASYNC_LOADING)
    }

    #[inline]
    fn in_transaction(self) -> bool {
        self.any(raw::REDISMODULE_CTX_FLAGS_LUA | raw::REDISMODULE_CTX_FLAGS_MULTI)
    }

    #[inline]
    pub(super) fn may_block(self) -> bool {
        !self.in_transaction() && !self.any(raw::REDISMODULE_CTX_FLAGS_DENY_BLOCKING)
    }

    #[inline]
    pub fn in_cluster(self) -> bool {
        self.any(raw::REDISMODULE_CTX_FLAGS_CLUSTER)
    }

    #[inline]
    pub fn has_aof(self) -> bool {
        self.any(raw::REDISMODULE_CTX_FLAGS_AOF)
    }

    pub fn has_child(self) -> bool {
        self.any(raw::REDISMODULE_CTX_FLAGS_ACTIVE_CHILD)
    }

    pub fn is_out_of_memory(self) -> bool {
        self.any(raw::REDISMODULE_CTX_FLAGS_OOM)
    }
}

/// Who gets a replicated command.
#[derive(Clone, Copy)]
pub enum Target {
    Both,
    Replicas,
    Aof,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallError {
    /// The keys are another cluster node's, or on their way to one.
    NotLocal,
    Other,
}

pub struct Timer(raw::RedisModuleTimerID);

/// The id that Redis gives the client that replays the AOF.
const AOF_CLIENT: u64 = u64::MAX;

impl<'a> Ctx<'a> {
    /// A write command that does nothing, which the module must register.
    pub const PROBE: &'static CStr = c"lock.probe";

    /// # Safety
    /// Redis must have passed the context to the running callback, with its lock held.
    pub(super) unsafe fn lent(ctx: *mut raw::RedisModuleCtx) -> Self {
        Self(ctx, None)
    }

    #[inline(always)]
    pub fn locked(self) -> Locked<'a> {
        // SAFETY: as `lent` was promised.
        unsafe { Locked::assume() }
    }

    #[inline]
    pub fn flags(self) -> Flags {
        // SAFETY: the context is live.
        Flags(unsafe { api!(RedisModule_GetContextFlags)(self.0) } as u32)
    }

    /// Whether the command comes from a primary, a slot import or the AOF, and so from no client.
    pub fn is_replayed(self) -> bool {
        self.is_from_aof() || self.flags().any(raw::REDISMODULE_CTX_FLAGS_REPLICATED)
    }

    pub fn is_from_aof(self) -> bool {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_GetClientId)(self.0) == AOF_CLIENT }
    }

    /// While paused, anything that reaches a replica or the AOF crashes the server.
    pub fn is_paused(self) -> bool {
        // SAFETY: it only reads server state.
        unsafe { api!(RedisModule_AvoidReplicaTraffic)() != 0 }
    }

    #[inline]
    pub fn db(self) -> Db {
        // SAFETY: the context is live.
        Db(unsafe { api!(RedisModule_GetSelectedDb)(self.0) } as u32)
    }

    /// Says whether the database exists. Inside a command, the client moves too.
    pub fn select(self, db: Db) -> bool {
        // SAFETY: the context is live, and Redis checks the number.
        unsafe { api!(RedisModule_SelectDb)(self.0, db.0 as c_int) == super::OK }
    }

    /// Whether Redis would let a client write these names in the selected database.
    pub fn probe(self, names: &[impl AsRef<[u8]>]) -> Result<(), CallError> {
        // "S" applies the checks that a script's command would meet.
        self.call(Self::PROBE, c"SEv", names).map(drop)
    }

    /// The reply to `CLUSTER NODES` or `CLUSTER INFO`, as the protocol has it.
    pub fn cluster_report(self, subcommand: &str) -> Option<String> {
        let reply = self.call(c"CLUSTER", c"Ev", &[subcommand]).ok()?;
        Some(String::from_utf8_lossy(&reply).into())
    }

    /// The value of one of the server's settings. `None` if `CONFIG` has been renamed.
    pub fn setting(self, name: &str) -> Option<String> {
        let reply = self.call(c"CONFIG", c"Ev", &["GET", name]).ok()?;
        Some(String::from_utf8_lossy(&reply).lines().last()?.into())
    }

    /// `format` is flags and then "v". Without "E", which makes a refusal a reply, Valkey 9.1 crashes
    /// when it refuses.
    fn call(
        self,
        command: &CStr,
        format: &CStr,
        args: &[impl AsRef<[u8]>],
    ) -> Result<Vec<u8>, CallError> {
        let owned: Vec<_> = args.iter().map(|arg| self.string(arg.as_ref())).collect();
        let args: Vec<_> = owned.iter().map(OwnedStr::as_str).collect();
        // SAFETY: "v" takes an array of strings and its length, and `Str` is a bare pointer. The
        // reply's bytes are copied before it is freed.
        unsafe {
            let format = format.as_ptr();
            let reply =
                api!(RedisModule_Call)(self.0, command.as_ptr(), format, args.as_ptr(), args.len());
            // Redis sets EPERM for keys that are not local.
            let error = match std::io::Error::last_os_error().kind() {
                ErrorKind::PermissionDenied => CallError::NotLocal,
                _ => CallError::Other,
            };
            if reply.is_null() {
                return Err(error);
            }
            let mut len = 0;
            let start = api!(RedisModule_CallReplyProto)(reply, &mut len);
            let result = match api!(RedisModule_CallReplyType)(reply) as isize {
                raw::REDISMODULE_REPLY_ERROR => Err(error),
                _ if start.is_null() => Ok(Vec::new()),
                _ => Ok(std::slice::from_raw_parts(start.cast(), len).to_vec()),
            };
            api!(RedisModule_FreeCallReply)(reply);
            result
        }
    }

    /// A panic stops only the module, where Redis's own assertion would stop the server. Redis
    /// excuses a transaction that began the pause, and whatever it replays.
    #[inline]
    fn assert_unpaused(self) {
        assert!(
            !self.is_paused() || self.flags().in_transaction() || self.is_replayed(),
            "a write was about to be replicated during a pause"
        );
    }

    #[inline]
    pub fn replicate(self, command: &CStr, first: Str<'_>, second: &[u8]) {
        self.assert_unpaused();
        let format = c"sb";
        // SAFETY: "s" takes a string, and "b" a buffer and its length.
        unsafe {
            let (command, format) = (command.as_ptr(), format.as_ptr());
            api!(RedisModule_Replicate)(
                self.0,
                command,
                format,
                first.0,
                second.as_ptr(),
                second.len(),
            );
        }
    }

    /// As [`replicate`](Self::replicate), with any arguments.
    pub fn replicate_words(self, target: Target, command: &CStr, args: &[&[u8]]) {
        self.assert_unpaused();
        // A means "not to the AOF", and R "not to replicas".
        let format = match target {
            Target::Both => c"v",
            Target::Replicas => c"Av",
            Target::Aof => c"Rv",
        };
        let owned: Vec<_> = args.iter().map(|arg| self.string(arg)).collect();
        let args: Vec<_> = owned.iter().map(OwnedStr::as_str).collect();
        // SAFETY: "v" takes an array of strings and its length, and `Str` is a bare pointer.
        unsafe {
            let (command, format) = (command.as_ptr(), format.as_ptr());
            let replicate = api!(RedisModule_Replicate);
            clear_stack();
            replicate(self.0, command, format, args.as_ptr(), args.len());
        }
    }

    /// Passes on the running command as it came, and counts a change towards the next save.
    #[inline]
    pub fn replicate_verbatim(self) {
        assert!(self.1.is_some(), "no command is running");
        self.assert_unpaused();
        // SAFETY: the context is a live command's.
        unsafe { api!(RedisModule_ReplicateVerbatim)(self.0) };
    }

    #[inline]
    pub fn notify(self, event: &CStr, name: Str<'_>) {
        let class = raw::REDISMODULE_NOTIFY_MODULE;
        // SAFETY: the context and both strings are live.
        unsafe { api!(RedisModule_NotifyKeyspaceEvent)(self.0, class, event.as_ptr(), name.0) };
    }

    pub fn info(self, section: &CStr) -> InfoSection {
        // SAFETY: with a null context the result is ours to free.
        InfoSection(unsafe { api!(RedisModule_GetServerInfo)(null_mut(), section.as_ptr()) })
    }

    /// Sends [`Event::Timer`](super::Event::Timer) once.
    pub fn start_timer(self, after_ms: u64) -> Timer {
        let period = after_ms as i64;
        // SAFETY: the context is live, and the callback takes no data.
        Timer(unsafe {
            api!(RedisModule_CreateTimer)(self.0, period, Some(entry::timer), null_mut())
        })
    }

    pub fn stop_timer(self, timer: Timer) {
        // SAFETY: the context is live, and Redis checks the id.
        unsafe { api!(RedisModule_StopTimer)(self.0, timer.0, null_mut()) };
    }

    /// Makes the event loop take another turn without sleeping.
    pub fn wake_loop(self) {
        extern "C" fn nothing(_: *mut c_void) {}
        // SAFETY: the callback takes no data.
        unsafe { api!(RedisModule_EventLoopAddOneShot)(Some(nothing), null_mut()) };
    }

    /// Sends [`Event::Message`](super::Event::Message) to a node of the cluster, or to all others.
    pub fn send(self, to: Option<NodeId>, message: &[u8]) {
        let (start, len) = (message.as_ptr().cast(), message.len() as u32);
        // Redis 7.0 looks for the id's end.
        let mut target = to.map(|id| [&id[..], b"\0"].concat());
        let target = target
            .as_mut()
            .map_or(null_mut(), |id| id.as_mut_ptr().cast());
        // SAFETY: the context is live, a null target means all, and Redis copies the message.
        unsafe { api!(RedisModule_SendClusterMessage)(self.0, target, entry::MESSAGE, start, len) };
    }
}

/// One section of the server's `INFO`.
pub struct InfoSection(*mut raw::RedisModuleServerInfoData);

impl InfoSection {
    pub fn text(&self, field: &str) -> Option<&str> {
        // SAFETY: the data lives as long as `self`, and a field is null or a C string within it.
        unsafe {
            let value = api!(RedisModule_ServerInfoGetFieldC)(self.0, one_line(field).as_ptr());
            (!value.is_null())
                .then(|| CStr::from_ptr(value))?
                .to_str()
                .ok()
        }
    }

    pub fn number(&self, field: &str) -> Option<u64> {
        self.text(field)?.parse().ok()
    }
}

impl Drop for InfoSection {
    fn drop(&mut self) {
        // SAFETY: it was made with a null context, and is freed once.
        unsafe { api!(RedisModule_FreeServerInfo)(null_mut(), self.0) }
    }
}

/// Zeroes the stack that the next call will use.
///
/// When a module replicates a command that has no key, Valkey 9.1 tests a flag in a variable that it
/// never initialised. If that happens to be set, it fails every atomic slot move as "cross-slot".
#[inline(never)]
fn clear_stack() {
    std::hint::black_box(&mut [0_u8; 1024]);
}
