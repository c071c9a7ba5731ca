//! Runs a policy on the server's own host and limits, with no server.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fencepost_core::policy::Objection;
use fencepost_core::{Instant, Millis};
use fencepost_host::{CASE_SYNTAX, Case, Decision, Hook, Loaded, Setting};
use serde_json::{Value, json};

use super::{Files, read};
use crate::output;

#[derive(clap::Args)]
pub struct Test {
    #[command(flatten)]
    files: Files,
    /// One case a line, run in order on one instance. End a line with `=> decision` to check it
    #[arg(long, value_name = "FILE", conflicts_with = "case")]
    cases: Option<PathBuf>,
    #[command(flatten)]
    server: Server,
    #[arg(help = CASE_SYNTAX, required_unless_present = "cases", allow_negative_numbers = true)]
    case: Vec<String>,
}

#[derive(clap::Args)]
struct Server {
    /// The server's fencepost.default-ttl
    #[arg(long, default_value = "30s", value_parser = crate::positive_duration)]
    default_ttl: Duration,
    /// The server's fencepost.max-ttl
    #[arg(long, default_value = "24h", value_parser = crate::positive_duration)]
    max_ttl: Duration,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            default_ttl: Duration::from_secs(30),
            max_ttl: Duration::from_secs(24 * 60 * 60),
        }
    }
}

impl Server {
    /// The clock stands at a fixed time, so that places can be checked.
    fn setting(&self) -> Setting {
        let millis = |span: Duration| Millis::from_micros(span.as_micros() as u64);
        Setting {
            now: Instant(1_000_000_000_000_000),
            default_ttl: millis(self.default_ttl),
            max_ttl: millis(self.max_ttl),
        }
    }
}

impl Test {
    pub fn execute(self, json: bool) -> Result<bool> {
        let mut policy = self.files.load()?;
        let setting = self.server.setting();
        let Some(path) = &self.cases else {
            let row = run(&mut policy, &self.case, None, setting)?;
            return report(&policy, vec![row], json);
        };
        let text = String::from_utf8(read(path)?).context("the cases must be saved as UTF-8")?;
        let mut rows = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let row = run_line(&mut policy, line, setting);
            rows.extend(row.with_context(|| format!("{} line {number}", path.display()))?);
        }
        ensure!(!rows.is_empty(), "{} has no cases", path.display());
        report(&policy, rows, json)
    }
}

pub fn check(files: &Files, json: bool) -> Result<bool> {
    let mut policy = files.load()?;
    let mut rows = Vec::new();
    for hook in policy.hooks().iter() {
        let line = match hook {
            Hook::Acquire => "ACQUIRE name owner",
            Hook::Renew => "RENEW name owner",
            Hook::Queue => "QUEUE name owner",
            Hook::Nest => "NEST name owner HOLDING other",
            Hook::End => "END name owner",
        };
        rows.extend(run_line(&mut policy, line, Server::default().setting())?);
    }
    report(&policy, rows, json)
}

/// Words are quoted as in a shell. A blank line or a comment gives no row.
fn run_line(policy: &mut Loaded, line: &str, setting: Setting) -> Result<Option<Value>> {
    let (case, expected) = match line.split_once(" => ") {
        Some((case, expected)) => (case, Some(expected.trim())),
        None => (line, None),
    };
    let words = shlex::split(case).context("a quote is not closed")?;
    (!words.is_empty())
        .then(|| run(policy, &words, expected, setting))
        .transpose()
}

fn run(
    policy: &mut Loaded,
    words: &[String],
    expected: Option<&str>,
    setting: Setting,
) -> Result<Value> {
    let bytes: Vec<_> = words.iter().map(String::as_bytes).collect();
    let Case { question, facts } = Case::parse(&bytes, setting)?;
    let verdict = policy.answer(question, &facts);
    let decision = verdict.decision.to_string();
    let passed = match expected {
        // Whole words, so that `ttl_ms=50` does not pass for `ttl_ms=500`.
        Some(expected) => format!("{decision} ").starts_with(&format!("{expected} ")),
        None => !matches!(verdict.decision, Decision::Object(Objection::Fault(_))),
    };
    Ok(json!({
        "case": words.join(" "),
        "decision": decision,
        "fuel": verdict.fuel,
        "expected": expected,
        "passed": passed,
    }))
}

fn report(policy: &Loaded, rows: Vec<Value>, json: bool) -> Result<bool> {
    let (id, hooks, fuel) = (policy.id(), policy.hooks(), policy.load_fuel());
    let names: Vec<_> = hooks.iter().map(Hook::export).collect();
    let value = json!({"id": id, "hooks": names, "load_fuel": fuel, "cases": rows});
    output::print(json, &value, |_| match rows.is_empty() {
        true => format!("policy {id} has no hook switched on, so it changes nothing\n"),
        false => {
            let columns = [("CASE", "case"), ("FUEL", "fuel"), ("DECISION", "decision")];
            let table = output::table(&columns, &rows);
            format!("policy {id}: {hooks}; {fuel} fuel to load\n{table}")
        }
    })?;
    let failures: Vec<_> = rows.iter().filter(|row| row["passed"] == false).collect();
    for row in &failures {
        let expected = row["expected"].as_str().unwrap_or("no fault");
        let case = output::plain(&row["case"]);
        output::warn(format_args!("{case}: expected {expected}"));
    }
    Ok(failures.is_empty())
}
