//! The Rust client and the `fencepost` command, on small and large inputs.

use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fencepost_client::{Client, Owner, Request};
use fencepost_tests::{Server, target_dir};

use crate::figure::Figure;
use crate::pipeline::{Pipeline, Shape};
use crate::recipes;
use crate::rig::{Rig, median, rules_command, take_turns};

/// Each one's median seconds for a call.
fn time<const N: usize>(mut calls: [&mut dyn FnMut() -> Result<()>; N]) -> Result<[f64; N]> {
    let times = take_turns(&mut calls, 7, |call| {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < Duration::from_millis(30) {
            call()?;
            count += 1.0;
        }
        Ok(start.elapsed().as_secs_f64() / count)
    })?;
    Ok(times.map(median))
}

fn cycle(owner: &Owner, request: &Request) -> Result<()> {
    let guard = owner.acquire(request)?;
    Ok(guard.context("a free lock was refused")?.release()?)
}

const THREADS: usize = 16;
const TURNS: usize = 100;

pub fn rust(rig: Rig) -> Result<Vec<Figure>> {
    // The example policy would cut the hoarder's leases short.
    let server = || {
        let server = rig.without_policy("");
        server.ok(rules_command(10)?);
        anyhow::Ok(server)
    };
    let raw = |recipe| {
        let mut pipeline = Pipeline::new(server()?, |_| recipe)?;
        pipeline.shape(Shape::LONE)?;
        pipeline.names = 1;
        anyhow::Ok(pipeline)
    };
    let mut raw_one = raw(recipes::fencepost(""))?;
    let mut raw_set = raw(recipes::fencepost_set(1024))?;
    let server = server()?;
    let client = Client::connect(&server.url())?;
    let set = Request::all((0..1024).map(|index| format!("stock:{index}")));
    let hoarder = client.owner("hoarder");
    let hoard = |index| Request::new(format!("held:{index}")).ttl(Duration::from_secs(600));
    let held = (0..10_000).map(|index| hoarder.acquire(&hoard(index)));
    let _held = held.collect::<Result<Vec<_>, _>>()?;

    let [raw_one, raw_set, one, set, further] = time([
        &mut || raw_one.pairs().map(drop),
        &mut || raw_set.pairs().map(drop),
        &mut || cycle(&client.owner("bench"), &Request::new("job")),
        &mut || cycle(&client.owner("bench"), &set),
        &mut || cycle(&hoarder, &Request::new("job")),
    ])?;
    let queued = Request::new("hot").wait(Duration::from_secs(30));
    let take_turn = || (0..TURNS).try_for_each(|_| cycle(&client.owner("bench"), &queued));
    let [contended] = time([&mut || {
        thread::scope(|scope| {
            let threads = [(); THREADS].map(|()| scope.spawn(take_turn));
            (threads.into_iter()).try_for_each(|thread| thread.join().expect("no panic"))
        })
    }])?;
    let hand_off = contended / (THREADS * TURNS) as f64;
    Ok(vec![
        Figure::time("One name", one).against("raw RESP", raw_one),
        Figure::time("Set of 1,024 names", set).against("raw RESP", raw_set),
        Figure::time("One more, for an owner of 10,000", further).against("raw RESP", raw_one),
        Figure::time(format!("A hand-off among {THREADS} threads"), hand_off),
    ])
}

const COMMAND_LINES: [&str; 8] = [
    "run job -- true",
    "top --once",
    "top --once --by hold",
    "inspect hot",
    "list",
    "log",
    "doctor",
    "policy status",
];

/// A server with so many locks, and a tenth as many waiters on `hot`.
fn populated(rig: Rig, locks: usize) -> Result<Server> {
    let mut pipeline = Pipeline::long_leases(rig)?;
    pipeline.fill(locks)?;
    let request = |index| format!("LOCK.ACQUIRE hot {index:036} TTL 600000 QUEUE 600000");
    pipeline.admin.pipeline((0..=locks / 10).map(request));
    Ok(pipeline.server)
}

pub fn command_line(rig: Rig) -> Result<Vec<Figure>> {
    let (small, large) = (populated(rig, 100)?, populated(rig, 100_000)?);
    let measure = |line| {
        let [small, large] = time([&mut || run(&small, line), &mut || run(&large, line)])?;
        Ok(Figure::time(format!("`fencepost {line}`"), large).against("100 locks", small))
    };
    COMMAND_LINES.into_iter().map(measure).collect()
}

fn run(server: &Server, line: &str) -> Result<()> {
    /// What `doctor` exits with when it has advice.
    const FINDINGS: i32 = 3;
    let status = Command::new(target_dir().join("release/fencepost"))
        .args(["--url", &server.url()])
        .args(line.split(' '))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .status()?;
    let is_fine = status.success() || status.code() == Some(FINDINGS);
    ensure!(is_fine, "`fencepost {line}` ended with {status}");
    Ok(())
}
