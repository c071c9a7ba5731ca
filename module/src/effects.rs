//! Carries out what the engine decides: keys, replication, notifications and answers.

use std::ffi::CStr;

use fencepost_core::policy::Ending;
use fencepost_core::{
    Admission, Answer, Bytes, Caller, Change, Db, Instant, Key, Outside, Refusal,
};
use smallvec::SmallVec;

use crate::clock::with_wall;
use crate::ffi::{Content, Ctx, Flags, OpenKey, OwnedStr, Str, Target};
use crate::gate::{Gate, gate};
use crate::node::Site;
use crate::storage::APPLY;

/// Changes to one name are gathered, so that a hand-off keeps its key and makes one record. They
/// are written when another name changes, or on drop.
///
/// The context must have the names' database selected, and the gate must be open.
pub struct Effects<'a> {
    ctx: Ctx<'a>,
    site: &'a mut Site,
    now: Instant,
    flags: Flags,
    /// A command with no AOF and no replication backlog need not build records.
    is_unheard: bool,
    current: Option<Current<'a>>,
}

struct Current<'a> {
    db: Db,
    name: Name<'a>,
    key: OpenKey<'a>,
    exists: bool,
    /// Whether the key should exist, once anything has changed.
    is_held: Option<bool>,
    events: SmallVec<[&'static CStr; 2]>,
}

enum Name<'a> {
    Lent(Str<'a>, &'a [u8]),
    Owned(OwnedStr),
}

impl Name<'_> {
    #[inline]
    fn as_str(&self) -> Str<'_> {
        match self {
            Self::Lent(name, _) => *name,
            Self::Owned(name) => name.as_str(),
        }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Lent(_, bytes) => bytes,
            Self::Owned(name) => name.as_str().bytes(),
        }
    }
}

impl<'a> Effects<'a> {
    pub fn in_background(ctx: Ctx<'a>, site: &'a mut Site, now: Instant) -> Self {
        Self {
            ctx,
            site,
            now,
            flags: ctx.flags(),
            is_unheard: false,
            current: None,
        }
    }

    #[inline]
    pub fn in_command(ctx: Ctx<'a>, site: &'a mut Site, now: Instant, flags: Flags) -> Self {
        let has_backlog = site.callers.confirmations.replicas.may_have_backlog;
        let is_unheard = !(has_backlog || flags.has_aof() || flags.in_cluster());
        Self {
            ctx,
            site,
            now,
            flags,
            is_unheard,
            current: None,
        }
    }

    /// Saves opening again a key that the command has just checked.
    #[inline]
    pub fn reuse(&mut self, key: Key<'a>, name: Str<'a>, open: OpenKey<'a>, exists: bool) {
        self.current = Some(Current::new(
            key.db,
            Name::Lent(name, key.name),
            open,
            exists,
        ));
    }

    #[inline]
    fn write(&mut self) {
        let Some(Current {
            db,
            name,
            mut key,
            exists,
            is_held: Some(is_held),
            events,
        }) = self.current.take()
        else {
            return;
        };
        match (exists, is_held) {
            (false, true) => key.mark(),
            (true, false) => key.delete(),
            _ => {}
        }
        drop(key);
        self.site.keys.is_in_step(Key {
            db,
            name: name.bytes(),
        });
        if self.is_unheard {
            // It goes nowhere, but counts towards the next save.
            self.ctx.replicate_verbatim();
        } else {
            self.ctx
                .replicate(Target::Both, APPLY, name.as_str(), self.site.record.bytes());
            self.site.record.clear();
        }
        self.ctx.signal_modified(name.as_str());
        events
            .iter()
            .for_each(|event| self.ctx.notify(event, name.as_str()));
    }

    #[inline(never)]
    fn turn_to(&mut self, key: Key<'_>) {
        self.write();
        let name = OwnedStr::new(key.name);
        let open = self.ctx.open(name.as_str());
        let exists = !matches!(open.content(), Content::Nothing);
        self.current = Some(Current::new(key.db, Name::Owned(name), open, exists));
    }
}

impl<'a> Current<'a> {
    #[inline]
    fn new(db: Db, name: Name<'a>, key: OpenKey<'a>, exists: bool) -> Self {
        Self {
            db,
            name,
            key,
            exists,
            is_held: None,
            events: SmallVec::new(),
        }
    }
}

impl Drop for Effects<'_> {
    #[inline]
    fn drop(&mut self) {
        self.write();
    }
}

impl Outside for Effects<'_> {
    fn admit(&mut self, _: Db, names: &[Bytes]) -> Admission {
        // The name being handed on still has its key, so the gate sees a half-moved set as one.
        match self.flags.in_cluster().then(|| gate(self.ctx, names)) {
            None | Some(Gate::Open) => {}
            Some(Gate::Elsewhere) => return Admission::Never(Refusal::Moved),
            Some(Gate::Shut) => return Admission::Later,
        }
        for name in names {
            match self.ctx.open(OwnedStr::new(name).as_str()).content() {
                Content::Nothing | Content::Marker => {}
                Content::Parcel(_) => return Admission::Later,
                Content::OtherType => return Admission::Never(Refusal::WrongType),
            }
        }
        Admission::Now
    }

    #[inline]
    fn changed(&mut self, key: Key<'_>, change: Change<'_>) {
        if self
            .current
            .as_ref()
            .is_none_or(|current| current.name.bytes() != key.name)
        {
            self.turn_to(key);
        }
        if !self.is_unheard {
            self.site.record.change(with_wall(self.now), change);
        }
        let (is_held, event) = match change {
            Change::Granted(_) => (true, Some(c"lock.acquire")),
            Change::Renewed(_) => (true, Some(c"lock.renew")),
            Change::Closed(_, ending) => (true, Some(event_for(ending))),
            Change::Ended {
                ending, was_last, ..
            } => (!was_last, ending.map(event_for)),
        };
        if let Some(current) = &mut self.current {
            current.is_held = Some(is_held);
            current.events.extend(event);
        }
    }

    fn answer(&mut self, caller: Caller, answer: Answer<'_>) {
        self.site.callers.answer(caller, answer);
    }
}

#[inline]
fn event_for(ending: Ending) -> &'static CStr {
    match ending {
        Ending::Released => c"lock.release",
        Ending::Expired => c"lock.expire",
        Ending::Revoked | Ending::Withdrawn => c"lock.revoke",
    }
}
