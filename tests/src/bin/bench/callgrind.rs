//! Instructions for each acquire and release: steadier than a clock, and so better for tuning.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fencepost_tests::{Client, Server, eventually, module_path, target_dir};

use crate::pipeline::{DEPTH, Pipeline, Shape};
use crate::recipes;
use crate::rig::{Daemon, Rig, load_example, rules_command};

const PAIRS: usize = 20_000;
const WAITERS: usize = 64;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Work {
    /// One name at a time, with the example policy
    Pair,
    NoPolicy,
    Rules10,
    Rules1000,
    Set2,
    Set100,
    /// One more holder beside 10,000
    Shared,
    /// 64 clients on one name, not pipelined
    HandOff,
    Lua,
    SetNx,
}

pub fn report(rig: Rig, works: &[Work]) -> Result<()> {
    println!(
        "| Work | Instructions per pair | Profile, for callgrind_annotate |\n| --- | --- | --- |"
    );
    for &work in works {
        let name = work.to_possible_value().expect("no work is hidden");
        let profile = target_dir().join(format!("callgrind.{}", name.get_name()));
        let (pairs, text) = profile_of(rig, work)?;
        let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
        let total: usize = total.context("the profile has no total")?.parse()?;
        // callgrind_annotate takes the cost of a call that began before the part for the caller's own.
        fs::write(&profile, text.replace("\ncalls=0 ", "\ncalls=1 "))?;
        println!(
            "| {} | {} | {} ({pairs} pairs) |",
            name.get_name(),
            total / pairs,
            profile.display()
        );
    }
    Ok(())
}

fn profile_of(rig: Rig, work: Work) -> Result<(usize, String)> {
    // Lends its port and directory to the process under valgrind.
    let server = Server::builder(rig.flavor).stopped();
    let mut command = Command::new("valgrind");
    // Each ECHO ends a part of the profile, so the second part is the measured work alone.
    command
        .args([
            "-q",
            "--tool=callgrind",
            "--callgrind-out-file=part",
            "--dump-before=echoCommand",
        ])
        .arg(rig.flavor.program("server"))
        .args([
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--port",
            &server.port().to_string(),
        ])
        .current_dir(server.dir());
    if !matches!(work, Work::Lua | Work::SetNx) {
        command.arg("--loadmodule").arg(module_path());
    }
    let _valgrind = Daemon::start(&mut command)?;
    eventually("the server starts", || {
        Client::try_connect(server.port()).is_ok()
    });

    let mut admin = server.client();
    match work {
        Work::Lua | Work::SetNx | Work::NoPolicy => {}
        Work::Rules10 => _ = admin.ok(rules_command(10)?),
        Work::Rules1000 => _ = admin.ok(rules_command(1000)?),
        _ => load_example(&mut admin)?,
    }
    let mut pipeline = Pipeline::new(server, |server| match work {
        Work::Lua => recipes::lua(server),
        Work::SetNx => recipes::set_nx(server),
        Work::Set2 => recipes::fencepost_set(2),
        Work::Set100 => recipes::fencepost_set(100),
        Work::Shared => recipes::fencepost("SHARED"),
        _ => recipes::fencepost(""),
    })?;
    // One connection, so that every run splits the work into the same turns of the event loop.
    pipeline.shape(Shape {
        connections: 1,
        depth: DEPTH,
    })?;
    if work == Work::Shared {
        pipeline.names = 1;
        (0..100).try_for_each(|_| pipeline.acquire(100).map(drop))?;
    }
    let mut run = |goal: usize| -> Result<usize> {
        if work == Work::HandOff {
            return hand_off(&pipeline.server, goal / 4);
        }
        let goal = if work == Work::Set100 {
            goal / 50
        } else {
            goal
        };
        (0..goal.div_ceil(DEPTH)).map(|_| pipeline.pairs()).sum()
    };
    run(PAIRS / 10)?;
    admin.ok("ECHO start");
    let pairs = run(PAIRS)?;
    admin.ok("ECHO end");
    Ok((
        pairs,
        fs::read_to_string(pipeline.server.dir().join("part.2"))?,
    ))
}

/// Passes one lock round a ring of waiters, `count` times.
fn hand_off(server: &Server, count: usize) -> Result<usize> {
    let mut clients: Vec<_> = (0..WAITERS).map(|_| server.client()).collect();
    let ask = |client: &mut Client, turn: usize| {
        client.send(format!("LOCK.ACQUIRE ring {turn:036} WAIT 30000"));
    };
    for (turn, client) in clients.iter_mut().enumerate() {
        ask(client, turn);
        // An answer on another connection shows that this request has been queued first.
        server.ok("PING");
    }
    for turn in 0..count {
        let client = &mut clients[turn % WAITERS];
        let token = client.read().token();
        let released = client.ok(format!("LOCK.RELEASE ring {turn:036} {token}"));
        ensure!(released == 1, "the release got {released:?}");
        if turn + WAITERS < count {
            ask(client, turn + WAITERS);
        }
    }
    Ok(count)
}
