//! Keeping keys and the lock table in step.
//!
//! Locks live in the engine. A key only marks its name, so that Redis routes, saves, moves and
//! watches it. Other commands can change keys behind the engine's back, and one rule mends that:
//!
//! | Key        | Lock         | Then                                                |
//! |------------|--------------|-----------------------------------------------------|
//! | loaded     | any          | It was loaded or restored: the engine takes it in   |
//! | none       | evicted      | The lock stands, and its key is put back            |
//! | none/other | held         | It was deleted, overwritten or moved: the lock ends |
//! | marker     | none         | It was renamed: the key holds nothing and is swept  |

use std::collections::{BTreeMap, VecDeque};

use fencepost_core::record::{self, Step};
use fencepost_core::{Db, HashedKey, Instant, Key, KeyBuf, Refusal};

use crate::ffi::{self, Content, Ctx, LoadedLock, OpenKey, Scan, Str, Target};
use crate::gate::may_replicate;
use crate::node::Node;
use crate::storage::APPLY;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evicted {
    Keyless,
    /// Its key was put straight back here, so that `MIGRATE` can remove it.
    MarkedAgain,
}

#[derive(Default)]
pub struct Keys {
    /// Names whose keys another command has changed.
    pub suspects: VecDeque<KeyBuf>,
    /// Names for which a loaded lock has been read.
    pub delivered: Vec<KeyBuf>,
    /// Locks that outlive their keys, here or on a replica. A tree never stops to rehash.
    pub evicted: BTreeMap<KeyBuf, Evicted>,
    pub evictions: u64,
    /// In case the removal that is under way turns out to be an eviction.
    unlinked_lock: Option<(KeyBuf, LoadedLock)>,
    stray_scan: Option<(Db, Scan)>,
}

impl Keys {
    /// A record has made the key right, here and on replicas.
    #[inline]
    pub fn is_in_step(&mut self, key: Key<'_>) {
        if !self.evicted.is_empty() {
            self.evicted.remove(&key.into());
        }
    }

    /// Whether eviction is why the lock has no key here.
    pub fn is_keyless(&self, key: Key<'_>) -> bool {
        self.eviction_of(key) == Some(Evicted::Keyless)
    }

    fn eviction_of(&self, key: Key<'_>) -> Option<Evicted> {
        // The lookup copies the name, and nearly always there is nothing to find.
        if self.evicted.is_empty() {
            return None;
        }
        self.evicted.get(&key.into()).copied()
    }

    pub fn swap(&mut self, first: Db, second: Db) {
        let swapped = |key: KeyBuf| KeyBuf {
            db: key.db.swapped(first, second),
            ..key
        };
        self.suspects = self.suspects.drain(..).map(swapped).collect();
        self.delivered = self.delivered.drain(..).map(swapped).collect();
        let evicted = std::mem::take(&mut self.evicted).into_iter();
        self.evicted = evicted.map(|(key, how)| (swapped(key), how)).collect();
    }
}

/// What the loss of a key means for its lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    Deleted,
    /// It is another node's business: this is a replica, or the slot has moved.
    Forgotten,
}

impl Node {
    /// Applies the rule, and says whether the key exists. It writes nothing that replicates.
    #[inline(always)]
    pub fn reconcile(
        &mut self,
        now: Instant,
        hashed: &HashedKey<'_>,
        open: &mut OpenKey<'_>,
        missing: Missing,
    ) -> Result<bool, Refusal> {
        let is_overwritten = match open.content() {
            Content::Marker => return Ok(true),
            Content::LoadedLock(loaded) => {
                self.adopt(hashed.key, loaded);
                open.discard_loaded();
                return Ok(true);
            }
            Content::Nothing => false,
            Content::OtherType => true,
        };
        if self.engine.has_lock_at(hashed)
            && (is_overwritten || !self.outputs.keys.is_keyless(hashed.key))
        {
            self.key_lost(now, hashed.key, missing);
        }
        if is_overwritten {
            Err(Refusal::WrongType)
        } else {
            Ok(false)
        }
    }

    /// As [`reconcile`](Self::reconcile), for a name in the selected database.
    pub fn reconcile_name(
        &mut self,
        ctx: Ctx<'_>,
        now: Instant,
        key: Key<'_>,
        missing: Missing,
    ) -> Result<bool, Refusal> {
        let open = &mut ctx.open(ctx.string(key.name).as_str());
        self.reconcile(now, &self.engine.hash_key(key), open, missing)
    }

    #[cold]
    fn key_lost(&mut self, now: Instant, key: Key<'_>, missing: Missing) {
        self.outputs.keys.is_in_step(key);
        match missing {
            Missing::Deleted => self.engine.deleted(now, key),
            Missing::Forgotten => self.engine.forget(now, key),
        }
    }

