//! The module's data type. A value is the one shared marker address, or a boxed [`LoadedLock`].

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use anyhow::{Result, ensure};
use fencepost_core::{Db, Key};
use redis_module::raw;

use super::callbacks::{LoadedLock, callbacks};
use super::{ERR, Locked, OK, Setup, Str, guarded, warn};

/// Nine characters, as Redis requires.
const NAME: &CStr = c"fencepost";
const ENCODING: c_int = 1;

static TYPE: AtomicPtr<raw::RedisModuleType> = AtomicPtr::new(std::ptr::null_mut());
static MADE_VALUES: AtomicUsize = AtomicUsize::new(0);
static FREED_VALUES: AtomicUsize = AtomicUsize::new(0);
static MARKER: u8 = 0;

pub(super) fn register(setup: Setup<'_>, saves_node_state: bool) -> Result<()> {
    let mut methods = raw::RedisModuleTypeMethods {
        version: 4,
        rdb_load: Some(rdb_load),
        rdb_save: Some(rdb_save),
        aof_rewrite: Some(aof_rewrite),
        free: Some(free),
        aux_load: Some(aux_load),
        aux_save: saves_node_state.then_some(aux_save),
        aux_save_triggers: raw::REDISMODULE_AUX_BEFORE_RDB as c_int,
        mem_usage2: Some(mem_usage),
        unlink2: Some(unlink),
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

#[inline]
pub(super) fn lock_type() -> *mut raw::RedisModuleType {
    TYPE.load(Relaxed)
}

/// How many keys of this type exist, counting those that Redis is about to free.
pub fn live_values() -> usize {
    MADE_VALUES.load(Relaxed) - FREED_VALUES.load(Relaxed)
}

/// Values are made under Redis's lock, so this needs no atomic addition.
#[inline]
fn count_new_value() {
    MADE_VALUES.store(MADE_VALUES.load(Relaxed) + 1, Relaxed);
}

#[inline]
pub(super) fn new_marker() -> *mut c_void {
    count_new_value();
    (&raw const MARKER).cast_mut().cast()
}

/// # Safety
/// The value must be of this type, and live for `'a`.
#[inline]
pub(super) unsafe fn loaded<'a>(value: *const c_void) -> Option<&'a LoadedLock> {
    // SAFETY: whatever is not the marker came from `rdb_load`'s box.
    (value != (&raw const MARKER).cast()).then(|| unsafe { &*value.cast() })
}

/// # Safety
/// The value must be of this type, and not used again. Any thread may call this.
pub(super) unsafe extern "C" fn free(value: *mut c_void) {
    FREED_VALUES.fetch_add(1, Relaxed);
    // SAFETY: as the caller promises.
    unsafe {
        if loaded(value).is_some() {
            drop(Box::from_raw(value.cast::<LoadedLock>()));
        }
    }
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
        let loaded = check_encoding(encoding).and_then(|()| (callbacks().load_lock)(&input));
        loaded
            .inspect_err(|error| warn(&format!("refused a stored lock: {error}")))
            .ok()
    };
    guarded(load)
        .flatten()
        .map_or(std::ptr::null_mut(), |loaded| {
            count_new_value();
            Box::into_raw(Box::new(loaded)).cast()
        })
}

unsafe extern "C" fn rdb_save(io: *mut raw::RedisModuleIO, value: *mut c_void) {
    // SAFETY: Redis lends the stream and a value of this type.
    guarded(|| unsafe {
        let record = (callbacks().copy_lock)(Locked::assume(), key_in(io), loaded(value));
        write(io, &record);
    });
}

unsafe extern "C" fn aof_rewrite(
    io: *mut raw::RedisModuleIO,
    name: *mut raw::RedisModuleString,
    value: *mut c_void,
) {
    // SAFETY: Redis lends the stream, the name and a value of this type. "sb" takes a string, and
    // a buffer and its length.
    guarded(|| unsafe {
        let record = (callbacks().copy_lock)(Locked::assume(), key_in(io), loaded(value));
        let command = callbacks().apply_command.as_ptr();
        api!(RedisModule_EmitAOF)(
            io,
            command,
            c"sb".as_ptr(),
            name,
            record.as_ptr(),
            record.len(),
        );
    });
}

unsafe extern "C" fn aux_save(io: *mut raw::RedisModuleIO, _when: c_int) {
    // SAFETY: Redis lends the stream for this call.
    guarded(|| unsafe {
        for part in (callbacks().copy_state)(Locked::assume()) {
            write(io, &part);
        }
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

/// # Safety
/// Redis must have lent the key context for `'a`.
unsafe fn key_of<'a>(key: *mut raw::RedisModuleKeyOptCtx) -> Key<'a> {
    // SAFETY: as the caller promises.
    unsafe {
        Key {
            db: Db(api!(RedisModule_GetDbIdFromOptCtx)(key) as u32),
            name: Str::lent(api!(RedisModule_GetKeyNameFromOptCtx)(key)).bytes(),
        }
    }
}

unsafe extern "C" fn mem_usage(
    key: *mut raw::RedisModuleKeyOptCtx,
    _: *const c_void,
    _: usize,
) -> usize {
    // SAFETY: Redis has its lock, and lends the key context for this call.
    let usage = || unsafe { (callbacks().memory_bytes)(Locked::assume(), key_of(key)) };
    guarded(usage).unwrap_or(0)
}

unsafe extern "C" fn unlink(key: *mut raw::RedisModuleKeyOptCtx, value: *const c_void) {
    // SAFETY: Redis has its lock, and lends the key context and a value of this type for this call.
    guarded(|| unsafe { (callbacks().unlinked)(Locked::assume(), key_of(key), loaded(value)) });
}
