//! A real Redis Cluster of three shards: forming it, elections and slot moves.

use std::io::{Read, Seek, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::deployment::Node;
use crate::{Deployment, Flavor, Reply, ServerBuilder, eventually, wait_for};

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

fn announce(feed: u16) -> String {
    format!("{CLUSTER_ARGS} --cluster-announce-port {feed}")
}

impl Deployment {
    /// Nodes 0 to 2 serve the tags `{b}`, `{c}` and `{a}`. Nodes 3 to 5, if any, replicate them.
    /// Nodes announce their feeds, so redirections name those ports.
    pub fn cluster(replicated: bool, setup: impl Fn(usize) -> ServerBuilder) -> Self {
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

    /// Adds a primary that has no slot and no replica, and gives its index.
    pub fn add_node(&mut self, setup: ServerBuilder) -> usize {
        self.nodes.push(Node::start_with(setup, announce));
        self.introduce(self.nodes.len() - 1);
        self.nodes.len() - 1
    }

    /// Has a node that is in no cluster meet all others.
    pub fn introduce(&self, newcomer: usize) {
        for (_, other) in self.running().filter(|(index, _)| *index != newcomer) {
            self.nodes[newcomer].ok(format!("CLUSTER MEET 127.0.0.1 {}", other.port()));
        }
        self.await_agreement();
    }

    /// Sends a command to the node `first`, and follows redirections and resends as a client would.
    #[track_caller]
    pub fn route(&self, first: usize, command: &str) -> Reply {
        let named_in = |reply: &Reply, code| {
            let text = reply.is_error(code).then(|| reply.error(code))?;
            let is_named = |node: &Node| text.ends_with(&format!(":{}", node.feed.port()));
            self.nodes.iter().position(is_named)
        };
        let mut node = first;
        wait_for(&format!("an answer to {command}"), || {
            let mut reply = self.nodes[node].call(command);
            if let Some(importer) = named_in(&reply, "ASK") {
                reply = self.nodes[importer].asking(command);
            }
            node = named_in(&reply, "MOVED").unwrap_or(node);
            let codes = ["MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN"];
            (!codes.iter().any(|code| reply.is_error(code))).then_some(reply)
        })
    }

    /// Whether all running nodes are up and give the same role and slots to each node.
    pub fn agrees(&self) -> bool {
        let views: Vec<_> = self.running().map(|(_, node)| node.view()).collect();
        views.iter().all(|view| view.is_some() && *view == views[0])
    }

    /// Waits until the nodes agree, and each primary has the locks of its slots.
    pub fn await_agreement(&self) {
        eventually("the cluster agrees", || self.agrees());
        eventually("each primary has the locks of its slots", || {
            (self.running()).all(|(_, node)| node.has_its_locks())
        });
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
        self.reassign_slot(key, to, how);
        self.await_agreement();
    }

    /// The same, without waiting for the slot's locks to follow.
    pub fn reassign_slot(&self, key: &str, to: usize, how: Migration) {
        let (source, target) = (&self.nodes[self.primary_of(key)], &self.nodes[to]);
        let slot = source.slot(key);
        match how {
            Migration::Legacy => {
                source.begin_move(slot, target);
                source.finish_move(slot, target);
            }
            Migration::Atomic => {
                let (node, command) = source.atomic_move(slot, target);
                node.ok(command);
            }
        }
        eventually("the slot moves", || self.primary_of(key) == to);
        eventually("the cluster agrees", || self.agrees());
    }
}

impl Node {
    pub fn id(&self) -> String {
        self.ok("CLUSTER MYID").text()
    }

    pub fn slot(&self, key: &str) -> i64 {
        self.ok(["CLUSTER", "KEYSLOT", key]).int()
    }

    /// Runs a command as a client does that has been sent here with `ASK`.
    pub fn asking(&self, command: &str) -> Reply {
        self.client().pipeline(["ASKING", command]).remove(1)
    }

    /// Its own line of `CLUSTER NODES`, from the first slot on.
    fn claims(&self) -> Vec<String> {
        let nodes = self.ok("CLUSTER NODES").text();
        let own = nodes.lines().find(|line| line.contains("myself"));
        let fields = own.expect("it lists itself").split(' ');
        fields.skip(8).map(str::to_owned).collect()
    }

    /// The slots that it believes to be its own.
    pub fn owned_slots(&self) -> Vec<i64> {
        let slots = |range: &String| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let [first, last] = [first, last].map(|it| it.parse::<i64>().expect("a slot"));
            first..=last
        };
        let claims = self.claims();
        let ranges = claims.iter().filter(|it| !it.starts_with('['));
        ranges.flat_map(slots).collect()
    }

    /// Whether it holds exactly the slots that it owns, unless one is half moved.
    pub fn has_its_locks(&self) -> bool {
        let is_moving = || self.claims().iter().any(|it| it.starts_with('['));
        if self.setup.module.is_none() || is_moving() {
            return true;
        }
        self.info_int("fencepost_slots_awaited") == 0
            && self.info_int("fencepost_slots") == self.owned_slots().len() as i64
    }

    /// Each node's id, primary, epoch and slots, unless this node thinks that the cluster is down.
    fn view(&self) -> Option<Vec<String>> {
        let nodes = self.ok("CLUSTER NODES").text();
        let describe = |line: &str| {
            let fields: Vec<_> = line.split(' ').collect();
            // A Valkey replica may go on showing a move that its primary has ended.
            let slots = if fields[3] == "-" { &fields[8..] } else { &[] };
            // A node that has missed an epoch may claim a slot with the same one.
            let epoch = slots.first().map(|_| fields[6]);
            format!("{} {} {epoch:?} {slots:?}", fields[0], fields[3])
        };
        let mut view: Vec<_> = nodes.lines().map(describe).collect();
        view.sort();
        let up = self.ok("CLUSTER INFO").text().contains("cluster_state:ok");
        up.then_some(view)
    }

    /// The command that starts an atomic move, and which of the two nodes takes it.
    pub fn atomic_move<'a>(&'a self, slot: i64, target: &'a Self) -> (&'a Self, String) {
        match self.flavor() {
            Flavor::Valkey91 => {
                let range = format!("SLOTSRANGE {slot} {slot} NODE {}", target.id());
                (self, format!("CLUSTER MIGRATESLOTS {range}"))
            }
            _ => (target, format!("CLUSTER MIGRATION IMPORT {slot} {slot}")),
        }
    }

    /// Runs `redis-cli --cluster VERB` with this node's address, and says yes to every question.
    /// Gives what it printed, as an error if it failed.
    pub fn manage(&self, verb: &str, options: &str) -> Result<String, String> {
        let mut output = tempfile::tempfile().expect("make a temporary file");
        let mut tool = Command::new(self.flavor().program("cli"))
            .args([
                "--cluster",
                verb,
                &format!("127.0.0.1:{}", self.feed.port()),
            ])
            .args(options.split_ascii_whitespace())
            .stdin(Stdio::piped())
            .stdout(output.try_clone().expect("share the file"))
            .stderr(output.try_clone().expect("share the file"))
            .spawn()
            .expect("start the server's command line tool");
        // It may have ended without a question.
        _ = (tool.stdin.take().expect("a pipe")).write_all(&b"yes\n".repeat(4));
        let status = wait_for("the tool ends", || tool.try_wait().expect("poll the tool"));
        let mut text = String::new();
        output.rewind().expect("rewind the file");
        output.read_to_string(&mut text).expect("read the file");
        if status.success() {
            Ok(text)
        } else {
            Err(text)
        }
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
        let assign = format!("CLUSTER SETSLOT {slot} NODE {}", target.id());
        target.ok(&assign);
        // With its last slot gone, it may have become a replica already.
        let reply = self.call(&assign);
        assert!(reply == "OK" || !self.is_primary(), "{assign}: {reply:?}");
    }

    pub fn migrate(&self, keys: &[impl AsRef<str>], target: &Self) {
        let port = target.port().to_string();
        let mut command = vec!["MIGRATE", "127.0.0.1", &port, "", "0", "30000", "KEYS"];
        command.extend(keys.iter().map(AsRef::as_ref));
        self.ok(command);
    }
}
