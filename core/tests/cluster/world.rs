//! Six machines, the links between them, and the passing of time.

use std::collections::BTreeSet;
use std::fmt::Arguments;
use std::rc::Rc;

use fencepost_core::bounds::CLOCK_SKEW;
use fencepost_core::node::SyncReplicas;
use fencepost_core::{Db, Key, Millis, Settings, Token};
use rand::prelude::*;

use crate::auditor::{Auditor, Violation};
use crate::clients::{Job, LONGEST_TTL, NAMES, Sent};
use crate::faults::Move;
use crate::redis::{Config, NODES, Topology, id};
use crate::server::{Link, Server};
use crate::{Flaw, Random};

const START: u64 = 1_800_000_000_000_000;
const ADDRESSES: [&str; NODES] = ["0", "1", "2", "3", "4", "5"];
const TICKS_WITH_FAULTS: usize = 150;
/// From the last fault until every name must open: a lease, a restart, a few reads of a stamp, and
/// the time that a rebooted replica takes to see that it has caught up.
const REOPENING: Millis = Millis(LONGEST_TTL.0 + 2_000 + 4 * CLOCK_SKEW.0);

struct Message {
    due: u64,
    from: usize,
    to: usize,
    bytes: Rc<[u8]>,
}

pub struct World {
    pub rng: Random,
    pub time: u64,
    pub flaw: Option<Flaw>,
    pub servers: Vec<Server>,
    pub topology: Topology,
    pub moves: Vec<Move>,
    /// When each dead server returns.
    pub returns: [u64; NODES],
    /// Primaries that have been replaced, and have not heard of it.
    pub was_replaced: [bool; NODES],
    pub was_lost: [bool; NODES],
    /// No fault of this schedule may cost a holder its lease.
    pub keeps_leases: bool,
    /// No lease is longer than `default-ttl`, so a lost shard's are known even if it was never heard.
    pub may_lose_shard: bool,
    pub has_empty_shard: bool,
    pub jobs: Vec<Job>,
    pub sent: Vec<Sent>,
    pub released: BTreeSet<(usize, Token)>,
    pub auditor: Auditor,
    pub faults: usize,
    bus: Vec<Message>,
    /// The chance that a message is lost, and that one is late or repeated.
    unreliability: f64,
    is_traced: bool,
    traced: [String; NODES],
}

impl World {
    pub fn new(seed: u64, flaw: Option<Flaw>, is_traced: bool) -> Self {
        let mut rng = Random::seed_from_u64(seed);
        let may_lose_shard = rng.random();
        let settings = Settings {
            default_ttl: if may_lose_shard {
                LONGEST_TTL
            } else {
                Millis(500)
            },
            sync_replicas: match flaw {
                Some(Flaw::NoConfirmation) => SyncReplicas::Count(0),
                _ => SyncReplicas::Auto,
            },
            recovery: flaw != Some(Flaw::NoRecovery),
            ..Settings::DEFAULT
        };
        Self {
            servers: (0..NODES)
                .map(|me| Server::new(me, &mut rng, settings, flaw))
                .collect(),
            keeps_leases: flaw.is_none() && rng.random_ratio(1, 4),
            rng,
            time: START,
            flaw,
            topology: Topology::FIRST,
            moves: Vec::new(),
            returns: [START; NODES],
            may_lose_shard,
            was_lost: [false; NODES],
            was_replaced: [false; NODES],
            has_empty_shard: false,
            jobs: Vec::new(),
            sent: Vec::new(),
            released: BTreeSet::new(),
            auditor: Auditor::default(),
            faults: 0,
            bus: Vec::new(),
            unreliability: 0.0,
            is_traced,
            traced: Default::default(),
        }
    }

    pub fn trace(&self, event: Arguments<'_>) {
        if self.is_traced {
            println!("{:>6} {event}", (self.time - START) / 1000);
        }
    }

    pub fn run(&mut self) -> Result<(), Violation> {
        while (0..3).any(|node| !self.has_its_slots(node)) {
            self.tick(20)?;
        }
        self.unreliability = *[0.0, 0.02, 0.2].choose(&mut self.rng).unwrap();
        let fault_rate = *[0.03, 0.1, 0.3].choose(&mut self.rng).unwrap();
        for _ in 0..TICKS_WITH_FAULTS {
            // Mostly short, so that faults meet each step of a hand-over.
            let span_ms = *[1, 2, 5, 10, 20, 50, 100, 400]
                .choose(&mut self.rng)
                .unwrap();
            self.tick(span_ms)?;
            for _ in 0..self.rng.random_range(0..4) {
                self.act_as_client()?;
            }
            self.advance_moves();
            while self.rng.random_bool(fault_rate) {
                self.strike();
            }
        }
        self.check_invariants();
        self.heal();
        self.await_every_name()?;
        self.await_emptiness()
    }

