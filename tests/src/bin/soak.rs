//! Long runs of the fault harness.

use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use clap::Parser;
use fencepost_tests::faults::{Fault, Outcome, Plan, Recipe, Shape};
use fencepost_tests::{Flavor, each_flavor};

/// Runs clients against a single server, a replicated pair and a cluster, on each supported
/// server, while faults strike. Fails if any history breaks a promise.
#[derive(Parser)]
struct Options {
    /// Fixes the faults and the clients' choices [default: random]
    #[arg(long, default_value_t = rand::random::<u32>().into(), hide_default_value = true)]
    seed: u64,
    /// The least number of grants, over all runs
    #[arg(long, default_value_t = 1_000_000)]
    grants: usize,
    /// The least number of faults, over all runs
    #[arg(long, default_value_t = 200)]
    faults: usize,
    /// Instead, strike with one kind of fault at a time, and print a table beside SET NX
    #[arg(long, conflicts_with_all = ["grants", "faults"])]
    table: bool,
}

/// How often each kind of fault strikes each server, for the table.
const STRIKES: usize = 3;

#[derive(Default)]
struct Tally {
    faults: usize,
    grants: usize,
    overlaps: usize,
    disorders: usize,
    violations: usize,
}

impl Tally {
    fn add(&mut self, Outcome { struck, verdict }: &Outcome) {
        self.faults += struck.len();
        self.grants += verdict.grants;
        self.overlaps += verdict.overlaps();
        self.disorders += verdict.disorders();
        self.violations += verdict.violations.len();
    }
}

/// Runs a plan on each server that it is given for, all at once.
fn run_everywhere(tally: &Mutex<Tally>, plan: impl Fn(Flavor) -> Option<Plan> + Sync) {
    each_flavor(|flavor| {
        let Some(plan) = plan(flavor) else { return };
        let outcome = plan.run();
        if plan.recipe == Recipe::Fencepost {
            let (shape, faults) = (plan.shape, outcome.struck.len());
            eprintln!("{flavor} {shape:?}: {faults} faults, {}", outcome.verdict);
        }
        tally.lock().unwrap().add(&outcome);
    });
}

fn soak(options: &Options) -> usize {
    let (start, tally) = (Instant::now(), Mutex::default());
    let runs = Shape::ALL.len() * Flavor::ALL.len();
    for (index, shape) in (0..).zip(Shape::ALL) {
        run_everywhere(&tally, |flavor| {
            let seed = options.seed.wrapping_add(index * 10 + flavor as u64);
            Some(Plan {
                min_faults: options.faults.div_ceil(runs),
                min_grants: options.grants.div_ceil(runs),
                sprinters: 8,
                ..Plan::new(flavor, shape, seed)
            })
        });
    }
    let Tally {
        faults,
        grants,
        violations,
        ..
    } = tally.into_inner().unwrap();
    let seconds = start.elapsed().as_secs();
    println!("{grants} grants, {faults} faults, {violations} violations in {seconds} s");
    violations
}

fn table(seed: u64) -> usize {
    println!(
        "| Fault | Strikes | SET NX: grants | overlaps | bad tokens | Fencepost: grants | overlaps | bad tokens |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    let mut violations = 0;
    for fault in Fault::ALL {
        let measure = |recipe| {
            let tally = Mutex::default();
            run_everywhere(&tally, |flavor| {
                let shape = Shape::ALL
                    .into_iter()
                    .find(|&shape| fault.applies(shape, flavor))?;
                let plan = Plan::new(flavor, shape, seed.wrapping_add(flavor as u64));
                // SET NX has no policies to swap.
                let runs = recipe == Recipe::Fencepost || fault != Fault::PolicySwap;
                runs.then(|| Plan {
                    recipe,
                    ..plan.only(fault, STRIKES)
                })
            });
            tally.into_inner().unwrap()
        };
        let (theirs, ours) = (measure(Recipe::SetNx), measure(Recipe::Fencepost));
        let cells = |t: &Tally| format!("{} | {} | {}", t.grants, t.overlaps, t.disorders);
        println!(
            "| {fault:?} | {} | {} | {} |",
            ours.faults,
            cells(&theirs),
            cells(&ours)
        );
        violations += ours.violations;
    }
    violations
}

fn main() -> ExitCode {
    let options = Options::parse();
    eprintln!("seed {}", options.seed);
    let violations = if options.table {
        table(options.seed)
    } else {
        soak(&options)
    };
    ExitCode::from(u8::from(violations > 0))
}
