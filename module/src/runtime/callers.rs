//! Clients that are blocked in a queue.

use fencepost_core::node::{Confirmations, Telling, Untold};
use fencepost_core::{Answer, Caller, Instant, WaiterId};
use hashbrown::HashMap;

use super::grant_reply;
use super::linger::Linger;
use crate::ffi::{Blocked, Reply};
use crate::node::HeldReply;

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
    linger: Linger,
    answered: usize,
}

impl Callers {
    pub fn park(&mut self, client: Blocked, waiter: WaiterId, arrived: Instant) -> Caller {
        let caller = client.caller();
        let parked = Parked {
            client,
            waiter,
            arrived,
        };
        self.parked.insert(caller, parked);
        caller
    }

    /// The waiter that a client which has gone was part of.
    pub fn hung_up(&mut self, caller: Caller) -> Option<WaiterId> {
        self.parked.remove(&caller).map(|parked| parked.waiter)
    }

    pub fn answer(
        &mut self,
        caller: Caller,
        answer: Answer<'_>,
        confirmations: &mut Confirmations<HeldReply>,
    ) {
        let Some(Parked {
            client, arrived, ..
        }) = self.parked.remove(&caller)
        else {
            return;
        };
        self.answered += 1;
        match answer {
            Answer::Granted {
                grant,
                db,
                names,
                owner,
            } => {
                self.linger.handed_off(grant.at, &names[0]);
                let untold = || Untold::new(grant.token, db, names.to_vec(), owner);
                let reply = grant_reply(grant, arrived);
                match confirmations.decide(&grant, || true, untold) {
                    Telling::Now => client.answer(reply),
                    _ => confirmations.hold((client, reply), &grant),
                }
            }
            Answer::NotGranted => client.answer(Reply::Nil),
            Answer::Refused(why) => client.answer(Reply::Error(why.to_string())),
        }
    }

    /// Since the start.
    pub fn answered(&self) -> usize {
        self.answered
    }

    #[inline]
    pub fn expects_hand_off(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.linger.expects_hand_off(now)
    }

    /// Dropping a blocked client gives it an error. Says whether there may be more.
    pub fn drop_some(&mut self) -> bool {
        let parked = self.parked.extract_if(|_, _| true).take(ANSWERS_PER_TURN);
        parked.count() > 0
    }

    pub fn shrink(&mut self) {
        self.parked.shrink_to(self.parked.len() * 4 + 64);
    }
}
