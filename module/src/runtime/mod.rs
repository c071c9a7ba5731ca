//! The running module. It reports the server's events to `core`'s node, and carries out what that
//! decides.

mod background;
mod callers;
mod effects;
mod events;
mod gate;
mod linger;
mod loader;
mod mirror;
mod replies;
mod revocations;
mod storage;

use anyhow::Result;
use fencepost_core::{Engine, Instant, Key, Refusal};
use fencepost_host::Policies;

use self::background::Background;
use self::callers::Callers;
use self::effects::Effects;
pub use self::effects::Names;
use self::loader::Loader;
pub use self::loader::{Change, Wanted, policy_failures};
pub use self::replies::grant_reply;
use self::revocations::Revocations;
pub use self::storage::{load_key, load_state, rewrite_key, save_state};
use crate::clock::Clock;
use crate::error::Error;
use crate::ffi::{self, Ctx, Locked, Reply, Serial, Str};
use crate::node::Node;
use crate::persistence::Persistence;
use crate::replication::Replication;

pub type Outcome = Result<Reply, Error>;

pub struct Module {
    node: Node,
    clock: Clock,
    callers: Callers,
    replication: Replication,
    persistence: Persistence,
    background: Background,
    loader: Loader,
    revocations: Revocations,
    /// Once a command of this turn of the event loop has waited for the disk.
    sync_patience_ends: Option<Instant>,
    /// Those that the node has been told of.
    panics: u64,
    has_started: bool,
}

static MODULE: Serial<Option<Module>> = Serial::new(None);

pub fn install(locked: Locked<'_>, module: Module) {
    if let Some(mut slot) = MODULE.enter(locked) {
        *slot = Some(module);
    }
}

/// `None` if Redis has called back from inside the module's own work.
#[inline(always)]
pub fn with<T>(locked: Locked<'_>, work: impl FnOnce(&mut Module) -> T) -> Option<T> {
    let mut slot = MODULE.enter(locked)?;
    let module = slot.as_mut()?;
    if module.panics != ffi::panic_count() {
        module.stop();
    }
    Some(work(module))
}

/// Freeing a million locks, or a policy's code, is slow. If no thread can start, it happens here.
fn discard(unused: impl Send + 'static) {
    let thread = std::thread::Builder::new().name("fencepost-free".into());
    _ = thread.spawn(move || drop(unused));
}

impl Module {
    pub fn new(ctx: Ctx<'_>, is_uninstalling: bool) -> Result<Self> {
        let clock = Clock::new();
        let (persistence, ledger) = Persistence::open(ctx, clock.both())?;
        let mut node = Node::new(Policies::default(), ledger);
        if is_uninstalling {
            node.uninstall();
        }
        Ok(Self {
            node,
            clock,
            callers: Callers::default(),
            replication: Replication::new(),
            persistence,
            background: Background::default(),
            loader: Loader::default(),
            revocations: Revocations::new(),
            sync_patience_ends: None,
            panics: 0,
            has_started: false,
        })
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    #[inline]
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// For questions that keep notes. Changes go through [`decide`](Self::decide).
    pub fn engine(&mut self) -> &mut Engine<Policies> {
        &mut self.node.engine
    }

    pub fn is_view_unreadable(&self) -> bool {
        self.background.is_view_unreadable()
    }

    /// Why the recovery file cannot be kept.
    pub fn disk_problem(&self) -> Option<&str> {
        self.persistence.file().problem()
    }

    #[cold]
    fn stop(&mut self) {
        self.panics = ffi::panic_count();
        self.node.stop(self.clock.now());
    }

    /// Lets the engine decide about a command's names, which share a slot, if this node may.
    #[inline(always)]
    pub fn decide<T>(
        &mut self,
        (ctx, now): (Ctx<'_>, Instant),
        names: Names<'_>,
        decide: impl FnOnce(&mut Engine<Policies>, &mut Effects<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        if let Err(refusal) = self.node.admit(now, names.hashed_keys[0].key.name) {
            return Err(mirror::spare_redirection(ctx, names.words, refusal));
        }
        let (engine, mut effects) = self.split(ctx, now, Some(names));
        decide(engine, &mut effects)
    }

    /// A primary that lacks the name's slot would call a held lock free. A replica shows what it has.
    pub fn admit_question(
        &mut self,
        ctx: Ctx<'_>,
        now: Instant,
        name: Str<'_>,
    ) -> Result<(), Refusal> {
        if self.node.require_primary().is_err() {
            return Ok(());
        }
        (self.node.admit(now, name.bytes()))
            .map_err(|refusal| mirror::spare_redirection(ctx, &[name], refusal))
    }

    /// Outside a command, the caller must have asked the gate.
    #[inline(always)]
    fn split<'a>(
        &'a mut self,
        ctx: Ctx<'a>,
        now: Instant,
        names: Option<Names<'a>>,
    ) -> (&'a mut Engine<Policies>, Effects<'a>) {
        let outlets = (
            &mut self.node.confirmations,
            &mut self.callers,
            &mut self.replication,
        );
        (
            &mut self.node.engine,
            Effects::new(ctx, now, names, outlets),
        )
    }

    fn serves(&self, key: Key<'_>) -> bool {
        self.node.serves(key.name)
    }
}
