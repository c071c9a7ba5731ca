//! Several faults at once on the two shards of a slot move.
//!
//! Only a replica that is in sync is promoted, and a deposed primary stays down until its heir serves.

use std::fs;
use std::time::Duration;

use rand::prelude::*;

use super::recipe::TAGS;
use crate::{Deployment, Link, Node, eventually};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Source,
    Target,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Member {
    Primary,
    Replica,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    /// `kill -9`. It comes back from whatever it last saved, as after the next.
    Crash(Member),
    StopUnsaved(Member),
    StopSaved(Member),
    Freeze(Member),
    CutReplication,
    DelayReplication,
    Failover,
    Switchover,
    Flush,
}

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Up,
    Frozen,
    Down,
    /// Down, and its replica is to take over or has.
    Deposed,
}

struct Shard {
    primary: usize,
    replica: usize,
    /// Whether the replica has every grant that was answered.
    is_in_sync: bool,
}

pub struct Outage<'a> {
    pub site: &'a mut Deployment,
    shards: [Shard; 2],
    health: Vec<Health>,
}

/// A primary that is deposed in the middle of a move may stay one, with the moving slot or with none.
pub fn leads_a_shard(node: &Node) -> bool {
    node.owned_slots().len() > TAGS.len()
}

impl Blow {
    fn choose(rng: &mut StdRng) -> Self {
        let member = match rng.random_bool(0.65) {
            true => Member::Primary,
            false => Member::Replica,
        };
        // Promotions come twice, since most other blows rule them out.
        let blows = [
            Self::Crash(member),
            Self::Crash(member),
            Self::StopUnsaved(member),
            Self::StopSaved(member),
            Self::Freeze(member),
            Self::CutReplication,
            Self::DelayReplication,
            Self::Failover,
            Self::Failover,
            Self::Switchover,
            Self::Switchover,
            Self::Flush,
        ];
        *blows.choose(rng).expect("some blows")
    }
}

impl<'a> Outage<'a> {
    /// The cluster must have settled.
    pub fn new(site: &'a mut Deployment, source: usize, target: usize) -> Self {
        let shards = [source, target].map(|primary| Shard {
            primary,
            replica: site.replica_of(primary),
            is_in_sync: true,
        });
        Self {
            health: vec![Health::Up; site.nodes.len()],
            shards,
            site,
        }
    }

    pub fn primary(&self, side: Side) -> &Node {
        &self.site.nodes[self.index(side, Member::Primary)]
    }

    pub fn is_up(&self, side: Side, member: Member) -> bool {
        self.health(side, member) == Health::Up
    }

    fn health(&self, side: Side, member: Member) -> Health {
        self.health[self.index(side, member)]
    }

    fn index(&self, side: Side, member: Member) -> usize {
        match member {
            Member::Primary => self.shards[side as usize].primary,
            Member::Replica => self.shards[side as usize].replica,
        }
    }

    /// A blow that can be struck now, other than `barred`.
    pub fn choose(&self, barred: Option<(Side, Blow)>, rng: &mut StdRng) -> (Side, Blow) {
        loop {
            let side = [Side::Source, Side::Target][rng.random_range(0..2)];
            let blow = Blow::choose(rng);
            if self.allows(side, blow) && barred != Some((side, blow)) {
                return (side, blow);
            }
        }
    }

    fn allows(&self, side: Side, blow: Blow) -> bool {
        let awaits_heir = |side| self.health(side, Member::Primary) == Health::Deposed;
        let is_whole = self.shards[side as usize].is_in_sync
            && self.is_up(side, Member::Primary)
            && self.is_up(side, Member::Replica);
        match blow {
            Blow::Crash(member) | Blow::StopUnsaved(member) | Blow::StopSaved(member) => {
                self.is_up(side, member) && !awaits_heir(side)
            }
            Blow::Freeze(member) => self.is_up(side, member),
            Blow::CutReplication | Blow::DelayReplication => true,
            // With two primaries of three dead, no replica could be elected.
            Blow::Failover => is_whole && !awaits_heir(Side::Source) && !awaits_heir(Side::Target),
            Blow::Switchover => is_whole,
            Blow::Flush => self.is_up(side, Member::Primary),
        }
    }

