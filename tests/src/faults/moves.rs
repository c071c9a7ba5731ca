//! Sequences in which a slot moves, two to four faults strike at once at one of its steps, and the
//! move is then finished, undone or fixed. After each, every name must open again in time.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::sleep;
use std::time::Duration;

use rand::prelude::*;

use super::history::{Moment, Name};
use super::outage::{Blow, Outage, Side};
use super::recipe::{TAGS, key_of};
use super::slot_move::{Ending, POLL_PAUSE, SlotMove, Step, patiently};
use super::workload::{Progress, Role, TENANCY_MS};
use super::{Plan, Shape, Verdict};
use crate::{Client, Deployment, Flavor, Migration, Node, Reply};

const CLIENTS: [(Role, usize); 3] = [(Role::Dweller, 6), (Role::Tenant, 9), (Role::Stroller, 2)];
/// A lease, what the module allows for skewed clocks, and time for a busy machine.
const OPENING_TIME: Duration = Duration::from_millis(TENANCY_MS + 5_000 + 5_000);

#[derive(Clone, Copy, Debug)]
pub struct MovePlan {
    pub flavor: Flavor,
    pub seed: u64,
    /// All on one cluster, so that each meets what the last left behind.
    pub sequences: usize,
}

#[derive(Debug)]
pub struct Sequence {
    /// On the clock of the history.
    pub began: Moment,
    tag: &'static str,
    /// The source and the target, by index.
    nodes: [usize; 2],
    how: Migration,
    step: Step,
    blows: Vec<(Side, Blow)>,
    /// Whether the operator went on with the move before the faults were mended.
    presses_on: bool,
    ending: Ending,
    /// Whether the target was waiting for the slot's locks when the first fault struck.
    met_hand_over: bool,
    /// From when the cluster agreed again, until every name had opened.
    pub opened_after: Duration,
}

pub struct MoveOutcome {
    pub sequences: Vec<Sequence>,
    pub verdict: Verdict,
    /// What each node said of itself, if the last sequence could not be completed.
    pub breakdown: Option<String>,
}

impl MovePlan {
    pub fn run(&self) -> MoveOutcome {
        let plan = Plan::new(self.flavor, Shape::Cluster, self.seed);
        let mut sequences = Vec::new();
        let (breakdown, verdict) = plan.under_load(&CLIENTS, |nemesis, progress, rng| {
            let site = &mut nemesis.site;
            // The history is worth judging even after a panic.
            let result = catch_unwind(AssertUnwindSafe(|| {
                let migration = ["yes", "no"].choose(rng).expect("some settings");
                for node in &mut site.nodes {
                    let setting = format!("cluster-allow-replica-migration {migration}");
                    node.ok(format!("CONFIG SET {setting}"));
                    node.setup = node.setup.clone().args(&format!("--{setting}"));
                }
                for _ in 0..self.sequences {
                    sequences.push(Sequence::choose(site, progress, rng));
                    let sequence = sequences.last_mut().expect("a sequence");
                    sequence.run(site, progress, rng);
                }
                // The operator's retries would hide this.
                let is_blamed =
                    |node: &Node| node.log().contains("A module replicated a cross-slot");
                assert!(
                    !site.nodes.iter().any(is_blamed),
                    "the module made a move fail"
                );
            }));
            result.err().map(|_| describe(site))
        });
        MoveOutcome {
            sequences,
            verdict,
            breakdown,
        }
    }
}

impl Sequence {
    fn choose(site: &Deployment, progress: &Progress, rng: &mut StdRng) -> Self {
        let tag = *TAGS.choose(rng).expect("some tags");
        let source = site.primary_of(tag);
        let others = site.primaries().into_iter().filter(|&it| it != source);
        let hows = Migration::all_on(site.nodes[source].flavor());
        let how = *hows.choose(rng).expect("some migrations");
        Self {
            began: progress.now(),
            tag,
            nodes: [source, others.choose(rng).expect("three shards")],
            how,
            step: *Step::all_of(how).choose(rng).expect("some steps"),
            blows: Vec::new(),
            presses_on: rng.random(),
            ending: [Ending::Finish, Ending::Undo, Ending::Fix][rng.random_range(0..3)],
            met_hand_over: false,
            opened_after: Duration::ZERO,
        }
    }

