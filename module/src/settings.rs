//! The module's configs, under `fencepost.`.

use std::ffi::CStr;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use fencepost_core::node::SyncReplicas;
use fencepost_core::{Millis, Settings};

use crate::ffi::{Setting, Values};

const TIME: Values = Values::Between(1, Millis::MAX.0 as i64);
const DEFAULT: Settings = Settings::DEFAULT;

static DEFAULT_TTL: Setting = setting(c"default-ttl", TIME, DEFAULT.default_ttl.0 as i64);
static MAX_TTL: Setting = setting(c"max-ttl", TIME, DEFAULT.max_ttl.0 as i64);
static MAX_WAITERS: Setting = setting(
    c"max-waiters",
    Values::Between(0, 10_000_000),
    DEFAULT.max_waiters as i64,
);
static SYNC_REPLICAS: Setting = setting(c"sync-replicas", Values::AutoOrUpTo(16), -1);
static SYNC_TIMEOUT: Setting = setting(c"sync-timeout", TIME, DEFAULT.sync_timeout.0 as i64);
static RECOVERY: Setting = setting(c"recovery", Values::YesOrNo, 1);

pub static ALL: &[&Setting] = &[
    &DEFAULT_TTL,
    &MAX_TTL,
    &MAX_WAITERS,
    &SYNC_REPLICAS,
    &SYNC_TIMEOUT,
    &RECOVERY,
];

const fn setting(name: &'static CStr, values: Values, default: i64) -> Setting {
    Setting {
        name,
        values,
        value: AtomicI64::new(default),
    }
}

fn millis(setting: &Setting) -> Millis {
    Millis(setting.value.load(Relaxed) as u32)
}

pub fn read() -> Settings {
    Settings {
        default_ttl: millis(&DEFAULT_TTL),
        max_ttl: millis(&MAX_TTL),
        max_waiters: MAX_WAITERS.value.load(Relaxed) as usize,
        sync_replicas: (SYNC_REPLICAS.value.load(Relaxed).try_into())
            .map_or(SyncReplicas::Auto, SyncReplicas::Count),
        sync_timeout: millis(&SYNC_TIMEOUT),
        recovery: RECOVERY.value.load(Relaxed) != 0,
    }
}
