//! Just enough RESP for a load generator: commands are encoded once, and replies allocate nothing.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use fencepost_tests::{PATIENCE, Server};

/// Names look like `app123:00004567`, and spread over this many prefixes.
pub const PREFIXES: u64 = 1000;
const NAME: &[u8; 15] = b"app000:00000000";
const OWNER: &[u8; 36] = b"6f1c2a9e-41d7-4b3a-9c55-000000000000";

/// The values that fill a command's blanks.
#[derive(Clone, Copy, Default)]
pub struct Claim {
    pub name: u64,
    pub owner: u64,
    pub token: i64,
    pub ttl_ms: i64,
}

/// The reply that a command must get. Any other error ends the benchmark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expect {
    /// A token, or nil if the lock is taken.
    Token,
    /// `OK`, or nil if the lock is taken.
    Set,
    One,
    Positive,
    Nil,
    NotHeld,
    Any,
}

enum Part {
    Fixed(Vec<u8>),
    Name,
    Owner,
    Token,
    Ttl,
}

pub struct Command {
    line: String,
    parts: Vec<Part>,
    pub expect: Expect,
}

impl Command {
    /// `line` may hold the blanks `$owner`, `$token`, `$ttl` and `$name`, the last with a suffix.
    pub fn new(line: &str, expect: Expect) -> Self {
        let words: Vec<_> = line.split_ascii_whitespace().collect();
        let mut parts = Vec::new();
        let mut fixed = format!("*{}\r\n", words.len());
        for word in words {
            let (before, blank, after) = match (word, word.strip_prefix("$name")) {
                (_, Some(suffix)) => (
                    format!("${}\r\n", NAME.len() + suffix.len()),
                    Part::Name,
                    suffix,
                ),
                ("$owner", _) => (format!("${}\r\n", OWNER.len()), Part::Owner, ""),
                ("$token", _) => (String::new(), Part::Token, ""),
                ("$ttl", _) => (String::new(), Part::Ttl, ""),
                _ => {
                    fixed += &format!("${}\r\n{word}\r\n", word.len());
                    continue;
                }
            };
            parts.extend([Part::Fixed((fixed + &before).into()), blank]);
            fixed = format!("{after}\r\n");
        }
        parts.push(Part::Fixed(fixed.into()));
        Self {
            line: line.into(),
            parts,
            expect,
        }
    }

    fn encode(&self, claim: &Claim, out: &mut Vec<u8>) {
        for part in &self.parts {
            match part {
                Part::Fixed(bytes) => out.extend_from_slice(bytes),
                Part::Name => {
                    let mut name = *NAME;
                    // A stride, so that neighbouring requests do not share a policy rule.
                    put_digits(&mut name[3..6], claim.name * 617 % PREFIXES);
                    put_digits(&mut name[7..], claim.name);
                    out.extend_from_slice(&name);
                }
                Part::Owner => {
                    let mut owner = *OWNER;
                    put_digits(&mut owner[24..], claim.owner);
                    out.extend_from_slice(&owner);
                }
                Part::Token => put_number(out, claim.token),
                Part::Ttl => put_number(out, claim.ttl_ms),
            }
        }
    }

    /// Checks the reply, and notes a token in `claim`. False means that the lock was refused.
    pub fn accept(&self, answer: Answer, claim: &mut Claim) -> Result<bool> {
        match (self.expect, answer) {
            (Expect::Token, Answer::Number(token @ 1..)) => claim.token = token,
            (Expect::Token | Expect::Set, Answer::Nil) => return Ok(false),
            (Expect::Set, Answer::Text)
            | (Expect::One, Answer::Number(1))
            | (Expect::Positive, Answer::Number(1..))
            | (Expect::Nil, Answer::Nil)
            | (Expect::NotHeld, Answer::NotHeld)
            | (Expect::Any, Answer::Nil | Answer::Number(_) | Answer::Text) => {}
            (expect, _) => bail!("`{:.80}` got {answer:?}, not {expect:?}", self.line),
        }
        Ok(true)
    }
}

fn put_digits(field: &mut [u8], mut number: u64) {
    for digit in field.iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
}

fn put_number(out: &mut Vec<u8>, number: i64) {
    let (mut digits, mut length) = (itoa::Buffer::new(), itoa::Buffer::new());
    let digits = digits.format(number);
    for piece in ["$", length.format(digits.len()), "\r\n", digits] {
        out.extend_from_slice(piece.as_bytes());
    }
}

