//! Hand-off between clients that want the same name.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fencepost_tests::Server;

use crate::figure::{Figure, Unit};
use crate::recipes::{self, Recipe};
use crate::rig::{Rig, median, percentile, take_turns};
use crate::swarm::{Load, Outcome, Swarm};
use crate::threads::Threads;

/// How many clients, for how many rounds of how many milliseconds.
const SIZES: [(usize, usize, u64); 2] = [(64, 7, 80), (512, 3, 250)];

fn load(clients: usize, round_ms: u64) -> Load {
    Load {
        clients,
        contended: true,
        hold: Duration::from_micros(20),
        round: Duration::from_millis(round_ms),
    }
}

/// The outcomes of Fencepost, of Lua with `BLPOP`, and of that pipelined.
fn race<C>(
    rig: Rig,
    rounds: usize,
    contender: impl Fn(Server, fn(&Server) -> Recipe) -> Result<C>,
    round: impl FnMut(&mut C) -> Result<Outcome>,
) -> Result<[Vec<Outcome>; 3]> {
    let mut contenders = [
        contender(rig.fencepost("")?, |_| recipes::fencepost("WAIT 30000"))?,
        contender(rig.plain(""), recipes::lua_blpop)?,
        contender(rig.plain(""), recipes::lua_blpop_pipelined)?,
    ];
    take_turns(&mut contenders, rounds, round)
}

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (clients, rounds, round_ms) in SIZES {
        let swarm = |server, recipe| Swarm::new(server, load(clients, round_ms), recipe);
        let outcomes = race(rig, rounds, swarm, Swarm::round)?;
        // Its waits are many times the other recipes' rounds, so it gets one long round.
        let polling =
            Swarm::new(rig.plain(""), load(clients, 500), recipes::lua_polling)?.round()?;
        figures.extend(compare(
            &format!("{clients} spinning clients"),
            outcomes,
            Some(polling),
        ));
    }
    Ok(figures)
}

pub fn threads(rig: Rig) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (clients, rounds, round_ms) in SIZES {
        let threads = |server, recipe| Threads::new(server, load(clients, round_ms), recipe);
        let outcomes = race(rig, rounds + 2, threads, Threads::round)?;
        figures.extend(compare(&format!("{clients} threads"), outcomes, None));
    }
    Ok(figures)
}

fn compare(
    who: &str,
    [ours, blpop, pipelined]: [Vec<Outcome>; 3],
    polling: Option<Outcome>,
) -> Vec<Figure> {
    let mut figures = Vec::new();
    type Read = fn(&Outcome) -> f64;
    let measures: [(&str, Unit, Read); 2] = [
        ("grants", Unit::PerSecond, |each| each.grants_per_second),
        ("p99 wait", Unit::Seconds, |each| each.p99_wait),
    ];
    let mut peers = vec![("Lua + BLPOP", blpop), ("Lua + pipelined BLPOP", pipelined)];
    peers.extend(polling.map(|polling| ("Lua polling", vec![polling])));
    for (measure, unit, read) in measures {
        let what = format!("{who}: {measure}");
        figures.extend(peers.iter().enumerate().map(|(rank, (peer, outcomes))| {
            let figure = Figure::new(&what, unit, median(ours.iter().map(read)))
                .against(*peer, median(outcomes.iter().map(read)));
            match rank {
                0 => figure.target(2.0).bar(format!("{what}, against BLPOP")),
                1 if unit == Unit::PerSecond => {
                    figure.bar(format!("{what}, against pipelined BLPOP"))
                }
                _ => figure,
            }
        }));
    }
    let cpu = |outcomes: &[Outcome]| median(outcomes.iter().map(|each| each.cpu_per_grant));
    let (peer, outcomes) = &peers[0];
    let what = format!("{who}: server CPU per grant");
    figures.push(Figure::time(what, cpu(&ours)).against(*peer, cpu(outcomes)));
    let what = format!("{who}: Jain's fairness");
    let fairness = |outcomes: &[Outcome]| median(outcomes.iter().map(|each| each.fairness));
    let ours = || Figure::new(&what, Unit::Index, fairness(&ours));
    figures.push(ours().target(0.99));
    figures
        .extend((peers.iter()).map(|(peer, outcomes)| ours().against(*peer, fairness(outcomes))));
    figures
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
