use crate::{Running, fencepost, finish, line};
use fencepost_tests::{Flavor, Port, Server, eventually, repo_root};
use serde_json::Value;
use std::io::Write;
use std::net::TcpStream;
use std::process::{Command, Stdio};

fn get(address: &str, path: &str) -> Option<String> {
    let mut stream = TcpStream::connect(address).ok()?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    std::io::read_to_string(stream).ok()
}

/// Starts the endpoint, and gives its address.
fn serve(server: &Server) -> (Running, String) {
    let mut endpoint = Running::start(&mut fencepost(
        &server.url(),
        "metrics --listen 127.0.0.1:0",
    ));
    let greeting = line(endpoint.0.stderr.as_mut().unwrap());
    let address = greeting.split('/').nth(2).unwrap().to_owned();
    (endpoint, address)
}

#[test]
fn a_real_prometheus_scrapes_it() {
    let root = repo_root();
    finish(Command::new(root.join("scripts/setup.sh")).arg("prometheus")).expect(0, "");
    let server = Server::start(Flavor::Redis88);
    server.ok("LOCK.ACQUIRE job ann TTL 600");
    server
        .ok("LOCK.ACQUIRE job bob TTL 600000 WAIT 30000")
        .token();
    let (_endpoint, target) = serve(&server);

    let config = format!(
        "scrape_configs: [{{job_name: locks, scrape_interval: 1s, static_configs: [{{targets: ['{target}']}}]}}]"
    );
    std::fs::write(server.dir().join("prometheus.yml"), config).unwrap();
    let port = Port::claim();
    let address = format!("127.0.0.1:{}", port.number());
    let path = format!(
        "{}/.tools/prometheus/bin:{}",
        root.display(),
        std::env::var("PATH").unwrap()
    );
    let mut prometheus = Command::new("prometheus");
    prometheus
        .env("PATH", path)
        .current_dir(server.dir())
        .stderr(Stdio::null());
    prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
    let _prometheus = Running(
        prometheus
            .args(["--web.listen-address", &address])
            .spawn()
            .unwrap(),
    );

    let value = |query: &str| -> Option<f64> {
        let response = get(&address, &format!("/api/v1/query?query={query}"))?;
        let body: Value = serde_json::from_str(response.split_once("\r\n\r\n")?.1).ok()?;
        body["data"]["result"][0]["value"][1].as_str()?.parse().ok()
    };
    eventually("Prometheus scrapes", || value("fencepost_up") == Some(1.0));
    assert_eq!(value("fencepost_grants_total"), Some(2.0));
    assert_eq!(value("fencepost_expiries_total"), Some(1.0));
    assert_eq!(value("fencepost_locks"), Some(1.0));
    let longest_wait = server.info_int("fencepost_wait_max_us") as f64 / 1e6;
    assert_eq!(value("max(fencepost_wait_seconds)"), Some(longest_wait));
}

#[test]
fn every_metric_has_a_value_and_an_outage_is_one_too() {
    let mut server = Server::start(Flavor::Redis70);
    let (_endpoint, address) = serve(&server);
    let page = || get(&address, "/metrics").unwrap();
    let healthy = page();
    for family in healthy
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "))
    {
        let name = family.split(' ').next().unwrap();
        assert!(
            healthy.contains(&format!("\n{name}{{node=")),
            "{name} has no sample"
        );
    }
    for name in ["policy_info", "slots", "slots_awaited"] {
        assert!(healthy.contains(&format!("\nfencepost_{name}{{")), "{name}");
    }
    assert!(get(&address, "/").unwrap().contains(" 404 "));

    server.kill();
    assert!(page().contains(" 503 "));
    server.setup.module = None;
    server.restart();
    assert!(page().contains(&format!(
        "fencepost_up{{node=\"127.0.0.1:{}\"}} 0\n",
        server.port()
    )));
}
