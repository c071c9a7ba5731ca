//! Slot moves, and what goes wrong meanwhile. Faults overlap freely.

use fencepost_core::bounds::SLOTS;
use rand::prelude::*;

use crate::Flaw;
use crate::redis::NODES;
use crate::world::World;

/// A move that an operator has begun, and may finish, undo or forget.
pub struct Move {
    slot: usize,
    source: usize,
    target: usize,
    next: MoveStep,
}

#[derive(Clone, Copy, Debug)]
enum MoveStep {
    Import,
    Migrate,
    /// An atomic move has only this step.
    Assign,
    TellSource,
    Undo,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Save,
    Freeze,
    CutBus,
    CutReplication,
    StallReplication,
    StallDisk,
    CleanRestart,
    Switchover,
    ReplicaCrash,
    Crash,
    PowerLoss,
    Failover,
    /// A primary and its replica die together, and the replica returns first.
    FailoverAfterCrash,
    ShardLoss,
}

const HARMLESS: [Fault; 10] = [
    Fault::Save,
    Fault::Save,
    Fault::Freeze,
    Fault::CutBus,
    Fault::CutReplication,
    Fault::StallReplication,
    Fault::StallDisk,
    Fault::CleanRestart,
    Fault::Switchover,
    Fault::ReplicaCrash,
];
const HARMFUL: [Fault; 6] = [
    Fault::Crash,
    Fault::PowerLoss,
    Fault::Failover,
    Fault::Failover,
    Fault::FailoverAfterCrash,
    Fault::ShardLoss,
];

impl World {
    fn is_serving(&self, node: usize) -> bool {
        let server = &self.servers[node];
        server.is_running(self.time) && server.is_primary() && self.topology.follows[node].is_none()
    }

    pub fn advance_moves(&mut self) {
        let (slot, target) = (
            self.rng.random_range(0..SLOTS),
            self.rng.random_range(0..NODES),
        );
        let source = self.topology.owners[slot];
        let has_rejoined =
            self.returns[target].saturating_add(3_000_000) < self.time || !self.was_lost[target];
        if source != target
            && self.is_serving(target)
            && has_rejoined
            && self.rng.random_ratio(1, 3)
        {
            let next = *[MoveStep::Import, MoveStep::Assign]
                .choose(&mut self.rng)
                .unwrap();
            self.moves.push(Move {
                slot,
                source,
                target,
                next,
            });
        }
        for step in std::mem::take(&mut self.moves) {
            let rest = match self.rng.random_range(0..40) {
                0 => None,
                1..10 => self.take_step(step),
                _ => Some(step),
            };
            self.moves.extend(rest);
        }
    }

    fn take_step(&mut self, step: Move) -> Option<Move> {
        let Move {
            slot,
            source,
            target,
            next,
        } = step;
        self.trace(format_args!("{next:?} slot {slot}, {source} to {target}"));
        let serve = [source, target].map(|node| self.is_serving(node));
        let next = match next {
            MoveStep::Import if serve[1] => {
                self.servers[target].config.importing[slot] = true;
                MoveStep::Migrate
            }
            MoveStep::Migrate if serve[0] => {
                self.servers[source].config.migrating[slot] = Some(target);
                if self.rng.random_ratio(1, 4) {
                    MoveStep::Undo
                } else {
                    MoveStep::Assign
                }
            }
            MoveStep::Assign if serve == [true; 2] && self.topology.owners[slot] == source => {
                self.topology.owners[slot] = target;
                if !self.topology.owners.contains(&source) {
                    if self.rng.random() {
                        self.topology.join(source, target);
                    }
                    // A shard with no slot gives its locks up at any fault.
                    self.keeps_leases &= self.faults == 0;
                    self.has_empty_shard = true;
                }
                self.servers[target].config.importing[slot] = false;
                self.servers[target].learn(self.time, self.topology);
                MoveStep::TellSource
            }
            MoveStep::TellSource | MoveStep::Undo => {
                self.servers[source].config.migrating[slot] = None;
                self.servers[target].config.importing[slot] = false;
                return None;
            }
            _ => return None,
        };
        Some(Move { next, ..step })
    }