    fn has_its_slots(&self, node: usize) -> bool {
        let owned = self.topology.owners.iter().filter(|&&owner| owner == node);
        (self.servers[node].node.as_ref()).is_some_and(|it| it.slot_counts() == (owned.count(), 0))
    }

    fn heal(&mut self) {
        self.trace(format_args!("healed, as {:?}", self.topology));
        self.unreliability = 0.0;
        for (server, returns) in self.servers.iter_mut().zip(&mut self.returns) {
            if *returns != u64::MAX {
                *returns = self.time;
            }
            let known = server.config.known;
            server.config = Config {
                known,
                ..Config::FIRST
            };
            (
                server.frozen_until,
                server.cut_until,
                server.disk_stalled_until,
            ) = (0, 0, 0);
            (server.link_cut_until, server.link_stalled_until) = (0, 0);
        }
    }

    fn await_every_name(&mut self) -> Result<(), Violation> {
        let (ends, mut closed) = (self.time + REOPENING.micros(), Vec::from_iter(0..NAMES));
        while !closed.is_empty() {
            if ends < self.time {
                self.trace(format_args!("closed: {closed:?}"));
                return Err(Violation::ClosedName);
            }
            self.tick(700)?;
            let jobs: Vec<_> = closed
                .iter()
                .map(|&name| (name, self.begin_job(name, false)))
                .collect();
            (0..2).try_for_each(|_| self.tick(5))?;
            for (name, job) in jobs {
                if self.was_granted(job) {
                    self.release(job);
                    closed.retain(|other| *other != name);
                }
            }
        }
        Ok(())
    }

    /// In the end no node has a lock or a holdback, and each primary holds just the slots that it owns.
    fn await_emptiness(&mut self) -> Result<(), Violation> {
        let ends = self.time + REOPENING.micros();
        let is_clean = |world: &Self, server: &Server| {
            server.node.as_ref().is_none_or(|node| {
                node.engine.lock_count() == 0
                    && node
                        .engine
                        .recovery_status(server.clocks(world.time).now)
                        .is_none()
                    && world.has_its_slots(server.me)
            })
        };
        while let Some(server) = self.servers.iter().find(|server| !is_clean(self, server)) {
            if ends < self.time {
                self.trace(format_args!("node {} is not clean", server.me));
                return Err(Violation::Leftover);
            }
            [900, 5, 5]
                .into_iter()
                .try_for_each(|span_ms| self.tick(span_ms))?;
        }
        Ok(())
    }

    fn check_invariants(&self) {
        let names: Vec<u8> = (0..NAMES as u8).collect();
        for server in self
            .servers
            .iter()
            .filter(|server| server.is_primary() && self.flaw.is_none())
        {
            let keys = names.chunks(1).map(|name| Key { db: Db(0), name });
            (server.node.as_ref().unwrap().engine)
                .check_invariants(server.clocks(self.time).now, keys);
        }
    }

    fn tick(&mut self, span_ms: u64) -> Result<(), Violation> {
        self.time += span_ms * 1000;
        let first = self.rng.random_range(0..NODES);
        for node in (first..NODES).chain(0..first) {
            if self.servers[node].node.is_none() && self.returns[node] <= self.time {
                self.trace(format_args!("{node} starts"));
                self.servers[node].start(self.time);
                self.topology.has_failed[node] = false;
            }
            if self.servers[node].is_running(self.time) {
                self.gossip(node);
                if !self.servers[node].is_primary() {
                    self.unlink_replicas_of(node);
                }
                self.replicate(node);
                self.turn(node)?;
            }
        }
        Ok(())
    }