/// A reply's value. That of an array is its first element's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Nil,
    Number(i64),
    Text,
    NotHeld,
}

/// Takes one RESP2 reply off the front of `input`, unless it is incomplete.
fn parse(input: &mut &[u8]) -> Result<Option<Answer>> {
    let Some(end) = input.iter().position(|&byte| byte == b'\n') else {
        return Ok(None);
    };
    let (kind, line) = (input[0], &input[1..end - 1]);
    *input = &input[end + 1..];
    let number = || anyhow::Ok(str::from_utf8(line)?.parse::<i64>()?);
    Ok(Some(match kind {
        b'+' => Answer::Text,
        b'-' if line.starts_with(b"NOTHELD") => Answer::NotHeld,
        b':' => Answer::Number(number()?),
        b'$' | b'*' if line == b"-1" => Answer::Nil,
        b'$' => {
            let Some(rest) = input.get(number()? as usize + 2..) else {
                return Ok(None);
            };
            *input = rest;
            Answer::Text
        }
        b'*' => {
            let mut first = None;
            for _ in 0..number()? {
                let Some(item) = parse(input)? else {
                    return Ok(None);
                };
                first.get_or_insert(item);
            }
            first.unwrap_or(Answer::Nil)
        }
        _ => bail!("the server answered: {}", line.escape_ascii()),
    }))
}

pub struct Connection {
    pub stream: TcpStream,
    output: Vec<u8>,
    input: Vec<u8>,
    /// The part of `input` that has been received and not yet parsed.
    unread: std::ops::Range<usize>,
}

impl Connection {
    pub fn open(server: &Server) -> Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, server.port()))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self {
            stream,
            output: Vec::new(),
            input: vec![0; 256],
            unread: 0..0,
        })
    }

    pub fn push(&mut self, command: &Command, claim: &Claim) {
        command.encode(claim, &mut self.output);
    }

    pub fn flush(&mut self) -> Result<()> {
        while !self.output.is_empty() {
            match self.stream.write(&self.output) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                other => drop(self.output.drain(..other.context("send a command")?)),
            }
        }
        Ok(())
    }

    /// Reads once from the socket. False means that nothing came.
    pub fn receive(&mut self) -> Result<bool> {
        if self.unread.end == self.input.len() {
            self.input.resize(2 * self.input.len(), 0);
        }
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let count = match self.stream.read(&mut self.input[self.unread.end..]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            other => other.context("read a reply")?,
        };
        ensure!(count > 0, "the server closed the connection");
        self.unread.end += count;
        Ok(true)
    }

    /// The next reply, if all of it has been received.
    pub fn received(&mut self) -> Result<Option<Answer>> {
        let mut rest = &self.input[self.unread.clone()];
        let answer = parse(&mut rest)?;
        if answer.is_some() {
            self.unread.start = self.unread.end - rest.len();
        }
        Ok(answer)
    }

    /// Waits for the next reply. On a non-blocking socket it spins.
    pub fn answer(&mut self) -> Result<Answer> {
        let mut silent_since = None;
        loop {
            if let Some(answer) = self.received()? {
                return Ok(answer);
            }
            if !self.receive()? {
                let silence = silent_since.get_or_insert_with(Instant::now).elapsed();
                ensure!(silence < PATIENCE, "no reply within {PATIENCE:?}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blanks_are_filled() {
        let claim = Claim {
            name: 2,
            token: 1234567890,
            ..Claim::default()
        };
        let mut out = Vec::new();
        Command::new("X $name:a $token", Expect::Any).encode(&claim, &mut out);
        let expected = "*3\r\n$1\r\nX\r\n$17\r\napp234:00000002:a\r\n$10\r\n1234567890\r\n";
        assert_eq!(out, expected.as_bytes());
    }

    #[test]
    fn a_reply_counts_only_when_whole() {
        let reply = b"*2\r\n:7\r\n$2\r\nab\r\n";
        for cut in 0..reply.len() {
            assert_eq!(parse(&mut &reply[..cut]).unwrap(), None);
        }
        assert_eq!(parse(&mut &reply[..]).unwrap(), Some(Answer::Number(7)));
    }

    #[test]
    fn a_failing_recipe_is_an_error() {
        assert!(parse(&mut &b"-ERR no\r\n"[..]).is_err());
        let release = Command::new("DEL $name", Expect::One);
        for answer in [Answer::Number(0), Answer::NotHeld] {
            assert!(release.accept(answer, &mut Claim::default()).is_err());
        }
    }
}
