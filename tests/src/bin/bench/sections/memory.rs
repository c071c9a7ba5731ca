//! Memory for each held lock, and what is left once all are freed.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::figure::{Figure, Unit};
use crate::pipeline::{DEPTH, Pipeline};
use crate::rig::Rig;

/// Hash tables double, so the cost at any one size is partly luck.
const SIZES: usize = 10;
const STEP: usize = 100_000;

struct Usage {
    mean: f64,
    last: f64,
    resident: f64,
    left: f64,
}

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let ours = usage(Pipeline::long_leases(rig)?)?;
    let key = usage(Pipeline::long_set_nx(rig)?)?;
    let figure = |what, ours, key| Figure::new(what, Unit::Bytes, ours).against("SET NX PX", key);
    Ok(vec![
        figure("Per lock, at a million", ours.last, key.last)
            .target(1.0 / 0.85)
            .bar("Memory per lock, against SET NX PX"),
        figure(
            "Per lock, mean of ten sizes up to a million",
            ours.mean,
            key.mean,
        )
        .target(1.0 / 0.85),
        figure(
            "Resident per lock, at a million",
            ours.resident,
            key.resident,
        ),
        // A whole byte would be something kept for each name, rather than a fixed buffer.
        Figure::new("Left per lock, once all are freed", Unit::Bytes, ours.left).target(1.0),
    ])
}

fn usage(mut pipeline: Pipeline) -> Result<Usage> {
    // Buffers and statistics that appear on first use are not part of a lock.
    (0..100).try_for_each(|_| pipeline.pairs().map(drop))?;
    let empty = settled_memory(&mut pipeline);
    let empty_resident = pipeline.admin.info_int("used_memory_rss");
    let (mut claims, mut per_lock) = (Vec::new(), Vec::new());
    for size in 1..=SIZES {
        while claims.len() < size * STEP {
            claims.extend(pipeline.acquire(DEPTH)?);
        }
        per_lock.push((settled_memory(&mut pipeline) - empty) / claims.len() as f64);
    }
    let count = claims.len() as f64;
    let resident = (pipeline.admin.info_int("used_memory_rss") - empty_resident) as f64 / count;
    claims
        .chunks(DEPTH)
        .try_for_each(|batch| pipeline.release(batch))?;
    // Tables shrink from the server's cron.
    thread::sleep(Duration::from_secs(1));
    Ok(Usage {
        mean: per_lock.iter().sum::<f64>() / SIZES as f64,
        last: per_lock[SIZES - 1],
        resident,
        left: (settled_memory(&mut pipeline) - empty).max(0.0) / count,
    })
}

/// `used_memory`, once it has not fallen for a turn of the server's cron.
fn settled_memory(pipeline: &mut Pipeline) -> f64 {
    let mut before = pipeline.admin.info_int("used_memory");
    loop {
        thread::sleep(Duration::from_millis(110));
        let now = pipeline.admin.info_int("used_memory");
        // A trickle is buffers and statistics, where a finished rehash frees a whole table.
        if now > before - 65_536 {
            return now as f64;
        }
        before = now;
    }
}
