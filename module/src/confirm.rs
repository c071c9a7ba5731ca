//! Holding back the reply to a grant or a renewal until replicas have it.
//!
//! Before the event loop sleeps, all new replies are given the replication offset, and one
//! `REPLCONF GETACK` asks for all of them. Later turns compare the replicas' offsets.

use std::collections::VecDeque;

use fencepost_core::{Bytes, Db, Grant, Instant, Owner, Token};
use hashbrown::HashMap;

use crate::callers::grant_reply;
use crate::ffi::{Blocked, Ctx, Reply};
use crate::replicas::Replicas;
use crate::settings;

struct Pending {
    client: Blocked,
    reply: Reply,
    token: Token,
    /// Known once the turn of the event loop that wrote it has ended.
    offset: Option<u64>,
    since: Instant,
}

/// A grant whose token no reply has carried, so that nobody relies on it yet.
pub struct Untold {
    pub token: Token,
    pub db: Db,
    pub names: Vec<Bytes>,
    pub owner: Bytes,
    pending_replies: usize,
}

#[derive(Default)]
pub struct Confirmations {
    pub replicas: Replicas,
    pending: VecDeque<Pending>,
    untold: HashMap<Token, Untold>,
    /// Untold grants that lost a pending reply.
    failed: Vec<Token>,
    pub failures: u64,
}

impl Confirmations {
    #[inline]
    pub fn are_needed(&self) -> bool {
        settings::sync_replicas().map_or(self.replicas.may_be_online, |count| count > 0)
    }

    pub fn hold_grant(
        &mut self,
        client: Blocked,
        grant: Grant,
        arrived: Instant,
        (db, names, owner): (Db, impl Iterator<Item = Bytes>, Owner<'_>),
    ) {
        let token = grant.token;
        if grant.is_new {
            self.untold.entry(token).or_insert_with(|| Untold {
                token,
                db,
                names: names.collect(),
                owner: owner.0.into(),
                pending_replies: 0,
            });
        }
        if let Some(untold) = self.untold.get_mut(&token) {
            untold.pending_replies += 1;
        }
        self.hold(client, grant_reply(grant, arrived), token, grant.at);
    }

    pub fn hold(&mut self, client: Blocked, reply: Reply, token: Token, since: Instant) {
        self.pending.push_back(Pending {
            client,
            reply,
            token,
            offset: None,
            since,
        });
    }

    /// A client has the token, so its grant is never withdrawn.
    #[inline]
    pub fn told(&mut self, token: Token) {
        if !self.untold.is_empty() {
            self.untold.remove(&token);
        }
    }

    #[inline]
    pub fn has_unasked(&self) -> bool {
        self.pending
            .back()
            .is_some_and(|newest| newest.offset.is_none())
    }

    /// Must be the only writer in its callback, or the request goes out inside a `MULTI` and
    /// replicas answer it a second late.
    #[inline]
    pub fn before_sleep(&mut self, ctx: Ctx<'_>, now: impl FnOnce() -> Instant) {
        if self.pending.is_empty() && !self.replicas.wants_poll {
            return;
        }
        let has_unasked = self.has_unasked();
        let offset = self.replicas.poll(ctx, now());
        let unasked = self
            .pending
            .iter_mut()
            .rev()
            .take_while(|reply| reply.offset.is_none());
        unasked.for_each(|reply| reply.offset = Some(offset));
        let confirmed = Some(self.replicas.confirmed_offset(settings::sync_replicas()));
        while let Some(done) = self.pending.pop_front_if(|reply| reply.offset <= confirmed) {
            self.told(done.token);
            done.client.answer(done.reply);
        }
        self.replicas
            .ask(ctx, has_unasked && !self.pending.is_empty());
    }

    #[inline]
    pub fn next_due(&self) -> Instant {
        (self.pending.front()).map_or(Instant::NEVER, |oldest| {
            oldest.since + settings::sync_timeout()
        })
    }

    pub fn time_out(&mut self, now: Instant) {
        while self.next_due() <= now {
            let timeout_ms = settings::sync_timeout().0;
            self.fail_oldest(format!(
                "replicas did not confirm this within {timeout_ms} ms"
            ));
        }
    }

    /// This node is no longer a primary, so its grants are no longer its own to withdraw.
    pub fn abandon(&mut self) {
        while !self.pending.is_empty() {
            self.fail_oldest("this node was demoted before replicas confirmed this".into());
        }
        self.untold.clear();
    }

    fn fail_oldest(&mut self, reason: String) {
        let Some(Pending { client, token, .. }) = self.pending.pop_front() else {
            return;
        };
        self.failures += 1;
        client.answer(Reply::Error(format!("UNCONFIRMED {reason}")));
        if let Some(untold) = self.untold.get_mut(&token) {
            untold.pending_replies -= 1;
            self.failed.push(token);
        }
    }

    /// A grant that nobody has been told of, and nobody is about to be.
    pub fn pop_withdrawal(&mut self) -> Option<Untold> {
        while let Some(token) = self.failed.pop() {
            if self
                .untold
                .get(&token)
                .is_some_and(|untold| untold.pending_replies == 0)
            {
                return self.untold.remove(&token);
            }
        }
        None
    }

    pub fn postpone_withdrawal(&mut self, untold: Untold) {
        self.failed.push(untold.token);
        self.untold.insert(untold.token, untold);
    }
}
