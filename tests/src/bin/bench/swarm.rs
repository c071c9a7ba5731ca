//! Many clients on one thread. Each takes a lock, holds it, frees it and asks again at once.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fencepost_tests::{PATIENCE, Server};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::pipeline::TTL_MS;
use crate::recipes::Recipe;
use crate::rig::{apart, cpu_time, percentile};
use crate::wire::{Claim, Command, Connection, Expect};

#[derive(Clone, Copy)]
pub struct Load {
    pub clients: usize,
    /// Either all clients want one name, or each wants its own.
    pub contended: bool,
    pub hold: Duration,
    pub round: Duration,
}

#[derive(Clone, Copy)]
pub struct Outcome {
    pub grants_per_second: f64,
    pub cpu_per_grant: f64,
    /// Seconds from first asking to the grant. Waits that outlast the round count in full.
    pub p99_wait: f64,
    /// Jain's index of the clients' grants: 1 if all got as many, 1/n if one got them all.
    pub fairness: f64,
}

impl Outcome {
    /// `grants` are who got each, and after how long a wait. The first `in_time` came in `elapsed`.
    pub fn new(
        clients: usize,
        grants: &[(usize, Duration)],
        in_time: usize,
        elapsed: Duration,
        cpu_per_grant: f64,
    ) -> Result<Self> {
        ensure!(in_time > 0, "a round passed with no grant");
        let mut shares = vec![0.0; clients];
        for &(index, _) in &grants[..in_time] {
            shares[index] += 1.0;
        }
        let count = in_time as f64;
        let squares: f64 = shares.iter().map(|share| share * share).sum();
        Ok(Self {
            grants_per_second: count / elapsed.as_secs_f64(),
            cpu_per_grant,
            p99_wait: percentile(grants.iter().map(|grant| grant.1.as_secs_f64()), 99),
            fairness: count * count / (clients as f64 * squares),
        })
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Acquire,
    Retry(usize),
    Release,
}

impl Phase {
    fn step(self, recipe: &Recipe) -> &[Command] {
        match self {
            Self::Acquire => &recipe.acquire,
            Self::Retry(index) => &recipe.retry[index],
            Self::Release => &recipe.release,
        }
    }
}

struct Member {
    connection: Connection,
    claim: Claim,
    phase: Phase,
    /// Replies so far to the phase's commands, and whether one was a grant.
    replies: usize,
    granted: bool,
    asked_at: Instant,
}

pub struct Swarm {
    pub server: Server,
    recipe: Recipe,
    load: Load,
    poll: Poll,
    members: Vec<Member>,
    requests: u64,
    /// Who holds a lock, and who sleeps before a retry, each with the time at which that ends.
    holders: VecDeque<(Instant, usize)>,
    sleepers: VecDeque<(Instant, usize)>,
    last_tokens: Vec<i64>,
    /// Members in the middle of a cycle.
    busy: usize,
    stopping: bool,
    /// Who got each grant, and after how long a wait.
    grants: Vec<(usize, Duration)>,
}

impl Swarm {
    pub fn new(server: Server, load: Load, recipe: impl FnOnce(&Server) -> Recipe) -> Result<Self> {
        let poll = Poll::new()?;
        let mut members = Vec::new();
        for index in 0..load.clients {
            let mut connection = Connection::open(&server)?;
            // The reply shows that the server has room for this client.
            connection.push(&Command::new("PING", Expect::Any), &Claim::default());
            connection.flush()?;
            connection.answer()?;
            let source = &mut SourceFd(&connection.stream.as_raw_fd());
            poll.registry()
                .register(source, Token(index), Interest::READABLE)?;
            connection.stream.set_nonblocking(true)?;
            members.push(Member {
                connection,
                claim: Claim {
                    name: if load.contended { 0 } else { index as u64 },
                    ttl_ms: TTL_MS,
                    ..Claim::default()
                },
                phase: Phase::Acquire,
                replies: 0,
                granted: false,
                asked_at: Instant::now(),
            });
        }
        Ok(Self {
            recipe: recipe(&server),
            server,
            load,
            poll,
            members,
            requests: 0,
            holders: VecDeque::new(),
            sleepers: VecDeque::new(),
            last_tokens: vec![0; load.clients],
            busy: 0,
            stopping: false,
            grants: Vec::new(),
        })
    }

    pub fn round(&mut self) -> Result<Outcome> {
        if self.load.contended {
            apart(self.server.pid(), || self.measure())
        } else {
            self.measure()
        }
    }

