//! `LOCK.PURGE` and `LOCK.RECOVERY END`, which may visit every lock, and so run in the background.

use std::collections::VecDeque;

use fencepost_core::{Instant, Next, Pattern, Refusal, Revocation};

use super::background::{RETRY, Round};
use super::gate::Gate;
use super::{Module, Outcome};
use crate::error::Error;
use crate::ffi::{self, Blocked, Ctx, Reply};

/// Each outlives a client that hangs up.
const QUEUED: usize = 1000;

/// In order, each with its client unless that could not wait.
pub type Revocations = VecDeque<(Revocation, Option<Blocked>)>;

impl Module {
    pub fn purge(&mut self, ctx: Ctx<'_>, pattern: Pattern) -> Outcome {
        self.queue_revocation(ctx, Revocation::purge(ctx.db(), pattern))
    }

    pub fn end_recovery(&mut self, ctx: Ctx<'_>) -> Outcome {
        let revocation = self.node.end_recovery(self.clock.both());
        self.replication.carry_out(ctx, &mut self.node);
        self.queue_revocation(ctx, revocation)
    }

    /// Where the client cannot wait, it is told `OK` at once.
    fn queue_revocation(&mut self, ctx: Ctx<'_>, revocation: Revocation) -> Outcome {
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
    pub(super) fn advance_revocation(&mut self, round: &mut Round<'_>, now: Instant) -> bool {
        let Some((mut revocation, client)) = self.revocations.pop_front() else {
            return false;
        };
        let mut may_go_on = true;
        let is_primary = self.node.require_primary().is_ok();
        match is_primary.then(|| self.node.engine.next_to_revoke(now, &mut revocation)) {
            Some(Next::StillSearching) => {}
            Some(Next::Name(name)) if !self.serves(name.as_key()) => revocation.skip(),
            Some(Next::Name(name)) if round.gate(name.as_key()) == Gate::Shut => {
                self.background.do_by(now + RETRY);
                may_go_on = false;
            }
            Some(Next::Name(_)) => {
                let (engine, mut effects) = self.split(round.ctx, now, None);
                engine.revoke_next(now, &mut revocation, &mut effects);
            }
            ended => {
                let reply = match ended {
                    Some(_) => self.conclude_revocation(round, now, &revocation),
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

    fn conclude_revocation(
        &mut self,
        round: &mut Round<'_>,
        now: Instant,
        revocation: &Revocation,
    ) -> Reply {
        if revocation.is_purge() {
            ffi::notice(&format!("LOCK.PURGE ended {} locks", revocation.count));
            return Reply::Integer(revocation.count as u64);
        }
        self.node.send_record_soon();
        self.step_node(round, now);
        ffi::notice("recovery was ended by LOCK.RECOVERY END");
        Reply::OK
    }
}
