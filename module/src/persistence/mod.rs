//! What outlives the process: snapshots, the AOF's base, and the recovery file.
//!
//! A snapshot has the node record, the policies, each lock's name and record, and an empty string,
//! all ahead of its keys.

mod claim;
mod file;
mod markers;

use anyhow::{Result, ensure};
use fencepost_core::node::{NodeRecord, Standing};
use fencepost_core::record::{self, Writer};
use fencepost_core::recovery::{Evidence, Ledger};
use fencepost_core::slots::{Slots, Stage, slot_of};
use fencepost_core::{Clocks, Db, Key, KeyBuf, bounds};

pub use self::file::RecoveryFile;
use self::markers::Markers;
use crate::clock::Clock;
use crate::ffi::{Ctx, Emit, Save};
use crate::node::Node;
use crate::replication::{APPLY, NODE, POLICY, STATE};

pub struct Persistence {
    file: RecoveryFile,
    /// What the last run's file said, until the data has been loaded.
    evidence: Option<Evidence>,
    load: Load,
    markers: Markers,
    databases: u32,
    /// `None` if the setting cannot be read.
    has_rdb_preamble: Option<bool>,
    /// In the child that rewrites an AOF, until it has written the state.
    is_rewriting: bool,
}

enum Load {
    None,
    InPlace {
        is_from_primary: bool,
    },
    /// A replica loads into a second keyspace, and keeps its first until that has worked.
    Aside(Vec<(Part, Clocks)>),
}

/// Of a snapshot, as it was read.
pub enum Part {
    Node(Vec<u8>),
    Policies(Vec<u8>),
    Lock(KeyBuf, Vec<u8>),
}

impl Persistence {
    pub fn open(ctx: Ctx<'_>, clocks: Clocks) -> Result<(Self, Ledger)> {
        let (file, ledger, evidence) = RecoveryFile::open(ctx, clocks)?;
        let this = Self {
            file,
            evidence,
            load: Load::None,
            markers: Markers::default(),
            databases: (0..bounds::DATABASES)
                .take_while(|&db| ctx.select(Db(db)))
                .count() as u32,
            has_rdb_preamble: None,
            is_rewriting: false,
        };
        Ok((this, ledger))
    }

    pub fn file(&self) -> &RecoveryFile {
        &self.file
    }

    pub fn file_mut(&mut self) -> &mut RecoveryFile {
        &mut self.file
    }

    pub fn take_evidence(&mut self) -> Option<Evidence> {
        self.evidence.take()
    }

    pub fn read_settings(&mut self, ctx: Ctx<'_>) {
        if let Some(value) = ctx.setting("aof-use-rdb-preamble") {
            self.has_rdb_preamble = Some(value == "yes");
        }
    }

    /// Says whether it replaces the data from now on.
    pub fn begin_load(&mut self, is_from_primary: bool) -> bool {
        let is_in_place = !matches!(self.load, Load::Aside(_));
        if is_in_place {
            self.load = Load::InPlace { is_from_primary };
        }
        is_in_place
    }

    pub fn end_load(&mut self) {
        if let Load::InPlace { .. } = self.load {
            self.load = Load::None;
        }
    }

    pub fn begin_load_aside(&mut self) {
        self.load = Load::Aside(Vec::new());
    }

    /// Gives all that was set aside.
    pub fn end_load_aside(&mut self) -> Vec<(Part, Clocks)> {
        match std::mem::replace(&mut self.load, Load::None) {
            Load::Aside(parts) => parts,
            _ => Vec::new(),
        }
    }

    pub fn is_loading_from_primary(&self) -> bool {
        matches!(
            self.load,
            Load::InPlace {
                is_from_primary: true
            }
        )
    }

    /// Checks a part, and gives it back unless it must be set aside.
    pub fn accept(&mut self, part: Part, clocks: Clocks) -> Result<Option<Part>> {
        if let Part::Lock(key, _) = &part {
            ensure!(
                key.db.0 < self.databases,
                "it has a lock in database {}, and this server has {} databases",
                key.db.0,
                self.databases
            );
        }
        let Load::Aside(parts) = &mut self.load else {
            return Ok(Some(part));
        };
        match &part {
            Part::Node(bytes) => drop(NodeRecord::decode(bytes, clocks)?),
            Part::Lock(_, bytes) => drop(record::read_copy(bytes, clocks)?),
            Part::Policies(_) => {}
        }
        parts.push((part, clocks));
        Ok(None)
    }

