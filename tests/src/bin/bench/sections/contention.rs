//! Hand-off between clients that want the same name.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::figure::{Figure, Unit};
use crate::recipes;
use crate::rig::{Rig, median, percentile, take_turns};
use crate::swarm::{Load, Outcome, Swarm};

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let mut figures = compare(rig, 64, 7, Duration::from_millis(80))?;
    figures.extend(compare(rig, 512, 3, Duration::from_millis(250))?);
    Ok(figures)
}

fn compare(rig: Rig, clients: usize, rounds: usize, round: Duration) -> Result<Vec<Figure>> {
    let load = Load {
        clients,
        contended: true,
        hold: Duration::from_micros(20),
        round,
    };
    let mut contenders = [
        Swarm::new(rig.fencepost("")?, load, |_| {
            recipes::fencepost("WAIT 30000")
        })?,
        Swarm::new(rig.plain(""), load, recipes::lua_blpop)?,
        Swarm::new(rig.plain(""), load, recipes::lua_blpop_pipelined)?,
    ];
    let [ours, blpop, pipelined] = take_turns(&mut contenders, rounds, Swarm::round)?;
    // Its waits are many times the other recipes' rounds, so it gets one long round.
    let long = Load {
        round: Duration::from_millis(500),
        ..load
    };
    let polling = vec![Swarm::new(rig.plain(""), long, recipes::lua_polling)?.round()?];

    let mut figures = Vec::new();
    type Read = fn(&Outcome) -> f64;
    let measures: [(&str, Unit, Read); 2] = [
        ("grants", Unit::PerSecond, |each| each.grants_per_second),
        ("p99 wait", Unit::Seconds, |each| each.p99_wait),
    ];
    let peers = [
        ("Lua + BLPOP", &blpop),
        ("Lua + pipelined BLPOP", &pipelined),
        ("Lua polling", &polling),
    ];
    for (measure, unit, read) in measures {
        let what = format!("{clients} clients: {measure}");
        let [blpop, pipelined, polling] = peers.map(|(peer, outcomes)| {
            Figure::new(&what, unit, median(ours.iter().map(read)))
                .against(peer, median(outcomes.iter().map(read)))
        });
        figures.extend([
            blpop.target(2.0).bar(format!("{what}, against BLPOP")),
            pipelined.bar(format!("{what}, against pipelined BLPOP")),
            polling,
        ]);
    }
    let what = format!("{clients} clients: Jain's fairness");
    let fairness = |outcomes: &[Outcome]| median(outcomes.iter().map(|each| each.fairness));
    let ours = || Figure::new(&what, Unit::Index, fairness(&ours));
    figures.push(ours().target(0.99));
    figures.extend(peers.map(|(peer, outcomes)| ours().against(peer, fairness(outcomes))));
    Ok(figures)
}

/// One client lets a lease run out while another waits.
pub fn expiry(rig: Rig) -> Result<Vec<Figure>> {
    let server = rig.fencepost("")?;
    let (mut holder, mut waiter) = (server.client(), server.client());
    let mut lateness = Vec::new();
    for turn in 0..200 {
        // The lease starts after this, so the lateness is never understated.
        let sent = Instant::now();
        let request = format!("LOCK.ACQUIRE job:{turn} holder TTL {}", 8 + turn % 9);
        let (first, ttl_ms, _) = holder.ok(request).grant();
        let second = waiter
            .ok(format!("LOCK.ACQUIRE job:{turn} waiter WAIT 30000"))
            .token();
        let late = sent.elapsed().as_secs_f64() - ttl_ms as f64 / 1e3;
        ensure!(
            second > first && late >= 0.0,
            "a lock was granted before its lease ended"
        );
        lateness.push(late);
    }
    let figure = |(name, percent)| {
        let late = percentile(lateness.iter().copied(), percent);
        Figure::time(
            format!("From a lease's end to the waiter's reply, {name}"),
            late,
        )
        .target(2e-3)
    };
    Ok([("median", 50), ("p99", 99)].map(figure).into())
}
