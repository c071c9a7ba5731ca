//! The command and its descendants, as one process group.

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal, killpg, raise};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use std::fs::File;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

/// SIGKILL does not end a process that is stuck in the kernel, but that one runs no more code.
const KILL_PATIENCE: Duration = Duration::from_secs(1);
const KILLED: u8 = 128 + Signal::SIGKILL as u8;

pub struct Job {
    leader: Child,
    /// The command's process id, and so its group's.
    group: Pid,
    code: Option<u8>,
    /// The signal that has suspended the command.
    stopped: Option<Signal>,
    /// Whether this process has suspended itself to match.
    followed: bool,
    terminal: Option<File>,
}

impl Job {
    pub fn start(mut command: Command) -> io::Result<Self> {
        // Orphans come to this process, which can then tell a live one from an unreaped one.
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_child_subreaper(true)?;
        let child = command.process_group(0).spawn()?;
        // Otherwise taking the terminal back would suspend this process.
        SigSet::from(Signal::SIGTTOU).thread_block()?;
        Ok(Self {
            group: Pid::from_raw(child.id().cast_signed()),
            leader: child,
            code: None,
            stopped: None,
            followed: false,
            terminal: File::open("/dev/tty").ok(),
        })
    }

    pub fn group(&self) -> Pid {
        self.group
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only when nobody is left to signal.
        let _ = killpg(self.group, signal);
    }

    pub fn reap(&mut self) {
        let flags = WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED;
        loop {
            self.code = self.code.or_else(|| self.reap_leader());
            match waitpid(None, Some(flags)) {
                // nix has reaped a process, but has no name for the real-time signal that ended it.
                Err(Errno::EINVAL) => {}
                Err(_) | Ok(WaitStatus::StillAlive) => return,
                Ok(status) if status.pid() != Some(self.group) => {}
                Ok(WaitStatus::Exited(_, code)) => self.code = Some(code as u8),
                Ok(WaitStatus::Signaled(_, signal, _)) => self.code = Some(128 + signal as u8),
                Ok(WaitStatus::Stopped(_, signal)) => self.stopped = Some(signal),
                Ok(_) => {}
            }
        }
    }

    /// Unlike `waitpid`, this can report any signal.
    fn reap_leader(&mut self) -> Option<u8> {
        let Ok(status) = self.leader.try_wait() else {
            // `waitpid` got there first, and could not say how it ended.
            return Some(KILLED);
        };
        let status = status?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        code.map(|code| code as u8)
    }

    pub fn leader_exited(&self) -> bool {
        self.code.is_some()
    }

    /// The command's exit code, once the whole group has gone.
    pub fn finished(&self) -> Option<u8> {
        self.code.filter(|_| killpg(self.group, None).is_err())
    }

    pub fn kill(&mut self) -> u8 {
        self.signal(Signal::SIGKILL);
        let give_up = Instant::now() + KILL_PATIENCE;
        while self.finished().is_none() && Instant::now() < give_up {
            std::thread::sleep(Duration::from_millis(1));
            self.reap();
        }
        self.code.unwrap_or(KILLED)
    }

    /// Does for a suspended command what the shell expects of the command itself: lends it the
    /// terminal when it wants that, and otherwise suspends this process too.
    ///
    /// Returns true after such a pause, when the lease must be checked before the next call
    /// resumes the command.
    pub fn follow_stop(&mut self) -> bool {
        use Signal::{SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
        let Some(signal @ (SIGTSTP | SIGTTIN | SIGTTOU)) = self.stopped else {
            return false;
        };
        if self.followed || (signal != SIGTSTP && self.pass_terminal(getpgrp(), self.group)) {
            (self.stopped, self.followed) = (None, false);
            self.signal(SIGCONT);
            return false;
        }
        // A member that ignores the terminal's signal would run on while nobody renews.
        self.signal(SIGSTOP);
        self.pass_terminal(self.group, getpgrp());
        let _ = raise(SIGSTOP);
        self.followed = true;
        true
    }

    fn pass_terminal(&self, from: Pid, to: Pid) -> bool {
        let pass = |terminal| tcgetpgrp(terminal) == Ok(from) && tcsetpgrp(terminal, to).is_ok();
        self.terminal.as_ref().is_some_and(pass)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.pass_terminal(self.group, getpgrp());
    }
}
