//! An operator who moves a slot step by step, and clears up when that has gone wrong.
//!
//! A server may refuse any command after a fault, so replies are ignored and outcomes are looked at.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::prelude::*;

use super::outage::{Member, Outage, Side, leads_a_shard};
use super::recipe::TAGS;
use crate::{Deployment, Flavor, Link, Migration, Node, PATIENCE, Reply};

/// Long enough to spare a machine that runs many clusters.
pub const POLL_PAUSE: Duration = Duration::from_millis(100);
/// How long gossip gets, before the operator steps in.
const GOSSIP_TIME: Duration = Duration::from_secs(3);
/// Data keys in the slot. Half of them have the names of locks.
const KEYS: usize = 8;

/// How far a move has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Before,
    Importing,
    Migrating,
    SomeKeys,
    /// `SETSLOT NODE` has reached one side.
    HalfAssigned,
    /// An atomic move has been asked for.
    Started,
    /// The modules are passing the slot's locks.
    HandOver,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finish,
    Undo,
    /// `redis-cli --cluster fix`.
    Fix,
}

impl Step {
    pub fn all_of(how: Migration) -> &'static [Self] {
        use Step::*;
        match how {
            Migration::Legacy => &[
                Before,
                Importing,
                Migrating,
                HandOver,
                SomeKeys,
                HalfAssigned,
                Ended,
            ],
            Migration::Atomic => &[Before, Started, HandOver, Ended],
        }
    }
}

pub struct SlotMove {
    pub tag: &'static str,
    pub slot: i64,
    pub how: Migration,
    /// Which side `SETSLOT NODE` reaches first.
    pub assigned_first: Side,
}

impl SlotMove {
    /// Gives the slot some keys, so that lock commands reach both sides while it is half moved.
    pub fn fill(&self, source: &Node, rng: &mut StdRng) {
        let first = TAGS.iter().position(|tag| *tag == self.tag).expect("a tag");
        for key in 0..KEYS {
            let name = first + TAGS.len() * rng.random_range(0..KEYS) + key % 2;
            source.call(format!("SET {}{name} data", self.tag));
        }
    }

    /// Takes the steps after `from`, up to `to`. It needs both primaries.
    pub fn advance(&self, outage: &Outage<'_>, from: Step, to: Step) {
        let sides = [Side::Source, Side::Target];
        if sides.iter().all(|&it| outage.is_up(it, Member::Primary)) {
            let steps = Step::all_of(self.how);
            let index = |step| steps.iter().position(|it| *it == step).expect("a step");
            for &step in &steps[index(from) + 1..index(to) + 1] {
                self.take(step, sides.map(|side| outage.primary(side)));
            }
        }
    }

    fn take(&self, step: Step, [source, target]: [&Node; 2]) {
        let set = |node: &Node, state: &str, other: &Node| {
            let (slot, id) = (self.slot, other.id());
            node.call(format!("CLUSTER SETSLOT {slot} {state} {id}"));
        };
        let (first, second) = match self.assigned_first {
            Side::Source => (source, target),
            Side::Target => (target, source),
        };
        match (step, self.how) {
            (Step::Before, _) => {}
            (Step::Importing, _) => set(target, "IMPORTING", source),
            (Step::Migrating, _) => set(source, "MIGRATING", target),
            (Step::SomeKeys, _) => self.migrate(source, target, 2),
            (Step::HalfAssigned, _) => {
                self.migrate(source, target, KEYS);
                set(first, "NODE", target);
            }
            (Step::Ended, Migration::Legacy) => set(second, "NODE", target),
            (Step::Started, _) => {
                // Valkey 9.1 fails an assertion if it has keys left from an undone move of the slot.
                if target.call(format!("CLUSTER COUNTKEYSINSLOT {}", self.slot)) != 0 {
                    target.call("FLUSHALL");
                }
                let (node, command) = source.atomic_move(self.slot, target);
                node.call(command);
            }
            (Step::HandOver, _) => briefly_await(|| {
                target.info_int("fencepost_slots_awaited") > 0 || self.is_owned_by(target)
            }),
            (Step::Ended, Migration::Atomic) => briefly_await(|| self.is_owned_by(target)),
        }
    }

    /// A hand-over takes a millisecond. With several pages of locks, and replicas that are slow to
    /// store its titles, a fault can meet each of its stages.
    pub fn slow_hand_over(&self, outage: &Outage<'_>, rng: &mut StdRng) {
        let names: Vec<_> = (0..600)
            .map(|it| format!("{}page:{it}", self.tag))
            .collect();
        let set = format!("{} {} ballast", names.len(), names.join(" "));
        (outage.primary(Side::Source)).call(format!("LOCK.MACQUIRE {set} TTL 1000"));
        for side in [Side::Source, Side::Target] {
            let delay = Duration::from_millis(rng.random_range(10..40));
            outage.primary(side).feed.set(Link::Delayed(delay));
        }
    }

