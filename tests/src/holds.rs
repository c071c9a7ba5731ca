//! One hold of every kind, to take before a fault and examine after it.

use std::path::PathBuf;

use crate::{Client, Server};

/// The verb's prefix, the names, the owner and the mode. `#` stands for the names' prefix.
const KINDS: [(&str, &str, &str, &str); 6] = [
    ("", "#one", "writer", ""),
    ("M", "2 #x #y", "mover", ""),
    ("", "#read", "reader-1", "SHARED"),
    ("", "#read", "reader-2", "SHARED"),
    ("", "#pool", "user-1", "LIMIT 2"),
    ("", "#pool", "user-2", "LIMIT 2"),
];

/// Requests that the holds shut out.
const RIVALS: [&str; 5] = [
    "#one rival",
    "#x rival",
    "#y rival SHARED",
    "#read rival",
    "#pool rival LIMIT 2",
];

pub struct Holds {
    prefix: String,
    tokens: Vec<i64>,
}

impl Holds {
    /// Takes an exclusive lock, a set, two shared holds and both permits of a semaphore, for
    /// ten minutes. Their names start with `prefix`.
    #[track_caller]
    pub fn take(server: &Server, prefix: &str) -> Self {
        let mut client = server.client();
        let tokens = KINDS.map(|(set, names, owner, mode)| {
            let request = format!("LOCK.{set}ACQUIRE {names} {owner} TTL 600000 {mode}");
            client.call(request.replace('#', prefix)).token()
        });
        Self {
            prefix: prefix.into(),
            tokens: tokens.into(),
        }
    }

    /// Asserts that no rival is granted.
    #[track_caller]
    pub fn assert_exclude(&self, server: &Server) {
        let mut client = server.client();
        for rival in self.rivals() {
            let reply = client.call(&rival);
            assert!(reply.is_nil(), "{rival}: {reply:?}");
        }
    }

    /// Asserts that no rival is granted, and that every holder can renew.
    #[track_caller]
    pub fn assert_intact(&self, server: &Server) {
        self.assert_exclude(server);
        self.renew(server);
    }

    #[track_caller]
    pub fn renew(&self, server: &Server) {
        let left = self.each(&mut server.client(), "RENEW");
        assert!(left.iter().all(|&ms| ms > 500_000), "renewed to {left:?}");
    }

    #[track_caller]
    pub fn release(&self, server: &Server) {
        assert_eq!(self.each(&mut server.client(), "RELEASE"), [1; KINDS.len()]);
    }

    /// Asserts that every rival is granted, with a token above all of these.
    #[track_caller]
    pub fn assert_succeeded(&self, server: &Server) {
        let mut client = server.client();
        for rival in self.rivals() {
            let token = client.call(&rival).token();
            assert!(
                self.tokens.iter().all(|&old| old < token),
                "{rival}: {token} after {:?}",
                self.tokens
            );
        }
    }

    /// Asserts that the holds are intact, and that their release lets rivals in.
    #[track_caller]
    pub fn assert_carry_on(&self, server: &Server) {
        self.assert_intact(server);
        self.release(server);
        self.assert_succeeded(server);
    }

    fn rivals(&self) -> [String; RIVALS.len()] {
        RIVALS.map(|rival| format!("LOCK.ACQUIRE {rival}").replace('#', &self.prefix))
    }

    #[track_caller]
    fn each(&self, client: &mut Client, verb: &str) -> Vec<i64> {
        let requests = KINDS
            .iter()
            .zip(&self.tokens)
            .map(|((set, names, owner, _), token)| {
                format!("LOCK.{set}{verb} {names} {owner} {token}").replace('#', &self.prefix)
            });
        requests.map(|request| client.ok(request).int()).collect()
    }
}

impl Server {
    pub fn recovery_file(&self) -> PathBuf {
        self.dir()
            .join(format!("fencepost-{}.recovery", self.port()))
    }

    /// Sends an acquire that must wait, and returns its connection once it is queued.
    #[track_caller]
    pub fn queue(&self, acquire: &str) -> Client {
        let waiters = self.info_int("fencepost_waiters");
        let mut client = self.client();
        client.send(format!("{acquire} WAIT 600000"));
        self.await_waiters(waiters as usize + 1);
        client
    }
}
