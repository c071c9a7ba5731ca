//! `fencepost run`: a command that never outlives its lock.
//!
//! ```text
//! grant        renewals begin                SIGTERM          SIGKILL    lease ends
//!   |----------------|--------------------------|----- grace -----|- margin -|
//! ```

mod job;
pub mod sentry;

use crate::connect::Target;
use crate::output::{decode, json_line, warn};
use anyhow::{Context, Result};
use fencepost_client::{Error, Guard, Request};
use job::Job;
use nix::sys::signal::Signal;
use sentry::Sentry;
use serde_json::json;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the command's code, or: 75 not acquired, 76 lock lost, \
                        125 other failure, 126 cannot execute, 127 command not found."
)]
pub struct Run {
    /// The lease, renewed while the command runs [default: the server's]
    #[arg(long, value_parser = crate::positive_duration)]
    ttl: Option<Duration>,
    /// How long to queue for the lock
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration)]
    wait: Duration,
    /// Run beside other shared holders
    #[arg(long, conflicts_with = "limit")]
    shared: bool,
    /// Allow this many holders at once
    #[arg(long, default_value_t = 1)]
    limit: u32,
    /// A hint for the server's policy
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i64>,
    /// What `inspect` shows as the owner, before a random suffix [default: host:pid]
    #[arg(long, value_name = "LABEL")]
    owner: Option<String>,
    /// Time from SIGTERM to SIGKILL; at most a quarter of the lease
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    grace: Duration,
    /// The lock. Several names are taken together
    #[arg(required = true, value_name = "NAME")]
    names: Vec<OsString>,
    /// The program and its arguments. It gets FENCEPOST_TOKEN and FENCEPOST_OWNER
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

enum Outcome {
    Exited(u8),
    NotAcquired(String),
    Lost(String),
    NotStarted(io::Error),
}

impl Run {
    pub fn execute(&self, target: &Target, json: bool) -> ExitCode {
        let names = decode(self.names.join(", ".as_ref()).as_bytes());
        let (outcome, code, message) = match self.acquire_and_run(target) {
            Ok(Outcome::Exited(code)) => ("exited", code, None),
            Ok(Outcome::NotAcquired(why)) => (
                "not_acquired",
                75,
                Some(format!("did not acquire {names}: {why}")),
            ),
            Ok(Outcome::Lost(why)) => ("lost", 76, Some(format!("lost {names}: {why}"))),
            Ok(Outcome::NotStarted(error)) => {
                let missing = error.kind() == io::ErrorKind::NotFound;
                let message = format!("cannot run {}: {error}", self.command[0].display());
                ("failed", if missing { 127 } else { 126 }, Some(message))
            }
            Err(error) => ("failed", 125, Some(format!("{error:#}"))),
        };
        if json {
            // Standard output is the command's.
            let report = json!({"outcome": outcome, "exit_code": code, "message": message});
            let _ = io::stderr().write_all(json_line(&report).as_bytes());
        } else if let Some(message) = message {
            warn(message);
        }
        ExitCode::from(code)
    }

    fn acquire_and_run(&self, target: &Target) -> Result<Outcome> {
        let label = self.owner.clone().unwrap_or_else(|| {
            let host = nix::unistd::gethostname().unwrap_or_default();
            format!("{}:{}", host.display(), std::process::id())
        });
        let owner = target.connect()?.owner(&label);
        let guard = match owner.acquire(&self.request()) {
            Ok(Some(guard)) => guard,
            Ok(None) => {
                let why = "it is not free; `fencepost inspect` shows why";
                return Ok(Outcome::NotAcquired(why.into()));
            }
            Err(e) if matches!(e.code(), Some("POLICYDENIED" | "QUEUEFULL" | "DEADLOCK")) => {
                return Ok(Outcome::NotAcquired(e.to_string()));
            }
            Err(error) => return Err(error.into()),
        };
        let outcome = self.run(&guard, owner.id())?;
        Ok(match (outcome, guard.release()) {
            (Outcome::Exited(_), Err(Error::Lost(why))) => Outcome::Lost(why),
            (Outcome::Exited(code), Err(error)) => {
                warn(format!(
                    "cannot release, so the lease will run out: {error}"
                ));
                Outcome::Exited(code)
            }
            (outcome, _) => outcome,
        })
    }

