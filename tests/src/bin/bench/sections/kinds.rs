//! Server CPU for sets, shared locks and semaphores, against scripts that do the same.

use anyhow::Result;

use crate::figure::{Figure, grouped};
use crate::pipeline::{Pipeline, Shape, cpu_per_pair};
use crate::recipes;
use crate::rig::Rig;

const LIMIT: u64 = 20_000;

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for size in [2, 100] {
        let contenders = [
            Pipeline::new(rig.fencepost("")?, |_| recipes::fencepost_set(size))?,
            Pipeline::new(rig.plain(""), |server| recipes::lua_set(server, size))?,
        ];
        figures.push(compare(format!("Set of {size} names"), contenders)?.target(3.3));
    }
    // Few holders are spread over many names, so that the requests in flight add only one to each.
    for (holders, names) in [(10, Shape::DEEP.in_flight()), (10_000, 1)] {
        let shared = [
            Pipeline::new(rig.fencepost("")?, |_| recipes::fencepost("SHARED"))?,
            Pipeline::new(rig.plain(""), recipes::lua_shared)?,
        ];
        let semaphore = [
            Pipeline::new(rig.fencepost("")?, |_| {
                recipes::fencepost(&format!("LIMIT {LIMIT}"))
            })?,
            Pipeline::new(rig.plain(""), |server| {
                recipes::lua_semaphore(server, LIMIT)
            })?,
        ];
        for (kind, mut contenders) in [("Shared", shared), ("Semaphore", semaphore)] {
            for each in &mut contenders {
                each.names = names as u64;
                each.fill(holders * names)?;
            }
            figures.push(
                compare(format!("{kind}, {} holders", grouped(holders)), contenders)?.target(2.0),
            );
        }
    }
    Ok(figures)
}

fn compare(what: String, mut contenders: [Pipeline; 2]) -> Result<Figure> {
    let [ours, lua] = cpu_per_pair(&mut contenders, 15)?;
    let bar = format!("{what}: CPU, against Lua");
    Ok(Figure::time(what, ours).against("Lua", lua).bar(bar))
}
