//! Clients that keep taking new names until their server dies, and remember which they were given.

use std::thread::{self, JoinHandle};

use crate::{Client, Reply, Server, eventually};

const CLIENTS: usize = 4;

pub struct Traffic(Vec<JoinHandle<Vec<String>>>);

impl Traffic {
    /// Returns once grants flow. The names start with `prefix`.
    pub fn start(server: &Server, prefix: &str) -> Self {
        let before = server.info_int("fencepost_grants");
        let clients = (0..CLIENTS).map(|index| {
            let (client, prefix) = (server.client(), format!("{prefix}traffic:{index}"));
            thread::spawn(move || take_names(client, &prefix))
        });
        let traffic = Self(clients.collect());
        eventually("grants flow", || {
            server.info_int("fencepost_grants") > before + 200
        });
        traffic
    }

    /// Asserts that `successor` refuses every name that a client was told it holds.
    #[track_caller]
    pub fn assert_kept(self, successor: &Server) {
        let names = self.0.into_iter().flat_map(|c| c.join().expect("a client"));
        let names: Vec<_> = names.collect();
        assert!(!names.is_empty(), "no grant was answered");
        let mut client = successor.client();
        for name in names {
            let reply = client.call(format!("LOCK.ACQUIRE {name} rival"));
            assert!(reply.is_nil(), "{name}: {reply:?}");
        }
    }
}

fn take_names(mut client: Client, prefix: &str) -> Vec<String> {
    let attempts = (0..).map_while(|number| {
        let name = format!("{prefix}:{number}");
        let reply = client.try_call(format!("LOCK.ACQUIRE {name} owner TTL 600000"));
        Some(matches!(reply.ok()?, Reply::Array(_)).then_some(name))
    });
    attempts.flatten().collect()
}
