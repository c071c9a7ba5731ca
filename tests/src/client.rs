//! A blocking client that hides nothing: no retry, no redirect, and errors are ordinary replies.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use crate::{PATIENCE, Reply, eventually};

/// One command: a line that is split at white space, or a list of exact arguments.
pub trait Request {
    fn args(&self) -> Vec<&[u8]>;
}

impl Request for str {
    fn args(&self) -> Vec<&[u8]> {
        self.split_ascii_whitespace().map(str::as_bytes).collect()
    }
}

impl Request for String {
    fn args(&self) -> Vec<&[u8]> {
        self.as_str().args()
    }
}

impl<T: AsRef<[u8]>> Request for [T] {
    fn args(&self) -> Vec<&[u8]> {
        self.iter().map(T::as_ref).collect()
    }
}

impl<T: AsRef<[u8]>, const N: usize> Request for [T; N] {
    fn args(&self) -> Vec<&[u8]> {
        self.as_slice().args()
    }
}

impl<T: AsRef<[u8]>> Request for Vec<T> {
    fn args(&self) -> Vec<&[u8]> {
        self.as_slice().args()
    }
}

impl<R: Request + ?Sized> Request for &R {
    fn args(&self) -> Vec<&[u8]> {
        (**self).args()
    }
}

fn encode(args: &[&[u8]], wire: &mut Vec<u8>) {
    wire.extend(format!("*{}\r\n", args.len()).bytes());
    for arg in args {
        wire.extend(format!("${}\r\n", arg.len()).bytes());
        wire.extend_from_slice(arg);
        wire.extend_from_slice(b"\r\n");
    }
}

/// A connection to a loopback port. It speaks RESP2 until told `HELLO 3`.
pub struct Client {
    stream: BufReader<TcpStream>,
}

impl Client {
    pub fn try_connect(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        let client = Self {
            stream: BufReader::new(stream),
        };
        client.set_timeout(PATIENCE);
        Ok(client)
    }

    #[track_caller]
    pub fn connect(port: u16) -> Self {
        Self::try_connect(port).expect("connect to the server")
    }

    /// Bounds each read and write. After a timeout the connection is out of step: drop it.
    pub fn set_timeout(&self, timeout: Duration) {
        let stream = self.stream.get_ref();
        stream
            .set_read_timeout(Some(timeout))
            .expect("set a timeout");
        stream
            .set_write_timeout(Some(timeout))
            .expect("set a timeout");
    }

    pub fn try_send(&mut self, request: impl Request) -> io::Result<()> {
        let mut wire = Vec::new();
        encode(&request.args(), &mut wire);
        self.stream.get_mut().write_all(&wire)
    }

    pub fn try_read(&mut self) -> io::Result<Reply> {
        Reply::read_from(&mut self.stream)
    }

    pub fn try_call(&mut self, request: impl Request) -> io::Result<Reply> {
        self.try_send(request)?;
        self.try_read()
    }

    /// Sends without waiting; `read` gets the reply later.
    #[track_caller]
    pub fn send(&mut self, request: impl Request) {
        self.try_send(request).expect("send a command");
    }

    #[track_caller]
    pub fn read(&mut self) -> Reply {
        self.try_read().expect("read a reply")
    }

    #[track_caller]
    pub fn call(&mut self, request: impl Request) -> Reply {
        self.send(request);
        self.read()
    }

    /// Calls, and asserts that the reply is not an error.
    #[track_caller]
    pub fn ok(&mut self, request: impl Request) -> Reply {
        let reply = self.call(&request);
        if let Reply::Error(error) = &reply {
            panic!(
                "{:.200}: {error}",
                request.args().join(&b' ').escape_ascii().to_string()
            );
        }
        reply
    }

    /// Sends all the requests in one write, then reads a reply to each.
    #[track_caller]
    pub fn pipeline(&mut self, requests: impl IntoIterator<Item: Request>) -> Vec<Reply> {
        let mut wire = Vec::new();
        let count = requests
            .into_iter()
            .map(|request| encode(&request.args(), &mut wire))
            .count();
        self.stream
            .get_mut()
            .write_all(&wire)
            .expect("send a pipeline");
        (0..count).map(|_| self.read_pipelined()).collect()
    }

    /// Valkey 9.1 can leave a long pipeline unread behind a command that blocked, until more comes.
    #[track_caller]
    fn read_pipelined(&mut self) -> Reply {
        if !self.stream.buffer().is_empty() {
            return self.read();
        }
        self.set_timeout(Duration::from_millis(200));
        eventually("a reply comes", || {
            let has_come = self.stream.fill_buf().is_ok();
            if !has_come {
                _ = self.stream.get_mut().write_all(b"\r\n");
            }
            has_come
        });
        self.set_timeout(PATIENCE);
        self.read()
    }

    /// Whether a reply, or the end of the stream, has arrived and is still unread.
    pub fn has_reply(&self) -> bool {
        let stream = self.stream.get_ref();
        stream
            .set_nonblocking(true)
            .expect("make the socket non-blocking");
        let silent = stream
            .peek(&mut [0])
            .is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock);
        stream
            .set_nonblocking(false)
            .expect("make the socket blocking");
        !silent || !self.stream.buffer().is_empty()
    }

    /// One field of `INFO`, from any section.
    #[track_caller]
    pub fn info(&mut self, field: &str) -> Option<String> {
        let info = self.ok("INFO everything").text();
        let value = info
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.map(str::to_owned)
    }

    #[track_caller]
    pub fn info_int(&mut self, field: &str) -> i64 {
        match self.info(field).map(|value| value.parse()) {
            Some(Ok(number)) => number,
            other => panic!("INFO has no integer {field}: {other:?}"),
        }
    }
}
