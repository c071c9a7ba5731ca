//! One grant: how long it may be relied on, and the watchdog that renews it.
//!
//! Loss is read from the clock, not reported by the watchdog, so a renewal that hangs cannot
//! delay the notice. Once lost, a lease stays lost.

use crate::client::locked;
use crate::{Client, Error, Request, Result};
use redis::Cmd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Keeps a refused or nearly ended lease from being renewed in a tight loop.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// Long enough for a failover, short enough that dropping a guard does not hang for a day.
const RELEASE_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Lease {
    pub request: Request,
    pub token: u64,
    pub first_renewal: Instant,
    client: Client,
    owner: String,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// The time left that the server last gave.
    ttl: Duration,
    deadline: Instant,
    /// Why the last renewal failed.
    trouble: Option<Error>,
    end: Option<End>,
}

#[derive(Clone)]
pub(crate) enum End {
    Released,
    Lost(String),
}

impl Lease {
    pub fn new(
        client: Client,
        owner: String,
        request: Request,
        token: u64,
        start: Instant,
        ttl: Duration,
    ) -> Self {
        Self {
            request,
            token,
            first_renewal: start + ttl / 3,
            client,
            owner,
            state: Mutex::new(State {
                ttl,
                deadline: start + ttl,
                trouble: None,
                end: None,
            }),
            changed: Condvar::new(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = locked(&self.state);
        if state.end.is_none() && state.deadline <= Instant::now() {
            state.end = Some(End::Lost(match &state.trouble {
                Some(error) => format!("the lease ran out: {error}"),
                None => "the lease ran out before a renewal was confirmed".into(),
            }));
        }
        state
    }

    fn end(&self, end: End) -> End {
        let end = self.state().end.get_or_insert(end).clone();
        self.changed.notify_all();
        end
    }

    pub fn deadline(&self) -> Result<Instant> {
        let state = self.state();
        match &state.end {
            None => Ok(state.deadline),
            Some(End::Released) => Err(Error::Lost("already released".into())),
            Some(End::Lost(why)) => Err(Error::Lost(why.clone())),
        }
    }

    pub fn ttl(&self) -> Duration {
        self.state().ttl
    }

    pub fn trouble(&self) -> Option<Error> {
        self.state().trouble.clone()
    }

    /// Blocks until the lease ends, or until `until`.
    pub fn wait(&self, until: Option<Instant>) -> Option<End> {
        loop {
            let state = self.state();
            let now = Instant::now();
            if state.end.is_some() || until.is_some_and(|until| until <= now) {
                return state.end.clone();
            }
            let wake = until.map_or(state.deadline, |until| until.min(state.deadline));
            let woken = self.changed.wait_timeout(state, wake - now);
            drop(woken.unwrap_or_else(PoisonError::into_inner));
        }
    }

    pub fn keep_alive(&self) {
        while let Ok(deadline) = self.deadline() {
            self.renew(deadline);
            let now = Instant::now();
            let left = self.state().deadline - now;
            self.wait(Some(now + SHORTEST_PAUSE.max(left / 3)));
        }
    }

    fn renew(&self, deadline: Instant) {
        // Leaves time to look for another primary if this one has gone silent.
        let timeout = (self.ttl() / 4)
            .max(SHORTEST_PAUSE)
            .min(self.client.timeout());
        let command = |failure: Option<&Error>| {
            if let Some(error) = failure {
                self.state().trouble = Some(error.clone());
            }
            self.deadline().ok().map(|_| self.command("RENEW"))
        };
        match self.client.resend(self.name(), timeout, deadline, command) {
            Ok((sent, left_ms)) => {
                let mut state = self.state();
                state.ttl = Duration::from_millis(left_ms);
                state.deadline = state.deadline.max(sent + state.ttl);
                state.trouble = None;
            }
            Err(Error::Server { code, detail }) if code == "NOTHELD" => {
                self.end(End::Lost(detail));
            }
            // A refusal leaves the lease running, and may be lifted before it ends.
            Err(error) => self.state().trouble = Some(error),
        }
    }

    /// Stops the watchdog, and says whether the lease had been lost by then.
    pub fn stop(&self) -> Result<()> {
        match self.end(End::Released) {
            End::Released => Ok(()),
            End::Lost(why) => Err(Error::Lost(why)),
        }
    }

    /// `Ok` and `Lost` both mean that the server has no such grant any more.
    pub fn release(&self) -> Result<()> {
        let deadline = self.state().deadline;
        let give_up = deadline.min(Instant::now() + RELEASE_PATIENCE);
        let timeout = self.client.timeout();
        let command = |_: Option<&Error>| Some(self.command("RELEASE"));
        match self.client.resend(self.name(), timeout, give_up, command) {
            Ok((_, ())) => Ok(()),
            Err(Error::Server { code, detail }) if code == "NOTHELD" => Err(Error::Lost(detail)),
            Err(error) => Err(error),
        }
    }

    fn name(&self) -> &[u8] {
        &self.request.names[0]
    }

    fn command(&self, verb: &str) -> Cmd {
        let mut command = self.request.command(verb, &self.owner);
        command.arg(self.token);
        command
    }
}