    /// Takes in what has been loaded or restored. After a `RESTORE` this runs before the reply goes
    /// out, so that the recovery file has the lock before the sender lets go of it.
    pub fn adopt_delivered(&mut self, ctx: Ctx<'_>) {
        let now = self.now();
        for delivered in std::mem::take(&mut self.outputs.keys.delivered) {
            let key = delivered.as_key();
            ctx.select(key.db);
            let open = &mut ctx.open(ctx.string(key.name).as_str());
            if let Content::LoadedLock(_) = open.content() {
                _ = self.reconcile(now, &self.engine.hash_key(key), open, Missing::Forgotten);
            }
            if self.is_uninstalling {
                self.engine.forget(now, key);
                self.mirror(key, open);
            }
        }
    }

    fn adopt(&mut self, key: Key<'_>, loaded: &LoadedLock) {
        if let Ok(steps) = record::read(&loaded.record, loaded.read_at) {
            self.engine.apply(loaded.read_at.now, key, &steps);
            self.outputs.keys.is_in_step(key);
            self.note_arrival(key);
        }
    }

    pub fn unlinked(&mut self, key: Key<'_>, loaded: Option<&LoadedLock>) {
        if self.outputs.keys.eviction_of(key) == Some(Evicted::MarkedAgain) {
            self.outputs.keys.is_in_step(key);
        }
        self.outputs.keys.unlinked_lock = loaded.map(|loaded| (key.into(), loaded.clone()));
        self.outputs.keys.suspects.push_back(key.into());
        self.background.do_soon();
    }

    /// Runs for every evicted key, just after `unlinked` if it is ours.
    pub fn evicted(&mut self, ctx: Ctx<'_>, name: Str<'_>) {
        let key = Key {
            db: ctx.db(),
            name: name.bytes(),
        };
        let keys = &mut self.outputs.keys;
        if keys
            .suspects
            .pop_back_if(|last| last.as_key() == key)
            .is_none()
        {
            return;
        }
        if let Some((_, loaded)) = keys
            .unlinked_lock
            .take()
            .filter(|(of, _)| of.as_key() == key)
        {
            self.adopt(key, &loaded);
        }
        if !self.engine.has_lock(key) {
            return;
        }
        self.outputs.keys.evictions += 1;
        if may_replicate(ctx) {
            // Redis follows this with a DEL, which replicas must not take for an operator's.
            self.replicate_copy(ctx, Target::Both, key, true);
        }
        // A slot can start to move at any moment, and would leave a lock with no key behind.
        let how = if ctx.flags().in_cluster() {
            ctx.open(name).mark();
            Evicted::MarkedAgain
        } else {
            Evicted::Keyless
        };
        self.outputs.keys.evicted.insert(key.into(), how);
    }

    pub fn replicate_copy(&mut self, ctx: Ctx<'_>, target: Target, key: Key<'_>, is_evicted: bool) {
        let (record, clocks) = (&mut self.outputs.record, self.clock.both());
        record.copy(clocks, self.engine.holds(key));
        if is_evicted {
            record.step(clocks, Step::Evicted);
        }
        ctx.replicate(target, APPLY, ctx.string(key.name).as_str(), record.bytes());
        record.clear();
    }

    /// Makes the key exist exactly if the lock does.
    pub fn mirror(&mut self, key: Key<'_>, open: &mut OpenKey<'_>) {
        match (open.content(), self.engine.has_lock(key)) {
            (Content::Nothing | Content::OtherType, true) => open.mark(),
            (Content::Marker, false) => open.delete(),
            _ => {}
        }
        self.outputs.keys.is_in_step(key);
    }

    /// Writes out the lock as it stands, key and all. The server must allow replication.
    pub fn rewrite(&mut self, ctx: Ctx<'_>, key: Key<'_>) {
        self.mirror(key, &mut ctx.open(ctx.string(key.name).as_str()));
        self.replicate_copy(ctx, Target::Both, key, false);
    }

    /// Whether nothing is left to evict but locks, so that putting a key back only evicts another.
    /// It leaves any database selected, and ends with `db`.
    pub fn has_only_locks(&self, ctx: Ctx<'_>, db: Db) -> bool {
        let databases = (0..).take_while(|&db| ctx.select(Db(db)));
        let keys: usize = databases.map(|_| ctx.key_count()).sum();
        ctx.select(db);
        keys <= ffi::live_values()
    }

    /// Looks a little further for keys that the engine does not know, while there seem to be some.
    /// Says whether to go on.
    pub fn scan_for_strays(&mut self, ctx: Ctx<'_>) -> bool {
        let keys = &mut self.outputs.keys;
        if ffi::live_values() + keys.evicted.len() <= self.engine.lock_count() {
            keys.stray_scan = None;
            return false;
        }
        let (db, mut scan) = keys
            .stray_scan
            .take()
            .unwrap_or_else(|| (Db(0), Scan::new()));
        if !ctx.select(db) {
            return false;
        }
        let mut names = Vec::new();
        let has_more = scan.step(ctx, &mut names);
        keys.stray_scan = Some(if has_more {
            (db, scan)
        } else {
            (Db(db.0 + 1), Scan::new())
        });
        for name in &names {
            let key = Key { db, name };
            if !self.engine.has_lock(key) {
                self.outputs.keys.suspects.push_back(key.into());
                self.background.do_soon();
            }
        }
        true
    }
}
