//! Finds the primaries. The redis crate's Sentinel client has no timeouts, and its Cluster
//! client retries on its own clock; a renewal can afford neither.

use crate::{Config, Error, Result};
use redis::cluster_routing::Slot;
use redis::{Connection, ConnectionAddr, RedisResult, Value, cmd, from_redis_value_ref};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

/// Each primary with the slots that it serves. Outside a cluster there is one, with none.
type Primaries = Vec<(ConnectionAddr, HashSet<Slot>)>;

pub(crate) struct Topology {
    /// Never empty, and sorted by address.
    primaries: Primaries,
    /// Who to ask next time, in order.
    pub informants: Vec<ConnectionAddr>,
}

impl Topology {
    pub fn discover(
        config: &Config,
        mut informants: Vec<ConnectionAddr>,
        timeout: Duration,
    ) -> Result<Self> {
        let login = config.sentinel.as_ref().map_or(&config.login, |s| &s.login);
        let mut untried = informants.len();
        loop {
            let address = informants[0].clone();
            let answer = config.open(&address, login, timeout).and_then(|mut link| {
                ask(config, &address, &mut link, &mut informants)
                    .map_err(|cause| Error::from_redis(&address, cause))?
            });
            // One that answers may still be cut off from the rest, so they take turns.
            informants.rotate_left(1);
            untried -= 1;
            if answer.is_ok() || untried == 0 {
                return answer.map(|primaries| Self {
                    primaries,
                    informants,
                });
            }
        }
    }

    pub fn primary_of(&self, name: &[u8]) -> &ConnectionAddr {
        let slot = Slot::for_key(name);
        let serving = self
            .primaries
            .iter()
            .find(|(_, slots)| slots.contains(&slot));
        &serving.unwrap_or(&self.primaries[0]).0
    }

    pub fn primaries(&self) -> Vec<ConnectionAddr> {
        self.primaries
            .iter()
            .map(|(node, _)| node.clone())
            .collect()
    }
}

/// Asks one node, and adds the nodes that it knows to `informants`.
fn ask(
    config: &Config,
    address: &ConnectionAddr,
    link: &mut Connection,
    informants: &mut Vec<ConnectionAddr>,
) -> RedisResult<Result<Primaries>> {
    let only = |node| Ok(Ok(vec![(node, HashSet::new())]));
    let invalid = |why: &str| Ok(Err(Error::Invalid(format!("{address} {why}"))));
    if let Some(sentinel) = &config.sentinel {
        let mut question = cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME");
        return match question.arg(&sentinel.service).query(link)? {
            Some::<(String, u16)>((host, port)) => only(neighbour(address, &host, port)),
            None => invalid(&format!("knows no service {:?}", sentinel.service)),
        };
    }
    let hello: HashMap<String, Value> = cmd("HELLO").query(link)?;
    let mode: String = from_redis_value_ref(hello.get("mode").unwrap_or(&Value::Nil))?;
    match mode.as_str() {
        "cluster" => {}
        "sentinel" => return invalid("is a Sentinel: use redis+sentinel://host/service"),
        _ if config.seeds.len() > 1 => {
            return invalid("is not in a cluster, so the URL must name it alone");
        }
        _ => return only(address.clone()),
    }

    let mut primaries = BTreeMap::new();
    for run in cmd("CLUSTER").arg("SLOTS").query::<Vec<Vec<Value>>>(link)? {
        for (rank, node) in run.iter().skip(2).enumerate() {
            let Some([host, port, ..]) = node.as_sequence() else {
                continue;
            };
            let host: Option<String> = from_redis_value_ref(host)?;
            let node = neighbour(
                address,
                &host.unwrap_or_default(),
                from_redis_value_ref(port)?,
            );
            if !informants.contains(&node) {
                informants.push(node.clone());
            }
            if rank == 0 {
                let slots = from_redis_value_ref(&run[0])?..=from_redis_value_ref(&run[1])?;
                let primary = primaries
                    .entry(node.to_string())
                    .or_insert((node, HashSet::new()));
                primary.1.extend(slots.filter_map(Slot::new));
            }
        }
    }
    if primaries.is_empty() {
        return invalid("is in a cluster that has no slots assigned");
    }
    Ok(Ok(primaries.into_values().collect()))
}

/// The address of a node that `informant` named. TLS carries over, and no host means the same one.
pub(crate) fn neighbour(
    informant: &ConnectionAddr,
    new_host: &str,
    new_port: u16,
) -> ConnectionAddr {
    let mut address = informant.clone();
    let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
        &mut address
    else {
        return ConnectionAddr::Tcp(new_host.to_owned(), new_port);
    };
    if !new_host.is_empty() {
        *host = new_host.to_owned();
    }
    *port = new_port;
    address
}
