//! Finding waits that can never end.
//!
//! An owner that waits is taken to release nothing. A waiter is then *stuck* if, on one of its
//! names, a stuck waiter is ahead of it, or the holders that are themselves stuck leave it no room.
//! The search gathers what a waiter depends on, supposes all of it stuck, and strikes off whoever
//! has no such reason. So a semaphore with a holder outside the cycle raises no alarm.
//!
//! Only a new waiter, or a grant to an owner that waits elsewhere, can make a waiter stuck.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::Engine;
use crate::bounds::{
    ANSWER_WORK, DEADLOCK_BYTES, DEADLOCK_EDGES, DEADLOCK_STEPS, SEARCH_STEPS_PER_WORK,
};
use crate::holders::Load;
use crate::insight::Event;
use crate::policy::Policy;
use crate::waiting::{Queue, Waiter};
use crate::{Answer, Hold, Instant, Key, Outside, Owner, Quoted, Refusal, WaiterId};

/// Looking at a holder is this much cheaper than following an edge.
const HOLDERS_PER_STEP: usize = 8;
/// Looking at this many awaited names is cheaper than a search along a long queue.
const FEW_QUEUES: usize = 256;

/// What one waiter depends on for one name.
struct Front<'a> {
    name: &'a [u8],
    ahead: Vec<WaiterId>,
    /// Holders that wait, with their waits.
    holders: Vec<(Hold<'a>, Vec<WaiterId>)>,
}

impl Front<'_> {
    fn size(&self) -> usize {
        let waits = self.holders.iter().map(|(_, waits)| waits.len());
        1 + self.ahead.len() + waits.sum::<usize>()
    }
}

/// The waiters still supposed stuck.
type Suspects<'a> = HashMap<WaiterId, (&'a Waiter, Vec<Front<'a>>)>;

/// One reason for being stuck.
struct Edge<'a> {
    name: &'a [u8],
    relation: &'static str,
    to: WaiterId,
}

impl<P: Policy> Engine<P> {
    /// Removes a waiter that has just joined a line and is stuck there.
    pub(super) fn refuse_if_deadlocked(
        &mut self,
        now: Instant,
        id: WaiterId,
    ) -> Result<(), Refusal> {
        let Some(refusal) = self.report_deadlock(now, id, &mut { DEADLOCK_STEPS }) else {
            return Ok(());
        };
        self.remove_waiter(id, now);
        Err(refusal)
    }

    /// Refuses those waits of a new holder that its grant has made hopeless.
    pub(super) fn break_cycles_through(
        &mut self,
        now: Instant,
        owner: Owner<'_>,
        out: &mut impl Outside,
    ) {
        let mut steps = DEADLOCK_STEPS;
        for id in self.waiting.of(owner).take(steps).collect::<Vec<_>>() {
            if steps == 0 {
                break;
            }
            steps -= 1;
            if let Some(refusal) = self.report_deadlock(now, id, &mut steps) {
                let names = self.waiting.get(id).map_or(0, |waiter| waiter.names.len());
                steps = steps.saturating_sub((names + ANSWER_WORK) * SEARCH_STEPS_PER_WORK);
                self.dismiss(now, id, Answer::Refused(refusal), out);
            }
        }
        self.spend((DEADLOCK_STEPS - steps) / SEARCH_STEPS_PER_WORK);
    }

    fn report_deadlock(
        &mut self,
        now: Instant,
        id: WaiterId,
        steps: &mut usize,
    ) -> Option<Refusal> {
        let cycle = self.find_deadlock(now, id, steps)?;
        let waiter = self.waiting.get(id)?;
        let (key, owner) = (waiter.keys().next()?, Owner(&waiter.owner));
        self.insight
            .note(now, Event::Deadlock, key, owner, cycle.clone());
        Some(Refusal::Deadlock(cycle))
    }

