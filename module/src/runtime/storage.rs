//! Taking in what is loaded or replayed, and giving out what is saved.

use anyhow::{Context, Result, bail, ensure};
use fencepost_core::node::{NodeRecord, Standing};
use fencepost_core::record::{self, Step};
use fencepost_core::slots::Titles;
use fencepost_core::{Clocks, Db, Key, Token, bounds};
use fencepost_host::Sources;

use super::{Module, discard, with};
use crate::clock::Clock;
use crate::ffi::{self, Ctx, Emit, Input, Locked, Save, Str};
use crate::persistence::{self, Part};
use crate::replication::{NODE, POLICY};

/// Redis serves clients in the middle of a read, so the module is borrowed only between reads.
fn load(io: &Input<'_>, part: Part) -> Result<()> {
    with(io.locked, |module| module.load(part)).context("the module is busy")?
}

pub fn load_state(io: &Input<'_>) -> Result<()> {
    load(io, Part::Node(io.read()?))?;
    load(io, Part::Policies(io.read()?))?;
    while let Some(key) = persistence::read_name(&io.read()?) {
        load(io, Part::Lock(key, io.read()?))?;
    }
    Ok(())
}

pub fn load_key(io: &Input<'_>) -> Result<()> {
    let key = io.key().context("it has no key")?;
    let note = |module: &mut Module| module.persistence.note_marker(key, module.node.standing());
    with(io.locked, note).context("the module is busy")??;
    let bytes = io.read()?;
    // A marker that this release saved is empty, and must not replace the lock that came before it.
    match record::read_copy(&bytes, Clock::new().both())?[..] {
        [Step::Clear] => Ok(()),
        _ => load(io, Part::Lock(key.into(), bytes)),
    }
}

/// Whatever goes wrong, something that can be read must be saved. A gap would keep Redis from
/// loading any of the snapshot's other data.
pub fn save_state(locked: Locked<'_>, save: Save<'_>) {
    fn attempt<T>(locked: Locked<'_>, work: impl FnOnce(&mut Module) -> T) -> Option<T> {
        ffi::guarded(|| with(locked, work)).flatten()
    }
    let node = attempt(locked, |module| module.node.record(module.clock.both()));
    save(&node.unwrap_or_else(|| {
        let clocks = Clock::new().both();
        NodeRecord::encode(clocks, Token(clocks.now.0), &[], &Titles::default())
    }));
    let policies = attempt(locked, |module| module.policy_sources());
    save(&policies.unwrap_or_default().encode());
    attempt(locked, |module| {
        persistence::save_locks(&module.node, module.clock.both(), save)
    });
    save(&[]);
}

pub fn rewrite_key(locked: Locked<'_>, selected: Db, emit: Emit<'_>) {
    with(locked, |module| {
        if !module.persistence.take_rewrite() {
            return;
        }
        let state = (module.clock.both(), &*module.policy_sources().encode());
        module
            .persistence
            .rewrite(&module.node, state, selected, emit);
    });
}

impl Module {
    fn load(&mut self, part: Part) -> Result<()> {
        let (clocks, is_from_primary) = (
            self.clock.both(),
            self.persistence.is_loading_from_primary(),
        );
        match self.persistence.accept(part, clocks)? {
            Some(part) => self.take_in(part, clocks, is_from_primary),
            None => Ok(()),
        }
    }

    fn take_in(&mut self, part: Part, clocks: Clocks, is_from_primary: bool) -> Result<()> {
        match part {
            _ if self.node.standing() == Standing::Uninstalling => {}
            Part::Node(bytes) => {
                let record = NodeRecord::decode(&bytes, clocks)?;
                self.node.follow(clocks.now, record, is_from_primary);
            }
            Part::Policies(bytes) => self.receive_policies(Sources::decode(&bytes)?),
            Part::Lock(key, bytes) => {
                let steps = record::read_copy(&bytes, clocks)?;
                ensure!(key.name.len() <= bounds::NAME_BYTES, "its name is too long");
                self.node.engine.apply(clocks.now, key.as_key(), &steps);
            }
        }
        Ok(())
    }

    pub(super) fn load_started(&mut self, is_from_primary: bool) {
        if self.persistence.begin_load(is_from_primary) {
            self.clear_locks(is_from_primary);
        }
    }

    fn clear_locks(&mut self, is_from_primary: bool) {
        let had_locks = self.node.engine.lock_count() > 0;
        let locks = self.node.begin_load(is_from_primary);
        if had_locks {
            discard(locks);
        }
    }

    pub(super) fn load_ended(&mut self, ctx: Ctx<'_>) {
        self.persistence.end_load();
        // Clients are not served during a load anyway.
        if ctx.flags().is_primary() {
            self.finish_loading_policies();
        }
    }

    pub(super) fn load_aside_ended(&mut self, is_swapped_in: bool) {
        let parts = self.persistence.end_load_aside();
        if !is_swapped_in {
            return discard(parts);
        }
        self.clear_locks(true);
        for (part, clocks) in parts {
            if let Err(error) = self.take_in(part, clocks, true) {
                ffi::warn(&format!("refused the stored state: {error}"));
            }
        }
    }

    /// `LOCK.APPLY`, from a primary or the AOF.
    pub fn apply(&mut self, ctx: Ctx<'_>, name: Str<'_>, bytes: &[u8]) -> Result<()> {
        let (db, clocks) = (ctx.db(), self.clock.both());
        let (key, steps) = (
            Key {
                db,
                name: name.bytes(),
            },
            record::read(bytes, clocks)?,
        );
        self.persistence.markers().delete(ctx, key);
        if key.name.len() <= bounds::NAME_BYTES && self.node.standing() != Standing::Uninstalling {
            self.node.engine.apply(clocks.now, key, &steps);
        }
        ctx.signal_modified(name);
        Ok(())
    }

    /// `LOCK.STATE`, from a primary or the AOF.
    pub fn apply_state(&mut self, ctx: Ctx<'_>, kind: &[u8], bytes: &[u8]) -> Result<()> {
        let part = match kind {
            NODE => Part::Node(bytes.into()),
            POLICY => Part::Policies(bytes.into()),
            _ => bail!("it is of an unknown kind"),
        };
        self.take_in(part, self.clock.both(), !ctx.is_from_aof())
    }
}
