//! Saving, loading and replicating: locks, and the state that belongs to no key.

use std::ffi::CStr;

use anyhow::{Context, Result, ensure};
use fencepost_core::record::{self, Step, Writer};
use fencepost_core::recovery::Holdback;
use fencepost_core::{Clocks, Db, Hold, Key, KeyBuf, Millis, Token, bounds};
use fencepost_host::Sources;

use crate::background::RETRY;
use crate::clock::Clock;
use crate::ffi::{self, Ctx, Input, LoadedLock, Locked, Str, Target};
use crate::keys::{Evicted, Missing};
use crate::node::{self, Node};

/// `LOCK.APPLY name record`: the outcome of a change to one lock.
pub const APPLY: &CStr = c"lock.apply";
/// `LOCK.STATE NODE|POLICY record`: what belongs to no key.
pub const STATE: &CStr = c"lock.state";

/// A `RESTORE` may raise the token floor this far above the clock, and no further.
const RESTORED_TOKEN_LEAD: Millis = Millis::MAX;

#[derive(Default)]
pub struct Loading {
    pub is_from_primary: bool,
    pub has_forked: bool,
    announce_node: bool,
    /// During a load into a second keyspace, the state that it brought.
    set_aside: Option<Option<Saved>>,
}

/// What a snapshot holds ahead of its keys.
struct Saved {
    node: (Token, Vec<Holdback>),
    policies: Sources,
    evicted: Vec<(KeyBuf, LoadedLock)>,
}

fn with_node<T>(io: &Input<'_>, work: impl FnOnce(&mut Node) -> Result<T>) -> Result<T> {
    node::with(io.locked, work).context("the module is busy")?
}

/// Whatever goes wrong, something that can be read must be saved. A gap would keep Redis from
/// loading any of the snapshot's other data.
fn for_saving<T>(locked: Locked<'_>, copy: impl FnOnce(&mut Node) -> T) -> Option<T> {
    ffi::guarded(|| node::with(locked, copy)).flatten()
}

fn lock_record<'a>(clocks: Clocks, holds: impl Iterator<Item = Hold<'a>>) -> Vec<u8> {
    let mut writer = Writer::default();
    writer.copy(clocks, holds);
    writer.bytes().to_vec()
}

/// The record for a key's value.
pub fn copy_lock(locked: Locked<'_>, key: Option<Key<'_>>, loaded: Option<&LoadedLock>) -> Vec<u8> {
    match loaded {
        Some(loaded) => loaded.record.clone(),
        None => (key.and_then(|key| for_saving(locked, |node| node.copy(key))))
            .unwrap_or_else(|| lock_record(Clock::new().both(), std::iter::empty())),
    }
}

/// The node's record, the policies, each lock that has no key, and an empty string.
pub fn copy_state(locked: Locked<'_>) -> Vec<Vec<u8>> {
    let node = for_saving(locked, |node| node.node_record()).unwrap_or_else(|| {
        let clocks = Clock::new().both();
        Holdback::encode(clocks, Token(clocks.now.0), std::iter::empty())
    });
    let policies = for_saving(locked, |node| node.policy_sources()).unwrap_or_default();
    let keyless = for_saving(locked, |node| {
        let stored = |key: &KeyBuf| {
            let name = [&key.db.0.to_le_bytes(), &*key.name].concat();
            [name, node.copy(key.as_key())]
        };
        node.outputs.keys.evicted.keys().flat_map(stored).collect()
    });
    let mut parts = vec![node, policies.encode()];
    parts.append(&mut keyless.unwrap_or_default());
    parts.push(Vec::new());
    parts
}

pub fn load_lock(io: &Input<'_>) -> Result<LoadedLock> {
    with_node(io, |node| {
        let key = io.key().context("it has no key")?;
        let loaded = node.read_lock(io)?;
        let steps = record::read_copy(&loaded.record, loaded.read_at)?;
        // A renamed key holds nothing, so it may have any name.
        ensure!(
            key.name.len() <= bounds::NAME_BYTES || steps.len() == 1,
            "its name is too long"
        );
        if node.has_started && !node.loading.is_from_primary {
            let now = loaded.read_at.now;
            let highest = Token((now + RESTORED_TOKEN_LEAD).0).max(node.engine.token_reading(now));
            let is_too_high = |step: &Step<Hold<'_>>| matches!(step, Step::Put(hold) if highest < hold.lease.token);
            ensure!(
                !steps.iter().any(is_too_high),
                "its token is far in the future"
            );
        }
        node.outputs.keys.delivered.push(key.into());
        Ok(loaded)
    })
}

pub fn load_state(io: &Input<'_>) -> Result<()> {
    with_node(io, |node| {
        let mut saved = Saved {
            node: Holdback::decode(&io.read()?, node.clock.both())?,
            policies: Sources::decode(&io.read()?)?,
            evicted: Vec::new(),
        };
        while let Some((db, name)) = io.read()?.split_first_chunk() {
            let key = Key {
                db: Db(u32::from_le_bytes(*db)),
                name,
            };
            ensure!(
                key.db.0 < bounds::DATABASES && name.len() <= bounds::NAME_BYTES,
                "it has an impossible key"
            );
            saved.evicted.push((key.into(), node.read_lock(io)?));
        }
        match &mut node.loading.set_aside {
            Some(slot) => *slot = Some(saved),
            None => node.take_in(saved)?,
        }
        Ok(())
    })
}

impl Node {
    fn copy(&self, key: Key<'_>) -> Vec<u8> {
        lock_record(self.clock.both(), self.engine.holds(key))
    }

    fn read_lock(&self, io: &Input<'_>) -> Result<LoadedLock> {
        Ok(LoadedLock {
            record: io.read()?,
            read_at: self.clock.both(),
        })
    }

