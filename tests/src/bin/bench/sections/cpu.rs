//! Server CPU for an uncontended acquire and its release.

use anyhow::Result;
use fencepost_tests::Flavor;

use crate::figure::Figure;
use crate::pipeline::{Pipeline, Shape, cpu_per_pair};
use crate::recipes::{self, Recipe, set_nx_label};
use crate::rig::Rig;
use crate::wire::{Command, Expect};

/// Fencepost against the fenced Lua lock, and against `SET NX PX`.
fn compare(rig: Rig, what: &str, args: &str, shape: Shape, rounds: usize) -> Result<[Figure; 2]> {
    let mut contenders = [
        Pipeline::fencepost(rig.fencepost(args)?)?,
        Pipeline::new(rig.plain(args), recipes::lua)?,
        Pipeline::new(rig.plain(args), recipes::set_nx)?,
    ];
    for each in &mut contenders {
        each.shape(shape)?;
    }
    let [ours, lua, set_nx] = cpu_per_pair(&mut contenders, rounds)?;
    Ok([
        Figure::time(what, ours).against("Fenced Lua", lua),
        Figure::time(what, ours).against(set_nx_label(rig.flavor), set_nx),
    ])
}

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let [lua, set_nx] = compare(rig, "Pipeline 64", "", Shape::DEEP, 41)?;
    let [alone_lua, alone_set_nx] = compare(rig, "No pipeline", "", Shape::WIDE, 21)?;
    let [aof_lua, aof_set_nx] = compare(
        rig,
        "Pipeline 64, AOF on",
        "--appendonly yes",
        Shape::DEEP,
        21,
    )?;
    let mut contenders = [
        Pipeline::new(rig.fencepost("")?, |_| recipes::fencepost("MIRROR"))?,
        Pipeline::new(rig.plain(""), recipes::lua)?,
    ];
    let [mirrored, mirrored_lua] = cpu_per_pair(&mut contenders, 21)?;
    let probe = || vec![Command::new("LOCK.PROBE $name", Expect::Set)];
    let nothing = Recipe {
        acquire: probe(),
        release: probe(),
        ..recipes::fencepost("")
    };
    let mut contenders = [
        Pipeline::new(rig.fencepost("")?, |_| nothing)?,
        Pipeline::new(rig.plain(""), recipes::lua)?,
    ];
    let [floor, floor_lua] = cpu_per_pair(&mut contenders, 21)?;
    Ok(vec![
        lua.target(3.5).bar("CPU, pipeline 64, against fenced Lua"),
        set_nx
            .target(1.15)
            .bar("CPU, pipeline 64, against SET NX PX"),
        alone_lua.bar("CPU, no pipeline, against fenced Lua"),
        alone_set_nx,
        aof_lua.target(2.2).bar("CPU, AOF on, against fenced Lua"),
        aof_set_nx,
        Figure::time("Pipeline 64, with `MIRROR`", mirrored).against("Fenced Lua", mirrored_lua),
        Figure::time("The floor: two module commands that do nothing", floor)
            .against("Fenced Lua", floor_lua),
    ])
}

pub fn other_servers(rig: Rig) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for flavor in Flavor::ALL
        .into_iter()
        .filter(|&flavor| flavor != rig.flavor)
    {
        for (how, shape) in [("pipeline 64", Shape::DEEP), ("no pipeline", Shape::WIDE)] {
            figures.extend(compare(
                Rig { flavor },
                &format!("{flavor}, {how}"),
                "",
                shape,
                15,
            )?);
        }
    }
    Ok(figures)
}
