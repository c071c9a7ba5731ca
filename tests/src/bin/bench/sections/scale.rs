//! Whether costs stay flat, and the server responsive, as locks and waiters pile up.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fencepost_tests::{Client, PATIENCE, Server};

use crate::figure::Figure;
use crate::pipeline::{DEPTH, Pipeline, cpu_per_pair};
use crate::recipes;
use crate::rig::{Rig, apart, cpu_time, median, take_turns};
use crate::stall::Stall;
use crate::swarm::{Load, Swarm};

const MILLION: usize = 1_000_000;
pub const STALL: f64 = 5e-3;

fn ensure_holds(server: &Server, count: usize) -> Result<()> {
    let held = server.info_int("fencepost_locks");
    ensure!(held == count as i64, "{held} locks are held, not {count}");
    Ok(())
}

pub fn locks(rig: Rig) -> Result<Vec<Figure>> {
    let mut contenders = [
        Pipeline::long_leases(rig)?,
        Pipeline::long_leases(rig)?,
        Pipeline::long_set_nx(rig)?,
    ];
    let sizes = [1000, 10 * MILLION, 10 * MILLION];
    let mut stalls = Vec::new();
    for (each, size) in contenders.iter_mut().zip(sizes) {
        stalls.push(each.fill(size)?);
    }
    // Redis doubles its key tables at 8.4 million, and is slower until it has moved every bucket.
    let mut pairs = 0;
    while pairs < 3 * MILLION {
        pairs += contenders[2].pairs()?;
    }
    let [small, large, peer] = cpu_per_pair(&mut contenders, 21)?;
    for (each, size) in contenders[..2].iter().zip(sizes) {
        ensure_holds(&each.server, size)?;
    }
    let keys = contenders[2].admin.ok("DBSIZE").int();
    ensure!(keys == sizes[2] as i64, "the peer has {keys} keys");
    let [expiring_among_few, expiring] =
        cpu_per_expiry(contenders.first_chunk_mut().expect("there are three"))?;
    let cost = || Figure::time("CPU per pair beside ten million locks", large);
    let growth = || Figure::time("Slowest batch on the way there", stalls[1].reply);
    let mut figures = vec![
        cost().against("Beside a thousand", small).target(0.5),
        cost().against(recipes::set_nx_label(rig.flavor), peer),
        Figure::time(
            "CPU per lease that is left to expire there, at 1,000 a second",
            expiring,
        )
        .against("Beside a thousand", expiring_among_few)
        .target(0.5),
        growth().target(STALL),
        growth().against("SET NX PX", stalls[2].reply),
    ];
    for command in ["LOCK.TOP BY hold", "LOCK.DOCTOR", "INFO fencepost"] {
        let times = (0..9).map(|_| {
            let start = Instant::now();
            contenders[1].admin.ok(command);
            start.elapsed().as_secs_f64()
        });
        figures.push(Figure::time(format!("`{command}` there"), median(times)).target(STALL));
    }
    Ok(figures)
}

