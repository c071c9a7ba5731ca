//! Carries out what the engine decides: keys, replication, notifications and answers.

use std::ffi::CStr;

use fencepost_core::policy::Ending;
use fencepost_core::{
    Admission, Answer, Bytes, Caller, Change, Db, HashedKey, Instant, Key, Outside, Refusal,
};

use crate::clock::with_wall;
use crate::ffi::{Content, Ctx, OpenKey, Str, Target};
use crate::gate::{Gate, gate};
use crate::node::Outputs;
use crate::storage::APPLY;

/// Changes to one name are gathered, so that a hand-off keeps its key and makes one record. They
/// are written when another name changes, or on drop.
///
/// The context must have the names' database selected, and the gate must be open.
pub struct Effects<'a, 'k> {
    ctx: Ctx<'k>,
    outputs: &'a mut Outputs,
    now: Instant,
    /// A command with no AOF and no replication backlog need not build records.
    is_unheard: bool,
    has_written: bool,
    names: Names<'a, 'k>,
    /// Any other key that a hand-off has reached.
    other: Option<Opened<'k>>,
    /// Which of `names` is changing. Past their end, it is `other`.
    current: usize,
    /// Once anything has changed: the current key's database, and whether the key should exist.
    unwritten: Option<(Db, bool)>,
}

/// A command's own names, in order, and the key of each.
#[derive(Default)]
pub struct Names<'a, 'k> {
    pub hashed_keys: &'a [HashedKey<'a>],
    pub keys: &'a mut [Opened<'k>],
}

pub struct Opened<'k> {
    pub key: OpenKey<'k>,
    pub exists: bool,
    pub is_other_type: bool,
}

impl<'k> Opened<'k> {
    /// Whoever first looks at the key corrects the rest.
    #[inline(always)]
    pub fn new(ctx: Ctx<'k>, name: Str<'_>) -> Self {
        Self {
            key: ctx.open(name),
            exists: true,
            is_other_type: false,
        }
    }
}

impl<'a, 'k> Effects<'a, 'k> {
    pub fn in_background(ctx: Ctx<'k>, outputs: &'a mut Outputs, now: Instant) -> Self {
        let mut effects = Self::in_command(ctx, outputs, now, Names::default());
        effects.is_unheard = false;
        effects
    }

    #[inline(always)]
    pub fn in_command(
        ctx: Ctx<'k>,
        outputs: &'a mut Outputs,
        now: Instant,
        names: Names<'a, 'k>,
    ) -> Self {
        let is_unheard = !outputs.callers.confirmations.replicas.may_be_heard;
        Self {
            ctx,
            outputs,
            now,
            is_unheard,
            has_written: false,
            names,
            other: None,
            current: 0,
            unwritten: None,
        }
    }

    #[inline(always)]
    fn current(&mut self) -> (Option<&mut Opened<'k>>, &mut Outputs) {
        let own = self.names.keys.get_mut(self.current);
        (own.or(self.other.as_mut()), self.outputs)
    }

    /// The engine mostly hands back the very slice that it was given, which this alone can tell.
    #[inline(always)]
    fn is_own(&self, index: usize, name: &[u8]) -> bool {
        (self.names.hashed_keys.get(index))
            .is_some_and(|hashed| std::ptr::eq(hashed.key.name, name))
    }

    #[inline(always)]
    fn write(&mut self) {
        let (ctx, is_unheard, unwritten) = (self.ctx, self.is_unheard, self.unwritten.take());
        let (Some((db, is_held)), (Some(opened), outputs)) = (unwritten, self.current()) else {
            return;
        };
        match (std::mem::replace(&mut opened.exists, is_held), is_held) {
            (false, true) => opened.key.mark(),
            (true, false) => opened.key.delete(),
            _ => {}
        }
        opened.key.signal_modified();
        let name = opened.key.name();
        if !outputs.keys.evicted.is_empty() {
            let name = name.bytes();
            outputs.keys.is_in_step(Key { db, name });
        }
        if !is_unheard {
            ctx.replicate(Target::Both, APPLY, name, outputs.record.bytes());
            outputs.record.clear();
        }
        self.has_written = true;
    }

