//! A real server process on loopback, in a directory of its own. Dropping it kills it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::hardened::{harden, install};
use crate::{Client, Flavor, Port, Reply, Request, eventually, module_path, wait_for};

const LOG_FILE: &str = "server.log";
const LOG_LINES_ON_FAILURE: usize = 25;

/// No snapshots unless a test asks for them, and replicas sync at once.
const DEFAULT_ARGS: [&str; 8] = [
    "--bind",
    "127.0.0.1",
    "--save",
    "",
    "--enable-debug-command",
    "yes",
    "--repl-diskless-sync-delay",
    "0",
];

/// How a server is started. `Server::setup` changes it for the next start.
#[derive(Clone, Debug)]
pub struct ServerBuilder {
    pub flavor: Flavor,
    pub module: Option<PathBuf>,
    /// These follow the defaults, and so override them.
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// The text of a configuration file, which Sentinel and `CONFIG REWRITE` need.
    pub config_file: Option<String>,
    pub is_hardened: bool,
}

impl ServerBuilder {
    /// Adds server arguments, split at white space: `--appendonly yes --fencepost.recovery no`.
    pub fn args(mut self, line: &str) -> Self {
        self.args
            .extend(line.split_ascii_whitespace().map(OsString::from));
        self
    }

    /// Adds one argument exactly as given.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().into());
        self
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    pub fn config_file(mut self, text: &str) -> Self {
        self.config_file = Some(text.into());
        self
    }

    pub fn module(mut self, path: impl Into<PathBuf>) -> Self {
        self.module = Some(path.into());
        self
    }

    pub fn without_module(mut self) -> Self {
        self.module = None;
        self
    }

    /// Under the rules of Debian's systemd unit, as a user other than root.
    pub fn hardened(mut self) -> Self {
        self.is_hardened = true;
        self
    }

    /// Makes the directory and claims the port, and leaves the start to `Server::restart`.
    pub fn stopped(self) -> Server {
        let dir = TempDir::with_prefix("fencepost-").expect("make a temporary directory");
        Server {
            setup: self,
            process: None,
            port: Port::claim(),
            dir,
        }
    }

    #[track_caller]
    pub fn start(self) -> Server {
        let mut server = self.stopped();
        server.restart();
        server
    }
}

pub struct Server {
    pub setup: ServerBuilder,
    process: Option<Child>,
    port: Port,
    dir: TempDir,
}

impl Server {
    pub fn builder(flavor: Flavor) -> ServerBuilder {
        ServerBuilder {
            flavor,
            module: Some(module_path()),
            args: Vec::new(),
            env: Vec::new(),
            config_file: None,
            is_hardened: false,
        }
    }

    /// Starts a server with the module on its default settings.
    #[track_caller]
    pub fn start(flavor: Flavor) -> Self {
        Self::builder(flavor).start()
    }

    pub fn flavor(&self) -> Flavor {
        self.setup.flavor
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the server is stopped").id()
    }

    /// Everything that the server has printed, over all its starts.
    pub fn log(&self) -> String {
        let bytes = fs::read(self.dir().join(LOG_FILE)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.port())
    }

    /// Runs one command on a new connection.
    #[track_caller]
    pub fn call(&self, request: impl Request) -> Reply {
        self.client().call(request)
    }

    /// As `call`, and asserts that the reply is not an error.
    #[track_caller]
    pub fn ok(&self, request: impl Request) -> Reply {
        self.client().ok(request)
    }

    #[track_caller]
    pub fn info(&self, field: &str) -> Option<String> {
        self.client().info(field)
    }

    #[track_caller]
    pub fn info_int(&self, field: &str) -> i64 {
        self.client().info_int(field)
    }

    /// Waits until an `INFO` field has this value.
    #[track_caller]
    pub fn await_info(&self, field: &str, value: impl ToString) {
        let (mut client, value) = (self.client(), value.to_string());
        eventually(&format!("INFO says {field}:{value}"), || {
            client.info(field).as_ref() == Some(&value)
        });
    }

    /// Waits until exactly `count` requests are queued, over all names.
    #[track_caller]
    pub fn await_waiters(&self, count: usize) {
        self.await_info("fencepost_waiters", count);
    }

    /// Rewrites the AOF, and asserts that it worked.
    #[track_caller]
    pub fn rewrite_aof(&self) {
        self.ok("BGREWRITEAOF");
        self.await_info("aof_rewrite_scheduled", 0);
        self.await_info("aof_rewrite_in_progress", 0);
        assert_eq!(self.info("aof_last_bgrewrite_status").unwrap(), "ok");
    }

