//! The options that say which servers to talk to.

use anyhow::{Context, Result};
use fencepost_client::{Client, Config};
use redis::{ClientTlsConfig, Cmd, Connection, FromRedisValue, TlsCertificates};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Target {
    /// redis://[user:password@]host[:port][,host...][/db] for a server or a cluster,
    /// redis+sentinel://host[,host...]/service[/db], or unix:///path. rediss turns TLS on
    #[arg(long, global = true, env = "FENCEPOST_URL", hide_env_values = true)]
    #[arg(default_value = "redis://127.0.0.1:6379")]
    url: String,
    /// Replaces the URL's password. Prefer the variable: `ps` shows arguments
    #[arg(
        long,
        global = true,
        env = "FENCEPOST_PASSWORD",
        hide_env_values = true
    )]
    password: Option<String>,
    /// Certificate authority to trust in place of the system's, in PEM
    #[arg(long, global = true, env = "FENCEPOST_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// Client certificate, in PEM
    #[arg(
        long,
        global = true,
        env = "FENCEPOST_CERT",
        value_name = "FILE",
        requires = "key"
    )]
    cert: Option<PathBuf>,
    /// The client certificate's private key, in PEM
    #[arg(
        long,
        global = true,
        env = "FENCEPOST_KEY",
        value_name = "FILE",
        requires = "cert"
    )]
    key: Option<PathBuf>,
    /// How long a server may stay silent
    #[arg(long, global = true, default_value = "2s", value_parser = crate::positive_duration)]
    timeout: Duration,
}

impl Target {
    pub fn connect(&self) -> Result<Client> {
        let mut config = Config::new(&self.url)?.timeout(self.timeout);
        if let Some(password) = &self.password {
            config = config.password(password);
        }
        let root_cert = self.cacert.as_deref().map(read).transpose()?;
        let client_tls = match (&self.cert, &self.key) {
            (Some(cert), Some(key)) => Some(ClientTlsConfig {
                client_cert: read(cert)?,
                client_key: read(key)?,
            }),
            _ => None,
        };
        if root_cert.is_some() || client_tls.is_some() {
            config = config.certificates(TlsCertificates {
                client_tls,
                root_cert,
            });
        }
        Client::with_config(config).context("cannot connect")
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// One primary. It speaks RESP3, so maps arrive as maps.
pub struct Node {
    pub address: String,
    /// A node that is down is still listed, so that the others can be reported beside it.
    connection: fencepost_client::Result<Connection>,
}

impl Node {
    pub fn connection(&mut self) -> Result<&mut Connection> {
        Ok(self.connection.as_mut().map_err(|error| error.clone())?)
    }

    pub fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        let reply = command.query(self.connection()?);
        Ok(reply.map_err(|cause| fencepost_client::Error::from_redis(&self.address, cause))?)
    }
}

/// The one server, the Sentinel service's primary, or every primary of the cluster.
pub fn primaries(client: &Client) -> Result<Vec<Node>> {
    let node = |address| Node {
        connection: client.open(&address),
        address: address.to_string(),
    };
    Ok(client.primaries()?.into_iter().map(node).collect())
}
