//! Holding back the reply to a grant or a renewal until the recovery file covers it, which is
//! rarely a wait, and then until replicas have it.
//!
//! Say that a client were told first, and the primary then died: its heir would grant the name again.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::Replicas;
use crate::recovery::{Disk, SyncId};
use crate::{Bytes, Db, Grant, Instant, Owner, Settings, Token};

/// Why a reply could not be given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unconfirmed {
    Replicas,
    Disk,
    Demoted,
}

/// What to do with the reply to a grant or a renewal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Telling {
    Now,
    /// [Hold](Confirmations::hold) it.
    Later,
    Never(Unconfirmed),
}

struct Pending<R> {
    reply: R,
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

/// `R` is a reply, with whatever the server needs to send it.
pub struct Confirmations<R> {
    pub replicas: Replicas,
    settings: Settings,
    awaiting_disk: VecDeque<(SyncId, Pending<R>)>,
    awaiting_replicas: VecDeque<Pending<R>>,
    /// From before a demotion.
    abandoned: Vec<R>,
    untold: HashMap<Token, Untold>,
    /// Untold grants that lost a pending reply.
    failed: Vec<Token>,
    failures: u64,
}

impl<R> Confirmations<R> {
    pub(super) fn new() -> Self {
        Self {
            replicas: Replicas::default(),
            settings: Settings::DEFAULT,
            awaiting_disk: VecDeque::new(),
            awaiting_replicas: VecDeque::new(),
            abandoned: Vec::new(),
            untold: HashMap::new(),
            failed: Vec::new(),
            failures: 0,
        }
    }

    pub(super) fn configure(&mut self, settings: Settings) {
        self.settings = settings;
    }

    /// Replies that have failed, since the start.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// The sync that a grant must wait for, if the operator wants recovery.
    #[inline]
    pub fn awaited_sync(&self, grant: &Grant) -> Option<SyncId> {
        grant.awaits.filter(|_| self.settings.recovery)
    }

    /// `can_wait` says whether the client can. `untold` is asked for only if the grant is new.
    #[inline(always)]
    pub fn decide(
        &mut self,
        grant: &Grant,
        can_wait: impl FnOnce() -> bool,
        untold: impl FnOnce() -> Untold,
    ) -> Telling {
        let awaits_disk = self.awaited_sync(grant).is_some();
        if (awaits_disk || self.replicas.are_needed(self.settings.sync_replicas)) && can_wait() {
            if grant.is_new {
                self.untold.entry(grant.token).or_insert_with(untold);
            }
            return Telling::Later;
        }
        if !awaits_disk {
            self.told(grant.token);
            return Telling::Now;
        }
        self.failures += 1;
        if grant.is_new {
            self.withdraw_soon(untold());
        }
        Telling::Never(Unconfirmed::Disk)
    }

    pub fn hold(&mut self, reply: R, grant: &Grant) {
        if let Some(untold) = self.untold.get_mut(&grant.token) {
            untold.pending_replies += 1;
        }
        let pending = Pending {
            reply,
            token: grant.token,
            offset: None,
            since: grant.at,
        };
        match self.awaited_sync(grant) {
            Some(sync) => self.awaiting_disk.push_back((sync, pending)),
            None => self.awaiting_replicas.push_back(pending),
        }
    }

    /// A client has the token, so its grant is never withdrawn.
    #[inline]
    pub fn told(&mut self, token: Token) {
        if !self.untold.is_empty() {
            self.untold.remove(&token);
        }
    }

    #[inline]
    pub(super) fn awaits_replicas(&self) -> bool {
        !self.awaiting_replicas.is_empty()
    }

    /// Whether a reply waits for a record that replicas have not been asked about.
    #[inline]
    pub fn has_unasked(&self) -> bool {
        (self.awaiting_replicas.back()).is_some_and(|newest| newest.offset.is_none())
    }

    /// Every record so far ends by `head`.
    pub(super) fn note_head(&mut self, head: u64) {
        let newest_first = self.awaiting_replicas.iter_mut().rev();
        (newest_first.take_while(|it| it.offset.is_none())).for_each(|it| it.offset = Some(head));
    }

    /// A reply that need wait no longer, and why it must be an error if so.
    pub(super) fn pop(&mut self, now: Instant, disk: &Disk) -> Option<(R, Option<Unconfirmed>)> {
        if let Some(reply) = self.abandoned.pop() {
            return Some((reply, Some(Unconfirmed::Demoted)));
        }
        let Settings {
            sync_replicas,
            sync_timeout,
            recovery,
            ..
        } = self.settings;
        let is_synced = |(sync, _): &mut (SyncId, _)| disk.has_ended(*sync) || !recovery;
        while let Some((_, next)) = self.awaiting_disk.pop_front_if(is_synced) {
            if !self.replicas.are_needed(sync_replicas) {
                return Some(self.pass(next));
            }
            (self.awaiting_replicas).push_back(Pending { since: now, ..next });
        }
        let is_late = |it: &mut Pending<R>| it.since + sync_timeout <= now;
        let is_confirmed = |it: &mut Pending<R>| {
            (it.offset).is_some_and(|offset| self.replicas.confirm(offset, sync_replicas))
        };
        if let Some(done) = self.awaiting_replicas.pop_front_if(is_confirmed) {
            Some(self.pass(done))
        } else if let Some(late) = self.awaiting_replicas.pop_front_if(is_late) {
            Some(self.fail(late, Unconfirmed::Replicas))
        } else {
            let (_, late) = self.awaiting_disk.pop_front_if(|(_, it)| is_late(it))?;
            Some(self.fail(late, Unconfirmed::Disk))
        }
    }

    fn pass(&mut self, done: Pending<R>) -> (R, Option<Unconfirmed>) {
        self.told(done.token);
        (done.reply, None)
    }

    fn fail(&mut self, late: Pending<R>, why: Unconfirmed) -> (R, Option<Unconfirmed>) {
        self.failures += 1;
        if let Some(untold) = self.untold.get_mut(&late.token) {
            untold.pending_replies -= 1;
            self.failed.push(late.token);
        }
        (late.reply, Some(why))
    }

    #[inline]
    pub(super) fn next_due(&self) -> Instant {
        if !self.abandoned.is_empty() {
            return Instant(0);
        }
        let on_disk = self.awaiting_disk.front().map(|(_, oldest)| oldest);
        let oldest = on_disk.into_iter().chain(self.awaiting_replicas.front());
        let timeouts = oldest.map(|it| it.since + self.settings.sync_timeout);
        timeouts.min().unwrap_or(Instant::NEVER)
    }

    /// This node no longer grants, so its grants are no longer its own to confirm or withdraw.
    pub(super) fn abandon(&mut self) {
        let on_disk = self.awaiting_disk.drain(..).map(|(_, pending)| pending);
        let before = self.abandoned.len();
        (self.abandoned).extend(
            on_disk
                .chain(self.awaiting_replicas.drain(..))
                .map(|it| it.reply),
        );
        self.failures += (self.abandoned.len() - before) as u64;
        self.untold.clear();
    }

    /// A grant that nobody has been told of, and nobody is about to be.
    pub fn pop_withdrawal(&mut self) -> Option<Untold> {
        while let Some(token) = self.failed.pop() {
            if (self.untold.get(&token)).is_some_and(|untold| untold.pending_replies == 0) {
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
