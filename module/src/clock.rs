//! The module's clock: Unix time at load, advanced by the monotonic clock alone.

use std::time::{SystemTime, UNIX_EPOCH};

use fencepost_core::{Clocks, Instant};

pub struct Clock {
    loaded: std::time::Instant,
    loaded_wall_us: u64,
}

impl Clock {
    pub fn new() -> Self {
        Self {
            loaded: std::time::Instant::now(),
            loaded_wall_us: wall_us(),
        }
    }

    #[inline]
    pub fn now(&self) -> Instant {
        let elapsed = self.loaded.elapsed();
        Instant(
            self.loaded_wall_us
                + elapsed.as_secs() * 1_000_000
                + u64::from(elapsed.subsec_micros()),
        )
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
