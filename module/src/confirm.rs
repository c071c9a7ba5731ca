//! Holding back the reply to a grant or a renewal until the recovery file covers it, which is
//! rarely a wait, and then until replicas have it.
//!
//! Before the event loop sleeps, all new replies are given the replication offset, and one
//! `REPLCONF GETACK` asks for all of them. Later turns compare the replicas' offsets.

use std::collections::VecDeque;

use fencepost_core::recovery::{Disk, SyncId};
use fencepost_core::{Bytes, Db, Grant, Instant, Owner, Token};
use hashbrown::HashMap;

use crate::callers::ANSWERS_PER_TURN;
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

impl Untold {
    pub fn new(token: Token, db: Db, names: Vec<Bytes>, owner: Owner<'_>) -> Self {
        Self {
            token,
            db,
            names,
            owner: owner.0.into(),
            pending_replies: 0,
        }
    }
}

#[derive(Default)]
pub struct Confirmations {
    pub replicas: Replicas,
    awaiting_disk: VecDeque<(SyncId, Pending)>,
    awaiting_replicas: VecDeque<Pending>,
    untold: HashMap<Token, Untold>,
    /// Untold grants that lost a pending reply.
    failed: Vec<Token>,
    pub failures: u64,
}

/// The sync that a grant must wait for, if the operator wants recovery.
#[inline]
pub fn awaited_sync(grant: &Grant) -> Option<SyncId> {
    grant.awaits.filter(|_| settings::recovery())
}

/// `problem` is the recovery file's.
pub fn unsynced(problem: Option<&str>) -> String {
    let slow = "the recovery file was not synced in time for a lease this long";
    format!("UNCONFIRMED {}", problem.unwrap_or(slow))
}

impl Confirmations {
    #[inline]
    pub fn are_needed(&self) -> bool {
        settings::sync_replicas().map_or(self.replicas.may_be_online, |count| count > 0)
    }

    #[inline]
    pub fn must_wait(&self, grant: &Grant) -> bool {
        self.are_needed() || awaited_sync(grant).is_some()
    }

    /// `untold` is asked for only if the grant is new.
    pub fn hold(
        &mut self,
        client: Blocked,
        reply: Reply,
        grant: Grant,
        untold: impl FnOnce() -> Untold,
    ) {
        let token = grant.token;
        if grant.is_new {
            self.untold.entry(token).or_insert_with(untold);
        }
        if let Some(untold) = self.untold.get_mut(&token) {
            untold.pending_replies += 1;
        }
        let pending = Pending {
            client,
            reply,
            token,
            offset: None,
            since: grant.at,
        };
        match awaited_sync(&grant) {
            Some(sync) => self.awaiting_disk.push_back((sync, pending)),
            None => self.awaiting_replicas.push_back(pending),
        }
    }

    /// Passes on some replies that the disk no longer holds up, and says whether there may be more.
    pub fn after_sync(&mut self, disk: &Disk, now: Instant) -> bool {
        for _ in 0..ANSWERS_PER_TURN {
            let is_over =
                |(sync, _): &mut (SyncId, _)| disk.has_ended(*sync) || !settings::recovery();
            match self.awaiting_disk.pop_front_if(is_over) {
                None => return false,
                Some((_, done)) if !self.are_needed() => self.answer(done),
                Some((_, next)) => {
                    (self.awaiting_replicas).push_back(Pending { since: now, ..next })
                }
            }
        }
        true
    }

    fn answer(&mut self, done: Pending) {
        self.told(done.token);
        done.client.answer(done.reply);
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
        self.awaiting_replicas
            .back()
            .is_some_and(|newest| newest.offset.is_none())
    }

    /// Must be the only writer in its callback, or the request goes out inside a `MULTI` and
    /// replicas answer it a second late.
    #[inline]
    pub fn before_sleep(&mut self, ctx: Ctx<'_>, now: impl FnOnce() -> Instant) {
        if self.awaiting_replicas.is_empty() && !self.replicas.wants_poll {
            return;
        }
        let has_unasked = self.has_unasked();
        let offset = self.replicas.poll(ctx, now());
        let unasked = self
            .awaiting_replicas
            .iter_mut()
            .rev()
            .take_while(|reply| reply.offset.is_none());
        unasked.for_each(|reply| reply.offset = Some(offset));
        let confirmed = Some(self.replicas.confirmed_offset(settings::sync_replicas()));
        let is_confirmed = |reply: &Pending| reply.offset <= confirmed;
        for _ in 0..ANSWERS_PER_TURN {
            match self
                .awaiting_replicas
                .pop_front_if(|reply| is_confirmed(reply))
            {
                Some(done) => self.answer(done),
                None => break,
            }
        }
        if self.awaiting_replicas.front().is_some_and(is_confirmed) {
            ctx.wake_loop();
        }
        self.replicas
            .ask(ctx, has_unasked && !self.awaiting_replicas.is_empty());
    }

    #[inline]
    pub fn next_due(&self) -> Instant {
        let on_disk = self.awaiting_disk.front().map(|(_, oldest)| oldest);
        due(on_disk).min(due(self.awaiting_replicas.front()))
    }

    /// `problem` is the recovery file's.
    pub fn time_out(&mut self, now: Instant, problem: Option<&str>) {
        let timeout_ms = settings::sync_timeout().0;
        for _ in 0..ANSWERS_PER_TURN {
            if let Some(late) = self
                .awaiting_replicas
                .pop_front_if(|it| due(Some(it)) <= now)
            {
                self.fail(
                    late,
                    format!("UNCONFIRMED replicas did not confirm this within {timeout_ms} ms"),
                );
            } else if let Some((_, late)) = self
                .awaiting_disk
                .pop_front_if(|(_, it)| due(Some(it)) <= now)
            {
                self.fail(late, unsynced(problem));
            } else {
                return;
            }
        }
    }

    /// This node is no longer a primary, so its grants are no longer its own to withdraw. Redis has
    /// just closed these clients' connections, or is about to.
    pub fn abandon(&mut self) {
        while let Some(pending) = self.pop_any() {
            self.fail(
                pending,
                "UNCONFIRMED this node was demoted before replicas confirmed this".into(),
            );
        }
        self.untold.clear();
    }

    /// Says whether there may be more.
    pub fn drop_some(&mut self) -> bool {
        std::iter::from_fn(|| self.pop_any())
            .take(ANSWERS_PER_TURN)
            .count()
            > 0
    }

    fn pop_any(&mut self) -> Option<Pending> {
        (self.awaiting_replicas.pop_front()).or_else(|| Some(self.awaiting_disk.pop_front()?.1))
    }

    fn fail(&mut self, Pending { client, token, .. }: Pending, error: String) {
        self.failures += 1;
        client.answer(Reply::Error(error));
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

    pub fn withdraw_soon(&mut self, untold: Untold) {
        self.failed.push(untold.token);
        self.untold.insert(untold.token, untold);
    }
}

fn due(oldest: Option<&Pending>) -> Instant {
    oldest.map_or(Instant::NEVER, |it| it.since + settings::sync_timeout())
}
