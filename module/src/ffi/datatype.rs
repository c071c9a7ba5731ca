//! The module's data type. Its state is saved beside the keys, and a key of this type is only a
//! marker, with nothing in it.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use fencepost_core::{Db, Key};
use redis_module::raw;

use super::callbacks::callbacks;
use super::{ERR, Locked, OK, OwnedStr, Setup, Str, guarded, warn};

/// Nine characters, as Redis requires.
const NAME: &CStr = c"fencepost";
const ENCODING: c_int = 1;

static TYPE: AtomicPtr<raw::RedisModuleType> = AtomicPtr::new(std::ptr::null_mut());
static MARKER: u8 = 0;

pub(super) fn register(setup: Setup<'_>, saves_state: bool) -> Result<()> {
    extern "C" fn free(_: *mut c_void) {}
    let mut methods = raw::RedisModuleTypeMethods {
        version: 4,
        rdb_load: Some(rdb_load),
        rdb_save: Some(rdb_save),
        aof_rewrite: Some(aof_rewrite),
        free: Some(free),
        aux_load: Some(aux_load),
        aux_save: saves_state.then_some(aux_save),
        aux_save_triggers: raw::REDISMODULE_AUX_BEFORE_RDB as c_int,
        // SAFETY: every other field is an optional function.
        ..unsafe { std::mem::zeroed() }
    };
    // SAFETY: the context is live, and Redis copies the methods.
    let created = unsafe {
        api!(RedisModule_CreateDataType)(setup.ctx().0, NAME.as_ptr(), ENCODING, &mut methods)
    };
    ensure!(!created.is_null(), "the server refused the data type");
    TYPE.store(created, Relaxed);
    Ok(())
}

pub(super) fn marker_type() -> *mut raw::RedisModuleType {
    TYPE.load(Relaxed)
}

pub(super) fn marker() -> *mut c_void {
    (&raw const MARKER).cast_mut().cast()
}

/// The key whose value is being read or written.
///
/// # Safety
/// Redis must have lent the stream for `'a`.
unsafe fn key_in<'a>(io: *mut raw::RedisModuleIO) -> Option<Key<'a>> {
    // SAFETY: the stream is live, and so is its key's name, if it has one.
    unsafe {
        let db = u32::try_from(api!(RedisModule_GetDbIdFromIO)(io)).ok()?;
        let name = api!(RedisModule_GetKeyNameFromIO)(io);
        (!name.is_null()).then(|| Key {
            db: Db(db),
            name: Str::lent(name).bytes(),
        })
    }
}

/// # Safety
/// Redis must have lent the stream for writing.
unsafe fn write(io: *mut raw::RedisModuleIO, bytes: &[u8]) {
    // SAFETY: as the caller promises, and Redis copies the bytes.
    unsafe { api!(RedisModule_SaveStringBuffer)(io, bytes.as_ptr().cast(), bytes.len()) }
}

/// A snapshot that is being read.
pub struct Input<'a> {
    io: *mut raw::RedisModuleIO,
    pub locked: Locked<'a>,
}

impl Input<'_> {
    /// # Safety
    /// Redis must have lent the stream for reading, with its lock held.
    unsafe fn lent(io: *mut raw::RedisModuleIO) -> Self {
        // SAFETY: as the caller promises.
        let locked = unsafe { Locked::assume() };
        Self { io, locked }
    }

    /// The key whose value this is.
    pub fn key(&self) -> Option<Key<'_>> {
        // SAFETY: the stream is live.
        unsafe { key_in(self.io) }
    }

    /// Redis may serve clients meanwhile.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the stream is live. Unless reading failed, the buffer has `len` bytes and is ours.
        unsafe {
            let start = api!(RedisModule_LoadStringBuffer)(self.io, &mut len);
            ensure!(!start.is_null(), "it is cut short");
            let bytes = std::slice::from_raw_parts(start.cast(), len).to_vec();
            api!(RedisModule_Free)(start.cast());
            Ok(bytes)
        }
    }
}

fn check_encoding(encoding: c_int) -> Result<()> {
    ensure!(
        encoding == ENCODING,
        "it has encoding {encoding}, and this release reads {ENCODING}"
    );
    Ok(())
}

unsafe extern "C" fn rdb_load(io: *mut raw::RedisModuleIO, encoding: c_int) -> *mut c_void {
    // SAFETY: Redis lends the stream for this call.
    let input = unsafe { Input::lent(io) };
    let load = || {
        let loaded = check_encoding(encoding).and_then(|()| (callbacks().load_key)(&input));
        loaded
            .inspect_err(|error| warn(&format!("refused a stored lock: {error}")))
            .ok()
    };
    (guarded(load).flatten()).map_or(std::ptr::null_mut(), |()| marker())
}

unsafe extern "C" fn rdb_save(io: *mut raw::RedisModuleIO, _: *mut c_void) {
    // SAFETY: Redis lends the stream for this call.
    guarded(|| (callbacks().save_key)(&mut |bytes| unsafe { write(io, bytes) }));
}

unsafe extern "C" fn aof_rewrite(
    io: *mut raw::RedisModuleIO,
    _: *mut raw::RedisModuleString,
    _: *mut c_void,
) {
    // SAFETY: Redis lends the stream for this call. "v" takes an array of strings and its length, and
    // `Str` is a bare pointer.
    guarded(|| unsafe {
        let (locked, db) = (Locked::assume(), key_in(io).map_or(Db(0), |key| key.db));
        (callbacks().rewrite_key)(locked, db, &mut |command, args| {
            let owned: Vec<_> = args.iter().map(|arg| locked.string(arg)).collect();
            let args: Vec<_> = owned.iter().map(OwnedStr::as_str).collect();
            api!(RedisModule_EmitAOF)(
                io,
                command.as_ptr(),
                c"v".as_ptr(),
                args.as_ptr(),
                args.len(),
            );
        });
    });
}

unsafe extern "C" fn aux_save(io: *mut raw::RedisModuleIO, _when: c_int) {
    // SAFETY: Redis lends the stream for this call.
    guarded(|| unsafe {
        (callbacks().save_state)(Locked::assume(), &mut |bytes| write(io, bytes))
    });
}

unsafe extern "C" fn aux_load(io: *mut raw::RedisModuleIO, encoding: c_int, _when: c_int) -> c_int {
    // SAFETY: Redis lends the stream for this call.
    let input = unsafe { Input::lent(io) };
    let load = || {
        let loaded = check_encoding(encoding).and_then(|()| (callbacks().load_state)(&input));
        loaded
            .inspect_err(|error| warn(&format!("refused the stored state: {error}")))
            .ok()
    };
    guarded(load).flatten().map_or(ERR, |()| OK)
}
