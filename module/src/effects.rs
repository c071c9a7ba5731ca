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
pub struct Effects<'a, 'k> {
    ctx: Ctx<'k>,
    site: &'a mut Site,
    now: Instant,
    flags: Flags,
    /// A command with no AOF and no replication backlog need not build records.
    is_unheard: bool,
    has_written: bool,
    /// The command's own keys, in order of name, still open from being checked.
    checked: &'a mut [Opened<'k>],
    /// Any other key that a hand-off has reached.
    other: Option<Opened<'k>>,
    /// Which of `checked` is changing. Past their end, it is `other`.
    current: usize,
    /// Whether the current key should exist, once anything has changed.
    is_held: Option<bool>,
    events: SmallVec<[&'static CStr; 2]>,
}

pub struct Opened<'k> {
    db: Db,
    name: Name<'k>,
    key: OpenKey<'k>,
    exists: bool,
}

impl<'k> Opened<'k> {
    #[inline]
    pub fn lent(
        Key { db, name }: Key<'k>,
        string: Str<'k>,
        key: OpenKey<'k>,
        exists: bool,
    ) -> Self {
        Self {
            db,
            name: Name::Lent(string, name),
            key,
            exists,
        }
    }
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

    /// The engine mostly hands back the very slice that it was given.
    #[inline]
    fn is(&self, name: &[u8]) -> bool {
        std::ptr::eq(self.bytes(), name) || self.bytes() == name
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Lent(_, bytes) => bytes,
            Self::Owned(name) => name.as_str().bytes(),
        }
    }
}

impl<'a, 'k> Effects<'a, 'k> {
    pub fn in_background(ctx: Ctx<'k>, site: &'a mut Site, now: Instant) -> Self {
        let mut effects = Self::in_command(ctx, site, now, ctx.flags(), &mut []);
        effects.is_unheard = false;
        effects
    }

    #[inline]
    pub fn in_command(
        ctx: Ctx<'k>,
        site: &'a mut Site,
        now: Instant,
        flags: Flags,
        checked: &'a mut [Opened<'k>],
    ) -> Self {
        let has_backlog = site.callers.confirmations.replicas.may_have_backlog;
        let is_unheard = !(has_backlog || flags.has_aof() || flags.in_cluster());
        Self {
            ctx,
            site,
            now,
            flags,
            is_unheard,
            has_written: false,
            checked,
            other: None,
            current: 0,
            is_held: None,
            events: SmallVec::new(),
        }
    }

    #[inline]
    fn current(&mut self) -> Option<&mut Opened<'k>> {
        self.checked.get_mut(self.current).or(self.other.as_mut())
    }

    #[inline]
    fn write(&mut self) {
        let opened = self.checked.get_mut(self.current).or(self.other.as_mut());
        let (Some(opened), Some(is_held)) = (opened, self.is_held.take()) else {
            return;
        };
        match (std::mem::replace(&mut opened.exists, is_held), is_held) {
            (false, true) => opened.key.mark(),
            (true, false) => opened.key.delete(),
            _ => {}
        }
        let name = opened.name.as_str();
        self.site.keys.is_in_step(Key {
            db: opened.db,
            name: opened.name.bytes(),
        });
        self.has_written = true;
        if !self.is_unheard {
            self.ctx
                .replicate(Target::Both, APPLY, name, self.site.record.bytes());
            self.site.record.clear();
        }
        opened.key.signal_modified();
        self.events
            .iter()
            .for_each(|event| self.ctx.notify(event, name));
        self.events.clear();
    }

    #[inline(never)]
    fn turn_to(&mut self, Key { db, name }: Key<'_>) {
        self.write();
        self.other = None;
        let is_next = self
            .checked
            .get(self.current + 1)
            .is_some_and(|next| next.name.is(name));
        self.current = match is_next {
            true => self.current + 1,
            false => (self
                .checked
                .binary_search_by(|opened| opened.name.bytes().cmp(name)))
            .unwrap_or(self.checked.len()),
        };
        if self.current == self.checked.len() {
            let name = OwnedStr::new(name);
            let key = self.ctx.open(name.as_str());
            let exists = !matches!(key.content(), Content::Nothing);
            self.other = Some(Opened {
                db,
                name: Name::Owned(name),
                key,
                exists,
            });
        }
    }
}

impl Drop for Effects<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.write();
        if self.is_unheard && self.has_written {
            // It goes nowhere, but counts towards the next save.
            self.ctx.replicate_verbatim();
        }
    }
}

impl Outside for Effects<'_, '_> {
    fn admit(&mut self, _: Db, names: &[Bytes]) -> Admission {
        if !self.site.keys.suspects.is_empty() {
            // One of the names may have been deleted or restored, which the chores are about to see.
            return Admission::Later;
        }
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
            .current()
            .is_none_or(|current| !current.name.is(key.name))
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
        self.is_held = Some(is_held);
        if let Some(event) = event {
            self.events.push(event);
        }
        if let (
            Change::Granted(_),
            Some(Opened {
                exists: true, key, ..
            }),
        ) = (change, self.current())
        {
            // An EXPIRE that was meant for an earlier holder must not cut this lease.
            key.persist();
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