    /// A key of the module's type has been read, with a lock's record for its value.
    pub fn note_marker(&mut self, key: Key<'_>, standing: Standing) -> Result<()> {
        ensure!(
            standing != Standing::Primary || !matches!(self.load, Load::None),
            "locks are not keys, so RESTORE and MIGRATE cannot bring one"
        );
        self.markers.note(key);
        Ok(())
    }

    pub fn markers(&mut self) -> &mut Markers {
        &mut self.markers
    }

    /// A rewrite with no RDB preamble asks modules only about their keys. So the child makes one for
    /// itself, which is written as the whole state and never reaches the server.
    pub fn begin_rewrite(&mut self, ctx: Ctx<'_>, ledger: &Ledger) {
        if self.has_rdb_preamble == Some(true) || !ctx.select(Db(0)) {
            return;
        }
        // In a cluster one in each slot, since a rewrite passes over slots that are moving atomically.
        // But a preamble would keep them, and Redis takes a key in another's slot for a move.
        let mut unmarked = Slots::all();
        if ctx.flags().in_cluster() && self.has_rdb_preamble.is_none() {
            let is_held = |slot: &u16| ledger.title(*slot).stage == Stage::Held;
            unmarked = unmarked.iter().filter(is_held).collect();
        }
        let count = if ctx.flags().in_cluster() {
            unmarked.len()
        } else {
            1
        };
        let names = (0_u64..).map(|index| format!("fencepost:{index}"));
        let marked = names.filter(|name| {
            let slot = slot_of(name.as_bytes());
            let is_free =
                unmarked.contains(slot) && !ctx.has_key(ctx.string(name.as_bytes()).as_str());
            if is_free {
                unmarked.remove(slot);
            }
            is_free
        });
        for name in marked.take(count) {
            ctx.set_marker(ctx.string(name.as_bytes()).as_str());
        }
        self.is_rewriting = true;
    }

    /// True for the first marker that the rewrite reaches.
    pub fn take_rewrite(&mut self) -> bool {
        std::mem::take(&mut self.is_rewriting)
    }

    /// `selected` is the database that the rewrite has reached.
    pub fn rewrite(
        &mut self,
        node: &Node,
        (clocks, policies): (Clocks, &[u8]),
        selected: Db,
        emit: Emit<'_>,
    ) {
        emit(STATE, &[NODE, &node.record(clocks)]);
        emit(STATE, &[POLICY, policies]);
        let mut current = selected;
        let mut select = |db: Db, emit: Emit<'_>| {
            if std::mem::replace(&mut current, db) != db {
                emit(c"SELECT", &[db.0.to_string().as_bytes()]);
            }
        };
        for key in node.engine.keys() {
            select(key.db, emit);
            emit(APPLY, &[key.name, &node.engine.lock_record(clocks, key)]);
        }
        select(selected, emit);
    }
}

pub fn save_locks(node: &Node, clocks: Clocks, save: Save<'_>) {
    for key in node.engine.keys() {
        // Both are made before either is written, so that a panic cannot part them.
        let name = [&key.db.0.to_le_bytes(), key.name].concat();
        let record = node.engine.lock_record(clocks, key);
        save(&name);
        save(&record);
    }
}

/// The lock that a snapshot names. `None` is the end of them.
pub fn read_name(bytes: &[u8]) -> Option<KeyBuf> {
    let (db, name) = bytes.split_first_chunk()?;
    let db = Db(u32::from_le_bytes(*db));
    Some(Key { db, name }.into())
}

/// A marker has no holds.
pub fn save_key(save: Save<'_>) {
    let mut writer = Writer::default();
    writer.copy(Clock::new().both(), std::iter::empty());
    save(writer.bytes());
}
