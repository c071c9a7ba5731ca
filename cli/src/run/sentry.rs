//! A second process that kills the job if the wrapper cannot: when the wrapper has been killed,
//! or is frozen as the lease ends. It reads lines of `group deadline` from a pipe.

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::time::ClockId;
use nix::unistd::Pid;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// Any line that is not an order dismisses the sentry; the pipe closing without one does not.
const DISMISS: &[u8] = b"done\n";

pub struct Sentry(ChildStdin);

impl Sentry {
    pub fn start() -> io::Result<Self> {
        // The program's path may be gone by now, if it was upgraded during a long wait.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("fencepost");
        // Its own group, so that a signal to the wrapper's group leaves it running.
        command.arg("sentry").env_clear().process_group(0);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self(child.stdin.take().expect("stdin is piped")))
    }

    pub fn arm(&mut self, group: Pid, deadline: Instant) {
        // The clock is read first, so that a pause here makes the deadline earlier, not later.
        let deadline = monotonic() + (deadline - Instant::now());
        // If the sentry has been killed, the wrapper still keeps the same deadline itself.
        let _ = (self.0).write_all(format!("{group} {}\n", deadline.as_micros()).as_bytes());
    }
}

impl Drop for Sentry {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.0.write_all(DISMISS);
        }
    }
}

/// The sentry process's `main`.
pub fn watch() -> Result<ExitCode> {
    // A service manager signals every process of a unit; this one must be the last to go.
    SigSet::all().thread_block()?;
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        (io::stdin().lines().map_while(Result::ok)).try_for_each(|line| sender.send(line))
    });
    let mut next = lines.recv()?;
    while let Some((group, deadline)) = parse(&next) {
        match lines.recv_timeout(deadline.saturating_sub(monotonic())) {
            Ok(line) => next = line,
            Err(_) => {
                let _ = killpg(group, Signal::SIGKILL);
                break;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn parse(line: &str) -> Option<(Pid, Duration)> {
    let (group, micros) = line.split_once(' ')?;
    let group = group.parse().ok().filter(|&group| group > 1)?;
    Some((
        Pid::from_raw(group),
        Duration::from_micros(micros.parse().ok()?),
    ))
}

/// Unlike an `Instant`, this means the same in both processes.
fn monotonic() -> Duration {
    let now = ClockId::CLOCK_MONOTONIC.now();
    now.expect("every Unix has a monotonic clock").into()
}
