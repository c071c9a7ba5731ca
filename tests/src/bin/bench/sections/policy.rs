//! What the stock policy adds to an acquire, and how long loading it holds up other clients.

use std::time::Instant;

use anyhow::{Result, ensure};
use fencepost_tests::Reply;

use crate::figure::{Figure, grouped};
use crate::pipeline::{Pipeline, Shape};
use crate::rig::{Rig, median, rules_command, take_turns};
use crate::stall::Stall;

const LOADS: usize = 5;
const STALL: f64 = 1e-3;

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
    for count in [10, 1000] {
        let loads: Vec<_> = (0..LOADS)
            .map(|_| load(rig, count))
            .collect::<Result<_>>()?;
        let of = |read: fn(&Load) -> f64| median(loads.iter().map(read));
        let figure = |what: &str, read| {
            Figure::time(
                format!("{} rules: {what}", grouped(count as usize)),
                of(read),
            )
        };
        figures.extend([
            figure("time to load", |each| each.seconds),
            figure("main thread's longest work during a load", |each| {
                each.stall.work
            })
            .target(STALL),
            figure("slowest acquire and release during a load", |each| {
                each.stall.reply
            })
            .target(STALL),
        ]);
    }
    Ok(figures)
}

struct Load {
    seconds: f64,
    stall: Stall,
}

/// Loads the policy while another client locks and unlocks. The server is new, so nothing is cached.
fn load(rig: Rig, count: u64) -> Result<Load> {
    let mut traffic = Pipeline::fencepost(rig.without_policy(""))?;
    let (mut loader, mut command) = (traffic.server.client(), Some(rules_command(count)?));
    traffic.shape(Shape::LONE)?;
    traffic.pairs()?;

    let start = Instant::now();
    let stall = Stall::during(traffic.server.pid(), || {
        if let Some(command) = command.take() {
            loader.send(command);
        }
        let is_loading = !loader.has_reply();
        traffic.pairs()?;
        Ok(is_loading)
    })?;
    let seconds = start.elapsed().as_secs_f64();
    let reply = loader.read();
    ensure!(!matches!(reply, Reply::Error(_)), "the load got {reply:?}");
    Ok(Load { seconds, stall })
}
