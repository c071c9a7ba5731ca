//! Measures Fencepost beside its peers, and prints each figure beside its target.

mod callgrind;
mod chart;
mod figure;
mod page;
mod pipeline;
mod recipes;
mod rig;
mod sections;
mod stall;
mod swarm;
mod threads;
mod wire;

use std::time::Instant;
use std::{fs, panic};

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use fencepost_tests::{Flavor, repo_root, target_dir};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use rig::Rig;
use sections::SECTIONS;

/// Measures Fencepost beside its peers. Run it on a quiet machine.
#[derive(Parser)]
struct Args {
    /// The sections to run. By default, all of them
    #[arg(value_parser = PossibleValuesParser::new(
        SECTIONS.map(|section| PossibleValue::new(section.name).help(section.title))
    ))]
    sections: Vec<String>,

    #[arg(long, default_value = Flavor::Redis88.name(), value_parser = Flavor::ALL.map(Flavor::name))]
    server: String,

    /// Rewrite these sections' tables in docs/performance.md, and after a full run its chart
    #[arg(long, conflicts_with = "server")]
    write: bool,

    /// Count this work's instructions under callgrind instead, and keep the profile
    #[arg(long, value_name = "WORK", num_args = 1.., conflicts_with_all = ["sections", "write"])]
    instructions: Vec<callgrind::Work>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let flavor = Flavor::ALL
        .into_iter()
        .find(|flavor| flavor.name() == args.server);
    let rig = Rig {
        flavor: flavor.expect("clap has checked the name"),
    };
    if !args.instructions.is_empty() {
        return callgrind::report(rig, &args.instructions);
    }
    // Ten thousand waiters need as many sockets.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let hardware = page::hardware(rig.flavor)?;
    println!("{hardware}\n");
    if args.write {
        page::rewrite("hardware", &hardware)?;
    }
    let everything = args.sections.is_empty();
    let (mut all_figures, mut failed) = (Vec::new(), Vec::new());
    for section in SECTIONS {
        if !everything && !args.sections.iter().any(|name| name == section.name) {
            continue;
        }
        let start = Instant::now();
        // The support library panics on failure. One section must not lose the others' figures.
        let result = panic::catch_unwind(|| (section.run)(rig));
        let seconds = start.elapsed().as_secs_f64();
        println!("## {} ({}, {seconds:.0} s)\n", section.title, section.name);
        let text = match result.unwrap_or_else(|_| Err(anyhow!("see the panic above"))) {
            Ok(figures) => {
                let table = figure::table(&figures);
                all_figures.extend(figures);
                table
            }
            Err(error) => {
                eprintln!("error: {error:#}");
                failed.push(section.name);
                "The last run could not measure this.\n".into()
            }
        };
        println!("{text}");
        if args.write {
            page::rewrite(section.name, &text)?;
        }
    }

    let chart = if args.write && everything {
        repo_root().join("docs/performance.svg")
    } else {
        target_dir().join("performance.svg")
    };
    fs::write(&chart, chart::draw(&all_figures))?;
    println!("Chart: {}", chart.display());
    ensure!(failed.is_empty(), "failed sections: {}", failed.join(", "));
    Ok(())
}
