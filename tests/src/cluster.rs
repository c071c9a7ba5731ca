//! A real Redis Cluster of three shards: forming it, elections and slot moves.

use std::thread;
use std::time::{Duration, Instant};

use crate::deployment::Node;
use crate::{Deployment, Flavor, Reply, ServerBuilder, eventually};

const SHARDS: usize = 3;
const SLOTS: usize = 16_384;

/// Failover is by command only, so that a busy machine cannot start one.
const CLUSTER_ARGS: &str = "--cluster-enabled yes --cluster-node-timeout 2000 \
    --cluster-replica-no-failover yes --cluster-allow-replica-migration no \
    --cluster-require-full-coverage no --cluster-replica-validity-factor 0";

/// An election that was refused is not repeated by itself.
const ELECTION_RETRY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Migration {
    /// Key by key, with `MIGRATE`.
    Legacy,
    /// The whole slot at once, by the server.
    Atomic,
}

impl Migration {
    pub fn all_on(flavor: Flavor) -> &'static [Self] {
        match flavor {
            Flavor::Redis70 => &[Self::Legacy],
            _ => &[Self::Legacy, Self::Atomic],
        }
    }
}

impl Deployment {
    /// Nodes 0 to 2 serve the tags `{b}`, `{c}` and `{a}`. Nodes 3 to 5, if any, replicate them.
    /// Nodes announce their feeds, so redirections name those ports.
    pub fn cluster(replicated: bool, setup: impl Fn(usize) -> ServerBuilder) -> Self {
        let announce = |feed| format!("{CLUSTER_ARGS} --cluster-announce-port {feed}");
        let count = if replicated { 2 * SHARDS } else { SHARDS };
        let cluster = Self {
            nodes: (0..count)
                .map(|index| Node::start_with(setup(index), announce))
                .collect(),
            clustered: true,
            replicated,
        };
        for (index, node) in cluster.nodes.iter().enumerate() {
            node.ok(format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            if index < SHARDS {
                let (first, end) = (index * SLOTS / SHARDS, (index + 1) * SLOTS / SHARDS);
                node.ok(format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1));
            }
        }
        for (index, node) in cluster.nodes.iter().enumerate() {
            for other in &cluster.nodes[..index] {
                node.ok(format!("CLUSTER MEET 127.0.0.1 {}", other.port()));
            }
        }
        for (replica, primary) in cluster.nodes[SHARDS..].iter().zip(&cluster.nodes) {
            let command = format!("CLUSTER REPLICATE {}", primary.id());
            eventually("the replica knows its primary", || {
                replica.call(&command) == "OK"
            });
        }
        cluster.settle();
        cluster
    }

    /// Waits until all running nodes are up and give the same role and slots to each node.
    pub(crate) fn await_agreement(&self) {
        eventually("the cluster agrees", || {
            let views: Vec<_> = self.running().map(|(_, node)| node.view()).collect();
            views.iter().all(|view| view.is_some() && *view == views[0])
        });
        eventually("each primary has the locks of its slots", || {
            (self.running()).all(|(_, node)| node.has_its_locks())
        });
    }

    /// Modules tell each other of moves and restarts every 100 ms, and nothing shows that they have.
    pub fn await_gossip(&self) {
        thread::sleep(Duration::from_secs(1));
    }

    pub(crate) fn elect(&self, replica: usize, command: &str) {
        let node = &self.nodes[replica];
        let mut due = Instant::now();
        eventually("the replica is elected", || {
            if due <= Instant::now() {
                node.call(command);
                due = Instant::now() + ELECTION_RETRY;
            }
            node.is_primary()
        });
    }

    /// Moves the slot of `key` to the primary `to`.
    pub fn move_slot(&self, key: &str, to: usize, how: Migration) {
        let (source, target) = (&self.nodes[self.primary_of(key)], &self.nodes[to]);
        let slot = source.slot(key);
        match (how, source.flavor()) {
            (Migration::Legacy, _) => {
                source.begin_move(slot, target);
                source.finish_move(slot, target);
            }
            (Migration::Atomic, Flavor::Valkey91) => {
                let id = target.id();
                source.ok(format!(
                    "CLUSTER MIGRATESLOTS SLOTSRANGE {slot} {slot} NODE {id}"
                ));
            }
            (Migration::Atomic, _) => {
                target.ok(format!("CLUSTER MIGRATION IMPORT {slot} {slot}"));
            }
        }
        eventually("the slot moves", || self.primary_of(key) == to);
        self.await_agreement();
    }
}

impl Node {
    fn id(&self) -> String {
        self.ok("CLUSTER MYID").text()
    }

    pub fn slot(&self, key: &str) -> i64 {
        self.ok(["CLUSTER", "KEYSLOT", key]).int()
    }

    /// Whether it holds exactly the slots that it owns, unless one is half moved.
    fn has_its_locks(&self) -> bool {
        let nodes = self.ok("CLUSTER NODES").text();
        if self.setup.module.is_none() || nodes.contains('[') {
            return true;
        }
        let own = nodes.lines().find(|line| line.contains("myself"));
        let count = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let [first, last] = [first, last].map(|it| it.parse::<i64>().expect("a slot"));
            last - first + 1
        };
        let ranges = own.expect("it lists itself").split(' ').skip(8);
        self.info_int("fencepost_slots_awaited") == 0
            && self.info_int("fencepost_slots") == ranges.map(count).sum()
    }

    /// Each node's id, primary, epoch and slots, unless this node thinks that the cluster is down.
    fn view(&self) -> Option<Vec<String>> {
        let nodes = self.ok("CLUSTER NODES").text();
        let describe = |line: &str| {
            let fields: Vec<_> = line.split(' ').collect();
            // A node that has missed an epoch may claim a slot with the same one.
            let epoch = fields.get(8).map(|_| fields[6]);
            format!("{} {} {epoch:?} {:?}", fields[0], fields[3], &fields[8..])
        };
        let mut view: Vec<_> = nodes.lines().map(describe).collect();
        view.sort();
        let up = self.ok("CLUSTER INFO").text().contains("cluster_state:ok");
        up.then_some(view)
    }

    /// Starts a legacy move: from now on, keys that this node lacks are asked of `target`.
    pub fn begin_move(&self, slot: i64, target: &Self) {
        target.ok(format!("CLUSTER SETSLOT {slot} IMPORTING {}", self.id()));
        self.ok(format!("CLUSTER SETSLOT {slot} MIGRATING {}", target.id()));
    }

    /// Migrates the slot's keys until none is left, and hands the slot over.
    pub fn finish_move(&self, slot: i64, target: &Self) {
        eventually("the slot empties", || {
            let keys = self.ok(format!("CLUSTER GETKEYSINSLOT {slot} 100"));
            let keys: Vec<_> = keys.items().iter().map(Reply::text).collect();
            if !keys.is_empty() {
                self.migrate(&keys, target);
            }
            keys.is_empty()
        });
        for node in [target, self] {
            node.ok(format!("CLUSTER SETSLOT {slot} NODE {}", target.id()));
        }
    }

    pub fn migrate(&self, keys: &[impl AsRef<str>], target: &Self) {
        let port = target.port().to_string();
        let mut command = vec!["MIGRATE", "127.0.0.1", &port, "", "0", "30000", "KEYS"];
        command.extend(keys.iter().map(AsRef::as_ref));
        self.ok(command);
    }
}
