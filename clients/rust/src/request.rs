use redis::{Cmd, cmd};
use std::time::Duration;

/// The longest single `WAIT`. A longer wait asks again, from the back of the queue.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(24 * 60 * 60);

/// What to lock, and on what terms. By default: exclusive, the server's lease, one try.
#[derive(Clone, Debug)]
pub struct Request {
    /// Sorted, without duplicates.
    pub(crate) names: Vec<Vec<u8>>,
    pub(crate) mode: Mode,
    pub(crate) wait: Duration,
    pub(crate) renew: bool,
    pub(crate) mirror: bool,
    ttl: Option<Duration>,
    priority: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Limit(u32),
    Shared,
}

impl Request {
    pub fn new(name: impl AsRef<[u8]>) -> Self {
        Self::all([name])
    }

    /// All of the names or none, under one token.
    pub fn all(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut names: Vec<_> = names.into_iter().map(|n| n.as_ref().to_vec()).collect();
        names.sort();
        names.dedup();
        Self {
            names,
            mode: Mode::Limit(1),
            wait: Duration::ZERO,
            renew: true,
            mirror: false,
            ttl: None,
            priority: None,
        }
    }

    /// The lease: how long the lock outlives a holder that has died.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// How long to queue. `Duration::MAX` waits for ever.
    pub fn wait(mut self, wait: Duration) -> Self {
        // A century can still be added to an `Instant`.
        self.wait = wait.min(LONGEST_WAIT * 36_500);
        self
    }

    /// Holds the lock together with other shared holders.
    pub fn shared(mut self) -> Self {
        self.mode = Mode::Shared;
        self
    }

    /// Takes one of `holders` permits.
    pub fn limit(mut self, holders: u32) -> Self {
        self.mode = Mode::Limit(holders);
        self
    }

    /// Also excludes code that locks the same names with `SET NX`: the request waits while a key
    /// has one of its names, and then keeps a key there. The server refuses it unless the lock is
    /// exclusive.
    ///
    /// ```
    /// let request = fencepost_client::Request::new("lock:order:42").mirror();
    /// ```
    pub fn mirror(mut self) -> Self {
        self.mirror = true;
        self
    }

    /// A hint for the server's policy.
    pub fn priority(mut self, priority: i64) -> Self {
        self.priority = Some(priority);
        self
    }

    /// Turns the watchdog off: the lock ends with its first lease.
    pub fn without_renewal(mut self) -> Self {
        self.renew = false;
        self
    }

    /// `LOCK.<verb> name owner`, or its form for a set.
    pub(crate) fn command(&self, verb: &str, owner: &str) -> Cmd {
        let mut command;
        if self.names.len() == 1 {
            command = cmd(&format!("LOCK.{verb}"));
        } else {
            command = cmd(&format!("LOCK.M{verb}"));
            command.arg(self.names.len());
        }
        command.arg(&self.names).arg(owner);
        command
    }

    pub(crate) fn acquire(&self, owner: &str, wait: Duration) -> Cmd {
        let mut command = self.command("ACQUIRE", owner);
        command.arg(self.ttl.map(|ttl| ("TTL", millis(ttl))));
        command.arg((!wait.is_zero()).then(|| ("WAIT", millis(wait.min(LONGEST_WAIT)))));
        command.arg(self.priority.map(|priority| ("PRIORITY", priority)));
        command.arg(self.mirror.then_some("MIRROR"));
        match self.mode {
            Mode::Limit(1) => &mut command,
            Mode::Limit(holders) => command.arg("LIMIT").arg(holders),
            Mode::Shared => command.arg("SHARED"),
        };
        command
    }
}

fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirror_is_sent_only_when_asked_for() {
        let sent = |request: Request| request.acquire("ann", Duration::ZERO).get_packed_command();
        let mut expected = cmd("LOCK.ACQUIRE");
        expected.arg("job").arg("ann");
        assert_eq!(sent(Request::new("job")), expected.get_packed_command());
        assert_eq!(
            sent(Request::new("job").mirror()),
            expected.arg("MIRROR").get_packed_command()
        );
    }
}
