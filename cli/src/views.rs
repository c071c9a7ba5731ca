//! The commands that look at locks, and those that end them.

use crate::connect::{Node, primaries};
use crate::output::{decode, escape, items, plain, print, span, table, to_json, warn};
use anyhow::Result;
use fencepost_client::Client;
use redis::{Cmd, cmd};
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::ffi::OsString;
use std::io::{IsTerminal, stdout};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

/// The command worked, and the answer is bad news: findings, or nothing to revoke.
const NEGATIVE: u8 = 3;

/// The rows that `ask` gets from each primary, marked with their node. A node that fails is
/// reported and shows in the exit code, but does not hide the others.
fn gather(
    client: &Client,
    mut ask: impl FnMut(&mut Node) -> Result<Vec<Value>>,
) -> Result<(Vec<Value>, Vec<anyhow::Error>)> {
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    let mut nodes = primaries(client)?;
    for node in &mut nodes {
        match ask(node) {
            Ok(found) => rows.extend(found.into_iter().map(|mut row| {
                row["node"] = node.address.as_str().into();
                row
            })),
            Err(error) => failures.push(error),
        }
    }
    if failures.len() == nodes.len() {
        return Err(failures.remove(0));
    }
    Ok((rows, failures))
}

fn report(failures: Vec<anyhow::Error>) -> ExitCode {
    failures.iter().for_each(warn);
    ExitCode::from(u8::from(!failures.is_empty()))
}

fn rows(node: &mut Node, command: &Cmd) -> Result<Vec<Value>> {
    let replies: Vec<redis::Value> = node.query(command)?;
    Ok(replies.iter().map(to_json).collect())
}

#[derive(clap::Args)]
pub struct Top {
    /// What to rank by
    #[arg(long, default_value = "waiters", value_parser = ["waiters", "wait", "hold"])]
    by: String,
    /// How many locks to show
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    /// Time between updates
    #[arg(long, default_value = "1s", value_parser = crate::positive_duration)]
    interval: Duration,
    /// Print once and exit, as it does when the output is not a terminal
    #[arg(long)]
    once: bool,
}

impl Top {
    pub fn execute(&self, client: &Client, json: bool) -> Result<ExitCode> {
        if self.once || json || !stdout().is_terminal() {
            return self.show(client, json);
        }
        loop {
            const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
            let heading = format!("{CLEAR_SCREEN}Locks by {}; Ctrl-C quits\n\n", self.by);
            print(false, &Value::Null, |_| heading)?;
            // A failover is just when somebody is watching.
            if let Err(error) = self.show(client, false) {
                warn(error);
            }
            std::thread::sleep(self.interval);
        }
    }

    fn show(&self, client: &Client, json: bool) -> Result<ExitCode> {
        let mut top = cmd("LOCK.TOP");
        top.arg("BY").arg(&self.by).arg("COUNT").arg(self.count);
        let (mut locks, failures) = gather(client, |node| rows(node, &top))?;
        let field = match self.by.as_str() {
            "wait" => "wait_ms",
            "hold" => "hold_ms",
            waiters => waiters,
        };
        locks.sort_by_key(|lock| Reverse(lock[field].as_u64()));
        locks.truncate(self.count.into());
        let columns = [
            ("NAME", "name"),
            ("DB", "db"),
            ("WAITERS", "waiters"),
            ("WAIT", "wait_ms"),
            ("HOLD", "hold_ms"),
            ("HOLDER", "owner"),
        ];
        print(json, &locks.into(), |locks| table(&columns, items(locks)))?;
        Ok(report(failures))
    }
}

#[derive(clap::Args)]
pub struct List {
    /// A glob, as SCAN takes it
    #[arg(default_value = "*")]
    pattern: OsString,
}

impl List {
    pub fn execute(&self, client: &Client, json: bool) -> Result<ExitCode> {
        let (mut locks, failures) = gather(client, |node| self.scan(node))?;
        locks.sort_by(|a, b| a["name"].as_str().cmp(&b["name"].as_str()));
        let columns = [
            ("NAME", "name"),
            ("MODE", "mode"),
            ("HOLDERS", "holder_count"),
            ("WAITERS", "waiter_count"),
            ("HELD", "held_ms"),
            ("LEFT", "ttl_ms"),
            ("TOKEN", "token"),
            ("OWNER", "owner"),
        ];
        print(json, &locks.into(), |locks| table(&columns, items(locks)))?;
        Ok(report(failures))
    }

    fn scan(&self, node: &mut Node) -> Result<Vec<Value>> {
        let (mut locks, mut cursor) = (Vec::new(), 0_u64);
        loop {
            let mut list = cmd("LOCK.LIST");
            list.arg(cursor).arg("MATCH").arg(self.pattern.as_bytes());
            let page: Vec<redis::Value>;
            (cursor, page) = node.query(list.arg(&["COUNT", "500"]))?;
            locks.extend(page.iter().map(to_json));
            if cursor == 0 {
                return Ok(locks);
            }
        }
    }
}

#[derive(clap::Args)]
pub struct Inspect {
    name: OsString,
}

