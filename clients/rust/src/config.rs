//! Where the servers are, and how to log in to them.

use crate::{Error, Result};
use redis::{
    Connection, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion,
    RedisConnectionInfo, TlsCertificates,
};
use std::time::Duration;

/// A parsed URL, with the settings that a URL cannot carry.
///
/// | Deployment | URL |
/// |---|---|
/// | One server | `redis://[[user]:password@]host[:port][/db]`, or `unix:///path` |
/// | Cluster | `redis://[[user]:password@]host[:port][,host[:port]...]` |
/// | Sentinel | `redis+sentinel://[[user]:password@]host[:port][,...]/service[/db]` |
///
/// `rediss` in place of `redis` turns TLS on. Sentinels that want a login of their own take
/// `?sentinel_username=...&sentinel_password=...`.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) seeds: Vec<ConnectionAddr>,
    pub(crate) login: RedisConnectionInfo,
    pub(crate) sentinel: Option<Sentinel>,
    pub(crate) timeout: Duration,
    certificates: Option<TlsCertificates>,
}

#[derive(Clone, Debug)]
pub(crate) struct Sentinel {
    pub service: String,
    pub login: RedisConnectionInfo,
}

impl Config {
    pub fn new(url: &str) -> Result<Self> {
        let (scheme, rest) = url
            .split_once("://")
            .ok_or_else(|| bad_url("it must begin with redis://, rediss:// or unix://"))?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, mut path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));

        let mut sentinel = None;
        if scheme.ends_with("+sentinel") {
            let service;
            (service, path) = path.split_once('/').unwrap_or((path, ""));
            sentinel = Some(Sentinel::new(service, query)?);
        }
        let scheme = scheme.trim_end_matches("+sentinel");
        let parse = |host: &str| {
            let has_port = host.contains(':') && !host.ends_with(']');
            let port = if sentinel.is_some() && !has_port {
                ":26379"
            } else {
                ""
            };
            format!("{scheme}://{login}{host}{port}/{path}?{query}")
                .into_connection_info()
                .map_err(bad_url)
        };
        let seeds: Vec<ConnectionInfo> = hosts.split(',').map(parse).collect::<Result<_>>()?;
        let login = seeds[0].redis_settings().clone();
        Ok(Self {
            seeds: seeds.iter().map(|seed| seed.addr().clone()).collect(),
            login: login.set_protocol(ProtocolVersion::RESP3),
            sentinel,
            timeout: Duration::from_secs(2),
            certificates: None,
        })
    }

    /// Replaces the URL's password.
    pub fn password(mut self, password: &str) -> Self {
        self.login = self.login.set_password(password);
        self
    }

    /// A private certificate authority, a client certificate, or both.
    pub fn certificates(mut self, certificates: TlsCertificates) -> Self {
        self.certificates = Some(certificates);
        self
    }

    /// How long a server may stay silent before the command is sent again; 2 s by default.
    /// It does not limit how long a request waits for a lock.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.max(Duration::from_millis(1));
        self
    }

    pub(crate) fn open(
        &self,
        address: &ConnectionAddr,
        login: &RedisConnectionInfo,
        timeout: Duration,
    ) -> Result<Connection> {
        let open = || {
            let info = address.clone().into_connection_info()?;
            let info = info.set_redis_settings(login.clone().set_skip_set_lib_name());
            let client = match self.certificates.clone() {
                Some(certificates) => redis::Client::build_with_tls(info, certificates)?,
                None => redis::Client::open(info)?,
            };
            let connection = client.get_connection_with_timeout(timeout)?;
            connection.set_read_timeout(Some(timeout))?;
            connection.set_write_timeout(Some(self.timeout))?;
            Ok(connection)
        };
        open().map_err(|cause| Error::from_redis(address, cause))
    }
}

impl Sentinel {
    fn new(service: &str, query: &str) -> Result<Self> {
        if service.is_empty() {
            return Err(bad_url("name the service: redis+sentinel://host/service"));
        }
        let mut login = RedisConnectionInfo::default();
        for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
            login = match &*key {
                "sentinel_username" => login.set_username(value),
                "sentinel_password" => login.set_password(value),
                _ => return Err(bad_url(format!("unknown parameter {key:?}"))),
            };
        }
        Ok(Self {
            service: service.to_owned(),
            login,
        })
    }
}

/// Never quotes the URL, which may hold a password.
fn bad_url(why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("bad URL: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seeds(config: &Config) -> Vec<String> {
        config.seeds.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_url_lists_several_hosts_under_one_login() {
        let config = Config::new("rediss://ann:p%40ss@a:7000,b,[::1]:7002/3").unwrap();
        assert_eq!(seeds(&config), ["a:7000", "b:6379", "::1:7002"]);
        assert_eq!(config.login.username(), Some("ann"));
        assert_eq!(config.login.password(), Some("p@ss"));
        assert_eq!(config.login.db(), 3);
        assert!(matches!(config.seeds[1], ConnectionAddr::TcpTls { .. }));
    }

    #[test]
    fn sentinels_have_their_own_port_and_login() {
        let config = Config::new("redis+sentinel://:a@s1,s2:5/main/2?sentinel_password=b").unwrap();
        assert_eq!(seeds(&config), ["s1:26379", "s2:5"]);
        assert_eq!((config.login.password(), config.login.db()), (Some("a"), 2));
        let sentinel = config.sentinel.unwrap();
        assert_eq!(sentinel.service, "main");
        assert_eq!(sentinel.login.password(), Some("b"));
    }

    #[test]
    fn a_unix_socket_keeps_its_path() {
        let config = Config::new("unix:///run/locks.sock?db=1").unwrap();
        assert_eq!(seeds(&config), ["/run/locks.sock"]);
        assert_eq!(config.login.db(), 1);
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for url in [
            "secret",
            "http://:secret@host",
            "redis://:secret@host:port",
            "redis://:secret@host/db",
            "redis+sentinel://:secret@host",
            "redis+sentinel://host/main?sentinel_pasword=secret",
        ] {
            let error = Config::new(url).unwrap_err().to_string();
            assert!(error.starts_with("bad URL") && !error.contains("secret"));
        }
    }
}
