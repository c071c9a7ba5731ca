//! The faults. Each one strikes, lasts a while and is mended before the next, and none goes
//! beyond what the lock promises to survive.

use std::thread::sleep;
use std::time::Duration;

use rand::prelude::*;

use super::recipe::{Recipe, TAGS};
use super::router::{Address, Router};
use super::workload::LEASE_MS;
use super::{Plan, Shape};
use crate::{Deployment, Flavor, Link, Migration, Proxy, Server, WallClock};

const PERSISTENCE: [&str; 4] = [
    "",
    "--save 1 1",
    "--appendonly yes",
    "--appendonly yes --aof-use-rdb-preamble no --auto-aof-rewrite-min-size 256kb",
];
const EVICTION_POLICIES: [&str; 4] = [
    "allkeys-lru",
    "allkeys-random",
    "volatile-lru",
    "volatile-ttl",
];
const HOUR_S: i64 = 3_600;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// `kill -9` of a primary, and a restart in the same directory.
    Crash,
    ReplicaCrash,
    /// `SIGSTOP` of a primary.
    Freeze,
    ReplicaFreeze,
    /// Between a primary and half the clients.
    CutClients,
    DelayClients,
    DropReplies,
    /// Between a primary and its replica.
    CutReplication,
    DelayReplication,
    MemoryPressure,
    /// A primary's wall clock jumps by an hour, and later back.
    ClockStep,
    /// Replication stalls, the primary is killed, and the replica is promoted.
    Failover,
    /// `FAILOVER` or `CLUSTER FAILOVER`.
    Switchover,
    Reshard(Migration),
    PolicySwap,
}

impl Fault {
    pub const ALL: [Self; 16] = [
        Self::Crash,
        Self::ReplicaCrash,
        Self::Freeze,
        Self::ReplicaFreeze,
        Self::CutClients,
        Self::DelayClients,
        Self::DropReplies,
        Self::CutReplication,
        Self::DelayReplication,
        Self::MemoryPressure,
        Self::ClockStep,
        Self::Failover,
        Self::Switchover,
        Self::Reshard(Migration::Legacy),
        Self::Reshard(Migration::Atomic),
        Self::PolicySwap,
    ];

    pub fn applies(self, shape: Shape, flavor: Flavor) -> bool {
        match self {
            Self::ReplicaCrash
            | Self::ReplicaFreeze
            | Self::CutReplication
            | Self::DelayReplication
            | Self::Failover
            | Self::Switchover => shape != Shape::Single,
            Self::Reshard(how) => {
                shape == Shape::Cluster && Migration::all_on(flavor).contains(&how)
            }
            // Cluster's own failure detection runs on the wall clock.
            Self::ClockStep => shape != Shape::Cluster,
            _ => true,
        }
    }
}

pub struct Nemesis {
    pub site: Deployment,
    /// For each node, the proxy through which half the clients reach it.
    fronts: Vec<Proxy>,
    /// For each node, its wall clock and the seconds by which that is always wrong.
    clocks: Vec<(WallClock, i64)>,
    rng: StdRng,
}

impl Nemesis {
    pub fn deploy(plan: &Plan, mut rng: StdRng) -> Self {
        let mut setup = Server::builder(plan.flavor)
            .args(PERSISTENCE.choose(&mut rng).expect("some settings"))
            .args(plan.settings);
        if plan.recipe == Recipe::SetNx {
            setup = setup.without_module();
        }
        if plan.flavor == Flavor::Valkey91 {
            // Eight I/O threads that never sleep would leave a small machine no time for any grant.
            setup = setup.args("--io-threads-always-active no");
        }
        let skews = (0..6).map(|_| rng.random_range(-2..=2));
        let clocks: Vec<_> = skews.map(|skew| (WallClock::ahead(skew), skew)).collect();
        let setup = |node: usize| clocks[node].0.drive(setup.clone());
        let site = match plan.shape {
            Shape::Single => Deployment::single(setup(0)),
            Shape::Pair => Deployment::pair(setup(0), setup(1)),
            Shape::Cluster => Deployment::cluster(true, setup),
        };
        for tag in TAGS {
            let primary = site.primary_of(tag);
            clocks[primary].0.assert_reached(&site.nodes[primary], tag);
        }
        let fronts = site
            .nodes
            .iter()
            .map(|node| Proxy::to(node.port()))
            .collect();
        Self {
            site,
            fronts,
            clocks,
            rng,
        }
    }

    pub fn router(&self, proxied: bool) -> Router {
        let nodes = self.site.nodes.iter().zip(&self.fronts);
        Router::new(nodes.map(|(node, front)| Address {
            dialled: if proxied { front.port() } else { node.port() },
            announced: node.feed.port(),
        }))
    }