impl Inspect {
    pub fn execute(&self, client: &Client, json: bool) -> Result<ExitCode> {
        let name = self.name.as_bytes();
        let mut info = to_json(&client.query(name, cmd("LOCK.INFO").arg(name))?);
        info["name"] = decode(name).into();
        print(json, &info, describe)?;
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(info: &Value) -> String {
    let [name, mode, holders, waiters] =
        ["name", "mode", "holder_count", "waiter_count"].map(|field| escape(&plain(&info[field])));
    let mut text = format!("{name}: {mode}, {holders} holding, {waiters} waiting\n");
    if let Some(ms @ 1..) = info["recovery_ms"].as_u64() {
        let reason = escape(&plain(&info["recovery_reason"]));
        text += &format!("Recovery holds it back for {}: {reason}\n", span(ms));
    }
    if info["other_key"] == 1 {
        text += "Another key has this name. Only a request with MIRROR waits for it to go.\n";
    }
    if let closure @ Value::Object(_) = &info["closed_by"] {
        let columns = [
            ("CLOSED AFTER", "owner"),
            ("TOKEN", "token"),
            ("LEFT", "ttl_ms"),
        ];
        text += &format!("\n{}", table(&columns, std::slice::from_ref(closure)));
    }
    if let holders @ [_, ..] = items(&info["holders"]) {
        let columns = [
            ("HOLDER", "owner"),
            ("TOKEN", "token"),
            ("MODE", "mode"),
            ("HELD", "held_ms"),
            ("LEFT", "ttl_ms"),
        ];
        text += &format!("\n{}", table(&columns, holders));
    }
    let mut waiters = items(&info["waiters"]).to_vec();
    for waiter in &mut waiters {
        let chain: Vec<_> = items(&waiter["blocked_by"]).iter().map(link).collect();
        waiter["chain"] = chain.join(" -> ").into();
    }
    if !waiters.is_empty() {
        let columns = [
            ("WAITER", "owner"),
            ("STATE", "state"),
            ("MODE", "mode"),
            ("WAITED", "waited_ms"),
            ("BLOCKED BY", "chain"),
        ];
        text += &format!("\n{}", table(&columns, &waiters));
    }
    text
}

fn link(link: &Value) -> String {
    let (name, reason) = (plain(&link["name"]), plain(&link["reason"]));
    match link["owner"].as_str() {
        Some(owner) => format!("{owner} ({reason}, {name})"),
        None => format!("({reason}, {name})"),
    }
}

#[derive(clap::Args)]
pub struct Revoke {
    name: OsString,
    /// The grant's token, from `inspect`. It keeps a slow operator from ending the next grant
    token: u64,
}

impl Revoke {
    pub fn execute(&self, client: &Client, json: bool) -> Result<ExitCode> {
        let (name, token) = (self.name.as_bytes(), self.token);
        let revoked: bool = client.query(name, cmd("LOCK.REVOKE").arg(name).arg(token))?;
        let name = decode(name);
        let outcome = json!({"name": name, "token": token, "revoked": revoked});
        print(json, &outcome, |_| match revoked {
            true => format!("Revoked grant {token} of {}.\n", escape(&name)),
            false => format!("{} has no grant {token}.\n", escape(&name)),
        })?;
        Ok(ExitCode::from(if revoked { 0 } else { NEGATIVE }))
    }
}

#[derive(clap::Args)]
pub struct Purge {
    /// A glob, as SCAN takes it. `list` shows what it matches
    pattern: OsString,
}

impl Purge {
    pub fn execute(&self, client: &Client, json: bool) -> Result<ExitCode> {
        let (counts, failures) = gather(client, |node| {
            // It takes as long as there are locks to end.
            node.connection()?.set_read_timeout(None)?;
            let ended: u64 = node.query(cmd("LOCK.PURGE").arg(self.pattern.as_bytes()))?;
            Ok(vec![json!({"ended": ended})])
        })?;
        let ended: u64 = counts.iter().filter_map(|row| row["ended"].as_u64()).sum();
        print(json, &counts.into(), |_| format!("Locks ended: {ended}\n"))?;
        Ok(report(failures))
    }
}

#[derive(clap::Args)]
pub struct Log {
    /// How many entries to show
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
}

impl Log {
    pub fn execute(&self, client: &Client, json: bool) -> Result<ExitCode> {
        let mut log = cmd("LOCK.LOG");
        log.arg("COUNT").arg(self.count);
        let (mut entries, failures) = gather(client, |node| rows(node, &log))?;
        entries.sort_by_key(|entry| Reverse(entry["time_ms"].as_u64()));
        entries.truncate(self.count.into());
        for entry in &mut entries {
            let time = UNIX_EPOCH + Duration::from_millis(entry["time_ms"].as_u64().unwrap_or(0));
            entry["time"] = humantime::format_rfc3339_millis(time).to_string().into();
        }
        let columns = [
            ("TIME", "time"),
            ("EVENT", "event"),
            ("NAME", "name"),
            ("OWNER", "owner"),
            ("DETAIL", "detail"),
        ];
        print(json, &entries.into(), |all| table(&columns, items(all)))?;
        Ok(report(failures))
    }
}

pub fn doctor(client: &Client, json: bool) -> Result<ExitCode> {
    let (findings, failures) = gather(client, |node| {
        let findings = rows(node, &cmd("LOCK.DOCTOR"))?.into_iter();
        Ok(findings.map(|text| json!({"finding": text})).collect())
    })?;
    let (healthy, complete) = (findings.is_empty(), failures.is_empty());
    let line = |row: &Value| {
        let line = format!("{}: {}", plain(&row["node"]), plain(&row["finding"]));
        escape(&line) + "\n"
    };
    print(json, &findings.into(), |all| match healthy && complete {
        true => "Nothing weakens the promises.\n".into(),
        false => items(all).iter().map(line).collect(),
    })?;
    Ok(match complete && !healthy {
        true => ExitCode::from(NEGATIVE),
        false => report(failures),
    })
}