    pub fn strike(&mut self) {
        let (node, time) = (self.rng.random_range(0..NODES), self.time);
        let faults: &[Fault] = if self.keeps_leases || self.rng.random() {
            &HARMLESS
        } else {
            &HARMFUL
        };
        let fault = *faults.choose(&mut self.rng).unwrap();
        let until = time + (10_000 << self.rng.random_range(0..9));
        if !self.servers[node].is_running(time) {
            return;
        }
        self.trace(format_args!(
            "{fault:?} of {node}, for {} ms",
            (until - time) / 1000
        ));
        self.faults += 1;
        self.keeps_leases &= !self.has_empty_shard;
        let server = &mut self.servers[node];
        match fault {
            Fault::Save => server.save(time),
            Fault::Freeze => server.frozen_until = until,
            Fault::CutBus => server.cut_until = until,
            Fault::CutReplication => server.link_cut_until = until,
            Fault::StallReplication => server.link_stalled_until = until,
            Fault::StallDisk => server.disk_stalled_until = until,
            Fault::CleanRestart => {
                server.shut_down(time);
                self.kill(node, until);
            }
            Fault::ReplicaCrash if server.is_primary() => {}
            Fault::Crash | Fault::ReplicaCrash => self.kill(node, until),
            Fault::PowerLoss => {
                server.lose_power(&mut self.rng);
                self.kill(node, until);
            }
            Fault::Switchover | Fault::Failover | Fault::FailoverAfterCrash => {
                self.promote(node, fault, until)
            }
            Fault::ShardLoss => self.lose_shard(node),
        }
    }

    fn kill(&mut self, node: usize, returns: u64) {
        self.servers[node].kill();
        self.unlink_replicas_of(node);
        self.returns[node] = returns;
    }

    /// Only a replica that its primary reports as in sync. No other is covered by the promise.
    fn promote(&mut self, heir: usize, fault: Fault, returns: u64) {
        let Some(primary) = self.servers[heir].link.map(|link| link.primary) else {
            return;
        };
        if !self.is_serving(primary) || self.topology.follows[heir] != Some(primary) {
            return;
        }
        // Nothing waits for a replica's disk, so until then a power loss is not covered.
        if !self.servers[heir].has_synced() {
            return;
        }
        let (online, time) = (self.online_replicas(primary), self.time);
        let server = &mut self.servers[primary];
        let (now, head) = (server.clocks(time).now, server.log.len());
        let node = server.node.as_mut().unwrap();
        node.observe_replicas(now, head as u64, online.iter().copied());
        let is_idle = now < node.next_due();
        if node.confirmations.replicas.in_sync() < online.len()
            || (matches!(fault, Fault::Switchover)
                && (self.servers[heir].log.len() < head || !is_idle))
        {
            return;
        }
        self.trace(format_args!("{heir} succeeds {primary}"));
        self.topology.promote(heir, primary);
        self.unlink_replicas_of(primary);
        match fault {
            Fault::Switchover => self.servers[primary].learn(time, self.topology),
            _ if self.flaw == Some(Flaw::TwoPrimaries) => self.servers[primary].cut_until = returns,
            _ => self.kill(primary, returns),
        }
        self.was_replaced[primary] = !matches!(fault, Fault::Switchover);
        if let Fault::FailoverAfterCrash = fault {
            self.servers[heir].kill();
            self.servers[heir].start(time);
        }
        self.servers[heir].learn(time, self.topology);
    }

    /// Its slots go to another shard. Its nodes may come back, as a shard that owns nothing.
    fn lose_shard(&mut self, primary: usize) {
        let others = (0..NODES).filter(|&node| node != primary && self.is_serving(node));
        let Some(other) = Vec::from_iter(others).choose(&mut self.rng).copied() else {
            return;
        };
        if !self.may_lose_shard || !self.is_serving(primary) {
            return;
        }
        (self.may_lose_shard, self.was_replaced[primary]) = (false, true);
        let returns = if self.rng.random() {
            u64::MAX
        } else {
            self.time + self.rng.random_range(0..4_000_000)
        };
        self.trace(format_args!(
            "the shard of {primary} is lost, and {other} gets its slots"
        ));
        for node in 0..NODES {
            if node == primary || self.topology.follows[node] == Some(primary) {
                self.kill(node, returns);
                (self.topology.has_failed[node], self.was_lost[node]) = (true, true);
            }
        }
        for owner in self
            .topology
            .owners
            .iter_mut()
            .filter(|owner| **owner == primary)
        {
            *owner = other;
        }
    }
}