    /// Whatever lies beyond `steps` is taken to make progress, so the bound raises no false alarm.
    fn find_deadlock(&self, now: Instant, start: WaiterId, steps: &mut usize) -> Option<String> {
        let waiter = self.waiting.get(start)?;
        if let [name] = &*waiter.names {
            let key = Key {
                db: waiter.db,
                name,
            };
            if !self.waiting.queue(key)?.has_sets()
                && self.waiting_holders(now, key, steps).is_empty()
            {
                return None;
            }
        }
        if self.surely_blocks_nobody(waiter, steps) {
            return None;
        }
        let (mut suspects, found) = self.gather(now, start, steps);
        if suspects
            .values()
            .flat_map(|(_, fronts)| fronts)
            .all(|f| f.holders.is_empty())
        {
            // Queue order alone has no cycles.
            return None;
        }
        (strike_off(&mut suspects, found) && suspects.contains_key(&start))
            .then(|| describe(&suspects, start))
    }

    /// A waiter that is last in line, and whose owner holds nothing that others want, is in no cycle.
    /// That is the usual case on a few hot names, where the queues are long.
    fn surely_blocks_nobody(&self, waiter: &Waiter, steps: &mut usize) -> bool {
        let is_last = |key| self.waiting.queue(key).and_then(Queue::tail) == Some(waiter.place);
        let holds = |key: Key<'_>| {
            self.table
                .get(&self.table.hash_key(key))
                .is_some_and(|lock| lock.of(Owner(&waiter.owner)).is_some())
        };
        let awaited = self.waiting.queue_count();
        if awaited > FEW_QUEUES.max(2 * waiter.names.len()) {
            return false;
        }
        *steps = steps.saturating_sub(awaited.div_ceil(HOLDERS_PER_STEP));
        let mut queues = self.waiting.queues().take(awaited);
        waiter.keys().all(is_last) && !queues.any(|queue| holds(queue.key.as_key()))
    }

    /// Everything that `start` depends on, and for each waiter those that depend on it.
    fn gather(
        &self,
        now: Instant,
        start: WaiterId,
        steps: &mut usize,
    ) -> (Suspects<'_>, HashMap<WaiterId, Vec<WaiterId>>) {
        let mut suspects = Suspects::new();
        let mut dependants: HashMap<WaiterId, Vec<WaiterId>> = HashMap::new();
        let mut unvisited = VecDeque::from([start]);
        while let Some(id) = unvisited.pop_front().filter(|_| *steps > 0) {
            let waiter = self.waiting.get(id).filter(|waiter| now < waiter.lapses);
            let Some(waiter) = waiter.filter(|_| !suspects.contains_key(&id)) else {
                continue;
            };
            let mut fronts = Vec::new();
            for key in waiter.keys() {
                if *steps == 0 {
                    break;
                }
                let queue = self.waiting.queue(key).into_iter();
                let ahead = queue.flat_map(|queue| queue.standing_for_those_ahead(waiter.place));
                let front = Front {
                    name: key.name,
                    ahead: ahead.take(*steps).collect(),
                    holders: self.waiting_holders(now, key, steps),
                };
                let waits = front.holders.iter().flat_map(|(_, waits)| waits);
                for &next in front.ahead.iter().chain(waits).take(*steps) {
                    *steps -= 1;
                    dependants.entry(next).or_default().push(id);
                    unvisited.push_back(next);
                }
                fronts.push(front);
            }
            suspects.insert(id, (waiter, fronts));
        }
        (suspects, dependants)
    }

    fn waiting_holders(
        &self,
        now: Instant,
        key: Key<'_>,
        steps: &mut usize,
    ) -> Vec<(Hold<'_>, Vec<WaiterId>)> {
        *steps = steps.saturating_sub(1);
        let hashed = self.table.hash_key(key);
        let (Some(lock), Some(queue)) = (self.table.get(&hashed), self.waiting.queue(key)) else {
            return Vec::new();
        };
        let waits = |hold: &Hold<'_>| {
            self.waiting.of(hold.owner).next().is_some()
                && self.is_trusted(now, &hashed, &hold.lease)
        };
        // It takes as many stuck holders as the strictest limit to keep anybody out, so a few free
        // ones settle it for a full semaphore.
        let (load, owners) = (lock.load(), self.waiting.owners());
        let needed = load.strictest.min(queue.strictest()).most() as usize;
        let free = lock
            .holds()
            .take(HOLDERS_PER_STEP)
            .filter(|hold| !waits(hold));
        if load.count - free.count() < needed {
            return Vec::new();
        }
        // Either side may be huge, so go through the smaller.
        let most = load
            .count
            .min(owners.len())
            .min(*steps * HOLDERS_PER_STEP / 2);
        *steps -= most / HOLDERS_PER_STEP;
        let mut room = *steps;
        let with_waits = |hold| {
            let waits = waits(&hold).then(|| self.waiting.of(hold.owner).take(room))?;
            let waits: Vec<_> = waits.collect();
            room -= waits.len();
            (!waits.is_empty()).then_some((hold, waits))
        };
        if load.count <= owners.len() {
            lock.holds().take(most).filter_map(with_waits).collect()
        } else {
            owners
                .take(most)
                .filter_map(|owner| lock.of(owner))
                .filter_map(with_waits)
                .collect()
        }
    }
}

