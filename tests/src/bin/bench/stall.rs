//! The longest that a server keeps a client waiting, by the clock and by its own work.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Seconds, at the worst of many round trips.
#[derive(Clone, Copy, Default)]
pub struct Stall {
    /// As the client saw it, with whatever else the machine was doing.
    pub reply: f64,
    /// The main thread's CPU time from one reply to the next. Linux updates it when the thread
    /// sleeps and at each tick, so it is exact only for a server that sleeps between requests.
    pub work: f64,
}

impl Stall {
    /// Repeats `round_trip` for as long as it says to.
    pub fn during(pid: u32, mut round_trip: impl FnMut() -> Result<bool>) -> Result<Self> {
        let schedstat = File::open(format!("/proc/{pid}/task/{pid}/schedstat"))?;
        let cpu_time = || -> Result<Duration> {
            let mut text = [0; 64];
            let length = schedstat.read_at(&mut text, 0)?;
            let nanos = str::from_utf8(&text[..length])?.split(' ').next();
            Ok(Duration::from_nanos(
                nanos.context("read schedstat")?.parse()?,
            ))
        };
        let (mut worst, mut before) = (Self::default(), cpu_time()?);
        loop {
            let start = Instant::now();
            let again = round_trip()?;
            worst.reply = worst.reply.max(start.elapsed().as_secs_f64());
            let after = cpu_time()?;
            worst.work = worst.work.max((after - before).as_secs_f64());
            before = after;
            if !again {
                return Ok(worst);
            }
        }
    }
}