/// A trickle of short leases among the long ones.
fn cpu_per_expiry(contenders: &mut [Pipeline; 2]) -> Result<[f64; 2]> {
    const BATCHES: usize = 500;
    const BATCH: usize = 10;
    let mut cpu = [0.0; 2];
    let mut add_cpu = |contenders: &mut [Pipeline], sign: f64| {
        for (each, cpu) in contenders.iter_mut().zip(&mut cpu) {
            *cpu += sign * cpu_time(&mut each.admin)?.as_secs_f64() / (BATCHES * BATCH) as f64;
        }
        anyhow::Ok(())
    };
    add_cpu(contenders, -1.0)?;
    for _ in 0..BATCHES {
        for each in &mut *contenders {
            each.ttl_ms = 50;
            each.acquire(BATCH)?;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    add_cpu(contenders, 1.0)?;
    Ok(cpu)
}

pub fn waiters(rig: Rig) -> Result<Vec<Figure>> {
    let swarm = |waiters: usize| {
        let load = Load {
            clients: waiters + 1,
            contended: true,
            hold: Duration::from_micros(20),
            round: Duration::from_millis(250),
        };
        let server = rig.fencepost("--maxclients 10100")?;
        Swarm::new(server, load, |_| recipes::fencepost("WAIT 30000"))
    };
    let outcomes = take_turns(&mut [swarm(10)?, swarm(10_000)?], 5, Swarm::round)?;
    let [few, many] = outcomes.map(|all| median(all.iter().map(|each| each.cpu_per_grant)));
    let figure = Figure::time("CPU per hand-off, 10,000 connections waiting", many);
    Ok(vec![figure.against("10 waiting", few).target(0.5)])
}

/// Asks for the module's section alone, since this is the reply that is timed.
fn locks_left(admin: &mut Client) -> Result<u64> {
    let info = admin.ok("INFO fencepost").text();
    let count = info
        .lines()
        .find_map(|line| line.strip_prefix("fencepost_locks:"));
    Ok(count.context("INFO has no count of locks")?.parse()?)
}

pub fn sweep(rig: Rig) -> Result<Vec<Figure>> {
    // A rehearsal on another server shows how far off the common deadline must be.
    let mut rehearsal = Pipeline::long_leases(rig)?;
    let start = Instant::now();
    rehearsal.fill(MILLION / 10)?;
    let allowance = start.elapsed() * 25 + Duration::from_secs(1);
    drop(rehearsal);

    let mut pipeline = Pipeline::long_leases(rig)?;
    let deadline = Instant::now() + allowance;
    for _ in 0..MILLION / DEPTH {
        pipeline.ttl_ms = deadline
            .saturating_duration_since(Instant::now())
            .as_millis() as i64;
        ensure!(
            pipeline.ttl_ms > 100,
            "the machine is too busy to take the locks in time"
        );
        pipeline.acquire(DEPTH)?;
    }
    ensure_holds(&pipeline.server, MILLION)?;
    std::thread::sleep(
        deadline.saturating_duration_since(Instant::now() + Duration::from_millis(50)),
    );

    let pid = pipeline.server.pid();
    let stall = apart(pid, || {
        Stall::during(pid, || {
            let left = locks_left(&mut pipeline.admin)?;
            ensure!(
                deadline.elapsed() < PATIENCE,
                "{left} ended leases were never swept"
            );
            Ok(left > 0)
        })
    })?;
    let (took, start) = (deadline.elapsed(), Instant::now());
    let idle = apart(pid, || {
        Stall::during(pid, || {
            locks_left(&mut pipeline.admin)?;
            Ok(start.elapsed() < took)
        })
    })?;
    let slowest = || Figure::time("Slowest reply to the other client", stall.reply);
    Ok(vec![
        slowest().target(STALL),
        slowest().against("For as long again, with nothing to do", idle.reply),
        Figure::time("Time until all are gone", took.as_secs_f64()),
    ])
}

pub fn snapshot(rig: Rig) -> Result<Vec<Figure>> {
    let saved = |count: usize| {
        let mut pipeline = Pipeline::long_leases(rig)?;
        pipeline.fill(count)?;
        pipeline.server.shutdown("SAVE");
        anyhow::Ok((pipeline.server, count))
    };
    let mut servers = [saved(0)?, saved(MILLION / 5)?, saved(2 * MILLION)?];
    let times = take_turns(&mut servers, 1, |(server, count)| {
        let start = Instant::now();
        server.restart();
        let took = start.elapsed().as_secs_f64();
        ensure_holds(server, *count)?;
        server.kill();
        Ok(took)
    })?;
    let [empty, small, large] = times.map(median);
    let per_lock = |time: f64, index: usize| (time - empty) / servers[index].1 as f64;
    Ok(vec![
        Figure::time("Restart with no locks", empty),
        Figure::time("Restart with two million", large),
        Figure::time("Added per lock, at two million", per_lock(large, 2))
            .against("At 200,000", per_lock(small, 1))
            .target(0.5),
    ])
}
