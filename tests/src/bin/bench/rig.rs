//! Servers to measure, and the method: separate cores, short rounds, turns and medians.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use fencepost_tests::{Client, Flavor, Server, ServerBuilder, target_dir};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::json;

use crate::wire::PREFIXES;

/// Starts the servers of one flavor. Every recipe gets its own, and a peer's has no module.
#[derive(Clone, Copy)]
pub struct Rig {
    pub flavor: Flavor,
}

impl Rig {
    fn builder(self, args: &str) -> ServerBuilder {
        // A rewrite would fork in the middle of somebody's round.
        Server::builder(self.flavor)
            .args("--auto-aof-rewrite-percentage 0")
            .args(args)
    }

    pub fn plain(self, args: &str) -> Server {
        self.builder(args).without_module().start()
    }

    pub fn without_policy(self, args: &str) -> Server {
        self.builder(args).start()
    }

    /// The module on its default settings, with the example policy loaded.
    pub fn fencepost(self, args: &str) -> Result<Server> {
        let server = self.without_policy(args);
        load_example(&mut server.client())?;
        Ok(server)
    }
}

pub fn policy_module(name: &str) -> Result<Vec<u8>> {
    let path = target_dir().join(format!("policies/{name}.wasm"));
    fs::read(&path).with_context(|| format!("read {} (`make build` makes it)", path.display()))
}

pub fn load_example(client: &mut Client) -> Result<()> {
    client.ok([&b"LOCK.POLICY"[..], b"LOAD", &policy_module("priority")?]);
    Ok(())
}

/// The command that loads the stock policy with `count` rules, a power of ten up to `PREFIXES`.
/// Every name matches a rule, and every rule is used.
pub fn rules_command(count: u64) -> Result<Vec<Vec<u8>>> {
    let rules = (0..count).map(|index| {
        let digits = format!("{:03}", index * (PREFIXES / count));
        let prefix = format!("app{}", &digits[..count.ilog10() as usize]);
        json!({"prefix": prefix, "ttl_default_ms": 5000, "ttl_max_ms": 600_000 + index})
    });
    let config = json!({"rules": rules.collect::<Vec<_>>()}).to_string();
    let words = ["LOCK.POLICY", "LOAD", "CONFIG", &config].map(Vec::from);
    Ok([&words[..], &[policy_module("rules")?]].concat())
}

/// Another program's process. Dropping it kills it.
pub struct Daemon(Child);

impl Daemon {
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| {
            format!("start {}", command.get_program().display())
        })?))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// User and system time of all the server's threads so far.
pub fn cpu_time(client: &mut Client) -> Result<Duration> {
    let info = client.ok("INFO cpu").text();
    let mut seconds = 0.0;
    for field in ["used_cpu_sys:", "used_cpu_user:"] {
        let value = info.lines().find_map(|line| line.strip_prefix(field));
        seconds += value.context("INFO has no CPU time")?.parse::<f64>()?;
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// Runs `work` on one core and the server's main thread on another, if there are two.
/// Left alone, the scheduler moves a pair that take turns on and off one core.
pub fn apart<T>(server_pid: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let threads = [Pid::from_raw(0), Pid::from_raw(server_pid as i32)];
    let allowed = sched_getaffinity(threads[0])?;
    let cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    for (thread, core) in threads.into_iter().zip(cores) {
        let mut only = CpuSet::new();
        only.set(core)?;
        sched_setaffinity(thread, &only)?;
    }
    let result = work();
    let restored = threads.map(|thread| sched_setaffinity(thread, &allowed));
    let value = result?;
    restored.into_iter().collect::<Result<(), _>>()?;
    Ok(value)
}

/// Gives every contender a turn in each round, and returns each one's results.
/// One more round comes first, as a warm-up.
pub fn take_turns<C, T, const N: usize>(
    contenders: &mut [C; N],
    rounds: usize,
    mut turn: impl FnMut(&mut C) -> Result<T>,
) -> Result<[Vec<T>; N]> {
    let mut results = [(); N].map(|()| Vec::new());
    for round in 0..=rounds {
        for index in (0..N).map(|place| (place + round) % N) {
            let result = turn(&mut contenders[index])?;
            if round > 0 {
                results[index].push(result);
            }
        }
    }
    Ok(results)
}

pub fn percentile(values: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent / 100).min(values.len() - 1)]
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 50)
}
