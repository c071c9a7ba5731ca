//! What safety costs: grants that a replica has confirmed, and the defaults on a lone server.

use std::time::Duration;

use anyhow::Result;

use crate::figure::{Figure, Unit};
use crate::pipeline::{Pipeline, cpu_per_pair};
use crate::recipes;
use crate::rig::{Rig, median, take_turns};
use crate::swarm::{Load, Swarm};

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let [many, many_cpu] = confirmed(rig, 64)?;
    let [one, _] = confirmed(rig, 1)?;
    let unsafe_args = "--fencepost.recovery no --fencepost.sync-replicas 0";
    let mut contenders = [
        Pipeline::fencepost(rig.fencepost("")?)?,
        Pipeline::fencepost(rig.fencepost(unsafe_args)?)?,
    ];
    let [safe, bare] = cpu_per_pair(&mut contenders, 41)?;
    Ok(vec![
        many.target(1.5).bar("Confirmed grants, against Lua + WAIT"),
        many_cpu,
        one,
        Figure::time("No replica: CPU per pair, pipeline 64", safe)
            .against("`recovery no`, `sync-replicas 0`", bare)
            .target(0.95),
    ])
}

fn confirmed(rig: Rig, clients: usize) -> Result<[Figure; 2]> {
    let (ours, plain) = (rig.fencepost("")?, rig.plain(""));
    let _replicas = [ours.replica(), plain.replica()];
    // Until the replica counts, grants would be fast because nobody confirms them.
    ours.await_info("fencepost_sync_replicas", 1);
    let load = Load {
        clients,
        contended: false,
        hold: Duration::ZERO,
        round: Duration::from_millis(if clients == 1 { 40 } else { 100 }),
    };
    let mut contenders = [
        Swarm::new(ours, load, |_| recipes::fencepost(""))?,
        Swarm::new(plain, load, recipes::lua_confirmed)?,
    ];
    let outcomes = take_turns(&mut contenders, 11, Swarm::round)?;
    contenders[0]
        .server
        .await_info("fencepost_sync_replicas", 1);
    let who = if clients == 1 {
        "1 client".into()
    } else {
        format!("{clients} clients")
    };
    let [ours, lua] = outcomes
        .each_ref()
        .map(|all| median(all.iter().map(|each| each.grants_per_second)));
    let [our_cpu, lua_cpu] = outcomes
        .each_ref()
        .map(|all| median(all.iter().map(|each| each.cpu_per_grant)));
    Ok([
        Figure::new(format!("{who}: grants"), Unit::PerSecond, ours).against("Lua + WAIT", lua),
        Figure::time(format!("{who}: the primary's CPU per pair"), our_cpu)
            .against("Lua + WAIT", lua_cpu),
    ])
}
