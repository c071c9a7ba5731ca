//! A loopback TCP proxy whose link can be stalled, delayed, made deaf or cut.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

/// What the proxy does with the bytes that it reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Open,
    /// Each read, in either direction, is passed on this much later.
    Delayed(Duration),
    /// Bytes wait in the proxy. Both ends still see a connection.
    Stalled,
    /// As `Stalled`, for all but the connections that are made from now on.
    Congested,
    /// Requests arrive. Their replies are lost, and the connection with them.
    Deaf,
    /// Connections are closed, with any stalled bytes, and new ones are refused.
    Cut,
}

pub struct Proxy {
    port: u16,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    link: Link,
    /// Counts changes of the link. A connection remembers the count at which it was made.
    changes: u64,
    /// Bytes that were stalled before a cut must not be delivered after it.
    last_cut: u64,
    sockets: Vec<Arc<TcpStream>>,
    stopped: bool,
}

impl Proxy {
    /// Forwards a free port to `target`.
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        let port = listener.local_addr().expect("a bound port").port();
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                link: Link::Open,
                changes: 0,
                last_cut: 0,
                sockets: Vec::new(),
                stopped: false,
            }),
            changed: Condvar::new(),
        });
        let accepting = Arc::clone(&shared);
        thread::spawn(move || accepting.accept(&listener, target));
        Self { port, shared }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn set(&self, link: Link) {
        let mut state = self.shared.state.lock().unwrap();
        state.link = link;
        state.changes += 1;
        if link == Link::Cut {
            state.last_cut = state.changes;
            state.sockets.drain(..).for_each(|socket| close(&socket));
        }
        self.shared.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.set(Link::Cut);
        self.shared.state.lock().unwrap().stopped = true;
        // Wakes the accepting thread.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl Shared {
    fn accept(self: Arc<Self>, listener: &TcpListener, target: u16) {
        for client in listener.incoming().flatten() {
            let mut state = self.state.lock().unwrap();
            if state.stopped {
                return;
            }
            if state.link == Link::Cut {
                continue;
            }
            let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)) else {
                continue;
            };
            // Only this list still refers to a socket whose pumps have ended.
            state.sockets.retain(|socket| Arc::strong_count(socket) > 1);
            let (client, server) = (Arc::new(client), Arc::new(server));
            for (from, to, replies) in [(&client, &server, false), (&server, &client, true)] {
                let _ = to.set_nodelay(true);
                state.sockets.push(Arc::clone(from));
                let (shared, born) = (Arc::clone(&self), state.changes);
                let (from, to) = (Arc::clone(from), Arc::clone(to));
                thread::spawn(move || shared.pump(&from, &to, replies, born));
            }
        }
    }

    fn pump(&self, mut from: &TcpStream, mut to: &TcpStream, replies: bool, born: u64) {
        let mut buffer = [0; 16 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            match self.unstalled(born) {
                Link::Cut => break,
                Link::Deaf if replies => break,
                Link::Delayed(delay) => thread::sleep(delay),
                _ => {}
            }
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        close(from);
        close(to);
    }

    /// Waits out a stall.
    fn unstalled(&self, born: u64) -> Link {
        let stalled = |state: &mut State| state.link_for(born) == Link::Stalled;
        let state = self.changed.wait_while(self.state.lock().unwrap(), stalled);
        state.unwrap().link_for(born)
    }
}

impl State {
    fn link_for(&self, born: u64) -> Link {
        match self.link {
            _ if born < self.last_cut => Link::Cut,
            Link::Congested if born < self.changes => Link::Stalled,
            link => link,
        }
    }
}

/// Fails only if the peer closed first.
fn close(socket: &TcpStream) {
    let _ = socket.shutdown(Shutdown::Both);
}
