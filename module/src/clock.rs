//! The module's clock: Unix time at load, advanced by the monotonic clock alone.

use std::time::{SystemTime, UNIX_EPOCH};

use fencepost_core::{Clocks, Instant};

use crate::ffi::monotonic_us;

pub struct Clock {
    /// Unix time less the monotonic clock's, at load.
    offset_us: u64,
}

impl Clock {
    pub fn new() -> Self {
        Self {
            offset_us: wall_us().wrapping_sub(monotonic_us()),
        }
    }

    #[inline]
    pub fn now(&self) -> Instant {
        Instant(monotonic_us().wrapping_add(self.offset_us))
    }

    pub fn both(&self) -> Clocks {
        with_wall(self.now())
    }
}

pub fn with_wall(now: Instant) -> Clocks {
    Clocks {
        now,
        wall_us: wall_us(),
    }
}

fn wall_us() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_micros() as u64)
}
