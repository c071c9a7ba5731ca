//! Keys. Each call opens and closes its own, since a handle keeps a pointer to the value, which a
//! change through a second handle would free.

use std::ffi::c_int;

use redis_module::raw;

use super::datatype::{marker, marker_type};
use super::{Ctx, Str};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Nothing,
    /// The very string that was asked about.
    Same,
    /// A value of the module's type.
    Marker,
    Other,
}

/// Looking is no cache miss, and no use of the key. Redis 7.0 ignores the last two.
const LOOK: u32 = raw::REDISMODULE_READ
    | raw::REDISMODULE_OPEN_KEY_NOTOUCH
    | raw::REDISMODULE_OPEN_KEY_NONOTIFY
    | raw::REDISMODULE_OPEN_KEY_NOSTATS;
const WRITE: u32 = LOOK | raw::REDISMODULE_WRITE;

impl Ctx<'_> {
    /// `None` if the key is missing and was opened only to look. `work` gets a live handle.
    fn with_key<T>(
        self,
        name: Str<'_>,
        mode: u32,
        work: impl FnOnce(*mut raw::RedisModuleKey) -> T,
    ) -> Option<T> {
        // SAFETY: the context and the name are live, and the handle is closed once.
        unsafe {
            let key = api!(RedisModule_OpenKey)(self.0, name.0, mode as c_int);
            let result = (!key.is_null()).then(|| work(key));
            api!(RedisModule_CloseKey)(key);
            result
        }
    }

    pub fn compare_key(self, name: Str<'_>, text: &[u8]) -> Content {
        // SAFETY: the key is open, and its bytes are read only if it is a string, and at once.
        let content = self.with_key(name, LOOK, |key| unsafe {
            if api!(RedisModule_ModuleTypeGetType)(key) == marker_type() {
                return Content::Marker;
            }
            if api!(RedisModule_KeyType)(key) as isize != raw::REDISMODULE_KEYTYPE_STRING
                || api!(RedisModule_ValueLength)(key) != text.len()
            {
                return Content::Other;
            }
            let mut len = 0;
            let start = api!(RedisModule_StringDMA)(key, &mut len, raw::REDISMODULE_READ as c_int);
            match std::slice::from_raw_parts(start.cast::<u8>(), len) == text {
                true => Content::Same,
                false => Content::Other,
            }
        });
        content.unwrap_or(Content::Nothing)
    }

    pub fn has_key(self, name: Str<'_>) -> bool {
        self.with_key(name, LOOK, drop).is_some()
    }

    pub fn has_key_with_ttl(self, name: Str<'_>) -> bool {
        // SAFETY: the key is open, and has a value: Redis 8.8 crashes on one without.
        let expiry = self.with_key(name, LOOK, |key| unsafe {
            api!(RedisModule_GetAbsExpire)(key)
        });
        expiry.is_some_and(|at| at != raw::REDISMODULE_NO_EXPIRE as i64)
    }

    /// Like the next two, it replicates nothing.
    pub fn set_string(self, name: Str<'_>, text: &[u8], expires_unix_ms: u64) {
        let text = self.string(text);
        // SAFETY: the key is open for writing, and Redis takes its own reference to the string.
        self.with_key(name, WRITE, |key| unsafe {
            api!(RedisModule_StringSet)(key, text.as_str().0);
            api!(RedisModule_SetAbsExpire)(key, expires_unix_ms as i64);
        });
    }

    pub fn set_marker(self, name: Str<'_>) {
        // SAFETY: the key is open for writing, and a marker is never read or freed.
        self.with_key(name, WRITE, |key| unsafe {
            api!(RedisModule_ModuleTypeSetValue)(key, marker_type(), marker())
        });
    }

    pub fn delete_key(self, name: Str<'_>) {
        // SAFETY: the key is open for writing.
        self.with_key(name, WRITE, |key| unsafe {
            api!(RedisModule_DeleteKey)(key)
        });
    }

    /// Tells `WATCH` and client-side caches. There need be no such key.
    #[inline]
    pub fn signal_modified(self, name: Str<'_>) {
        // SAFETY: the context and the name are live.
        unsafe { api!(RedisModule_SignalModifiedKey)(self.0, name.0) };
    }
}