    /// Starts a replica of the same flavor and module, on default settings.
    #[track_caller]
    pub fn replica(&self) -> Self {
        let module = self.setup.module.clone();
        let replica = ServerBuilder {
            module,
            ..Self::builder(self.flavor())
        }
        .start();
        replica.follow(self);
        replica
    }

    /// Becomes a replica of `primary`, and waits until it is in step.
    #[track_caller]
    pub fn follow(&self, primary: &Self) {
        self.ok(format!("REPLICAOF 127.0.0.1 {}", primary.port()));
        self.await_info("master_link_status", "up");
        // After a diskless sync the stream only starts at the replica's next acknowledgement.
        primary.ok("PUBLISH fencepost-tests attached");
        self.catch_up(primary);
    }

    /// Waits until this replica has applied all that `primary` has written so far.
    #[track_caller]
    pub fn catch_up(&self, primary: &Self) {
        let offset = primary.info_int("master_repl_offset");
        let mut client = self.client();
        eventually("the replica catches up", || {
            client.info_int("slave_repl_offset") >= offset
        });
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).expect("signal the server");
    }

    /// SIGSTOP.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    /// SIGCONT.
    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// `kill -9`. Does nothing to a stopped server.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().expect("kill the server");
            process.wait().expect("reap the server");
        }
    }

    /// Sends `SHUTDOWN` with `options` such as `SAVE`, and asserts a clean exit.
    #[track_caller]
    pub fn shutdown(&mut self, options: &str) {
        let reply = self.client().try_call(format!("SHUTDOWN {options}"));
        assert!(reply.is_err(), "SHUTDOWN answered {reply:?}");
        let status = wait_for("the server exits", || self.exit_status());
        assert!(status.success(), "the server ended with {status}");
        self.process = None;
    }

    /// How the process ended, if it did so by itself.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.process.as_mut()?.try_wait().expect("poll the server")
    }

    /// Kills the server if it runs, and starts it on the same directory and port.
    #[track_caller]
    pub fn restart(&mut self) {
        self.try_restart()
            .expect("the server exited while starting");
    }

    /// As `restart`, for a server that may refuse to start.
    #[track_caller]
    pub fn try_restart(&mut self) -> Result<(), ExitStatus> {
        self.launch();
        wait_for("the server starts", || match self.exit_status() {
            Some(status) => Some(Err(status)),
            None => self.has_loaded().then_some(Ok(())),
        })
    }

    /// As `restart`, without waiting for anything.
    #[track_caller]
    pub fn launch(&mut self) {
        self.kill();
        self.process = Some(
            self.command()
                .spawn()
                .expect("start the server (`make setup` installs it)"),
        );
    }

    fn has_loaded(&self) -> bool {
        let reply = Client::try_connect(self.port()).and_then(|mut client| client.try_call("PING"));
        reply.is_ok_and(|reply| !reply.is_error("LOADING"))
    }

    fn command(&self) -> Command {
        let reachable = |file: &Path| match self.setup.is_hardened {
            true => install(file, self.dir()),
            false => file.into(),
        };
        let mut command = Command::new(reachable(&self.flavor().program("server")));
        if let Some(text) = &self.setup.config_file {
            let path = self.dir().join("server.conf");
            // A restart keeps what the server has rewritten.
            if !path.exists() {
                fs::write(&path, text).expect("write the configuration file");
            }
            command.arg(path);
        }
        command
            .args(["--port", &self.port().to_string()])
            .args(DEFAULT_ARGS);
        if let Some(module) = &self.setup.module {
            command.arg("--loadmodule").arg(reachable(module));
        }
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.dir().join(LOG_FILE))
            .expect("open the log");
        command
            .args(self.flavor().args_from_env())
            .args(&self.setup.args)
            .envs(self.setup.env.iter().cloned())
            .current_dir(self.dir())
            .stdin(Stdio::null())
            .stderr(log.try_clone().expect("share the log"))
            .stdout(log);
        if self.setup.is_hardened {
            harden(&mut command, self.dir());
        }
        command
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let crash = lines
            .iter()
            .position(|line| line.contains("BUG REPORT START"));
        if thread::panicking() || crash.is_some() {
            let start = crash
                .unwrap_or(lines.len())
                .saturating_sub(LOG_LINES_ON_FAILURE);
            let end = lines.len().min(start + 2 * LOG_LINES_ON_FAILURE);
            eprintln!(
                "--- {} on port {}\n{}",
                self.flavor(),
                self.port(),
                lines[start..end].join("\n")
            );
        }
        // A crash fails the test even if no later command noticed it.
        assert!(thread::panicking() || crash.is_none(), "the server crashed");
    }
}