    pub fn strike(&mut self, side: Side, blow: Blow, rng: &mut StdRng) {
        let [primary, replica] = [Member::Primary, Member::Replica].map(|it| self.index(side, it));
        match blow {
            Blow::Crash(member) => self.stop(side, member, None, rng),
            Blow::StopUnsaved(member) => self.stop(side, member, Some("NOSAVE NOW FORCE"), rng),
            Blow::StopSaved(member) => self.stop(side, member, Some("SAVE NOW FORCE"), rng),
            Blow::Freeze(member) => {
                let node = self.index(side, member);
                self.site.nodes[node].freeze();
                self.health[node] = Health::Frozen;
            }
            Blow::CutReplication => {
                self.primary(side).feed.set(Link::Cut);
                self.shards[side as usize].is_in_sync = false;
            }
            Blow::DelayReplication => {
                let delay = Duration::from_millis(rng.random_range(5..300));
                self.primary(side).feed.set(Link::Delayed(delay));
            }
            Blow::Failover => {
                self.site.nodes[primary].kill();
                self.primary(side).feed.set(Link::Cut);
                self.health[primary] = Health::Deposed;
                // The election needs the other shard's vote. Else it comes with the mending.
                let sides = [Side::Source, Side::Target];
                if sides.iter().any(|&it| self.is_up(it, Member::Primary)) {
                    self.elect_heir(side);
                }
            }
            Blow::Switchover => {
                self.site.elect(replica, "CLUSTER FAILOVER");
                eventually("the old primary steps down", || {
                    !leads_a_shard(self.primary(side))
                });
                self.swap_roles(side);
            }
            Blow::Flush => _ = self.primary(side).call("FLUSHALL"),
        }
    }

    fn stop(&mut self, side: Side, member: Member, shutdown: Option<&str>, rng: &mut StdRng) {
        let index = self.index(side, member);
        let node = &mut self.site.nodes[index];
        match shutdown {
            Some(options) => node.shutdown(options),
            None => node.kill(),
        }
        self.shards[side as usize].is_in_sync = false;
        match rng.random() {
            true => node.restart(),
            false => self.health[index] = Health::Down,
        }
    }

    fn elect_heir(&mut self, side: Side) {
        let heir = self.index(side, Member::Replica);
        self.site.elect(heir, "CLUSTER FAILOVER FORCE");
        self.swap_roles(side);
    }

    fn swap_roles(&mut self, side: Side) {
        let shard = &mut self.shards[side as usize];
        (shard.primary, shard.replica) = (shard.replica, shard.primary);
        shard.is_in_sync = false;
    }

    /// Brings every node and link back.
    pub fn mend(&mut self, rng: &mut StdRng) {
        let mut order: Vec<_> = (0..self.health.len()).collect();
        order.shuffle(rng);
        for &index in &order {
            let node = &mut self.site.nodes[index];
            node.feed.set(Link::Open);
            match self.health[index] {
                Health::Frozen => node.thaw(),
                Health::Down => node.restart(),
                Health::Up | Health::Deposed => {}
            }
        }
        for side in [Side::Source, Side::Target] {
            if self.health(side, Member::Primary) == Health::Deposed {
                self.elect_heir(side);
            }
        }
        for index in order {
            if std::mem::replace(&mut self.health[index], Health::Up) == Health::Deposed {
                forget_open_slots(&self.site.nodes[index]);
                self.site.nodes[index].restart();
            }
        }
    }
}

/// A node that comes back still importing a slot may raise its epoch for that, above its heir's, and
/// so take all its old slots back.
fn forget_open_slots(node: &Node) {
    let path = node.dir().join("nodes.conf");
    let config = fs::read_to_string(&path).expect("read the cluster's configuration");
    let close = |line: &str| format!("{}\n", line.split(" [").next().unwrap_or(line));
    fs::write(path, config.lines().map(close).collect::<String>()).expect("write it back");
}
