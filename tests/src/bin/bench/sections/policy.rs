//! What the stock policy adds to an acquire, and how long loading it holds up other clients.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fencepost_tests::Reply;

use crate::figure::{Figure, grouped};
use crate::pipeline::{Pipeline, Shape};
use crate::rig::{Rig, median, rules_command, take_turns};

const LOADS: usize = 5;

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let with_rules = |count| {
        let server = rig.without_policy("");
        server.ok(rules_command(count)?);
        Pipeline::fencepost(server)
    };
    let mut contenders = [
        Pipeline::fencepost(rig.without_policy(""))?,
        with_rules(10)?,
        with_rules(1000)?,
        Pipeline::fencepost(rig.fencepost("")?)?,
    ];
    let [none, few, many, example] = take_turns(&mut contenders, 41, |each| each.cpu_per_pair())?;
    // Differences within a round, since the machine drifts by more than a policy costs.
    let added = |with: Vec<f64>| median(with.iter().zip(&none).map(|(with, none)| with - none));
    let mut figures = vec![
        Figure::time("CPU per pair with no policy", median(none.iter().copied())),
        Figure::time("Added by the example policy", added(example)),
        Figure::time("Added by the stock policy, 10 rules", added(few)).target(100e-9),
        Figure::time("Added by the stock policy, 1,000 rules", added(many)).target(200e-9),
    ];
    let mut idle = Vec::new();
    for count in [10, 1000] {
        let loads: Vec<_> = (0..LOADS)
            .map(|_| load(rig, count))
            .collect::<Result<_>>()?;
        let rules = grouped(count as usize);
        let of = |read: fn(&Loaded) -> Duration| {
            median(loads.iter().map(|each| read(each).as_secs_f64()))
        };
        figures.extend([
            Figure::time(
                format!("Time to load it, {rules} rules"),
                of(|each| each.took),
            ),
            Figure::time(
                format!("Slowest reply during the load, {rules} rules"),
                of(|each| each.slowest),
            )
            .target(1e-3),
        ]);
        idle.push(of(|each| each.slowest_after));
    }
    figures.push(Figure::time(
        "Slowest reply in as long a time with no load",
        median(idle),
    ));
    Ok(figures)
}

struct Loaded {
    took: Duration,
    slowest: Duration,
    slowest_after: Duration,
}

/// Loads the policy while another client locks and unlocks. The server is new, so nothing is cached.
fn load(rig: Rig, count: u64) -> Result<Loaded> {
    let mut traffic = Pipeline::fencepost(rig.without_policy(""))?;
    let (mut loader, command) = (traffic.server.client(), rules_command(count)?);
    traffic.shape(Shape::LONE)?;
    traffic.pairs()?;

    let start = Instant::now();
    loader.send(command);
    let slowest = traffic.slowest_pair_until(|| loader.has_reply())?;
    let took = start.elapsed();
    let reply = loader.read();
    ensure!(!matches!(reply, Reply::Error(_)), "the load got {reply:?}");
    let slowest_after = traffic.slowest_pair_until(|| start.elapsed() > 2 * took)?;
    Ok(Loaded {
        took,
        slowest,
        slowest_after,
    })
}

impl Pipeline {
    fn slowest_pair_until(&mut self, done: impl Fn() -> bool) -> Result<Duration> {
        let mut slowest = Duration::ZERO;
        loop {
            let start = Instant::now();
            self.pairs()?;
            slowest = slowest.max(start.elapsed());
            if done() {
                return Ok(slowest);
            }
        }
    }
}
