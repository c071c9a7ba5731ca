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
    /// Counts cuts, so that bytes stalled before one are not delivered after it.
    cuts: u64,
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
                cuts: 0,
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
        if link == Link::Cut {
            state.cuts += 1;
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
                let (shared, cuts) = (Arc::clone(&self), state.cuts);
                let (from, to) = (Arc::clone(from), Arc::clone(to));
                thread::spawn(move || shared.pump(&from, &to, replies, cuts));
            }
        }
    }

    fn pump(&self, mut from: &TcpStream, mut to: &TcpStream, replies: bool, cuts: u64) {
        let mut buffer = [0; 16 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            match self.unstalled(cuts) {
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

    /// Waits out a stall, and gives the link as a connection made after `cuts` cuts sees it.
    fn unstalled(&self, cuts: u64) -> Link {
        let stalled = |state: &mut State| state.link == Link::Stalled && state.cuts == cuts;
        let state = self.state.lock().unwrap();
        let state = self.changed.wait_while(state, stalled).unwrap();
        if state.cuts == cuts {
            state.link
        } else {
            Link::Cut
        }
    }
}

/// Fails only if the peer closed first.
fn close(socket: &TcpStream) {
    let _ = socket.shutdown(Shutdown::Both);
}
