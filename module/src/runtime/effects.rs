//! Carries out what the engine decides: records, notifications, mirrors and answers.

use std::ffi::CStr;

use fencepost_core::node::Confirmations;
use fencepost_core::policy::Ending;
use fencepost_core::{
    Admission, Answer, Bytes, Caller, Change, Db, HashedKey, Instant, Key, Outside, Refusal,
};

use super::callers::Callers;
use super::gate::{Gate, gate};
use super::mirror;
use crate::ffi::{Ctx, OwnedStr, Str};
use crate::node::HeldReply;
use crate::replication::Replication;

/// A command's own names, sorted, and the argument that each was read from.
#[derive(Clone, Copy, Default)]
pub struct Names<'a> {
    pub hashed_keys: &'a [HashedKey<'a>],
    pub words: &'a [Str<'a>],
}

/// Changes to one name are gathered, so that a hand-off makes one record. They are written when
/// another name changes, or on drop.
///
/// The context must have the names' database selected.
pub struct Effects<'a> {
    ctx: Ctx<'a>,
    now: Instant,
    confirmations: &'a mut Confirmations<HeldReply>,
    callers: &'a mut Callers,
    replication: &'a mut Replication,
    /// A command with no AOF and no replication backlog need not build records.
    is_unheard: bool,
    names: Names<'a>,
    changing: Option<Name<'a>>,
}

enum Name<'a> {
    /// By its index among the command's.
    Own(usize),
    /// One that a hand-off has reached.
    Other(OwnedStr<'a>),
}

impl<'a> Name<'a> {
    #[inline(always)]
    fn word(&self, names: &Names<'a>) -> Str<'_> {
        match self {
            Self::Own(index) => names.words[*index],
            Self::Other(name) => name.as_str(),
        }
    }
}

impl<'a> Effects<'a> {
    /// `names` is `None` outside a command.
    #[inline(always)]
    pub(super) fn new(
        ctx: Ctx<'a>,
        now: Instant,
        names: Option<Names<'a>>,
        (confirmations, callers, replication): (
            &'a mut Confirmations<HeldReply>,
            &'a mut Callers,
            &'a mut Replication,
        ),
    ) -> Self {
        Self {
            ctx,
            now,
            is_unheard: names.is_some() && !replication.may_be_heard(),
            confirmations,
            callers,
            replication,
            names: names.unwrap_or_default(),
            changing: None,
        }
    }

    /// The engine mostly goes through a command's names in order, and hands back the very slices.
    #[inline(always)]
    fn turn_to(&mut self, name: &[u8]) {
        let next = match &self.changing {
            None => 0,
            Some(Name::Own(index)) if self.names.hashed_keys[*index].key.name == name => return,
            Some(Name::Own(index)) => index + 1,
            Some(Name::Other(other)) if other.as_str().bytes() == name => return,
            Some(Name::Other(_)) => 0,
        };
        self.write();
        let is_next =
            (self.names.hashed_keys.get(next)).is_some_and(|it| std::ptr::eq(it.key.name, name));
        self.changing = Some(match is_next {
            true => Name::Own(next),
            false => Name::Other(self.ctx.string(name)),
        });
    }

    #[inline(always)]
    fn write(&mut self) {
        if let Some(name) = &self.changing {
            let name = name.word(&self.names);
            self.ctx.signal_modified(name);
            if !self.is_unheard {
                self.replication.send_noted(self.ctx, name);
            }
        }
    }
}

impl Drop for Effects<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // The change is half made, and a second panic would abort the server.
        if std::thread::panicking() {
            return self.replication.forget_noted();
        }
        self.write();
        if self.is_unheard && self.changing.is_some() {
            // It goes nowhere, but counts towards the next save.
            self.ctx.replicate_verbatim();
        }
    }
}

impl Outside for Effects<'_> {
    fn admit(&mut self, _: Db, names: &[Bytes], mirrors: bool) -> Admission {
        // In a half-moved slot, a key that is in a mirror's way may be on the other node.
        match (mirrors && self.ctx.flags().in_cluster()).then(|| gate(self.ctx, names)) {
            None | Some(Gate::Open) => Admission::Now,
            Some(Gate::Elsewhere) => Admission::Never(Refusal::Moved),
            Some(Gate::Shut) => Admission::Later,
        }
    }

    fn has_key(&mut self, key: Key<'_>) -> bool {
        self.ctx.has_key(self.ctx.string(key.name).as_str())
    }

    #[inline(always)]
    fn changed(&mut self, key: Key<'_>, change: Change<'_>) {
        self.turn_to(key.name);
        if !self.is_unheard {
            self.replication.note(self.now, change);
        }
        let Some(name) = self.changing.as_ref().map(|name| name.word(&self.names)) else {
            return;
        };
        if change.hold().lease.is_mirrored {
            mirror::update(self.ctx, self.now, name, change, !self.is_unheard);
        }
        if let Some(event) = event_for(change) {
            self.ctx.notify(event, name);
        }
    }

    fn answer(&mut self, caller: Caller, answer: Answer<'_>) {
        self.callers.answer(caller, answer, self.confirmations);
    }
}

#[inline(always)]
fn event_for(change: Change<'_>) -> Option<&'static CStr> {
    let ending = match change {
        Change::Granted(_) => return Some(c"lock.acquire"),
        Change::Renewed(_) => return Some(c"lock.renew"),
        Change::Restated(_) => return None,
        Change::Closed(_, ending) => ending,
        Change::Ended(_, ending) => ending?,
    };
    Some(match ending {
        Ending::Released => c"lock.release",
        Ending::Expired => c"lock.expire",
        Ending::Revoked | Ending::Withdrawn => c"lock.revoke",
    })
}
