//! Clients that are blocked in a queue.

use fencepost_core::{Answer, Caller, Grant, Instant, WaiterId};
use hashbrown::HashMap;

use crate::confirm::Confirmations;
use crate::ffi::{Blocked, Reply};
use crate::linger::Linger;

struct Parked {
    client: Blocked,
    waiter: WaiterId,
    arrived: Instant,
}

#[derive(Default)]
pub struct Callers {
    parked: HashMap<Caller, Parked>,
    pub confirmations: Confirmations,
    pub linger: Linger,
}

impl Callers {
    pub fn park(&mut self, client: Blocked, waiter: WaiterId, arrived: Instant) -> Caller {
        let caller = client.caller();
        self.parked.insert(
            caller,
            Parked {
                client,
                waiter,
                arrived,
            },
        );
        caller
    }

    /// The waiter that a client which has gone was part of.
    pub fn hung_up(&mut self, caller: Caller) -> Option<WaiterId> {
        self.parked.remove(&caller).map(|parked| parked.waiter)
    }

    pub fn answer(&mut self, caller: Caller, answer: Answer<'_>) {
        let Some(Parked {
            client, arrived, ..
        }) = self.parked.remove(&caller)
        else {
            return;
        };
        if let Answer::Granted { grant, names, .. } = answer {
            self.linger.handed_off(grant.at, &names[0]);
        }
        match answer {
            Answer::Granted {
                grant,
                db,
                names,
                owner,
            } if self.confirmations.are_needed() => {
                self.confirmations.hold_grant(
                    client,
                    grant,
                    arrived,
                    (db, names.iter().cloned(), owner),
                );
            }
            Answer::Granted { grant, .. } => client.answer(grant_reply(grant, arrived)),
            Answer::NotGranted => client.answer(Reply::Nil),
            Answer::Refused(why) => client.answer(Reply::Error(why.to_string())),
        }
    }

    pub fn shrink(&mut self) {
        self.parked.shrink_to(self.parked.len() * 4 + 64);
    }
}

#[inline]
pub fn grant_reply(grant: Grant, arrived: Instant) -> Reply {
    Reply::Triple([
        grant.token.0,
        grant.ttl.0.into(),
        (grant.at - arrived).0.into(),
    ])
}
