//! Connections that take and free locks in batches, with no contention.

use std::slice;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fencepost_tests::{Client, Server};

use crate::recipes::{self, Recipe};
use crate::rig::{Rig, apart, cpu_time, median, rules_command, take_turns};
use crate::stall::Stall;
use crate::wire::{Claim, Command, Connection, Expect};

pub const DEPTH: usize = 64;
pub const TTL_MS: i64 = 30_000;
const LONG_TTL_MS: i64 = 600_000;
const ROUND: Duration = Duration::from_millis(25);

/// Several connections keep the server busy. With one, it sleeps after each batch, and in a
/// virtual machine that costs more than dozens of commands.
#[derive(Clone, Copy)]
pub struct Shape {
    pub connections: usize,
    pub depth: usize,
}

impl Shape {
    pub const DEEP: Self = Self {
        connections: 4,
        depth: DEPTH,
    };
    pub const WIDE: Self = Self {
        connections: 64,
        depth: 1,
    };
    pub const LONE: Self = Self {
        connections: 1,
        depth: 1,
    };

    pub fn in_flight(self) -> usize {
        self.connections * self.depth
    }
}

/// A connection, and the batch that it is working on.
struct Lane {
    connection: Connection,
    claims: Vec<Claim>,
    last_token: i64,
}

impl Lane {
    fn send(&mut self, step: &[Command]) -> Result<()> {
        for claim in &self.claims {
            for command in step {
                self.connection.push(command, claim);
            }
        }
        self.connection.flush()
    }

    fn check(&mut self, step: &[Command]) -> Result<()> {
        for claim in &mut self.claims {
            for command in step {
                let granted = command.accept(self.connection.answer()?, claim)?;
                ensure!(granted, "a free lock was refused");
                if command.expect == Expect::Token {
                    ensure!(claim.token > self.last_token, "a token did not rise");
                    self.last_token = claim.token;
                }
            }
        }
        Ok(())
    }
}

pub struct Pipeline {
    pub server: Server,
    pub admin: Client,
    pub ttl_ms: i64,
    /// Requests go round this many names. By default each has a new one.
    pub names: u64,
    recipe: Recipe,
    lanes: Vec<Lane>,
    depth: usize,
    requests: u64,
}

impl Pipeline {
    pub fn new(server: Server, recipe: impl FnOnce(&Server) -> Recipe) -> Result<Self> {
        let mut pipeline = Self {
            admin: server.client(),
            ttl_ms: TTL_MS,
            names: u64::MAX,
            recipe: recipe(&server),
            lanes: Vec::new(),
            depth: 0,
            requests: 0,
            server,
        };
        pipeline.shape(Shape::DEEP)?;
        Ok(pipeline)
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

    pub fn long_set_nx(rig: Rig) -> Result<Self> {
        let mut pipeline = Self::new(rig.plain(""), recipes::set_nx)?;
        pipeline.ttl_ms = LONG_TTL_MS;
        Ok(pipeline)
    }

    pub fn shape(&mut self, shape: Shape) -> Result<()> {
        let lane = |_| {
            Ok(Lane {
                connection: Connection::open(&self.server)?,
                claims: Vec::new(),
                last_token: 0,
            })
        };
        self.lanes = (0..shape.connections).map(lane).collect::<Result<_>>()?;
        self.depth = shape.depth;
        Ok(())
    }

    /// Asks for `count` locks, each for a new owner.
    fn ask(&mut self, lane: usize, count: usize) -> Result<()> {
        let numbers = self.requests..self.requests + count as u64;
        self.requests = numbers.end;
        let lane = &mut self.lanes[lane];
        lane.claims.clear();
        lane.claims.extend(numbers.map(|number| Claim {
            name: number % self.names,
            owner: number,
            token: 0,
            ttl_ms: self.ttl_ms,
        }));
        lane.send(&self.recipe.acquire)
    }

    /// Takes `count` locks in one batch.
    pub fn acquire(&mut self, count: usize) -> Result<&[Claim]> {
        self.ask(0, count)?;
        self.lanes[0].check(&self.recipe.acquire)?;
        Ok(&self.lanes[0].claims)
    }

    pub fn release(&mut self, claims: &[Claim]) -> Result<()> {
        let lane = &mut self.lanes[0];
        lane.claims = claims.into();
        lane.send(&self.recipe.release)?;
        lane.check(&self.recipe.release)
    }

    /// Takes `count` more locks and keeps them.
    pub fn fill(&mut self, mut count: usize) -> Result<Stall> {
        self.spinning(|this| {
            Stall::during(this.server.pid(), || {
                count -= this.acquire(DEPTH.min(count))?.len();
                Ok(count > 0)
            })
        })
    }

    /// A batch of acquires and one of releases on each connection. Returns the number of pairs.
    pub fn pairs(&mut self) -> Result<usize> {
        self.pairs_until(Instant::now())
    }

    fn pairs_until(&mut self, end: Instant) -> Result<usize> {
        let before = self.requests;
        (0..self.lanes.len()).try_for_each(|lane| self.ask(lane, self.depth))?;
        loop {
            for lane in &mut self.lanes {
                lane.check(&self.recipe.acquire)?;
                lane.send(&self.recipe.release)?;
            }
            let again = Instant::now() < end;
            for lane in 0..self.lanes.len() {
                self.lanes[lane].check(&self.recipe.release)?;
                if again {
                    self.ask(lane, self.depth)?;
                }
            }
            if !again {
                return Ok((self.requests - before) as usize);
            }
        }
    }

    /// One round. Returns the server's CPU seconds for an acquire and its release.
    pub fn cpu_per_pair(&mut self) -> Result<f64> {
        self.cpu_per(Self::pairs_until)
    }

    /// One round of `command`, sent for each of `claims` again and again.
    pub fn cpu_per_command(&mut self, command: &Command, claims: &[Claim]) -> Result<f64> {
        let step = slice::from_ref(command);
        self.cpu_per(|this, end| {
            let mut count = 0;
            for lane in &mut this.lanes {
                lane.claims = claims.into();
                lane.send(step)?;
            }
            loop {
                let again = Instant::now() < end;
                for lane in &mut this.lanes {
                    lane.check(step)?;
                    count += claims.len();
                    if again {
                        lane.send(step)?;
                    }
                }
                if !again {
                    return Ok(count);
                }
            }
        })
    }

    fn cpu_per(&mut self, run_until: impl Fn(&mut Self, Instant) -> Result<usize>) -> Result<f64> {
        self.spinning(|this| {
            // Another server has had the core, and its caches.
            run_until(this, Instant::now())?;
            let before = cpu_time(&mut this.admin)?;
            let operations = run_until(this, Instant::now() + ROUND)?;
            Ok((cpu_time(&mut this.admin)? - before).as_secs_f64() / operations as f64)
        })
    }

    /// Runs `work` on a core of its own without sleeping, so that the server never has to wake it.
    fn spinning<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let spin = |this: &Self, on| {
            let mut streams = this.lanes.iter().map(|lane| &lane.connection.stream);
            streams.try_for_each(|stream| stream.set_nonblocking(on))
        };
        spin(self, true)?;
        let value = apart(self.server.pid(), || work(self))?;
        spin(self, false)?;
        Ok(value)
    }
}

/// Each contender's median server CPU seconds for an acquire and its release.
pub fn cpu_per_pair<const N: usize>(
    contenders: &mut [Pipeline; N],
    rounds: usize,
) -> Result<[f64; N]> {
    Ok(take_turns(contenders, rounds, Pipeline::cpu_per_pair)?.map(median))
}
