//! Finds the right node as a client library would: by redirections, and by trying the next one.
//! The harness never tells a client who the primary is.

use std::io;
use std::time::Duration;

use super::recipe::TAGS;
use crate::{Client, Reply};

#[derive(Clone, Copy)]
pub struct Address {
    /// The port that this client connects to.
    pub dialled: u16,
    /// The port that redirections name.
    pub announced: u16,
}

pub struct Router {
    nodes: Vec<(Address, Option<Client>)>,
    node_of_tag: [usize; TAGS.len()],
}

impl Router {
    pub fn new(addresses: impl Iterator<Item = Address>) -> Self {
        Self {
            nodes: addresses.map(|address| (address, None)).collect(),
            node_of_tag: Default::default(),
        }
    }

    /// One attempt, which follows an `ASK`. Nothing comes back if the connection fails.
    pub fn call(&mut self, tag: usize, command: &[String], timeout: Duration) -> Option<Reply> {
        let node = self.node_of_tag[tag];
        let mut reply = self.exchange(node, timeout, |client| client.try_call(command));
        if let Some(importer) = self.redirection(reply.as_ref(), "ASK") {
            reply = self.exchange(importer, timeout, |client| {
                client.try_call("ASKING")?;
                client.try_call(command)
            });
        }
        let lost = |r: &Reply| {
            ["READONLY", "CLUSTERDOWN"]
                .iter()
                .any(|code| r.is_error(code))
        };
        if let Some(owner) = self.redirection(reply.as_ref(), "MOVED") {
            self.node_of_tag[tag] = owner;
        } else if reply.as_ref().is_none_or(lost) {
            self.node_of_tag[tag] = (node + 1) % self.nodes.len();
        }
        reply
    }

    fn exchange(
        &mut self,
        node: usize,
        timeout: Duration,
        talk: impl FnOnce(&mut Client) -> io::Result<Reply>,
    ) -> Option<Reply> {
        let (address, kept) = &mut self.nodes[node];
        let mut client = kept
            .take()
            .or_else(|| Client::try_connect(address.dialled).ok())?;
        client.set_timeout(timeout);
        let reply = talk(&mut client).ok()?;
        *kept = Some(client);
        Some(reply)
    }

    fn redirection(&self, reply: Option<&Reply>, code: &str) -> Option<usize> {
        let text = reply.filter(|reply| reply.is_error(code))?.error(code);
        let port: u16 = text.rsplit(':').next()?.parse().ok()?;
        self.nodes
            .iter()
            .position(|(address, _)| address.announced == port)
    }
}
