//! Servers that work together, with a proxy on every replication link so that it can fail.

use std::ops::{Deref, DerefMut};

use crate::{Client, Link, Proxy, Reply, Server, ServerBuilder, eventually, wait_for};

pub struct Node {
    server: Server,
    /// How this node's replicas reach it.
    pub feed: Proxy,
}

impl Node {
    /// Starts a server. `announce` gives the arguments that depend on the port of its feed.
    pub(crate) fn start_with(setup: ServerBuilder, announce: impl Fn(u16) -> String) -> Self {
        let mut server = setup.stopped();
        let feed = Proxy::to(server.port());
        server.setup = server.setup.clone().args(&announce(feed.port()));
        server.restart();
        Self { server, feed }
    }

    pub fn start(setup: ServerBuilder) -> Self {
        Self::start_with(setup, |_| String::new())
    }

    pub fn is_primary(&self) -> bool {
        self.ok("ROLE").items()[0] == "master"
    }

    /// Whether this node replicates the one whose feed listens on `port`.
    fn follows(&self, port: u16) -> bool {
        let role = self.ok("ROLE");
        matches!(role.items(), [_, _, at, state, _] if *at == i64::from(port) && *state == "connected")
    }

    /// Points this node at the feed on `port`.
    pub fn replicate(&self, port: u16) {
        self.ok(format!("REPLICAOF 127.0.0.1 {port}"));
    }

    /// Restarts as a replica from the first moment, so that no client finds a second primary.
    pub fn restart_behind(&mut self, port: u16) {
        let usual = self.setup.clone();
        self.setup = usual.clone().args(&format!("--replicaof 127.0.0.1 {port}"));
        self.restart();
        self.setup = usual;
    }
}

impl Deref for Node {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl DerefMut for Node {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.server
    }
}

/// One server, a primary with a replica, or a cluster. Nodes are named by their index.
pub struct Deployment {
    pub nodes: Vec<Node>,
    pub(crate) clustered: bool,
    pub(crate) replicated: bool,
}

impl Deployment {
    pub fn single(setup: ServerBuilder) -> Self {
        Self {
            nodes: vec![Node::start(setup)],
            clustered: false,
            replicated: false,
        }
    }

    /// Node 0 is the primary, and its grants wait for node 1.
    pub fn pair(primary: ServerBuilder, replica: ServerBuilder) -> Self {
        let mut pair = Self::single(primary);
        pair.nodes.push(Node::start(replica));
        pair.replicated = true;
        pair.nodes[1].replicate(pair.nodes[0].feed.port());
        pair.settle();
        pair
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = (usize, &Node)> {
        let nodes = self.nodes.iter().enumerate();
        nodes.filter(|(_, node)| Client::try_connect(node.port()).is_ok())
    }

    /// The primary that serves `key`, once there is one.
    pub fn primary_of(&self, key: &str) -> usize {
        let owns = |reply: Reply| matches!(reply, Reply::Int(_)) || reply.is_error("ASK");
        let serves = |node: &Node| node.is_primary() && owns(node.call(["EXISTS", key]));
        wait_for("a primary serves the key", || {
            Some(self.running().find(|(_, node)| serves(node))?.0)
        })
    }

    /// The replica of `primary`, once its link is up.
    pub fn replica_of(&self, primary: usize) -> usize {
        let port = self.nodes[primary].feed.port();
        wait_for("a replica attaches", || {
            Some(self.running().find(|(_, node)| node.follows(port))?.0)
        })
    }

    pub fn primaries(&self) -> Vec<usize> {
        let primaries = self.running().filter(|(_, node)| node.is_primary());
        primaries.map(|(index, _)| index).collect()
    }

    /// Waits until every node serves, and every replica is in step and counts for confirmation.
    pub fn settle(&self) {
        if self.clustered {
            self.await_agreement();
        }
        for primary in self.primaries().into_iter().filter(|_| self.replicated) {
            let (replica, primary) = (&self.nodes[self.replica_of(primary)], &self.nodes[primary]);
            replica.catch_up(primary);
            let setting = primary.ok("CONFIG GET fencepost.sync-replicas");
            if setting.items().last().is_some_and(|value| *value == "auto") {
                primary.await_info("fencepost_sync_replicas", 1);
            }
        }
    }

    /// Kills `primary`, loses what its feed still holds, and promotes `replica`.
    pub fn fail_over(&mut self, primary: usize, replica: usize) {
        self.nodes[primary].kill();
        self.nodes[primary].feed.set(Link::Cut);
        self.nodes[primary].feed.set(Link::Open);
        self.promote(replica, "CLUSTER FAILOVER FORCE");
    }

    /// Restarts a node as the replica of `primary`.
    pub fn rejoin(&mut self, node: usize, primary: usize) {
        let port = self.nodes[primary].feed.port();
        if self.clustered {
            self.nodes[node].restart();
        } else {
            self.nodes[node].restart_behind(port);
        }
        eventually("the node rejoins", || self.nodes[node].follows(port));
    }

    /// Swaps the roles of two live nodes, with the server's own coordinated failover.
    pub fn switch_over(&self, primary: usize, replica: usize) {
        let (old, new) = (&self.nodes[primary], &self.nodes[replica]);
        if self.clustered {
            self.promote(replica, "CLUSTER FAILOVER");
        } else {
            old.ok("FAILOVER");
            old.await_info("master_failover_state", "no-failover");
            old.replicate(new.feed.port());
        }
        eventually("the roles swap", || old.follows(new.feed.port()));
    }

    fn promote(&self, replica: usize, cluster_command: &str) {
        if self.clustered {
            self.elect(replica, cluster_command);
        } else {
            self.nodes[replica].ok("REPLICAOF NO ONE");
        }
    }
}
