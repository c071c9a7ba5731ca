//! The `fencepost` command.

mod connect;
mod metrics;
mod output;
mod policy;
mod run;
mod views;

use anyhow::Result;
use clap::{Parser, Subcommand};
use std::io;
use std::process::ExitCode;
use std::time::Duration;

/// Runs commands under Fencepost locks, and shows who holds and who waits.
#[derive(Parser)]
#[command(name = "fencepost", version)]
struct Cli {
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: connect::Target,
}

#[derive(Subcommand)]
enum Command {
    /// Hold a lock while a command runs
    Run(run::Run),
    /// Watch the most contended locks
    Top(views::Top),
    /// List the locks that are held
    List(views::List),
    /// Show a lock's holders, its waiters and what blocks them
    Inspect(views::Inspect),
    /// End one grant
    Revoke(views::Revoke),
    /// End every lock that matches a pattern, and turn its waiters away
    Purge(views::Purge),
    /// Show recent expiries, revocations, deadlocks, denials and faults
    Log(views::Log),
    /// Report what weakens the lock's promises on these servers
    Doctor,
    /// Try a policy offline, or change it on every primary
    #[command(subcommand)]
    Policy(policy::Policy),
    /// Serve Prometheus metrics
    Metrics(metrics::Metrics),
    #[command(hide = true)]
    Sentry,
}

fn dispatch(cli: Cli) -> Result<ExitCode> {
    let Cli {
        json,
        command,
        target,
    } = cli;
    match command {
        Command::Run(run) => Ok(run.execute(&target, json)),
        Command::Top(top) => top.execute(&target.connect()?, json),
        Command::List(list) => list.execute(&target.connect()?, json),
        Command::Inspect(inspect) => inspect.execute(&target.connect()?, json),
        Command::Revoke(revoke) => revoke.execute(&target.connect()?, json),
        Command::Purge(purge) => purge.execute(&target.connect()?, json),
        Command::Log(log) => log.execute(&target.connect()?, json),
        Command::Doctor => views::doctor(&target.connect()?, json),
        Command::Policy(policy) => policy.execute(&target, json),
        Command::Metrics(metrics) => metrics.execute(&target.connect()?),
        Command::Sentry => run::sentry::watch(),
    }
}

fn main() -> ExitCode {
    dispatch(Cli::parse()).unwrap_or_else(|error| {
        let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
        // `fencepost list | head` is not a failure.
        if cause == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        output::warn(error);
        ExitCode::FAILURE
    })
}

fn positive_duration(text: &str) -> Result<Duration> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
    let duration = humantime::parse_duration(text)?;
    let range = Duration::from_millis(1)..=YEAR;
    anyhow::ensure!(range.contains(&duration), "it must be from 1ms to 365 days");
    Ok(duration)
}
