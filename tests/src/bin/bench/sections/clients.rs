//! Time for one client to take and free a lock, against services built on consensus.

use std::collections::HashMap;
use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fencepost_client::{Client, Request};
use fencepost_tests::{Port, Server, eventually, repo_root, target_dir};
use tempfile::TempDir;

use crate::figure::Figure;
use crate::pipeline::{Pipeline, Shape};
use crate::rig::{Daemon, Rig, median, take_turns};

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let mut figures = python(rig)?;
    figures.extend(rust(rig)?);
    Ok(figures)
}

fn python(rig: Rig) -> Result<Vec<Figure>> {
    let setup = Command::new(repo_root().join("scripts/setup.sh"))
        .arg("bench-peers")
        .status()?;
    ensure!(
        setup.success(),
        "etcd, ZooKeeper or their Python clients could not be installed"
    );

    let dir = TempDir::with_prefix("fencepost-peers-")?;
    let [etcd, etcd_peer, zookeeper] = [(); 3].map(|()| Port::claim());
    let _daemons = [
        start_etcd(&dir, &etcd, &etcd_peer)?,
        start_zookeeper(&dir, &zookeeper)?,
    ];
    for port in [&etcd, &zookeeper] {
        let address = (Ipv4Addr::LOCALHOST, port.number());
        eventually("etcd and ZooKeeper listen", || {
            TcpStream::connect(address).is_ok()
        });
    }
    let default = rig.fencepost("")?;
    let synced = rig.fencepost("--appendonly yes --appendfsync always")?;

    let ports = [
        default.port(),
        synced.port(),
        etcd.number(),
        zookeeper.number(),
    ];
    let output = Command::new(repo_root().join(".tools/bench-peers/bin/python"))
        .arg(repo_root().join("tests/src/bin/bench/cycle.py"))
        .args(ports.map(|port| port.to_string()))
        .env("PYTHONPATH", repo_root().join("clients/python/src"))
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(
        output.status.success(),
        "cycle.py ended with {}",
        output.status
    );
    let seconds: HashMap<String, f64> = serde_json::from_slice(&output.stdout)?;

    let mut figures = Vec::new();
    let ours = [
        ("default", "Python", 8.0),
        ("synced", "Python, `appendfsync always`", 2.0),
    ];
    for (key, what, target) in ours {
        for peer in ["etcd", "ZooKeeper"] {
            let figure = Figure::time(what, seconds[key]).against(peer, seconds[peer]);
            figures.push(
                figure
                    .target(target)
                    .bar(format!("{}, against {peer}", what.replace('`', ""))),
            );
        }
    }
    figures.extend(
        ["bare redis-py commands", "redis-py's own lock"]
            .map(|peer| Figure::time("Python", seconds["default"]).against(peer, seconds[peer])),
    );
    Ok(figures)
}

fn start_etcd(dir: &TempDir, port: &Port, peer_port: &Port) -> Result<Daemon> {
    let [client, peer] =
        [port, peer_port].map(|port| format!("http://127.0.0.1:{}", port.number()));
    Daemon::start(
        Command::new("etcd")
            .args([
                "--listen-client-urls",
                &client,
                "--advertise-client-urls",
                &client,
            ])
            .args([
                "--listen-peer-urls",
                &peer,
                "--initial-advertise-peer-urls",
                &peer,
            ])
            .args(["--initial-cluster", &format!("default={peer}")])
            .args(["--logger", "zap", "--log-level", "error"])
            .current_dir(dir),
    )
}

fn start_zookeeper(dir: &TempDir, port: &Port) -> Result<Daemon> {
    let config = format!(
        "dataDir=./zookeeper\nclientPortAddress=127.0.0.1\nclientPort={}\nadmin.enableServer=false\n",
        port.number()
    );
    fs::write(dir.path().join("zoo.cfg"), config)?;
    // The last jar drops the log.
    let jars = "/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-nop.jar";
    Daemon::start(
        Command::new("java")
            .args([
                "-cp",
                jars,
                "org.apache.zookeeper.server.ZooKeeperServerMain",
                "./zoo.cfg",
            ])
            .current_dir(dir),
    )
}

fn rust(rig: Rig) -> Result<Vec<Figure>> {
    let mut raw = Pipeline::fencepost(rig.fencepost("")?)?;
    raw.shape(Shape::LONE)?;
    let server = rig.fencepost("")?;
    let client = Client::connect(&server.url())?;
    let mut cycles: [&mut dyn FnMut() -> Result<()>; 3] = [
        &mut || raw.pairs().map(drop),
        &mut || {
            let guard = client.owner("bench").acquire(&Request::new("job"))?;
            Ok(guard.context("a free lock was refused")?.release()?)
        },
        &mut || run_true(&server),
    ];
    let times = take_turns(&mut cycles, 11, |cycle| {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < Duration::from_millis(30) {
            cycle()?;
            count += 1.0;
        }
        Ok(start.elapsed().as_secs_f64() / count)
    })?;
    let [raw, library, program] = times.map(median);
    Ok(vec![
        Figure::time("Rust", library).against("raw RESP", raw),
        Figure::time("`fencepost run job -- true`", program),
    ])
}

fn run_true(server: &Server) -> Result<()> {
    let status = Command::new(target_dir().join("release/fencepost"))
        .args(["--url", &server.url(), "run", "job", "--", "true"])
        .stdin(Stdio::null())
        .status()?;
    ensure!(status.success(), "`fencepost run` ended with {status}");
    Ok(())
}
