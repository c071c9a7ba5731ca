//! The `fencepost` command against real servers.

mod connecting;
mod metrics;
mod run;
mod views;

use fencepost_tests::wait_for;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

const PROGRAM: &str = env!("CARGO_BIN_EXE_fencepost");

/// The command with these arguments, split at spaces, and none of the caller's settings.
fn fencepost(url: &str, line: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    command.args(["--url", url]).args(line.split(' '));
    command
}

struct Finished {
    code: i32,
    stdout: String,
    stderr: String,
}

fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    Finished {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

impl Finished {
    /// Asserts the exit code, and that standard error has this text.
    #[track_caller]
    fn expect(self, code: i32, complaint: &str) -> Self {
        assert_eq!(self.code, code, "{}", self.stderr);
        assert!(self.stderr.contains(complaint), "{}", self.stderr);
        self
    }
}

#[track_caller]
fn text(url: &str, line: &str) -> String {
    finish(&mut fencepost(url, line)).expect(0, "").stdout
}

#[track_caller]
fn json(url: &str, line: &str) -> serde_json::Value {
    serde_json::from_str(&text(url, &format!("--json {line}"))).unwrap()
}

/// A process that is killed when the test ends.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(command.stderr(Stdio::piped()).spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id().cast_signed()), signal).unwrap();
    }

    fn line(&mut self) -> String {
        line(self.0.stdout.as_mut().unwrap())
    }

    fn code(&mut self) -> i32 {
        let status = wait_for("the process exits", || self.0.try_wait().unwrap());
        status.code().unwrap()
    }

    /// Closes standard input, and waits for the end.
    fn finish(mut self) -> Finished {
        drop(self.0.stdin.take());
        Finished {
            code: self.code(),
            stdout: std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap(),
            stderr: std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Reads one line and nothing beyond it.
fn line(input: impl Read) -> String {
    let line = BufReader::with_capacity(1, input).lines().next();
    line.expect("a line").unwrap()
}

/// A shell on a terminal of its own, with the command in `$FENCEPOST`.
struct Terminal {
    keyboard: File,
    screen: std::sync::mpsc::Receiver<u8>,
    _shell: Running,
}

impl Terminal {
    fn open(url: &str) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let tty = || pty.slave.try_clone().unwrap();
        // Tests that run in the background ignore SIGINT, and the shell would inherit that.
        let mut shell = Command::new("env");
        shell.args(["--default-signal", "setsid"]);
        shell.args([
            "--ctty",
            "bash",
            "--norc",
            "--noediting",
            "+o",
            "history",
            "-i",
        ]);
        shell.env("FENCEPOST", PROGRAM).env("FENCEPOST_URL", url);
        let shell = shell
            .stdin(tty())
            .stdout(tty())
            .stderr(tty())
            .spawn()
            .unwrap();

        let (sender, screen) = std::sync::mpsc::channel();
        let output = BufReader::new(File::from(pty.master.try_clone().unwrap()));
        std::thread::spawn(move || {
            output
                .bytes()
                .map_while(Result::ok)
                .try_for_each(|byte| sender.send(byte))
        });
        Self {
            keyboard: pty.master.into(),
            screen,
            _shell: Running(shell),
        }
    }

    fn type_in(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    fn await_text(&self, text: &str) {
        let (mut seen, start) = (Vec::new(), std::time::Instant::now());
        while !seen.ends_with(text.as_bytes()) {
            let patience = fencepost_tests::PATIENCE.saturating_sub(start.elapsed());
            let byte = self.screen.recv_timeout(patience);
            seen.push(byte.unwrap_or_else(|_| panic!("no {text:?} in {}", seen.escape_ascii())));
        }
    }
}