    fn request(&self) -> Request {
        let names = self.names.iter().map(|name| name.as_bytes());
        let mut request = Request::all(names).wait(self.wait).limit(self.limit);
        if self.shared {
            request = request.shared();
        }
        if let Some(ttl) = self.ttl {
            request = request.ttl(ttl);
        }
        if let Some(priority) = self.priority {
            request = request.priority(priority);
        }
        request
    }

    fn run(&self, guard: &Guard, owner: &str) -> Result<Outcome> {
        let events = events(guard)?;
        let mut sentry = Sentry::start().context("cannot start the sentry process")?;
        if let Err(Error::Lost(why)) = guard.deadline() {
            return Ok(Outcome::Lost(why));
        }
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command.env("FENCEPOST_TOKEN", guard.token().to_string());
        command.env("FENCEPOST_OWNER", owner);
        Ok(match Job::start(command) {
            Ok(job) => self.supervise(job, guard, &mut sentry, &events),
            Err(error) => Outcome::NotStarted(error),
        })
    }

    /// Returns once no process of the job is left.
    fn supervise(
        &self,
        mut job: Job,
        guard: &Guard,
        sentry: &mut Sentry,
        events: &Receiver<Option<Signal>>,
    ) -> Outcome {
        let mut lost = None;
        // Set when the job is told to stop.
        let mut kill_at: Option<Instant> = None;
        loop {
            job.reap();
            let now = Instant::now();
            // A new policy may shorten the leases of a running job.
            let margin = (guard.ttl() / 10).min(Duration::from_secs(1));
            let grace = self.grace.min(guard.ttl() / 4);
            let last_moment = match guard.deadline() {
                Ok(deadline) => deadline - margin,
                Err(error) => {
                    // Somebody else may hold the lock already, so there is no time for grace.
                    lost.get_or_insert(cause(Some(error)));
                    now + margin
                }
            };
            if let Some(code) = job.finished() {
                return lost.map_or(Outcome::Exited(code), Outcome::Lost);
            }
            if last_moment <= now + grace {
                lost.get_or_insert_with(|| cause(guard.renewal_error()));
            }
            // What the command leaves behind would run on without the lock.
            if kill_at.is_none() && (lost.is_some() || job.leader_exited()) {
                job.signal(Signal::SIGTERM);
                job.signal(Signal::SIGCONT);
                kill_at = Some(now + grace);
            }
            kill_at = kill_at.map(|at| at.min(last_moment));
            sentry.arm(job.group(), kill_at.unwrap_or(last_moment));
            if kill_at.is_some_and(|at| at <= now) {
                let code = job.kill();
                return lost.map_or(Outcome::Exited(code), Outcome::Lost);
            }
            if kill_at.is_none() && job.follow_stop() {
                continue;
            }
            // Often enough to pass each renewal on to the sentry.
            let wake = kill_at.unwrap_or(last_moment - grace).min(now + margin);
            if let Ok(Some(signal)) = events.recv_timeout(wake - Instant::now()) {
                job.signal(signal);
            }
        }
    }
}

fn cause(error: Option<Error>) -> String {
    match error {
        Some(Error::Lost(why)) => why,
        Some(error) => format!("cannot renew: {error}"),
        None => "cannot renew: no confirmation from the server".into(),
    }
}

/// Signals to forward, and `None` when a child or the lock has changed.
fn events(guard: &Guard) -> Result<Receiver<Option<Signal>>> {
    let (sender, receiver) = mpsc::channel();
    let loss = sender.clone();
    guard.on_lost(move |_| _ = loss.send(None));
    let forwarded = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2];
    // Catching a signal would undo `nohup` for the command too.
    let ignored = ignored_signals().unwrap_or(0);
    let caught = forwarded
        .into_iter()
        .filter(|signal| ignored >> (signal - 1) & 1 == 0);
    let mut signals = Signals::new(caught.chain([SIGCHLD]))?;
    std::thread::spawn(move || {
        for signal in signals.forever() {
            let _ = sender.send(Signal::try_from(signal).ok().filter(|_| signal != SIGCHLD));
        }
    });
    Ok(receiver)
}

/// A bit for each signal that this process ignores. Asking `sigaction` would need `unsafe`.
fn ignored_signals() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}
