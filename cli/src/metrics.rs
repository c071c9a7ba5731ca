//! `INFO fencepost` of every primary, in Prometheus's text format.

use crate::connect::primaries;
use crate::output::warn;
use anyhow::{Result, anyhow};
use fencepost_client::Client;
use redis::{InfoDict, cmd};
use std::net::SocketAddr;
use std::process::ExitCode;
use tiny_http::{Header, Response, Server};

/// INFO field, and what it counts.
const COUNTERS: [(&str, &str); 11] = [
    ("grants", "Locks granted."),
    ("renewals", "Leases renewed."),
    ("releases", "Locks released by their holder."),
    ("expiries", "Leases that ran out."),
    ("revocations", "Grants that an operator ended."),
    ("timeouts", "Waits that ended without a grant."),
    ("deadlocks", "Requests refused to break a cycle."),
    ("denials", "Requests that the policy refused."),
    ("faults", "Policy faults."),
    (
        "unconfirmed",
        "Grants and renewals that replicas or the disk did not confirm in time.",
    ),
    (
        "internal_errors",
        "Panics. After one, the module grants nothing.",
    ),
];
const GAUGES: [(&str, &str); 5] = [
    ("locks", "Names held."),
    ("waiters", "Requests waiting."),
    ("sync_replicas", "Replicas that must confirm a grant."),
    ("slots", "Cluster slots whose locks this shard has."),
    (
        "slots_awaited",
        "Cluster slots that get TRYAGAIN until their locks are handed over.",
    ),
];

#[derive(clap::Args)]
pub struct Metrics {
    /// Where to serve /metrics. It asks for no login
    #[arg(long, default_value = "127.0.0.1:9479")]
    listen: SocketAddr,
}

impl Metrics {
    pub fn execute(&self, client: &Client) -> Result<ExitCode> {
        let server = Server::http(self.listen)
            .map_err(|error| anyhow!("cannot listen on {}: {error}", self.listen))?;
        warn(format!("serving http://{}/metrics", server.server_addr()));
        let format = Header::from_bytes("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            .expect("the header is ASCII");
        loop {
            let request = server.recv()?;
            let (status, body) = match request.url().split('?').next() {
                Some("/metrics") => match scrape(client) {
                    Ok(nodes) => (200, render(&nodes)),
                    Err(error) => (503, format!("{error:#}\n")),
                },
                _ => (404, "The metrics are at /metrics.\n".into()),
            };
            let response = Response::from_string(body).with_header(format.clone());
            // A scraper that has hung up needs no answer.
            let _ = request.respond(response.with_status_code(status));
        }
    }
}

/// A primary's `node` label, and its INFO section: empty if it is down or has no module.
type Scraped = (String, InfoDict);

fn scrape(client: &Client) -> Result<Vec<Scraped>> {
    let nodes = primaries(client)?.into_iter().map(|mut node| {
        let info = node
            .query(cmd("INFO").arg("fencepost"))
            .inspect_err(|e| warn(e));
        (
            label("node", &node.address),
            info.unwrap_or_else(|_| InfoDict::new("")),
        )
    });
    Ok(nodes.collect())
}

fn render(nodes: &[Scraped]) -> String {
    let mut page = String::new();
    // `samples` gives a node's values, each with any labels beyond the node's own.
    let mut family = |name: &str, kind, help, samples: &dyn Fn(&InfoDict) -> Vec<(String, f64)>| {
        page += &format!("# HELP fencepost_{name} {help}\n# TYPE fencepost_{name} {kind}\n");
        for (node, info) in nodes {
            for (labels, value) in samples(info) {
                page += &format!("fencepost_{name}{{{node}{labels}}} {value}\n");
            }
        }
    };
    let number = |info: &InfoDict, field: &str| info.get::<f64>(&format!("fencepost_{field}"));
    let one = |value: Option<f64>| Vec::from_iter(value.map(|value| (String::new(), value)));

    family(
        "up",
        "gauge",
        "Whether the primary answered, with the module loaded.",
        &|info| one(Some(number(info, "locks").is_some().into())),
    );
    for (field, help) in GAUGES {
        family(field, "gauge", help, &|info| one(number(info, field)));
    }
    for (field, help) in COUNTERS {
        family(&format!("{field}_total"), "counter", help, &|info| {
            one(number(info, field))
        });
    }
    for (what, help) in [
        ("wait", "Time spent in a queue, since the server started."),
        ("hold", "Time from grant to end, since the server started."),
    ] {
        family(&format!("{what}_seconds"), "summary", help, &|info| {
            let sample = |(quantile, field)| {
                let micros = number(info, &format!("{what}_{field}_us"))?;
                Some((format!(",{}", label("quantile", quantile)), micros / 1e6))
            };
            let quantiles = [("0.5", "p50"), ("0.99", "p99"), ("1", "max")];
            quantiles.into_iter().filter_map(sample).collect()
        });
    }
    family(
        "recovery_remaining_seconds",
        "gauge",
        "Time until recovery holds nothing back.",
        &|info| one(number(info, "recovery_remaining_ms").map(|ms| ms / 1e3)),
    );
    family("policy_info", "gauge", "The active policy.", &|info| {
        let id: Option<String> = info.get("fencepost_policy");
        Vec::from_iter(id.map(|id| (format!(",{}", label("id", &id)), 1.0)))
    });
    page
}

fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', "\\\\").replace('"', "\\\"");
    format!("{name}=\"{}\"", value.replace('\n', "\\n"))
}
