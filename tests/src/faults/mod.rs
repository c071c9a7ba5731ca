//! The fault harness: clients take locks on real servers while faults strike, and a checker
//! judges what the clients were told.
//!
//! The seed fixes the faults and each client's choices. How they interleave is up to the machine.

mod checker;
mod history;
mod moves;
mod nemesis;
mod outage;
mod recipe;
mod router;
mod slot_move;
mod workload;

use std::thread;
use std::time::{Duration, Instant};

use rand::prelude::*;

pub use checker::{Verdict, Violation};
pub use moves::{MoveOutcome, MovePlan, Sequence};
pub use nemesis::Fault;
pub use recipe::Recipe;

use crate::Flavor;
use nemesis::Nemesis;
use workload::{Progress, Role, Worker};

const DWELLERS: usize = 12;
/// How long the last waiters get, once the faults have ended.
const DRAIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Single,
    /// A primary and a replica.
    Pair,
    /// Three primaries, each with a replica.
    Cluster,
}

impl Shape {
    pub const ALL: [Self; 3] = [Self::Single, Self::Pair, Self::Cluster];
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub flavor: Flavor,
    pub shape: Shape,
    pub recipe: Recipe,
    /// More server arguments, such as `--fencepost.recovery no`.
    pub settings: &'static str,
    pub seed: u64,
    /// Struck in rounds, each in a shuffled order.
    pub faults: Vec<Fault>,
    /// The run lasts until it has had this many faults, and this many grants.
    pub min_faults: usize,
    pub min_grants: usize,
    /// Clients that take and free names as fast as they can.
    pub sprinters: usize,
}

pub struct Outcome {
    pub struck: Vec<Fault>,
    pub verdict: Verdict,
}

impl Plan {
    /// One round of every fault that applies, against the module on its default settings.
    pub fn new(flavor: Flavor, shape: Shape, seed: u64) -> Self {
        let mut faults = Fault::ALL.to_vec();
        faults.retain(|fault| fault.applies(shape, flavor));
        Self {
            flavor,
            shape,
            recipe: Recipe::Fencepost,
            settings: "",
            seed,
            min_faults: faults.len(),
            faults,
            min_grants: 0,
            sprinters: 1,
        }
    }

    /// Strikes with nothing but `fault`, `times` times.
    pub fn only(self, fault: Fault, times: usize) -> Self {
        Self {
            faults: vec![fault],
            min_faults: times,
            ..self
        }
    }

    pub fn run(&self) -> Outcome {
        let roles = [(Role::Dweller, DWELLERS), (Role::Sprinter, self.sprinters)];
        let (struck, verdict) = self.under_load(&roles, |nemesis, progress, rng| {
            let (mut struck, mut round) = (Vec::new(), Vec::new());
            while struck.len() < self.min_faults || progress.grants() < self.min_grants {
                if round.is_empty() {
                    round.clone_from(&self.faults);
                    round.shuffle(rng);
                }
                let fault = round.pop().expect("a plan has faults");
                progress.await_traffic();
                nemesis.strike(fault);
                struck.push(fault);
            }
            progress.await_traffic();
            struck
        });
        Outcome { struck, verdict }
    }

    /// Runs so many clients of each role for as long as `disturb` does, and judges their history.
    fn under_load<T>(
        &self,
        roles: &[(Role, usize)],
        disturb: impl FnOnce(&mut Nemesis, &Progress, &mut StdRng) -> T,
    ) -> (T, Verdict) {
        let mut rng = StdRng::seed_from_u64(self.seed);
        let progress = Progress::new();
        let roles = roles.iter().flat_map(|&(role, count)| vec![role; count]);
        thread::scope(|scope| {
            // Dropped in reverse, on a panic too: the clients are told to give up, and then the
            // servers die, which ends any wait.
            let mut nemesis = Nemesis::deploy(self, StdRng::from_rng(&mut rng));
            let abandon = progress.abandon_on_drop();
            let workers: Vec<_> = (0..)
                .zip(roles)
                .map(|(id, role)| {
                    let (router, rng) = (nemesis.router(id % 2 == 0), StdRng::from_rng(&mut rng));
                    let worker = Worker::new(id, role, self.recipe, router, rng, &progress);
                    scope.spawn(move || worker.run())
                })
                .collect();

            let result = disturb(&mut nemesis, &progress, &mut rng);

            progress.finish();
            // SET NX makes waiters no promise: a clock step leaves its keys stuck for an hour.
            let drain = match self.recipe {
                Recipe::Fencepost => DRAIN,
                Recipe::SetNx => Duration::ZERO,
            };
            let end = Instant::now() + drain;
            while !workers.iter().all(|worker| worker.is_finished()) && Instant::now() < end {
                thread::sleep(Duration::from_millis(10));
            }
            drop((abandon, nemesis));
            let jobs = workers
                .into_iter()
                .flat_map(|w| w.join().expect("a client"));
            (result, checker::check(&jobs.collect::<Vec<_>>()))
        })
    }
}
