//! Shows and changes the policy on every primary. Replicas follow their primary.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fencepost_client::Client;
use redis::Cmd;
use serde_json::{Value, json};

use crate::connect::{Node, primaries};
use crate::output;

/// A change is answered only after a compile, which `--timeout` is not meant for.
const COMPILE_PATIENCE: Duration = Duration::from_secs(60);

pub fn command(subcommand: &str, shadow: bool) -> Cmd {
    let mut command = redis::cmd("LOCK.POLICY");
    command.arg(subcommand).arg(shadow.then_some("SHADOW"));
    command
}

pub fn load(module: &[u8], config: &[u8], on_fault: &str, shadow: bool) -> Cmd {
    let mut load = command("LOAD", shadow);
    load.arg((!config.is_empty()).then_some(("CONFIG", config)));
    load.arg(("ONFAULT", on_fault, module));
    load
}

fn info(node: &mut Node) -> Result<Value> {
    Ok(output::to_json(&node.query(&command("INFO", false))?))
}

/// Why a policy that should be running on a node is not.
fn load_error(info: &Value) -> Option<String> {
    ["active", "shadow"].into_iter().find_map(|slot| {
        let why = info[slot]["load_error"].as_str()?;
        Some(format!("the {slot} policy is not in force: {why}"))
    })
}

/// What tells the policy in a slot from any other.
fn identity<'a>(info: &'a Value, slot: &str) -> [&'a Value; 2] {
    [&info[slot]["id"], &info[slot]["on_fault"]]
}

pub fn status(client: &Client, json: bool) -> Result<bool> {
    let mut nodes = primaries(client)?;
    let notes = vec![None; nodes.len()];
    report(&mut nodes, notes, json)
}

/// Sends `command` to each primary in turn. If one fails, the others are put back as they were.
pub fn change(client: &Client, command: &Cmd, json: bool) -> Result<bool> {
    let mut nodes = primaries(client)?;
    let before: Vec<_> = (nodes.iter_mut().map(Before::read))
        .collect::<Result<_>>()
        .context("nothing was changed")?;

    let failure = nodes.iter_mut().enumerate().find_map(|(index, node)| {
        let sent = send(node, command);
        Some((index, sent.err()?))
    });
    let Some((failed, error)) = failure else {
        let notes = vec![None; nodes.len()];
        return report(&mut nodes, notes, json);
    };

    // A connection that timed out is out of step, and its command may have run all the same.
    if let Some(again) =
        (primaries(client).into_iter().flatten()).find(|node| node.address == nodes[failed].address)
    {
        nodes[failed] = again;
    }
    let mut notes = vec![Some("not tried".to_owned()); nodes.len()];
    for index in 0..=failed {
        let undone = match before[index].restore(&mut nodes[index]) {
            Ok(true) => "undone".to_owned(),
            Ok(false) => "unchanged".to_owned(),
            Err(error) => format!("NOT UNDONE: {error:#}"),
        };
        notes[index] = Some(match index == failed {
            true => format!("failed, {undone}"),
            false => undone,
        });
    }
    report(&mut nodes, notes, json)?;
    Err(error)
}

fn send(node: &mut Node, command: &Cmd) -> Result<()> {
    (node.connection()?).set_read_timeout(Some(COMPILE_PATIENCE))?;
    node.query(command)
}

/// Enough of a node's state to undo one change.
struct Before {
    info: Value,
    restore_shadow: Cmd,
}

impl Before {
    fn read(node: &mut Node) -> Result<Self> {
        let dump: Option<HashMap<String, Vec<u8>>> = node.query(&command("DUMP", true))?;
        let restore_shadow = match dump {
            None => command("UNLOAD", true),
            Some(dump) => {
                let field = |name| dump.get(name).context("LOCK.POLICY DUMP lacks a field");
                let on_fault = str::from_utf8(field("on_fault")?)?;
                load(field("module")?, field("config")?, on_fault, true)
            }
        };
        Ok(Self {
            info: info(node)?,
            restore_shadow,
        })
    }

    /// Returns whether there was anything to undo.
    fn restore(&self, node: &mut Node) -> Result<bool> {
        let changed = |now: &Value, slot| identity(now, slot) != identity(&self.info, slot);
        let now = info(node)?;
        if changed(&now, "active") {
            let had_none = self.info["active"].is_null();
            let undo = if had_none { "UNLOAD" } else { "ROLLBACK" };
            send(node, &command(undo, false))?;
        }
        if changed(&now, "shadow") {
            send(node, &self.restore_shadow)?;
        }
        let after = info(node)?;
        ensure!(
            !changed(&after, "active") && !changed(&after, "shadow"),
            "someone else changed the policy meanwhile"
        );
        Ok(changed(&now, "active") || changed(&now, "shadow"))
    }
}

/// Prints each node's policies, and returns whether all answered, run them and agree.
fn report(nodes: &mut [Node], notes: Vec<Option<String>>, json: bool) -> Result<bool> {
    let infos: Vec<_> = nodes.iter_mut().map(info).collect();
    let in_use = |info| [identity(info, "active"), identity(info, "shadow")];
    let answers: Vec<_> = infos.iter().flatten().map(in_use).collect();
    let votes = |answer: &_| answers.iter().filter(|&other| other == answer).count();
    let commonest = answers.iter().rev().max_by_key(|&answer| votes(answer));

    let mut rows = Vec::new();
    for ((node, info), note) in nodes.iter().zip(&infos).zip(notes) {
        let mut row = info.as_ref().map_or(json!({}), Value::clone);
        row["node"] = node.address.as_str().into();
        row["differs"] = (info.as_ref().ok().map(in_use).as_ref() != commonest).into();
        row["error"] = (info.as_ref())
            .map_or_else(|it| Some(format!("{it:#}")), load_error)
            .into();
        row["outcome"] = note.into();
        rows.push(row);
    }
    let agree = (rows.iter()).all(|row| row["differs"] == false && row["error"].is_null());
    output::print(json, &json!({"agree": agree, "nodes": rows}), |_| {
        table(&rows)
    })?;
    Ok(agree)
}

fn table(nodes: &[Value]) -> String {
    let row = |node: &Value| {
        let differs = (node["differs"] == true && node["error"].is_null()).then_some("DIFFERS");
        let (active, shadow) = (&node["active"], &node["shadow"]);
        let interpreted = (active["backend"] == "interpreter").then_some("interpreted");
        let notes = [
            node["outcome"].as_str(),
            node["error"].as_str(),
            differs,
            interpreted,
        ];
        json!({
            "NODE": node["node"],
            "ACTIVE": active["id"],
            "CALLS": active["calls"],
            "DENIALS": active["denials"],
            "FAULTS": active["faults"],
            "SHADOW": shadow["id"],
            "DISSENT": shadow["differences"],
            "PREVIOUS": node["previous"]["id"],
            "NOTE": notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
        })
    };
    let columns = "NODE ACTIVE CALLS DENIALS FAULTS SHADOW DISSENT PREVIOUS NOTE".split(' ');
    let columns: Vec<_> = columns.map(|name| (name, name)).collect();
    output::table(&columns, &nodes.iter().map(row).collect::<Vec<_>>())
}
