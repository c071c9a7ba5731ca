//! Sends a command to the primary of a name, and sends it again until there is an answer.

use crate::topology::{Topology, neighbour};
use crate::{Config, Error, Owner, Result};
use redis::{Cmd, Connection, ConnectionAddr, FromRedisValue, cmd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Short beside the 2 s for which the server keeps a disconnected waiter's place.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const IDLE_CONNECTIONS: usize = 64;

/// A pool of connections to one server, a Sentinel service or a cluster. Clones share it.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    config: Config,
    topology: Mutex<Topology>,
    idle: Mutex<Vec<Link>>,
}

struct Link {
    address: ConnectionAddr,
    connection: Connection,
    timeout: Duration,
}

impl Client {
    /// Connects to a URL of the forms that [`Config`] lists.
    pub fn connect(url: &str) -> Result<Self> {
        Self::with_config(Config::new(url)?)
    }

    pub fn with_config(config: Config) -> Result<Self> {
        let topology = Topology::discover(&config, config.seeds.clone(), config.timeout)?;
        Ok(Self(Arc::new(Shared {
            config,
            topology: Mutex::new(topology),
            idle: Mutex::default(),
        })))
    }

    /// Starts a unit of work. Its id is `label` and a random suffix, so equal labels still
    /// exclude each other.
    pub fn owner(&self, label: &str) -> Owner {
        Owner::new(self.clone(), label)
    }

    /// Looks up every primary: one, unless this is a cluster.
    pub fn primaries(&self) -> Result<Vec<ConnectionAddr>> {
        self.rediscover(self.timeout())?;
        Ok(locked(&self.0.topology).primaries())
    }

    /// A connection of your own to one node. It speaks RESP3.
    pub fn open(&self, address: &ConnectionAddr) -> Result<Connection> {
        let config = &self.0.config;
        config.open(address, &config.login, config.timeout)
    }

    /// Runs a command that is safe to repeat on the primary that has `name`.
    pub fn query<T: FromRedisValue>(&self, name: &[u8], command: &Cmd) -> Result<T> {
        let give_up = Instant::now() + self.timeout();
        let reply = self.resend(name, self.timeout(), give_up, |_| Some(command.clone()));
        reply.map(|(_, reply)| reply)
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.0.config.timeout
    }

    /// Sends what `command` builds until it is answered, `give_up` passes or `command` returns
    /// nothing. `command` is told why the last attempt failed. Returns the answer with the time
    /// at which that attempt was sent.
    pub(crate) fn resend<T: FromRedisValue>(
        &self,
        name: &[u8],
        timeout: Duration,
        give_up: Instant,
        mut command: impl FnMut(Option<&Error>) -> Option<Cmd>,
    ) -> Result<(Instant, T)> {
        let mut failure = None;
        // A waiter with no open connection is passed over, so the last one outlives the next send.
        let mut unanswered = None;
        while let Some(command) = command(failure.as_ref()) {
            let address = locked(&self.0.topology).primary_of(name).clone();
            let mut reply = self.attempt(&address, &command, timeout, false, &mut unanswered);
            if let Some(target) = reply.as_ref().err().and_then(|e| asked(e, &address)) {
                reply = self.attempt(&target, &command, timeout, true, &mut unanswered);
            }
            let error = match reply {
                Err(error) if error.is_transient() && Instant::now() < give_up => error,
                reply => return reply,
            };
            if !error.is_timeout() {
                std::thread::sleep(RETRY_PAUSE);
            }
            failure = Some(error);
            // If nobody knows better, the old address is still the one to try.
            let _ = self.rediscover(timeout);
        }
        Err(failure.unwrap_or_else(|| Error::Lost("already released".into())))
    }

    fn attempt<T: FromRedisValue>(
        &self,
        address: &ConnectionAddr,
        command: &Cmd,
        timeout: Duration,
        asking: bool,
        unanswered: &mut Option<Link>,
    ) -> Result<(Instant, T)> {
        let mut link = self.link(address, timeout)?;
        let sent = Instant::now();
        let reply = link.query(command, timeout, asking);
        let reply = reply.map_err(|cause| Error::from_redis(address, cause));
        let mut idle = locked(&self.0.idle);
        if let Err(error @ Error::Connection { .. }) = &reply {
            // Unless it was a long wait, the node's other connections are as dead as this one.
            idle.retain(|other| other.address != *address);
            *unanswered = error.is_timeout().then_some(link);
        } else if idle.len() < IDLE_CONNECTIONS {
            idle.push(link);
        }
        Ok((sent, reply?))
    }

    fn link(&self, address: &ConnectionAddr, timeout: Duration) -> Result<Link> {
        let mut idle = locked(&self.0.idle);
        if let Some(at) = idle.iter().rposition(|link| link.address == *address) {
            return Ok(idle.swap_remove(at));
        }
        drop(idle);
        let config = &self.0.config;
        Ok(Link {
            address: address.clone(),
            connection: config.open(address, &config.login, timeout)?,
            timeout,
        })
    }

    fn rediscover(&self, timeout: Duration) -> Result<()> {
        let informants = locked(&self.0.topology).informants.clone();
        let found = Topology::discover(&self.0.config, informants, timeout)?;
        *locked(&self.0.topology) = found;
        Ok(())
    }
}

impl Link {
    fn query<T: FromRedisValue>(
        &mut self,
        command: &Cmd,
        timeout: Duration,
        asking: bool,
    ) -> redis::RedisResult<T> {
        if self.timeout != timeout {
            self.connection.set_read_timeout(Some(timeout))?;
            self.timeout = timeout;
        }
        if asking {
            cmd("ASKING").exec(&mut self.connection)?;
        }
        command.query(&mut self.connection)
    }
}

/// The node in an `ASK slot host:port` from `sender`.
fn asked(error: &Error, sender: &ConnectionAddr) -> Option<ConnectionAddr> {
    match error {
        Error::Server { code, detail } if code == "ASK" => {
            let (host, port) = detail.split_once(' ')?.1.rsplit_once(':')?;
            Some(neighbour(sender, host, port.parse().ok()?))
        }
        _ => None,
    }
}

/// No update in this crate can be left half done, so poison means nothing.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