    fn migrate(&self, source: &Node, target: &Node, count: usize) {
        let keys = source.ok(format!("CLUSTER GETKEYSINSLOT {} {count}", self.slot));
        let keys: Vec<_> = keys.items().iter().map(Reply::text).collect();
        let port = target.port().to_string();
        let mut command = vec!["MIGRATE", "127.0.0.1", &port, "", "0", "1000"];
        command.extend(["REPLACE", "KEYS"]);
        command.extend(keys.iter().map(String::as_str));
        source.call(command);
    }

    fn is_owned_by(&self, node: &Node) -> bool {
        node.owned_slots().contains(&self.slot)
    }

    /// Leaves all nodes agreed on the slot's owner. Every node must be up.
    pub fn end(&self, outage: &Outage<'_>, ending: Ending) {
        let [source, target] = [Side::Source, Side::Target].map(|side| outage.primary(side));
        patiently("the primaries serve", || {
            [source, target].iter().all(|node| {
                let info = node.ok("CLUSTER INFO").text();
                info.contains("cluster_state:ok")
            })
        });
        match ending {
            Ending::Finish if !self.is_owned_by(target) => {
                self.advance(outage, Step::Before, Step::Ended)
            }
            Ending::Fix => _ = source.manage("fix", "--cluster-replace"),
            _ => {}
        }
        self.close(outage.site, source);
        let (from, to) = match ending {
            Ending::Finish => (source, target),
            Ending::Undo => (target, source),
            Ending::Fix => return,
        };
        patiently("the slot reaches its owner", || {
            self.is_owned_by(to) || {
                (Step::all_of(self.how).iter()).for_each(|&step| self.take(step, [from, to]));
                self.close(outage.site, source);
                self.is_owned_by(to)
            }
        });
    }

    /// Calls off what is left of any move. A restart from a stale snapshot may have opened others.
    fn close(&self, site: &Deployment, fallback: &Node) {
        let slots = TAGS.map(|tag| fallback.slot(tag));
        let mut next_push = Instant::now();
        let mut has_pushed = false;
        patiently("the cluster agrees", || {
            if next_push <= Instant::now() {
                let primaries = site.primaries().into_iter().map(|it| &site.nodes[it]);
                let primaries: Vec<_> = primaries.collect();
                for node in &primaries {
                    node.call(match node.flavor() {
                        Flavor::Valkey91 => "CLUSTER CANCELSLOTMIGRATIONS",
                        _ => "CLUSTER MIGRATION CANCEL ALL",
                    });
                    (slots.iter())
                        .for_each(|it| _ = node.call(format!("CLUSTER SETSLOT {it} STABLE")));
                }
                if std::mem::replace(&mut has_pushed, true) || self.owner(&primaries).is_none() {
                    self.impose(&primaries, self.owner(&primaries).unwrap_or(fallback));
                }
                next_push = Instant::now() + GOSSIP_TIME;
            }
            self.reunite_shards(site) && site.agrees()
        });
    }

    /// Puts each node that a failover has left astray back behind its partner. Says whether none was.
    fn reunite_shards(&self, site: &Deployment) -> bool {
        let (firsts, seconds) = site.nodes.split_at(site.nodes.len() / 2);
        firsts.iter().zip(seconds).all(|pair| {
            let (primary, other) = match (leads_a_shard(pair.0), leads_a_shard(pair.1)) {
                (true, false) => pair,
                (false, true) => (pair.1, pair.0),
                _ => return false,
            };
            if other.info("master_port") == Some(primary.feed.port().to_string()) {
                return true;
            }
            if self.is_owned_by(other) {
                self.impose(&[primary, other], primary);
            }
            other.call("FLUSHALL");
            other.call(format!("CLUSTER REPLICATE {}", primary.id()));
            false
        })
    }

    fn owner<'a>(&self, primaries: &[&'a Node]) -> Option<&'a Node> {
        primaries.iter().copied().find(|it| self.is_owned_by(it))
    }

    fn impose(&self, primaries: &[&Node], owner: &Node) {
        for node in primaries {
            // A node keeps a slot in which it has keys.
            node.call("FLUSHALL");
            node.call(format!("CLUSTER SETSLOT {} NODE {}", self.slot, owner.id()));
        }
        owner.call("CLUSTER BUMPEPOCH");
    }
}

/// For what a fault may have prevented.
fn briefly_await(mut condition: impl FnMut() -> bool) {
    let end = Instant::now() + Duration::from_secs(2);
    while !condition() && Instant::now() < end {
        sleep(Duration::from_millis(3));
    }
}

/// As `eventually`, with longer pauses.
#[track_caller]
pub fn patiently(what: &str, mut condition: impl FnMut() -> bool) {
    let end = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < end, "timed out waiting: {what}");
        sleep(POLL_PAUSE);
    }
}