    pub fn strike(&mut self, fault: Fault) {
        let tag = *TAGS.choose(&mut self.rng).expect("some tags");
        // From well within a lease to beyond both a lease and `sync-timeout`.
        let span = Duration::from_millis(self.rng.random_range(200..1_300));
        let delay = Link::Delayed(Duration::from_millis(self.rng.random_range(5..300)));
        let site = &mut self.site;
        let primary = site.primary_of(tag);
        let disturb = |proxy: &Proxy, link| {
            proxy.set(link);
            sleep(span);
            proxy.set(Link::Open);
        };
        let freeze = |server: &Server| {
            server.freeze();
            sleep(span);
            server.thaw();
        };
        match fault {
            Fault::Crash => site.nodes[primary].restart(),
            Fault::ReplicaCrash => site.rejoin(site.replica_of(primary), primary),
            Fault::Freeze => freeze(&site.nodes[primary]),
            Fault::ReplicaFreeze => freeze(&site.nodes[site.replica_of(primary)]),
            Fault::CutClients => disturb(&self.fronts[primary], Link::Cut),
            Fault::DelayClients => disturb(&self.fronts[primary], delay),
            Fault::DropReplies => disturb(&self.fronts[primary], Link::Deaf),
            Fault::CutReplication => disturb(&site.nodes[primary].feed, Link::Cut),
            Fault::DelayReplication => disturb(&site.nodes[primary].feed, delay),
            Fault::MemoryPressure => squeeze(&site.nodes[primary], tag, &mut self.rng),
            Fault::ClockStep => {
                let (clock, skew) = &self.clocks[primary];
                clock.set(skew + if self.rng.random() { HOUR_S } else { -HOUR_S });
                clock.assert_reached(&site.nodes[primary], tag);
                sleep(span);
                clock.set(*skew);
                // A failover or restart is only covered once the leases stamped meanwhile are over.
                sleep(Duration::from_millis(LEASE_MS.end));
            }
            Fault::Failover => {
                let replica = site.replica_of(primary);
                site.nodes[primary].feed.set(Link::Stalled);
                sleep(span);
                site.fail_over(primary, replica);
                site.rejoin(primary, replica);
            }
            Fault::Switchover => site.switch_over(primary, site.replica_of(primary)),
            Fault::Reshard(how) => {
                let others = site.primaries().into_iter().filter(|&node| node != primary);
                site.move_slot(
                    tag,
                    others.choose(&mut self.rng).expect("three shards"),
                    how,
                );
            }
            Fault::PolicySwap => swap_policy(&site.nodes[primary], &mut self.rng),
        }
        site.settle();
        sleep(span / 2);
    }
}

/// Evicts with a stream of cache entries, and then with a limit that nothing can meet.
fn squeeze(server: &Server, tag: &str, rng: &mut StdRng) {
    let mut client = server.client();
    let policy = EVICTION_POLICIES.choose(rng).expect("some policies");
    let limit = client.info_int("used_memory") + 200_000;
    client.ok(format!(
        "CONFIG SET maxmemory-policy {policy} maxmemory {limit}"
    ));
    let filler = "x".repeat(10_000);
    for entry in 0..300 {
        client.call(format!("SET {tag}cache:{entry} {filler} PX 5000"));
    }
    client.ok("CONFIG SET maxmemory 1");
    sleep(Duration::from_millis(rng.random_range(20..200)));
    client.ok("CONFIG SET maxmemory 0");
}

/// Loads policies that change the leases and shuffle the queue, and sometimes unloads the last.
fn swap_policy(server: &Server, rng: &mut StdRng) {
    for _ in 0..3 {
        let (ttl_ms, shuffle) = (rng.random_range(LEASE_MS), rng.random_range(0..16));
        let policy = format!(
            r#"(module
                (memory (export "memory") 1)
                (global $arrivals (mut i64) (i64.const 0))
                (func (export "fencepost_abi_1") (result i32) (i32.const 1024))
                (func (export "on_acquire") (result i64) (i64.const {ttl_ms}))
                (func (export "on_renew") (result i64) (i64.const {ttl_ms}))
                (func (export "on_queue") (result i64)
                    (global.set $arrivals (i64.add (global.get $arrivals) (i64.const 1)))
                    (i64.xor (global.get $arrivals) (i64.const {shuffle}))))"#
        );
        server.ok(["LOCK.POLICY", "LOAD", &policy]);
        sleep(Duration::from_millis(100));
    }
    if rng.random() {
        server.ok("LOCK.POLICY UNLOAD");
    }
}
