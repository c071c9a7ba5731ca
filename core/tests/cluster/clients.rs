//! Clients that acquire, renew and release, and now and then repeat an old command.

use fencepost_core::slots::slot_of;
use fencepost_core::*;
use rand::prelude::*;

use crate::auditor::{Lease, Violation};
use crate::world::World;

pub const NAMES: usize = 12;
pub const LONGEST_TTL: Millis = Millis(8_000);

/// One owner's use of one name.
pub struct Job {
    name: usize,
    is_shared: bool,
    ttl: Millis,
    token: Option<Token>,
}

/// A command that may yet be answered.
pub struct Sent {
    job: usize,
    at: u64,
}

impl World {
    pub fn act_as_client(&mut self) -> Result<(), Violation> {
        let oldest = self
            .jobs
            .len()
            .saturating_sub(if self.rng.random_ratio(1, 8) { 200 } else { 12 });
        let held = (oldest..self.jobs.len()).filter(|&job| self.jobs[job].token.is_some());
        match (self.rng.random_range(0..10), held.choose(&mut self.rng)) {
            (0..2, Some(job)) => self.renew(job)?,
            (2..5, Some(job)) => self.release(job),
            (5, Some(job)) => self.acquire(job),
            _ => {
                let name = self.rng.random_range(0..NAMES);
                let is_shared = self.rng.random_ratio(1, 4);
                self.begin_job(name, is_shared);
            }
        }
        Ok(())
    }

    pub fn begin_job(&mut self, name: usize, is_shared: bool) -> usize {
        self.jobs.push(Job {
            name,
            is_shared,
            ttl: Millis(LONGEST_TTL.0 >> self.rng.random_range(0..5)),
            token: None,
        });
        self.acquire(self.jobs.len() - 1);
        self.jobs.len() - 1
    }

    pub fn was_granted(&self, job: usize) -> bool {
        self.jobs[job].token.is_some()
    }

    /// To any node that would run it, since a client's map of the cluster may be stale.
    fn send(
        &mut self,
        job: usize,
        decide: impl FnOnce(
            &mut Engine<policy::NoPolicy>,
            Instant,
            &[HashedKey<'_>],
            &mut crate::server::Effects<'_>,
        ) -> Result<Option<Grant>, Refusal>,
    ) -> Option<Refusal> {
        let (name, time) = ([self.jobs[job].name as u8], self.time);
        let slot = slot_of(&name).into();
        let willing =
            (self.servers.iter_mut()).filter(|it| it.is_up(time) && it.config.routes(it.me, slot));
        let server = willing.choose(&mut self.rng)?;
        self.sent.push(Sent { job, at: time });
        server
            .command(time, (self.sent.len() - 1, &name), decide)
            .err()
    }

    fn acquire(&mut self, job: usize) {
        let (Job { is_shared, ttl, .. }, owner) = (&self.jobs[job], job.to_le_bytes());
        let request = Request {
            owner: Owner(&owner),
            ttl: Some(*ttl),
            patience: Patience::Try,
            limit: if *is_shared {
                Limit::Shared
            } else {
                Limit::EXCLUSIVE
            },
            priority: 0,
            mirrors: false,
        };
        self.send(job, |engine, now, keys, out| {
            match engine.acquire(now, keys, &request, out)? {
                Acquired::Granted(grant) => Ok(Some(grant)),
                _ => Ok(None),
            }
        });
    }

    fn renew(&mut self, job: usize) -> Result<(), Violation> {
        let (name, token) = (
            self.jobs[job].name,
            self.jobs[job].token.expect("it was granted"),
        );
        let refusal = self.send(job, |engine, now, keys, out| {
            (engine.renew(now, keys, (Owner(&job.to_le_bytes()), token), None, out)).map(Some)
        });
        let is_lost = matches!(refusal, Some(Refusal::NotHeld(_)));
        if is_lost && self.keeps_leases && self.auditor.is_relied_on(self.time, name, token.0) {
            let slot = slot_of(&[name as u8]);
            self.trace(format_args!(
                "lost slot {slot}: name {name}, {token:?}, {refusal:?}"
            ));
            return Err(Violation::LostLease);
        }
        Ok(())
    }

    pub fn release(&mut self, job: usize) {
        let (name, token) = (
            self.jobs[job].name,
            self.jobs[job].token.expect("it was granted"),
        );
        self.released.insert((name, token));
        self.auditor.released(name, token.0);
        self.send(job, |engine, now, keys, out| {
            (engine.release(now, keys, (Owner(&job.to_le_bytes()), token), out)).map(|_| None)
        });
    }

    pub fn hear(&mut self, request: usize, grant: Grant) -> Result<(), Violation> {
        let Sent { job, at } = self.sent[request];
        let job = &mut self.jobs[job];
        job.token = Some(grant.token);
        let lease = Lease {
            name: job.name,
            token: grant.token.0,
            is_shared: job.is_shared,
            sent: at,
            until: at + grant.ttl.micros(),
        };
        let relies = !self.released.contains(&(job.name, grant.token));
        self.trace(format_args!(
            "told slot {}: {lease:?}",
            slot_of(&[lease.name as u8])
        ));
        match self.auditor.told(self.time, lease, relies) {
            // Its last tokens went with its directory, where the promise ends.
            Err(Violation::FallingToken) if self.was_lost.contains(&true) => Ok(()),
            verdict => verdict,
        }
    }
}