    /// A node that has restarted or been frozen learns what it has missed before it serves anybody.
    fn gossip(&mut self, node: usize) {
        let server = &mut self.servers[node];
        if server.config.known == self.topology {
            return;
        }
        let is_replaced = self.was_replaced[node];
        let is_late = is_replaced
            && server.is_up(self.time + 1_000_000)
            && self.flaw != Some(Flaw::TwoPrimaries);
        if is_late || (server.cut_until <= self.time && self.rng.random_ratio(1, 4)) {
            server.learn(self.time, self.topology);
            self.was_replaced[node] = false;
            self.trace(format_args!("{node} learns {:?}", self.topology));
        }
    }

    pub fn online_replicas(&self, primary: usize) -> Vec<(&'static str, u64)> {
        let links = self
            .servers
            .iter()
            .filter_map(|it| Some((ADDRESSES[it.me], it.link?)));
        let own = links.filter(|(_, link)| link.primary == primary);
        own.map(|(address, link)| (address, link.acknowledged as u64))
            .collect()
    }

    pub fn unlink_replicas_of(&mut self, primary: usize) {
        for server in &mut self.servers {
            server.link.take_if(|link| link.primary == primary);
        }
    }

    /// Connects a replica, by a partial sync if it can, and passes on some records.
    pub fn replicate(&mut self, node: usize) {
        let (time, Some(primary)) = (self.time, self.servers[node].config.known.follows[node])
        else {
            return;
        };
        let [replica, primary] = self.servers.get_disjoint_mut([node, primary]).unwrap();
        if !primary.is_primary() || time < replica.link_cut_until {
            return replica.link = None;
        }
        if !primary.is_running(time) || time < replica.link_stalled_until {
            return;
        }
        if replica.link.is_none() {
            let last = replica.log.len().checked_sub(1);
            let shares =
                |last| (primary.log.get(last)).is_some_and(|it| Rc::ptr_eq(it, &replica.log[last]));
            if !last.is_some_and(shares) {
                replica.load(time, &primary.take_snapshot(time), true);
            }
            let now = primary.clocks(time).now;
            primary.node.as_mut().unwrap().replicas_changed(now);
        } else {
            let lag = if self.rng.random_bool(self.unreliability) {
                self.rng.random_range(1..4)
            } else {
                0
            };
            let unsent = &primary.log[replica.log.len()..];
            for record in &unsent[..unsent.len().saturating_sub(lag)] {
                replica.apply(time, record, true);
                replica.log.push(record.clone());
            }
        }
        replica.link = Some(Link {
            primary: primary.me,
            acknowledged: replica.log.len(),
        });
    }

    fn turn(&mut self, node: usize) -> Result<(), Violation> {
        let (time, replicas) = (self.time, self.online_replicas(node));
        let server = &mut self.servers[node];
        let now = server.clocks(time).now;
        for message in self
            .bus
            .extract_if(.., |it| it.to == node && it.due <= time)
        {
            server
                .node
                .as_mut()
                .unwrap()
                .receive(now, id(message.from), &message.bytes);
        }
        server.turn(time, &mut self.rng, &replicas);
        if self.is_traced {
            let state = server.describe(time);
            if std::mem::replace(&mut self.traced[node], state.clone()) != state {
                self.trace(format_args!("{node} is {state}"));
            }
        }
        for (to, bytes) in std::mem::take(&mut self.servers[node].messages) {
            if self.is_traced {
                let message = fencepost_core::slots::Message::decode(&bytes, now);
                self.trace(format_args!(
                    "{node} to {:?}: {message:?}",
                    to.map(|it| it[0])
                ));
            }
            let bytes: Rc<[u8]> = bytes.into();
            for other in (0..NODES).filter(|&it| it != node && to.is_none_or(|to| to == id(it))) {
                self.post(node, other, &bytes);
            }
        }
        let replies = std::mem::take(&mut self.servers[node].replies);
        (replies.into_iter()).try_for_each(|(request, grant)| self.hear(request, grant))
    }

    fn post(&mut self, from: usize, to: usize, bytes: &Rc<[u8]>) {
        let is_cut = [from, to]
            .iter()
            .any(|&node| self.time < self.servers[node].cut_until);
        if is_cut || self.servers[to].node.is_none() {
            return;
        }
        let mut send = |due| {
            self.bus.push(Message {
                due,
                from,
                to,
                bytes: bytes.clone(),
            })
        };
        if !self.rng.random_bool(self.unreliability) {
            send(self.time);
        }
        if self.rng.random_bool(self.unreliability) {
            send(self.time + self.rng.random_range(0..2_000_000));
        }
    }
}
