//! Short forms of the lock commands that tests use to set a scene and to look at it.
//!
//! Leases and waits outlast `PATIENCE`, so nothing here ends by itself during a test.

use crate::{Client, Reply, Server, each_flavor, eventually};

/// Milliseconds, for a lease or a wait that must not run out.
pub const LONG: i64 = 600_000;

/// Runs `test` on a new server of each flavor, on default settings, with a connection to it.
pub fn each_server(test: impl Fn(&Server, Client) + Sync) {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        test(&server, server.client());
    });
}

impl Client {
    /// Takes a long lease and returns its token. `request` is `name owner [options]`.
    #[track_caller]
    pub fn take(&mut self, request: &str) -> i64 {
        self.call(format!("LOCK.ACQUIRE {request} TTL {LONG}"))
            .token()
    }

    /// As `take`, for `numkeys name... owner [options]`.
    #[track_caller]
    pub fn take_set(&mut self, request: &str) -> i64 {
        self.call(format!("LOCK.MACQUIRE {request} TTL {LONG}"))
            .token()
    }

    /// Asserts that a try for `name owner [options]` is not granted.
    #[track_caller]
    pub fn assert_refused(&mut self, request: &str) {
        assert_eq!(
            self.call(format!("LOCK.ACQUIRE {request}")),
            Reply::Nil,
            "{request}"
        );
    }

    /// Asserts that `name owner` held this grant and has now released it.
    #[track_caller]
    pub fn release(&mut self, holder: &str, token: i64) {
        assert_eq!(
            self.call(format!("LOCK.RELEASE {holder} {token}")),
            1,
            "{holder}"
        );
    }

    /// Takes a lease so short that it runs out, waits for that, and returns its token.
    #[track_caller]
    pub fn take_and_lose(&mut self, name: &str, owner: &str) -> i64 {
        let token = self
            .call(["LOCK.ACQUIRE", name, owner, "TTL", "20"])
            .token();
        let check = ["LOCK.CHECK", name, &token.to_string()];
        eventually("the lease ends", || self.call(check).is_error("NOTHELD"));
        token
    }

    /// The owners that hold `name`, sorted.
    #[track_caller]
    pub fn holders(&mut self, name: &str) -> Vec<String> {
        let mut owners = self
            .ok(["LOCK.INFO", name])
            .field("holders")
            .column("owner");
        owners.sort();
        owners
    }

    /// How many names are held, over all databases.
    #[track_caller]
    pub fn lock_count(&mut self) -> i64 {
        self.info_int("fencepost_locks")
    }

    /// The owners that wait for `name`, in order.
    #[track_caller]
    pub fn waiters(&mut self, name: &str) -> Vec<String> {
        self.ok(["LOCK.INFO", name])
            .field("waiters")
            .column("owner")
    }
}

impl Reply {
    /// One text field of every map in a list.
    #[track_caller]
    pub fn column(&self, key: &str) -> Vec<String> {
        self.items()
            .iter()
            .map(|row| row.field(key).text())
            .collect()
    }

    /// Asserts a `NOTHELD` error that gives this cause.
    #[track_caller]
    pub fn assert_not_held(&self, cause: &str) {
        let error = self.error("NOTHELD");
        assert!(error.contains(cause), "expected {cause:?} in {error:?}");
    }
}

impl Server {
    /// A new connection that is blocked on `name owner [options]` by the time this returns.
    #[track_caller]
    pub fn waiter(&self, request: &str) -> Client {
        self.blocked_on(&format!("LOCK.ACQUIRE {request}"))
    }

    /// As `waiter`, for `numkeys name... owner [options]`.
    #[track_caller]
    pub fn set_waiter(&self, request: &str) -> Client {
        self.blocked_on(&format!("LOCK.MACQUIRE {request}"))
    }

    #[track_caller]
    fn blocked_on(&self, command: &str) -> Client {
        let (mut client, mut observer) = (self.client(), self.client());
        let id = client.ok("CLIENT ID").int();
        client.send(format!("{command} TTL {LONG} WAIT {LONG}"));
        eventually(&format!("{command} blocks"), || {
            assert!(
                !client.has_reply(),
                "{command} answered {:?}",
                client.read()
            );
            observer
                .ok(format!("CLIENT LIST ID {id}"))
                .text()
                .contains(" flags=b")
        });
        client
    }
}
