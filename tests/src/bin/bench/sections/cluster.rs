//! Whether three primaries share the work of a client that knows nothing of slots.

use anyhow::{Context, Result, ensure};
use fencepost_client::{Client, Request};
use fencepost_tests::{Deployment, Server};

use crate::figure::{Figure, Unit};
use crate::rig::{Rig, cpu_time, load_example};

const PAIRS: usize = 15_000;

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let cluster = Deployment::cluster(false, |_| Server::builder(rig.flavor));
    let mut admins: Vec<_> = cluster.nodes.iter().map(|node| node.client()).collect();
    admins.iter_mut().try_for_each(load_example)?;
    let owner = Client::connect(&cluster.nodes[0].url())?.owner("bench");

    let before: Vec<_> = admins.iter_mut().map(cpu_time).collect::<Result<_>>()?;
    for order in 0..PAIRS {
        let guard = owner.acquire(&Request::new(format!("order:{order}")))?;
        guard.context("a free lock was refused")?.release()?;
    }
    let (mut grants, mut cpu) = (Vec::new(), Vec::new());
    for (admin, before) in admins.iter_mut().zip(before) {
        cpu.push((cpu_time(admin)? - before).as_secs_f64());
        grants.push(admin.info_int("fencepost_grants") as f64);
    }
    let total: f64 = grants.iter().sum();
    ensure!(
        total == PAIRS as f64,
        "the nodes made {total} grants, not {PAIRS}"
    );

    let evenness = |what: &str, shares: Vec<f64>| {
        let least = shares.iter().copied().fold(f64::INFINITY, f64::min);
        let most = shares.into_iter().fold(0.0, f64::max);
        let what = format!("{what} of the idlest primary over the busiest's");
        Figure::new(what, Unit::Index, least / most).target(0.9)
    };
    Ok(vec![evenness("Grants", grants), evenness("CPU", cpu)])
}
