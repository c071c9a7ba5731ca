//! Time for one Python client to take and free a lock, against services built on consensus.

use std::collections::HashMap;
use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use fencepost_tests::{Port, eventually, repo_root};
use tempfile::TempDir;

use crate::figure::Figure;
use crate::rig::{Daemon, Rig};

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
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
    for what in ["asyncio", "A renewal", "Set of 1,024 names"] {
        let bare = seconds[&format!("{what}, bare")];
        figures.push(Figure::time(what, seconds[what]).against("bare redis-py commands", bare));
    }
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
