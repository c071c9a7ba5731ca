//! The only unsafe code: safe wrappers for what the module asks of Redis, and the entry points by
//! which Redis calls the module. It imports nothing from the rest, which hands it [`Callbacks`].
//!
//! Redis calls in with its global lock held, one thread at a time. The exceptions are the data
//! type's `free`, which does nothing, a crash report, and a forked child. Every entry point catches panics.
//!
//! A safe function here has no precondition: a type proves it, or the function checks it. Whatever
//! takes a raw pointer from Redis is an `unsafe fn`, whose caller is Redis or the callback that it
//! called, and whose pointers are those that the module API lends to that kind of callback.

#![allow(unsafe_code)]

/// A function of the module API. All but those that are probed for exist since Redis 7.0.5.
macro_rules! api {
    ($name:ident) => {{ raw::$name }.expect(stringify!($name))};
}

/// Exports the function by which Redis loads the module. `$load` is the module's own part of that.
macro_rules! entry_point {
    ($version:expr, $load:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn RedisModule_OnLoad(
            ctx: *mut redis_module::raw::RedisModuleCtx,
            argv: *mut *mut redis_module::raw::RedisModuleString,
            argc: std::ffi::c_int,
        ) -> std::ffi::c_int {
            // SAFETY: these are Redis's arguments to this very function.
            unsafe { $crate::ffi::on_load(ctx, argv, argc, $version, $load) }
        }
    };
}
pub(crate) use entry_point;

mod blocked;
mod callbacks;
mod command;
mod context;
mod datatype;
mod entry;
mod key;
mod mapping;
mod panics;
mod reply;
mod serial;
mod setting;
mod system;

use std::ffi::{CStr, CString, c_int};
use std::marker::PhantomData;

use redis_module::raw;

pub use self::blocked::Blocked;
pub use self::callbacks::{Callbacks, Emit, Save};
pub use self::command::{Arg, Command, Entry, Handler, Keys};
pub use self::context::{CallError, Ctx, Target, Timer};
pub use self::datatype::Input;
pub use self::entry::{Event, Setup, on_load};
pub use self::key::Content;
pub use self::mapping::{guard_mapping, map_file};
pub use self::panics::{first_panic, guarded, panic_count};
pub use self::reply::Reply;
pub use self::serial::{Locked, Serial};
pub use self::setting::{Setting, Values};
pub use self::system::monotonic_us;

/// So that `maxmemory` and `INFO memory` count the module. Unit tests have no Redis to ask.
#[cfg(not(test))]
#[global_allocator]
static ALLOCATOR: redis_module::alloc::RedisAlloc = redis_module::alloc::RedisAlloc;

const OK: c_int = raw::REDISMODULE_OK as c_int;
const ERR: c_int = raw::REDISMODULE_ERR as c_int;

/// A string that Redis lends for `'a`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Str<'a>(*mut raw::RedisModuleString, PhantomData<&'a [u8]>);

impl<'a> Str<'a> {
    /// # Safety
    /// The string must be valid, and unchanged, for `'a`.
    unsafe fn lent(string: *const raw::RedisModuleString) -> Self {
        Self(string.cast_mut(), PhantomData)
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        let mut len = 0;
        // SAFETY: the string is valid for 'a, and Redis reports its own buffer's length.
        unsafe {
            let start = api!(RedisModule_StringPtrLen)(self.0, &mut len);
            std::slice::from_raw_parts(start.cast(), len)
        }
    }
}

impl<'a> From<Str<'a>> for &'a [u8] {
    #[inline]
    fn from(string: Str<'a>) -> Self {
        string.bytes()
    }
}

/// A string of the module's own. Redis may share it, so it is freed before the callback ends.
pub struct OwnedStr<'a>(*mut raw::RedisModuleString, PhantomData<Locked<'a>>);

impl<'a> Ctx<'a> {
    pub fn string(self, bytes: &[u8]) -> OwnedStr<'a> {
        self.locked().string(bytes)
    }
}

impl<'a> Locked<'a> {
    fn string(self, bytes: &[u8]) -> OwnedStr<'a> {
        let (start, no_context) = (bytes.as_ptr().cast(), std::ptr::null_mut());
        // SAFETY: Redis copies the bytes, and takes a null context to mean that we free the copy.
        let string = unsafe { api!(RedisModule_CreateString)(no_context, start, bytes.len()) };
        OwnedStr(string, PhantomData)
    }
}

impl OwnedStr<'_> {
    pub fn as_str(&self) -> Str<'_> {
        Str(self.0, PhantomData)
    }
}

impl Drop for OwnedStr<'_> {
    fn drop(&mut self) {
        // SAFETY: this is our one reference. Whatever else keeps the string has its own.
        unsafe { api!(RedisModule_FreeString)(std::ptr::null_mut(), self.0) }
    }
}

pub fn warn(message: &str) {
    log(c"warning", message);
}

pub fn notice(message: &str) {
    log(c"notice", message);
}

fn log(level: &CStr, message: &str) {
    let line = one_line(&format!("fencepost: {message}"));
    // SAFETY: the format takes exactly the one C string given, and a null context is allowed.
    unsafe {
        api!(RedisModule_Log)(
            std::ptr::null_mut(),
            level.as_ptr(),
            c"%s".as_ptr(),
            line.as_ptr(),
        )
    }
}

/// No text can end a log line, an error reply or an INFO field early.
fn one_line(text: &str) -> CString {
    CString::new(text.replace(char::is_control, " ")).unwrap_or_default()
}