    fn run(&mut self, site: &mut Deployment, progress: &Progress, rng: &mut StdRng) {
        let [source, target] = self.nodes;
        let slot_move = SlotMove {
            tag: self.tag,
            slot: site.nodes[source].slot(self.tag),
            how: self.how,
            assigned_first: [Side::Target, Side::Target, Side::Source][rng.random_range(0..3)],
        };
        slot_move.fill(&site.nodes[source], rng);
        // These snapshots will be stale by the time that they are loaded, and the others more so.
        for node in site.nodes.iter().filter(|_| rng.random_bool(0.3)) {
            node.call("SAVE");
        }
        let mut outage = Outage::new(site, source, target);
        if self.step == Step::HandOver {
            slot_move.slow_hand_over(&outage, rng);
        }
        slot_move.advance(&outage, Step::Before, self.step);
        sleep(Duration::from_millis(match self.step {
            Step::Ended => 0,
            Step::Started => rng.random_range(0..10),
            Step::HandOver => rng.random_range(0..80),
            _ => rng.random_range(0..200),
        }));
        self.met_hand_over = (outage.primary(Side::Target)).info_int("fencepost_slots_awaited") > 0;
        let barred = self.fatal_blow(outage.primary(Side::Source).flavor());
        for _ in 0..rng.random_range(2..=4) {
            let (side, blow) = outage.choose(barred, rng);
            self.blows.push((side, blow));
            outage.strike(side, blow, rng);
        }
        if self.presses_on {
            slot_move.advance(&outage, self.step, Step::Ended);
        }
        // From well within a lease to beyond the time after which the cluster gives a node up.
        sleep(Duration::from_millis(match rng.random_bool(0.15) {
            true => rng.random_range(2_000..4_000),
            false => rng.random_range(0..1_200),
        }));
        outage.mend(rng);
        slot_move.end(&outage, self.ending);
        self.opened_after = await_opening(site, progress);
        site.settle();
        patiently("no replica holds a name back", || {
            (site.nodes.iter()).all(|node| node.info_int("fencepost_recovery_remaining_ms") == 0)
        });
    }

    /// In the middle of an atomic move, a switchover can make the server fail an assertion of its
    /// own, by writing while it is paused.
    fn fatal_blow(&self, flavor: Flavor) -> Option<(Side, Blow)> {
        let side = match flavor {
            Flavor::Valkey91 => Side::Target,
            _ => Side::Source,
        };
        let is_under_way = self.how == Migration::Atomic && self.step != Step::Before;
        is_under_way.then_some((side, Blow::Switchover))
    }

    pub fn fault_count(&self) -> usize {
        self.blows.len()
    }

    /// What it counts towards, in the totals of a long run.
    pub fn labels(&self) -> impl Iterator<Item = String> {
        let blows = self.blows.iter().map(|(_, blow)| format!("fault {blow:?}"));
        let met = (self.met_hand_over).then(|| "struck while the target awaited the slot".into());
        blows.chain(met).chain([
            format!("step {:?} {:?}", self.how, self.step),
            format!("ending {:?}", self.ending),
        ])
    }
}

/// Waits until each of the clients' names has been granted anew, and no primary refuses any other.
fn await_opening(site: &Deployment, progress: &Progress) -> Duration {
    let start = progress.now();
    let is_open = |index: &usize| {
        let node = &site.nodes[*index];
        node.has_its_locks() && node.info_int("fencepost_recovery_remaining_ms") == 0
    };
    loop {
        let (mut closed, waited) = (progress.names_closed_since(start), progress.now() - start);
        if OPENING_TIME <= waited {
            // On a busy machine the clients may not have got round to a name.
            closed.retain(|&name| has_old_holder(site, name, || progress.now() - start));
        }
        if closed.is_empty() && site.primaries().iter().all(is_open) {
            return waited;
        }
        assert!(
            waited < OPENING_TIME,
            "names stay closed, among them {closed:?}"
        );
        sleep(POLL_PAUSE);
    }
}

fn has_old_holder(site: &Deployment, name: Name, age: impl Fn() -> Duration) -> bool {
    let info = site.route(0, &format!("LOCK.INFO {}", key_of(name)));
    let is_old = |holder: &Reply| holder.field("held_ms").int() > age().as_millis() as i64;
    info.field("holders").items().iter().any(is_old)
}

fn describe(site: &Deployment) -> String {
    let mut text = String::new();
    for (index, node) in site.nodes.iter().enumerate() {
        text += &format!("--- node {index}, on port {}\n", node.port());
        for command in ["CLUSTER NODES", "INFO fencepost", "LOCK.DOCTOR"] {
            let reply = Client::try_connect(node.port()).and_then(|mut client| {
                client.set_timeout(Duration::from_secs(1));
                client.try_call(command)
            });
            text += &format!("{reply:?}\n")
                .replace("\\r\\n", " ")
                .replace("\\n", "\n");
        }
        let log = node.log();
        let lines: Vec<_> = log.lines().collect();
        text += &(lines[lines.len().saturating_sub(60)..].join("\n") + "\n");
    }
    text
}

impl MoveOutcome {
    pub fn has_passed(&self) -> bool {
        self.breakdown.is_none() && self.verdict.violations.is_empty()
    }
}

impl fmt::Display for MoveOutcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.has_passed() {
            return write!(f, "{}", self.verdict);
        }
        writeln!(f, "FAILED, {}", self.verdict)?;
        for sequence in &self.sequences {
            writeln!(f, "  {sequence:?}")?;
        }
        write!(f, "{}", self.breakdown.as_deref().unwrap_or_default())
    }
}
