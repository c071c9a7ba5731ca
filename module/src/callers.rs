//! Clients that are blocked in a queue.

use fencepost_core::{Answer, Caller, Grant, Instant, WaiterId};
use hashbrown::HashMap;

use crate::confirm::{Confirmations, Untold};
use crate::ffi::{Blocked, Reply};
use crate::linger::Linger;

/// Clients that one turn of the event loop unblocks outside commands. Redis then writes to each.
pub const ANSWERS_PER_TURN: usize = 128;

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
    /// Since the start.
    pub answered: usize,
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
        self.answered += 1;
        if let Answer::Granted { grant, names, .. } = answer {
            self.linger.handed_off(grant.at, &names[0]);
        }
        match answer {
            Answer::Granted {
                grant,
                db,
                names,
                owner,
            } if self.confirmations.must_wait(&grant) => {
                let untold = || Untold::new(grant.token, db, names.to_vec(), owner);
                (self.confirmations).hold(client, grant_reply(grant, arrived), grant, untold);
            }
            Answer::Granted { grant, .. } => client.answer(grant_reply(grant, arrived)),
            Answer::NotGranted => client.answer(Reply::Nil),
            Answer::Refused(why) => client.answer(Reply::Error(why.to_string())),
        }
    }

    /// Dropping a blocked client gives it an error. Says whether there may be more.
    pub fn drop_some(&mut self) -> bool {
        let parked = self.parked.extract_if(|_, _| true).take(ANSWERS_PER_TURN);
        parked.count() > 0 || self.confirmations.drop_some()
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