    /// The key of a name that is open.
    fn opened(&self, name: &[u8]) -> Option<&Opened<'k>> {
        let own = (self.names.hashed_keys).binary_search_by(|hashed| hashed.key.name.cmp(name));
        own.map_or(self.other.as_ref(), |index| self.names.keys.get(index))
    }

    #[inline(never)]
    fn turn_to(&mut self, name: &[u8]) {
        let hashed_keys = self.names.hashed_keys;
        let own = match self.is_own(self.current + 1, name) {
            true => Ok(self.current + 1),
            false => hashed_keys.binary_search_by(|hashed| hashed.key.name.cmp(name)),
        };
        let is_current = match own {
            Ok(index) => index == self.current,
            Err(_) => (self.other.as_ref()).is_some_and(|other| other.key.name().bytes() == name),
        };
        if is_current {
            return;
        }
        self.write();
        self.other = None;
        self.current = own.unwrap_or(hashed_keys.len());
        if own.is_err() {
            let other = (self.other).insert(Opened::new(self.ctx, self.ctx.string(name).as_str()));
            other.exists = !matches!(other.key.content(), Content::Nothing);
        }
    }
}

impl Drop for Effects<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        // The change is half made, and a second panic would abort the server.
        if std::thread::panicking() {
            return self.outputs.record.clear();
        }
        self.write();
        if self.is_unheard && self.has_written {
            // It goes nowhere, but counts towards the next save.
            self.ctx.replicate_verbatim();
        }
    }
}

impl Outside for Effects<'_, '_> {
    fn admit(&mut self, _: Db, names: &[Bytes]) -> Admission {
        if let [name] = names {
            // A grant would overwrite the key. Outside a command, the background tasks have looked already.
            return match self.opened(name).is_some_and(|it| it.is_other_type) {
                true => Admission::Never(Refusal::WrongType),
                false => Admission::Now,
            };
        }
        if !self.outputs.keys.suspects.is_empty() {
            // One of the names may have been deleted or restored, which the background tasks are about to see.
            return Admission::Later;
        }
        // The name being handed on still has its key, so the gate sees a half-moved set as one.
        match self.ctx.flags().in_cluster().then(|| gate(self.ctx, names)) {
            None | Some(Gate::Open) => {}
            Some(Gate::Elsewhere) => return Admission::Never(Refusal::Moved),
            Some(Gate::Shut) => return Admission::Later,
        }
        for name in names {
            let name = self.ctx.string(name);
            let unopened = self.ctx.try_open(name.as_str());
            let key = unopened
                .as_ref()
                .or_else(|| Some(&self.opened(name.as_str().bytes())?.key));
            match key.map_or(Content::Nothing, OpenKey::content) {
                Content::Nothing | Content::Marker => {}
                Content::LoadedLock(_) => return Admission::Later,
                Content::OtherType => return Admission::Never(Refusal::WrongType),
            }
        }
        Admission::Now
    }

    #[inline(always)]
    fn changed(&mut self, key: Key<'_>, change: Change<'_>) {
        if !self.is_own(self.current, key.name) {
            self.turn_to(key.name);
        }
        if !self.is_unheard {
            self.outputs.record.change(with_wall(self.now), change);
        }
        let (is_held, event) = match change {
            Change::Granted(_) => (true, Some(c"lock.acquire")),
            Change::Renewed(_) => (true, Some(c"lock.renew")),
            Change::Closed(_, ending) => (true, Some(event_for(ending))),
            Change::Ended {
                ending, was_last, ..
            } => (!was_last, ending.map(event_for)),
        };
        self.unwritten = Some((key.db, is_held));
        let ctx = self.ctx;
        let (Some(opened), _) = self.current() else {
            return;
        };
        if opened.exists && matches!(change, Change::Granted(_)) {
            // An EXPIRE that was meant for an earlier holder must not cut this lease.
            opened.key.persist();
        }
        if let Some(event) = event {
            ctx.notify(event, opened.key.name());
        }
    }

    fn answer(&mut self, caller: Caller, answer: Answer<'_>) {
        self.outputs.callers.answer(caller, answer);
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
