//! Keys of the module's type.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use redis_module::raw;

use super::datatype::{self, lock_type};
use super::{Ctx, LoadedLock, Serial, Str, guarded};

pub enum Content<'a> {
    Nothing,
    /// Stands for the lock of this name in the module's table.
    Marker,
    LoadedLock(&'a LoadedLock),
    OtherType,
}

pub struct OpenKey<'a> {
    key: *mut raw::RedisModuleKey,
    ctx: Ctx<'a>,
    /// Redis's handle holds a reference to this, so it lasts as long as the key is open.
    name: *mut raw::RedisModuleString,
    is_modified: bool,
}

/// Taking a free name is no cache miss. Redis 7.0 ignores the last two.
const MODE: u32 = raw::REDISMODULE_READ
    | raw::REDISMODULE_WRITE
    | raw::REDISMODULE_OPEN_KEY_NONOTIFY
    | raw::REDISMODULE_OPEN_KEY_NOSTATS;

/// The name of a key that is open.
struct OpenName(*mut raw::RedisModuleString);

// SAFETY: it is only ever read under Redis's lock.
unsafe impl Send for OpenName {}

impl OpenName {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the handle keeps the name alive, and takes this out of `OPEN` before it is closed.
        unsafe { Str::lent(self.0) }.bytes()
    }
}

/// Sorted. Sets are opened and closed in that order, so nearly every change is at one end.
static OPEN: Serial<VecDeque<OpenName>> = Serial::new(VecDeque::new());

impl<'a> Ctx<'a> {
    /// Panics if a key of this name is open already.
    #[inline]
    pub fn open(self, name: Str<'_>) -> OpenKey<'a> {
        self.try_open(name).expect("a key is opened once")
    }

    /// `None` if a key of this name is open already. A handle keeps a pointer to the value, which
    /// a change through a second handle would free.
    #[inline]
    pub fn try_open(self, name: Str<'_>) -> Option<OpenKey<'a>> {
        // SAFETY: it copies a pointer that nothing writes after loading.
        let open_key = unsafe { api!(RedisModule_OpenKey) };
        let mut open = OPEN.enter(self.locked())?;
        if open.back().is_none_or(|last| last.bytes() < name.bytes()) {
            open.push_back(OpenName(name.0));
        } else {
            let place = open.binary_search_by_key(&name.bytes(), OpenName::bytes);
            open.insert(place.err()?, OpenName(name.0));
        }
        // SAFETY: both are live, and Redis keeps its own reference to the name. Opened for writing,
        // a missing key still gives a handle.
        let key = unsafe { open_key(self.0, name.0, MODE as c_int) };
        Some(OpenKey {
            key,
            ctx: self,
            name: name.0,
            is_modified: false,
        })
    }
}

impl OpenKey<'_> {
    #[inline]
    pub fn name(&self) -> Str<'_> {
        // SAFETY: see the field.
        unsafe { Str::lent(self.name) }
    }

    #[inline]
    pub fn content(&self) -> Content<'_> {
        // SAFETY: the key is open, and its value is read only if it is of our type.
        unsafe {
            if api!(RedisModule_KeyType)(self.key) as isize == raw::REDISMODULE_KEYTYPE_EMPTY {
                Content::Nothing
            } else if api!(RedisModule_ModuleTypeGetType)(self.key) != lock_type() {
                Content::OtherType
            } else {
                let value = api!(RedisModule_ModuleTypeGetValue)(self.key);
                datatype::loaded(value).map_or(Content::Marker, Content::LoadedLock)
            }
        }
    }

    /// Makes the key a marker.
    #[inline]
    pub fn mark(&mut self) {
        // SAFETY: the key is open for writing. Redis frees any earlier value.
        unsafe {
            api!(RedisModule_ModuleTypeSetValue)(self.key, lock_type(), datatype::new_marker())
        };
    }

    /// Swaps a loaded lock for a marker, unseen by the keyspace.
    pub fn discard_loaded(&mut self) {
        if let Content::LoadedLock(_) = self.content() {
            let mut old = null_mut();
            // SAFETY: the key is open for writing and of our type, so the old value is now ours.
            unsafe {
                api!(RedisModule_ModuleTypeReplaceValue)(
                    self.key,
                    lock_type(),
                    datatype::new_marker(),
                    &mut old,
                );
                datatype::free(old);
            }
        }
    }

    /// Has `WATCH` and client-side caches told, when the key is closed.
    #[inline]
    pub fn signal_modified(&mut self) {
        self.is_modified = true;
    }

    /// Drops any Redis TTL.
    #[inline]
    pub fn persist(&mut self) {
        const NONE: i64 = raw::REDISMODULE_NO_EXPIRE as i64;
        if matches!(self.content(), Content::Nothing) {
            return;
        }
        // SAFETY: the key is open for writing, and has a value: Redis 8.8 crashes on one without.
        unsafe {
            if api!(RedisModule_GetAbsExpire)(self.key) != NONE {
                api!(RedisModule_SetAbsExpire)(self.key, NONE);
            }
        }
    }

    #[inline]
    pub fn delete(&mut self) {
        // SAFETY: the key is open for writing.
        unsafe { api!(RedisModule_DeleteKey)(self.key) };
    }
}

impl Drop for OpenKey<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(mut open) = OPEN.enter(self.ctx.locked())
            && open.pop_front_if(|first| first.0 == self.name).is_none()
        {
            open.retain(|other| other.0 != self.name);
        }
        // Closing can signal the change, and unlike `SignalModifiedKey` it needs no second lookup.
        if self.is_modified {
            self.ctx.signal_on_close(true);
        }
        // SAFETY: it is open, and closed once.
        unsafe { api!(RedisModule_CloseKey)(self.key) };
        if self.is_modified {
            self.ctx.signal_on_close(false);
        }
    }
}

/// A walk over the selected database.
pub struct Scan(*mut raw::RedisModuleScanCursor);

// SAFETY: a cursor is plain memory, and is used only with a context.
unsafe impl Send for Scan {}

impl Scan {
    pub fn new() -> Self {
        // SAFETY: it only allocates.
        Self(unsafe { api!(RedisModule_ScanCursorCreate)() })
    }

    /// Adds a few names of the module's keys, and says whether there is more to walk.
    pub fn step(&mut self, ctx: Ctx<'_>, names: &mut Vec<Vec<u8>>) -> bool {
        unsafe extern "C" fn visit(
            _: *mut raw::RedisModuleCtx,
            name: *mut raw::RedisModuleString,
            key: *mut raw::RedisModuleKey,
            names: *mut c_void,
        ) {
            // SAFETY: the name and key are lent for this call, and `names` is what `step` passed.
            guarded(|| unsafe {
                if api!(RedisModule_ModuleTypeGetType)(key) == lock_type() {
                    (*names.cast::<Vec<Vec<u8>>>()).push(Str::lent(name).bytes().to_vec());
                }
            });
        }
        // SAFETY: the context and cursor are live, and `names` outlives the call.
        unsafe {
            api!(RedisModule_Scan)(ctx.0, self.0, Some(visit), std::ptr::from_mut(names).cast())
                != 0
        }
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { api!(RedisModule_ScanCursorDestroy)(self.0) }
    }
}
