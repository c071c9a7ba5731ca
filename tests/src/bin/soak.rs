//! Long runs of the fault harness.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use fencepost_tests::faults::{
    Fault, MoveOutcome, MovePlan, Outcome, Plan, Recipe, Shape, Verdict,
};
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
    /// Instead, interrupt this many slot moves, each with several faults at once
    #[arg(long, conflicts_with_all = ["grants", "faults", "table"])]
    moves: Option<usize>,
    /// How many clusters of each server run those at once
    #[arg(long, default_value_t = 3, requires = "moves")]
    clusters: usize,
}

/// Moves on one cluster. The next has another seed, and so other settings and clocks.
const MOVES_PER_CLUSTER: usize = 20;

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
        self.add_verdict(verdict);
    }

    fn add_verdict(&mut self, verdict: &Verdict) {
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

#[derive(Default)]
struct MoveTally {
    sequences: usize,
    /// Sequences by server, kind of move, step and ending, and faults by kind.
    counts: BTreeMap<String, usize>,
    slowest_opening: Duration,
    failed_runs: usize,
    history: Tally,
}

impl MoveTally {
    fn add(&mut self, flavor: Flavor, outcome: &MoveOutcome) {
        for sequence in &outcome.sequences {
            self.sequences += 1;
            self.history.faults += sequence.fault_count();
            self.slowest_opening = self.slowest_opening.max(sequence.opened_after);
            for label in sequence.labels().chain([format!("server {flavor}")]) {
                *self.counts.entry(label).or_default() += 1;
            }
        }
        self.history.add_verdict(&outcome.verdict);
        self.failed_runs += usize::from(!outcome.has_passed());
    }
}

fn moves(options: &Options, count: usize) -> usize {
    let (start, tally) = (Instant::now(), Mutex::<MoveTally>::default());
    let next = AtomicUsize::new(0);
    let work = |flavor| {
        while let first = next.fetch_add(MOVES_PER_CLUSTER, Relaxed)
            && first < count
        {
            let plan = MovePlan {
                flavor,
                seed: options.seed.wrapping_add(first as u64),
                sequences: MOVES_PER_CLUSTER.min(count - first),
            };
            let outcome = thread::scope(|scope| scope.spawn(|| plan.run()).join());
            let mut tally = tally.lock().unwrap();
            match outcome {
                Ok(outcome) => {
                    tally.add(flavor, &outcome);
                    eprintln!("[{}] {plan:?}: {outcome}", tally.sequences);
                }
                Err(_) => {
                    tally.failed_runs += 1;
                    eprintln!("{plan:?}: FAILED with a panic");
                }
            }
        }
    };
    each_flavor(|flavor| {
        thread::scope(|scope| {
            for _ in 0..options.clusters {
                scope.spawn(|| work(flavor));
            }
        });
    });
    let tally = tally.into_inner().unwrap();
    for (label, count) in &tally.counts {
        println!("{count:6} {label}");
    }
    let history = &tally.history;
    println!(
        "{} sequences, {} faults, {} grants, {} overlaps, {} tokens out of order, {} failed runs in {} s",
        tally.sequences,
        history.faults,
        history.grants,
        history.overlaps,
        history.disorders,
        tally.failed_runs,
        start.elapsed().as_secs()
    );
    println!("every name opened within {:.1?}", tally.slowest_opening);
    tally.failed_runs
}

fn main() -> ExitCode {
    let options = Options::parse();
    eprintln!("seed {}", options.seed);
    let violations = if options.table {
        table(options.seed)
    } else if let Some(count) = options.moves {
        moves(&options, count)
    } else {
        soak(&options)
    };
    ExitCode::from(u8::from(violations > 0))
}