    fn measure(&mut self) -> Result<Outcome> {
        let mut admin = self.server.client();
        (self.busy, self.stopping) = (self.members.len(), false);
        (0..self.members.len()).try_for_each(|index| self.begin(index))?;
        self.run_for(self.load.round / 5)?;

        let (before, start) = (cpu_time(&mut admin)?, Instant::now());
        self.grants.clear();
        self.run_for(self.load.round)?;
        let (elapsed, cpu) = (start.elapsed(), cpu_time(&mut admin)? - before);
        let in_time = self.grants.len();

        self.stopping = true;
        self.run_for(PATIENCE)?;
        ensure!(self.busy == 0, "{} clients were never served", self.busy);
        let cpu_per_grant = cpu.as_secs_f64() / in_time as f64;
        Outcome::new(
            self.members.len(),
            &self.grants,
            in_time,
            elapsed,
            cpu_per_grant,
        )
    }

    fn run_for(&mut self, time: Duration) -> Result<()> {
        // With a core to itself the client spins, so that its own wake-ups are not measured.
        let timeout = Duration::from_millis(if self.load.contended { 0 } else { 1 });
        let (mut events, end) = (Events::with_capacity(256), Instant::now() + time);
        while self.busy > 0 && Instant::now() < end {
            self.poll.poll(&mut events, Some(timeout))?;
            for event in &events {
                self.read(event.token().0)?;
                self.wake_due()?;
            }
            self.wake_due()?;
        }
        Ok(())
    }

    fn wake_due(&mut self) -> Result<()> {
        let now = Instant::now();
        while let Some((_, index)) = self.holders.pop_front_if(|holder| holder.0 <= now) {
            self.send(index, Phase::Release)?;
        }
        if let Some((_, index)) = self.sleepers.pop_front_if(|sleeper| sleeper.0 <= now) {
            self.send(index, Phase::Retry(0))?;
        }
        Ok(())
    }

    fn begin(&mut self, index: usize) -> Result<()> {
        self.requests += 1;
        self.members[index].claim.owner = self.requests;
        self.members[index].asked_at = Instant::now();
        self.send(index, Phase::Acquire)
    }

    fn send(&mut self, index: usize, phase: Phase) -> Result<()> {
        let member = &mut self.members[index];
        (member.phase, member.replies, member.granted) = (phase, 0, false);
        for command in phase.step(&self.recipe) {
            member.connection.push(command, &member.claim);
        }
        member.connection.flush()
    }

    fn read(&mut self, index: usize) -> Result<()> {
        let member = &mut self.members[index];
        let step = member.phase.step(&self.recipe);
        member.connection.receive()?;
        let before = member.replies;
        while let Some(answer) = member.connection.received()? {
            let command = step.get(member.replies).context("a reply to nothing")?;
            let accepted = command.accept(answer, &mut member.claim)?;
            member.granted |= accepted && command.expect == Expect::Token;
            member.replies += 1;
        }
        if before < step.len() && member.replies == step.len() {
            self.advance(index)?;
        }
        Ok(())
    }

    /// Moves on a member whose commands have all been answered.
    fn advance(&mut self, index: usize) -> Result<()> {
        let next_retry = match self.members[index].phase {
            Phase::Release if self.stopping => {
                self.busy -= 1;
                return Ok(());
            }
            Phase::Release => return self.begin(index),
            _ if self.members[index].granted => return self.hold(index),
            Phase::Acquire => 0,
            Phase::Retry(retry) => retry + 1,
        };
        ensure!(!self.recipe.retry.is_empty(), "a lock was refused");
        match self.recipe.pause {
            Some(pause) => self.sleepers.push_back((Instant::now() + pause, index)),
            None => self.send(index, Phase::Retry(next_retry % self.recipe.retry.len()))?,
        }
        Ok(())
    }

    fn hold(&mut self, index: usize) -> Result<()> {
        let (member, now) = (&self.members[index], Instant::now());
        let shared = self.load.contended && !self.holders.is_empty();
        ensure!(!shared, "two clients hold one lock");
        let last_token = &mut self.last_tokens[member.claim.name as usize];
        ensure!(member.claim.token > *last_token, "a token did not rise");
        *last_token = member.claim.token;
        self.grants.push((index, now - member.asked_at));
        self.holders.push_back((now + self.load.hold, index));
        Ok(())
    }
}
