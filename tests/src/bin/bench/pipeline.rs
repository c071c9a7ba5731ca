//! One connection that takes and frees locks in batches, with no contention.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fencepost_tests::{Client, Server};

use crate::recipes::{self, Recipe};
use crate::rig::{Rig, apart, cpu_time, median, rules_command, take_turns};
use crate::wire::{Claim, Command, Connection, Expect};

pub const DEPTH: usize = 64;
pub const TTL_MS: i64 = 30_000;
pub const LONG_TTL_MS: i64 = 600_000;
const ROUND: Duration = Duration::from_millis(25);

pub struct Pipeline {
    pub server: Server,
    pub admin: Client,
    pub recipe: Recipe,
    pub depth: usize,
    pub ttl_ms: i64,
    /// Requests go round this many names. By default each has a new one.
    pub names: u64,
    connection: Connection,
    requests: u64,
    last_token: i64,
}

impl Pipeline {
    pub fn new(server: Server, recipe: impl FnOnce(&Server) -> Recipe) -> Result<Self> {
        Ok(Self {
            admin: server.client(),
            recipe: recipe(&server),
            depth: DEPTH,
            ttl_ms: TTL_MS,
            names: u64::MAX,
            connection: Connection::open(&server)?,
            requests: 0,
            last_token: 0,
            server,
        })
    }

    pub fn fencepost(server: Server) -> Result<Self> {
        Self::new(server, |_| recipes::fencepost(""))
    }

    /// With the stock policy, since the example cuts every TTL to 10 s.
    pub fn long_leases(rig: Rig) -> Result<Self> {
        let server = rig.without_policy("");
        server.ok(rules_command(10)?);
        let mut pipeline = Self::fencepost(server)?;
        pipeline.ttl_ms = LONG_TTL_MS;
        Ok(pipeline)
    }

    /// Takes `count` locks in one batch, each for a new owner.
    pub fn acquire(&mut self, count: usize) -> Result<Vec<Claim>> {
        let numbers = self.requests..self.requests + count as u64;
        self.requests = numbers.end;
        let claim = |number| Claim {
            name: number % self.names,
            owner: number,
            token: 0,
            ttl_ms: self.ttl_ms,
        };
        let mut claims: Vec<_> = numbers.map(claim).collect();
        exchange(&mut self.connection, &self.recipe.acquire, &mut claims)?;
        if self.recipe.acquire[0].expect == Expect::Token {
            for claim in &claims {
                ensure!(claim.token > self.last_token, "a token did not rise");
                self.last_token = claim.token;
            }
        }
        Ok(claims)
    }

    pub fn release(&mut self, claims: &mut [Claim]) -> Result<()> {
        exchange(&mut self.connection, &self.recipe.release, claims)
    }

    /// Sends `command` once for each claim, in one batch.
    pub fn send(&mut self, command: &Command, claims: &mut [Claim]) -> Result<()> {
        exchange(&mut self.connection, std::slice::from_ref(command), claims)
    }

    /// One batch of acquires and one of releases. Returns the number of pairs.
    pub fn pairs(&mut self) -> Result<usize> {
        let mut claims = self.acquire(self.depth)?;
        self.release(&mut claims)?;
        Ok(claims.len())
    }

    /// Takes `count` more locks and keeps them. Returns the time of the slowest batch.
    pub fn fill(&mut self, count: usize) -> Result<Duration> {
        apart(self.server.pid(), || {
            let mut slowest = Duration::ZERO;
            for done in (0..count).step_by(DEPTH) {
                let start = Instant::now();
                self.acquire(DEPTH.min(count - done))?;
                slowest = slowest.max(start.elapsed());
            }
            Ok(slowest)
        })
    }

    /// Repeats `batch` for one round. Returns the server's CPU seconds for each operation.
    pub fn cpu_per(&mut self, mut batch: impl FnMut(&mut Self) -> Result<usize>) -> Result<f64> {
        apart(self.server.pid(), || {
            // Another server has had the core, and its caches.
            batch(self)?;
            let (start, before) = (Instant::now(), cpu_time(&mut self.admin)?);
            let mut operations = batch(self)?;
            while start.elapsed() < ROUND {
                operations += batch(self)?;
            }
            Ok((cpu_time(&mut self.admin)? - before).as_secs_f64() / operations as f64)
        })
    }
}

fn exchange(connection: &mut Connection, step: &[Command], claims: &mut [Claim]) -> Result<()> {
    for claim in claims.iter() {
        step.iter()
            .for_each(|command| connection.push(command, claim));
    }
    connection.flush()?;
    for claim in claims {
        for command in step {
            let granted = command.accept(connection.answer()?, claim)?;
            ensure!(granted, "a free lock was refused");
        }
    }
    Ok(())
}

/// Each contender's median server CPU seconds for an acquire and its release.
pub fn cpu_per_pair<const N: usize>(
    contenders: &mut [Pipeline; N],
    rounds: usize,
) -> Result<[f64; N]> {
    let results = take_turns(contenders, rounds, |each| each.cpu_per(Pipeline::pairs))?;
    Ok(results.map(median))
}