    fn node_record(&mut self) -> Vec<u8> {
        self.account_for_panics();
        let clocks = self.clock.both();
        let holdbacks = self.engine.recovery().holdbacks().iter();
        Holdback::encode(clocks, self.engine.token_reading(clocks.now), holdbacks)
    }

    fn take_in(&mut self, saved: Saved) -> Result<()> {
        if self.is_uninstalling {
            return Ok(());
        }
        if self.loading.is_from_primary {
            self.engine.forget_holdbacks();
        }
        self.learn(saved.node);
        self.receive_policies(saved.policies);
        for (key, LoadedLock { record, read_at }) in saved.evicted {
            self.engine.apply(
                read_at.now,
                key.as_key(),
                &record::read_copy(&record, read_at)?,
            );
            self.outputs.keys.evicted.insert(key, Evicted::Keyless);
        }
        Ok(())
    }

    pub fn learn(&mut self, (reading, holdbacks): (Token, Vec<Holdback>)) {
        let now = self.now();
        self.engine.observe_token(now, reading);
        for holdback in holdbacks {
            self.engine.learn_holdback(now, holdback);
        }
    }

    /// Takes in every lock that a load has brought.
    pub fn load_ended(&mut self, ctx: Ctx<'_>) {
        if self.loading.set_aside.is_some() {
            return;
        }
        self.loading.is_from_primary = false;
        self.adopt_delivered(ctx);
        let now = self.now();
        for deleted in std::mem::take(&mut self.outputs.keys.suspects) {
            ctx.select(deleted.db);
            _ = self.reconcile_name(ctx, now, deleted.as_key(), Missing::Forgotten);
        }
        // Clients are not served during a load anyway.
        if ctx.flags().is_primary() {
            self.finish_loading_policies();
        }
    }

    pub fn side_load_started(&mut self) {
        self.loading.set_aside = Some(None);
    }

    /// No flush event comes with the swap.
    pub fn side_load_ended(&mut self, ctx: Ctx<'_>, swapped_in: bool) {
        let saved = self.loading.set_aside.take().flatten();
        if swapped_in {
            self.flushed(None);
            if let Some(Err(error)) = saved.map(|saved| self.take_in(saved)) {
                ffi::warn(&format!("refused the stored state: {error}"));
            }
        }
        self.load_ended(ctx);
    }

    /// `LOCK.APPLY`, from a primary, a slot import or the AOF.
    pub fn apply(&mut self, ctx: Ctx<'_>, name: Str<'_>, record: &[u8]) -> Result<()> {
        let (key, clocks) = (
            Key {
                db: ctx.db(),
                name: name.bytes(),
            },
            self.clock.both(),
        );
        let steps = record::read(record, clocks)?;
        self.engine.expect(clocks.now, &steps);
        let mut open = ctx.open(name);
        _ = self.reconcile(
            clocks.now,
            &self.engine.hash_key(key),
            &mut open,
            Missing::Forgotten,
        );
        if key.name.len() <= bounds::NAME_BYTES && !self.is_uninstalling {
            self.engine.apply(clocks.now, key, &steps);
        }
        self.mirror(key, &mut open);
        if steps
            .iter()
            .any(|step| matches!(step, Step::Put(hold) if hold.lease.revision == 0))
        {
            open.persist();
        }
        open.signal_modified();
        if steps.last() == Some(&Step::Evicted) && self.engine.has_lock(key) {
            self.outputs
                .keys
                .evicted
                .insert(key.into(), Evicted::Keyless);
        }
        if ctx.flags().is_primary() {
            self.note_arrival(key);
        }

        Ok(())
    }

    /// `LOCK.STATE`, from a primary or the AOF.
    pub fn apply_state(&mut self, kind: &[u8], record: &[u8]) -> Result<()> {
        match kind {
            _ if self.is_uninstalling => {}
            b"NODE" => self.follow_primary(Holdback::decode(record, self.clock.both())?),
            b"POLICY" => self.receive_policies(Sources::decode(record)?),

            _ => anyhow::bail!("it is of an unknown kind"),
        }
        Ok(())
    }

    pub fn replicate_state(&self, ctx: Ctx<'_>, target: Target, kind: &str, record: &[u8]) {
        ctx.replicate(target, STATE, ctx.string(kind.as_bytes()).as_str(), record);
    }

    pub fn announce_soon(&mut self) {
        self.loading.announce_node = true;
        self.background.do_soon();
    }

    /// Sends on whatever keyless state replicas or a new AOF lack.
    pub fn announce(&mut self, ctx: Ctx<'_>) {
        if self.is_uninstalling || !(self.loading.announce_node || self.loading.has_forked) {
            return;
        }
        if ctx.is_paused() {
            return self.background.do_by(self.now() + RETRY);
        }
        if std::mem::take(&mut self.loading.announce_node) && ctx.flags().is_primary() {
            let record = self.node_record();
            self.replicate_state(ctx, Target::Both, "NODE", &record);
        }
        // A rewrite with no RDB preamble keeps only keys.
        if std::mem::take(&mut self.loading.has_forked)
            && ctx.flags().has_aof()
            && ctx.info(c"persistence").number("rdb_bgsave_in_progress") != Some(1)
        {
            let record = self.node_record();
            self.replicate_state(ctx, Target::Aof, "NODE", &record);
            self.replicate_state(ctx, Target::Aof, "POLICY", &self.policy_sources().encode());
            for key in self.outputs.keys.evicted.clone().into_keys() {
                ctx.select(key.db);
                self.replicate_copy(ctx, Target::Aof, key.as_key(), true);
            }
        }
    }
}
