//! All of the module's state on one server.

use anyhow::Result;
use fencepost_core::record::Writer;
use fencepost_core::recovery::Evidence;
use fencepost_core::{Engine, Instant, Token};
use fencepost_host::Policies;

use crate::background::Background;
use crate::callers::Callers;
use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::ffi::{Ctx, Locked, Serial};
use crate::keys::Keys;
use crate::policy::Loader;
use crate::recovery::RecoveryFile;
use crate::revocations::Revocations;
use crate::slots;
use crate::stop::Distrust;
use crate::storage::Loading;

pub struct Node {
    pub engine: Engine<Policies>,
    pub outputs: Outputs,
    pub clock: Clock,
    pub background: Background,
    pub loader: Loader,
    pub loading: Loading,
    pub cluster: Cluster,
    pub recovery_file: RecoveryFile,
    /// What the last run's file said, until the data has been loaded.
    pub evidence: Option<Evidence>,
    /// The id of the holdback from this restart, and the last run's token ceiling.
    pub own_holdback: Option<(u64, Token)>,
    pub revocations: Revocations,
    /// Once a command of this turn of the event loop has waited for the disk.
    pub sync_patience_ends: Option<Instant>,
    pub distrust: Distrust,
    /// The data is loaded, and has been compared with the recovery file.
    pub has_started: bool,
    /// As of the last change of role. Asking Redis would add 2% to every command.
    pub is_primary: bool,
    /// Loaded only to remove every trace of the module from the data.
    pub is_uninstalling: bool,
}

/// What the engine's effects act on.
#[derive(Default)]
pub struct Outputs {
    pub keys: Keys,
    pub callers: Callers,
    pub record: Writer,
}

static NODE: Serial<Option<Node>> = Serial::new(None);

impl Node {
    pub fn new(ctx: Ctx<'_>, is_uninstalling: bool) -> Result<Self> {
        let clock = Clock::new();
        let (recovery_file, ledger, evidence) = RecoveryFile::open(ctx, clock.both())?;
        Ok(Self {
            engine: Engine::new(Policies::default(), ledger, slots::slot_of),
            outputs: Outputs::default(),
            clock,
            background: Background::default(),
            loader: Loader::default(),
            loading: Loading::default(),
            cluster: Cluster::default(),
            recovery_file,
            evidence,
            own_holdback: None,
            revocations: Revocations::new(),
            sync_patience_ends: None,
            distrust: Distrust::default(),
            has_started: false,
            is_primary: false,
            is_uninstalling,
        })
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.clock.now()
    }
}

pub fn install(locked: Locked<'_>, node: Node) {
    if let Some(mut slot) = NODE.enter(locked) {
        *slot = Some(node);
    }
}

/// `None` if Redis has called back from inside the module's own work.
#[inline(always)]
pub fn with<T>(locked: Locked<'_>, work: impl FnOnce(&mut Node) -> T) -> Option<T> {
    Some(work(NODE.enter(locked)?.as_mut()?))
}
