//! `LOCK.RECOVERY END`, a little at a time: it must look at every lock before it opens any name.

use fencepost_core::recovery::Partitions;
use fencepost_core::{Instant, KeyBuf, Refusal};

use crate::chores::{RETRY, Round};
use crate::effects::Effects;
use crate::ffi::{self, Blocked, Reply};
use crate::gate::Gate;
use crate::keys::Missing;
use crate::node::Node;

pub struct RecoveryEnd {
    vouched_for: Option<Partitions>,
    next_part: usize,
    /// Names of the last part that still have grants.
    names: Vec<KeyBuf>,
    clients: Vec<Blocked>,
}

impl Node {
    /// Starts over if it is under way, since more may be held back now.
    pub fn begin_recovery_end(&mut self, vouched_for: Option<Partitions>, client: Option<Blocked>) {
        let earlier = self.recovery_end.take().into_iter();
        self.recovery_end = Some(RecoveryEnd {
            vouched_for,
            next_part: 0,
            names: Vec::new(),
            clients: earlier.flat_map(|it| it.clients).chain(client).collect(),
        });
        self.chores.do_soon();
    }

    /// A chore.
    pub fn advance_recovery_end(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some(end) = &mut self.recovery_end else {
            return false;
        };
        if !self.is_primary {
            self.answer_recovery_end(Reply::Error(Refusal::Moved.to_string()));
            return false;
        }
        let Some(name) = end.names.last().cloned() else {
            let within = end.vouched_for.as_ref();
            if let Some(names) = self.engine.held_back_names(now, end.next_part, within) {
                (end.names, end.next_part) = (names, end.next_part + 1);
                return true;
            }
            self.engine.end_recovery(now, within);
            self.announce_soon();
            self.announce(round.ctx);
            ffi::notice("recovery was ended by LOCK.RECOVERY END");
            self.answer_recovery_end(Reply::OK);
            return false;
        };
        let key = name.as_key();
        let has_more = match round.gate(key) {
            Gate::Shut => {
                self.chores.do_by(now + RETRY);
                return false;
            }
            Gate::Elsewhere => false,
            Gate::Open => {
                _ = self.reconcile_name(round.ctx, now, key, Missing::Deleted);
                let effects = &mut Effects::in_background(round.ctx, &mut self.site, now);
                self.engine.revoke_held_back(now, key, effects)
            }
        };
        if let Some(end) = self.recovery_end.as_mut().filter(|_| !has_more) {
            end.names.pop();
        }
        true
    }

    fn answer_recovery_end(&mut self, reply: Reply) {
        for client in self
            .recovery_end
            .take()
            .into_iter()
            .flat_map(|it| it.clients)
        {
            client.answer(reply.clone());
        }
    }
}
