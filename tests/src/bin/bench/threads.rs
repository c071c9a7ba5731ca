//! Clients as applications run them: each a thread that sleeps until its reply comes.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fencepost_tests::Server;

use crate::pipeline::TTL_MS;
use crate::recipes::Recipe;
use crate::rig::cpu_time;
use crate::swarm::{Load, Outcome};
use crate::wire::{Claim, Command, Connection, Expect};

/// All of them want one name.
pub struct Threads {
    server: Server,
    recipe: Recipe,
    load: Load,
    clients: Vec<Client>,
    /// Whoever has the lock under test takes this too, so it is never found taken.
    last_token: Mutex<i64>,
}

struct Client {
    connection: Connection,
    claim: Claim,
}

impl Client {
    /// Says whether one of the replies was a grant.
    fn run(&mut self, step: &[Command]) -> Result<bool> {
        (step.iter()).for_each(|command| self.connection.push(command, &self.claim));
        self.connection.flush()?;
        let mut granted = false;
        for command in step {
            let accepted = command.accept(self.connection.answer()?, &mut self.claim)?;
            granted |= accepted && command.expect == Expect::Token;
        }
        Ok(granted)
    }

    /// Takes, holds and frees the lock. Gives when it was granted, and after how long a wait.
    fn cycle(
        &mut self,
        recipe: &Recipe,
        load: Load,
        last_token: &Mutex<i64>,
    ) -> Result<(Instant, Duration)> {
        self.claim.owner += load.clients as u64;
        let asked_at = Instant::now();
        let mut retries = recipe.retry.iter().cycle();
        let mut step = &recipe.acquire;
        while !self.run(step)? {
            step = retries
                .next()
                .ok_or_else(|| anyhow!("a lock was refused"))?;
        }
        let granted_at = Instant::now();
        {
            let last = last_token.try_lock();
            let mut last = last.map_err(|_| anyhow!("two clients hold one lock"))?;
            ensure!(self.claim.token > *last, "a token did not rise");
            *last = self.claim.token;
            while granted_at.elapsed() < load.hold {}
        }
        self.run(&recipe.release)?;
        Ok((granted_at, granted_at - asked_at))
    }
}

impl Threads {
    pub fn new(server: Server, load: Load, recipe: impl FnOnce(&Server) -> Recipe) -> Result<Self> {
        let client = |owner| {
            Ok(Client {
                connection: Connection::open(&server)?,
                claim: Claim {
                    owner,
                    ttl_ms: TTL_MS,
                    ..Claim::default()
                },
            })
        };
        Ok(Self {
            clients: (0..load.clients as u64)
                .map(client)
                .collect::<Result<_>>()?,
            recipe: recipe(&server),
            server,
            load,
            last_token: Mutex::new(0),
        })
    }

    pub fn round(&mut self) -> Result<Outcome> {
        let (recipe, load, last_token) = (&self.recipe, self.load, &self.last_token);
        // Time for the threads to start and queue.
        let start = Instant::now() + load.round / 2;
        let end = start + load.round;
        let work = |index: usize, client: &mut Client| {
            let mut grants = Vec::new();
            while Instant::now() < end {
                let (at, wait) = client.cycle(recipe, load, last_token)?;
                grants.push((at, (index, wait)));
            }
            anyhow::Ok(grants)
        };
        let mut admin = self.server.client();
        let before = cpu_time(&mut admin)?;
        let grants = thread::scope(|scope| {
            let threads: Vec<_> = (self.clients.iter_mut().enumerate())
                .map(|(index, client)| scope.spawn(move || work(index, client)))
                .collect();
            let grants = threads.into_iter().map(|it| it.join().expect("no panic"));
            grants.collect::<Result<Vec<_>>>()
        })?;
        let mut grants = grants.concat();
        let cpu_per_grant = (cpu_time(&mut admin)? - before).as_secs_f64() / grants.len() as f64;
        grants.retain(|&(at, _)| start <= at);
        grants.sort();
        let in_time = grants.partition_point(|&(at, _)| at < end);
        let grants: Vec<_> = grants.into_iter().map(|(_, grant)| grant).collect();
        Outcome::new(load.clients, &grants, in_time, load.round, cpu_per_grant)
    }
}