/// Leaves only the waiters that have a reason to be stuck among those left. False if it gave up.
fn strike_off(
    suspects: &mut Suspects<'_>,
    mut dependants: HashMap<WaiterId, Vec<WaiterId>>,
) -> bool {
    let mut looks_left = DEADLOCK_STEPS * HOLDERS_PER_STEP;
    let mut unsure: Vec<_> = suspects.keys().copied().collect();
    unsure.sort_unstable();
    // In rounds, so that a waiter with many dependencies is not looked at once for each.
    while !unsure.is_empty() {
        let mut next = Vec::new();
        for id in unsure {
            let Some((_, fronts)) = suspects.get(&id) else {
                continue;
            };
            let looks = fronts.iter().map(Front::size).sum();
            let Some(left) = looks_left.checked_sub(looks) else {
                return false;
            };
            looks_left = left;
            if reasons(suspects, id).is_empty() {
                suspects.remove(&id);
                next.extend(dependants.remove(&id).unwrap_or_default());
            }
        }
        next.sort_unstable();
        next.dedup();
        unsure = next;
    }
    true
}

/// Why this waiter is stuck. Holders come first, as they lead more directly round the cycle.
fn reasons<'a>(suspects: &Suspects<'a>, id: WaiterId) -> Vec<Edge<'a>> {
    let (waiter, fronts) = &suspects[&id];
    let first_stuck = |ids: &[WaiterId]| ids.iter().copied().find(|id| suspects.contains_key(id));
    for &Front {
        name, ref holders, ..
    } in fronts
    {
        let stuck = || {
            holders
                .iter()
                .filter_map(|(hold, waits)| Some((hold, first_stuck(waits)?)))
        };
        let load = stuck().fold(Load::NONE, |load, (hold, _)| {
            load.and(Load::one(hold.lease.limit))
        });
        if !load.admits(waiter.decision.limit) {
            return stuck()
                .map(|(_, to)| Edge {
                    name,
                    relation: "held by",
                    to,
                })
                .collect();
        }
    }
    let behind = |front: &Front<'a>| {
        Some(Edge {
            name: front.name,
            relation: "queued behind",
            to: first_stuck(&front.ahead)?,
        })
    };
    Vec::from_iter(fronts.iter().find_map(behind))
}

fn describe(stuck: &Suspects<'_>, start: WaiterId) -> String {
    let owner = |id| Quoted(&stuck[&id].0.owner);
    let mut told = vec![start];
    let mut edges: Vec<String> = Vec::new();
    let mut index = 0;
    while let Some(&id) = told.get(index) {
        for Edge { name, relation, to } in reasons(stuck, id) {
            let bytes: usize = edges.iter().map(String::len).sum();
            if edges.len() == DEADLOCK_EDGES || bytes > DEADLOCK_BYTES {
                return edges.join("; ") + "; and more";
            }
            edges.push(format!(
                "{} waits for {}, {relation} {}",
                owner(id),
                Quoted(name),
                owner(to)
            ));
            if !told.contains(&to) {
                told.push(to);
            }
        }
        index += 1;
    }
    edges.join("; ")
}
