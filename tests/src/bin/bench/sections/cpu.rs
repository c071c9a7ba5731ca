//! Server CPU for an uncontended acquire and its release.

use anyhow::Result;
use fencepost_tests::Flavor;

use crate::figure::Figure;
use crate::pipeline::{DEPTH, Pipeline, cpu_per_pair};
use crate::recipes::{self, set_nx_label};
use crate::rig::Rig;

/// Fencepost against the fenced Lua lock, and against `SET NX PX`.
fn compare(rig: Rig, what: &str, args: &str, depth: usize, rounds: usize) -> Result<[Figure; 2]> {
    let mut contenders = [
        Pipeline::fencepost(rig.fencepost(args)?)?,
        Pipeline::new(rig.plain(args), recipes::lua)?,
        Pipeline::new(rig.plain(args), recipes::set_nx)?,
    ];
    contenders.iter_mut().for_each(|each| each.depth = depth);
    let [ours, lua, set_nx] = cpu_per_pair(&mut contenders, rounds)?;
    Ok([
        Figure::time(what, ours).against("Fenced Lua", lua),
        Figure::time(what, ours).against(set_nx_label(rig.flavor), set_nx),
    ])
}

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let [lua, set_nx] = compare(rig, "Pipeline 64", "", DEPTH, 41)?;
    let [alone_lua, alone_set_nx] = compare(rig, "No pipeline", "", 1, 21)?;
    let [aof_lua, aof_set_nx] = compare(rig, "Pipeline 64, AOF on", "--appendonly yes", DEPTH, 21)?;
    Ok(vec![
        lua.target(3.0).bar("CPU, pipeline 64, against fenced Lua"),
        set_nx
            .target(1.0)
            .bar("CPU, pipeline 64, against SET NX PX"),
        alone_lua.bar("CPU, no pipeline, against fenced Lua"),
        alone_set_nx,
        aof_lua.bar("CPU, AOF on, against fenced Lua"),
        aof_set_nx,
    ])
}

pub fn other_servers(rig: Rig) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for flavor in Flavor::ALL
        .into_iter()
        .filter(|&flavor| flavor != rig.flavor)
    {
        for (how, depth) in [("pipeline 64", DEPTH), ("no pipeline", 1)] {
            figures.extend(compare(
                Rig { flavor },
                &format!("{flavor}, {how}"),
                "",
                depth,
                15,
            )?);
        }
    }
    Ok(figures)
}
