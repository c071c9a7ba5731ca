//! Three real Sentinels that watch one primary.

use crate::{Server, eventually, wait_for};

/// The name under which the Sentinels know the primary.
pub const SERVICE: &str = "locks";

pub struct Sentinels {
    pub servers: Vec<Server>,
}

impl Sentinels {
    /// Returns once each Sentinel knows the other two, and `replicas` replicas.
    pub fn watch(primary: &Server, replicas: usize) -> Self {
        let start = |quorum| {
            // Until the failover timeout, Sentinel leaves a replica that follows a proxy alone.
            let config = format!(
                "sentinel monitor {SERVICE} 127.0.0.1 {} {quorum}\n\
                 sentinel down-after-milliseconds {SERVICE} 3000\n\
                 sentinel failover-timeout {SERVICE} 60000\n",
                primary.port()
            );
            let setup = Server::builder(primary.flavor()).without_module();
            setup.config_file(&config).args("--sentinel").start()
        };
        // Only the first can reach its quorum and stand. A split vote would cost two timeouts.
        let servers = Vec::from([2, 4, 4].map(start));
        for sentinel in &servers {
            eventually("Sentinel finds its peers and the replicas", || {
                let known = sentinel.ok(["SENTINEL", "MASTER", SERVICE]);
                *known.field("num-other-sentinels") == "2"
                    && known.field("num-slaves").text() == replicas.to_string()
            });
        }
        Self { servers }
    }

    /// Waits until the Sentinels name a primary on another port than `old`, and gives its port.
    pub fn await_failover(&self, old: u16) -> u16 {
        wait_for("Sentinel fails over", || {
            let address = self.servers[0].ok(["SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE]);
            let port = address.items()[1].text().parse().expect("a port");
            (port != old).then_some(port)
        })
    }
}
