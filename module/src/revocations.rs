//! `LOCK.PURGE` and `LOCK.RECOVERY END`, which may visit every lock, and so run in the background.

use std::collections::VecDeque;

use fencepost_core::{Instant, Next, Refusal, Revocation};

use crate::background::{RETRY, Round};
use crate::commands::{Error, Outcome};
use crate::effects::Effects;
use crate::ffi::{self, Blocked, Ctx, Reply};
use crate::gate::Gate;
use crate::keys::Missing;
use crate::node::Node;

/// Each outlives a client that hangs up.
const QUEUED: usize = 1000;

/// In order, each with its client unless that could not wait.
pub type Revocations = VecDeque<(Revocation, Option<Blocked>)>;

impl Node {
    /// Where the client cannot wait, it is told `OK` at once.
    pub fn queue_revocation(&mut self, ctx: Ctx<'_>, revocation: Revocation) -> Outcome {
        if self.revocations.len() >= QUEUED {
            return Err(Error::new("too many purges are under way"));
        }
        let client = ctx.block();
        let reply = client.as_ref().map_or(Reply::OK, |_| Reply::Later);
        self.revocations.push_back((revocation, client));
        self.background.do_soon();
        Ok(reply)
    }

    /// A background task.
    pub fn advance_revocation(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some((mut revocation, client)) = self.revocations.pop_front() else {
            return false;
        };
        let mut may_go_on = true;
        match self
            .is_primary
            .then(|| self.engine.next_to_revoke(now, &mut revocation))
        {
            Some(Next::StillSearching) => {}
            Some(Next::Name(name)) => match round.gate(name.as_key()) {
                Gate::Open => {
                    _ = self.reconcile_name(round.ctx, now, name.as_key(), Missing::Deleted);
                    let effects = &mut Effects::in_background(round.ctx, &mut self.outputs, now);
                    self.engine.revoke_next(now, &mut revocation, effects);
                }
                Gate::Elsewhere => revocation.skip(),
                Gate::Shut => {
                    self.background.do_by(now + RETRY);
                    may_go_on = false;
                }
            },
            ended => {
                let reply = match ended {
                    Some(_) => self.conclude_revocation(round.ctx, &revocation),
                    None => Reply::Error(Refusal::Moved.to_string()),
                };
                if let Some(client) = client {
                    client.answer(reply);
                }
                return true;
            }
        }
        self.revocations.push_front((revocation, client));
        may_go_on
    }

    fn conclude_revocation(&mut self, ctx: Ctx<'_>, revocation: &Revocation) -> Reply {
        if revocation.is_purge() {
            ffi::notice(&format!("LOCK.PURGE ended {} locks", revocation.count));
            return Reply::Integer(revocation.count as u64);
        }
        self.announce_soon();
        self.announce(ctx);
        ffi::notice("recovery was ended by LOCK.RECOVERY END");
        Reply::OK
    }
}
