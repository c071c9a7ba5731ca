//! An engine with a recording of its effects.

#![allow(dead_code, reason = "each test binary uses a part")]

use fencepost_core::policy::{NoPolicy, Policy};
use fencepost_core::record::Writer;
use fencepost_core::recovery::Ledger;
use fencepost_core::{
    Acquired, Admission, Answer, Bytes, Caller, Change, Clocks, Db, Engine, Grant, Instant, Key,
    Limit, Millis, Outside, Owner, Patience, Refusal, Request, Token,
};

pub const START: Instant = Instant(1_800_000_000_000_000);
pub const BOOT: &[u8] = b"boot";

pub fn engine<P: Policy>(policy: P) -> Engine<P> {
    Engine::new(policy, Ledger::new(BOOT))
}

pub fn clocks(now: Instant) -> Clocks {
    Clocks {
        now,
        wall_us: now.0,
    }
}

pub fn key(name: &[u8]) -> Key<'_> {
    Key { db: Db(0), name }
}

#[derive(Default)]
pub struct Effects {
    pub now: Instant,
    pub answers: Vec<(Caller, Result<Option<Grant>, Refusal>)>,
    pub records: Vec<(Vec<u8>, Vec<u8>)>,
    /// Other clients' keys.
    pub keys: Vec<Vec<u8>>,
}

impl Effects {
    pub fn at(now: Instant) -> Self {
        Self {
            now,
            ..Self::default()
        }
    }

    /// Does what the server's timer would.
    pub fn run_due<P: Policy>(&mut self, engine: &mut Engine<P>) {
        let now = self.now;
        while engine.next_due() <= now {
            while engine.time_out_one(now, self) {}
            while let Some(woken) = engine.pop_woken(now) {
                engine.expire_and_serve(now, woken.as_key(), self);
            }
        }
    }

    pub fn sweep<P: Policy>(&mut self, engine: &mut Engine<P>) {
        while let Some(overdue) = engine.sweep(self.now) {
            for key in overdue {
                engine.expire_and_serve(self.now, key.as_key(), self);
            }
        }
    }
}

impl Outside for Effects {
    fn admit(&mut self, _: Db, _: &[Bytes], _: bool) -> Admission {
        Admission::Now
    }

    fn has_key(&mut self, key: Key<'_>) -> bool {
        self.keys.iter().any(|name| name == key.name)
    }

    fn changed(&mut self, key: Key<'_>, change: Change<'_>) {
        let mut writer = Writer::default();
        writer.change(clocks(self.now), change);
        self.records.push((key.name.into(), writer.bytes().into()));
    }

    fn answer(&mut self, caller: Caller, answer: Answer<'_>) {
        self.answers.push((
            caller,
            match answer {
                Answer::Granted { grant, .. } => Ok(Some(grant)),
                Answer::NotGranted => Ok(None),
                Answer::Refused(why) => Err(why),
            },
        ));
    }
}

/// One try for one name, by an owner that is named after `now`.
pub fn acquire(
    engine: &mut Engine<NoPolicy>,
    now: Instant,
    name: &str,
    ttl_ms: u32,
) -> Option<Token> {
    let request = Request {
        owner: Owner(&now.0.to_le_bytes()),
        ttl: Some(Millis(ttl_ms)),
        patience: Patience::Try,
        limit: Limit::EXCLUSIVE,
        priority: 0,
        mirrors: false,
    };
    let hashed_keys = [engine.hash_key(key(name.as_bytes()))];
    match engine.acquire(now, &hashed_keys, &request, &mut Effects::at(now)) {
        Ok(Acquired::Granted(grant)) => Some(grant.token),
        _ => None,
    }
}
