//! Compiling off the main thread, and keeping replicas and files in step with the result.
//!
//! A worker gets its input by value and returns a loaded policy. It shares nothing with the main
//! thread, which polls it and makes the swap. What replicates is the resulting state, never the
//! command, so replaying it twice is harmless.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use fencepost_core::Millis;
use fencepost_host::{
    Lineup, LoadError, Loaded, NoSuchPolicy, Policies, PolicySlot, Retired, Source, Sources,
};

use super::Outcome;
use super::{Module, discard};
use crate::error::Error;
use crate::ffi::{self, Blocked, Ctx, Reply};
use crate::replication::{self, may_replicate};

/// How often to look whether a worker has finished.
const POLL: Millis = Millis(1);
/// Each holds a copy of its module, and outlives a client that hangs up.
const QUEUED_CHANGES: usize = 16;

#[derive(Default)]
pub struct Loader {
    /// Clients' changes, in order. One at a time, so that compiles take one core at most.
    changes: VecDeque<(Blocked, Change)>,
    /// Works on the first of `changes`.
    changing: Option<Worker<Source, Result<Loaded, LoadError>>>,
    /// From a file or a primary, and not yet in force. It is what gets saved meanwhile.
    received: Option<Sources>,
    receiving: Option<Worker<Sources, Lineup>>,
}

pub struct Change {
    pub wanted: Wanted,
    pub is_shadow: bool,
}

pub enum Wanted {
    Policy(Source),
    /// For whichever module is loaded when the change is made.
    Config(Arc<[u8]>),
}

impl Change {
    fn source(&self, policies: &Policies) -> Result<Source, Error> {
        match &self.wanted {
            Wanted::Policy(source) => Ok(source.clone()),
            Wanted::Config(config) => {
                let shadow = policies
                    .source(PolicySlot::Shadow)
                    .filter(|_| self.is_shadow);
                let base = shadow.or(policies.source(PolicySlot::Active));
                Ok(Source {
                    config: config.clone(),
                    ..base.ok_or(NoSuchPolicy::Empty(PolicySlot::Active))?.clone()
                })
            }
        }
    }
}

/// A thread that loads `input`. What is wanted may have changed by the time that it is done.
struct Worker<I, O> {
    input: I,
    thread: std::io::Result<JoinHandle<O>>,
}

impl<I: Clone + Send + 'static, O: Send + 'static> Worker<I, O> {
    fn start(input: I, work: impl FnOnce(I) -> O + Send + 'static) -> Self {
        let copy = input.clone();
        let thread = background().spawn(move || work(copy));
        Self { input, thread }
    }

    fn is_finished(&self) -> bool {
        self.thread.as_ref().map_or(true, JoinHandle::is_finished)
    }

    fn finish(self) -> Result<O, LoadError> {
        let outcome = self.thread.map_err(LoadError::new)?.join();
        outcome.map_err(|_| LoadError::new("the compiler failed"))
    }
}

fn background() -> thread::Builder {
    thread::Builder::new().name("fencepost_wasm".into())
}

pub fn policy_failures(policies: &Policies, slots: &[PolicySlot]) -> impl Iterator<Item = String> {
    slots.iter().filter_map(|&slot| {
        let (what, why) = (slot.as_str(), policies.failure(slot)?);
        Some(format!(
            "The stored {what} policy cannot be loaded: {why}. \
             It is kept, but is not in force: replace it with LOCK.POLICY LOAD."
        ))
    })
}

impl From<NoSuchPolicy> for Error {
    fn from(error: NoSuchPolicy) -> Self {
        Self::new(error)
    }
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Self::new(error)
    }
}

impl Module {
    /// What to save. It does not touch wasmtime, so a forked child may call it.
    pub(super) fn policy_sources(&self) -> Sources {
        (self.loader.received.clone()).unwrap_or_else(|| self.node.engine.policy.sources())
    }

    /// From a file or a primary.
    pub(super) fn receive_policies(&mut self, sources: Sources) {
        self.loader.received = Some(sources).filter(|it| *it != self.node.engine.policy.sources());
        self.background.do_soon();
    }

    /// A replica that is promoted may still be compiling what it received.
    #[inline]
    pub fn require_policies_in_force(&self) -> Result<(), Error> {
        match self.loader.received {
            None => Ok(()),
            Some(_) => Err(Error("TRYAGAIN the policy is still being compiled".into())),
        }
    }

    /// Waits until received policies are in force.
    pub(super) fn finish_loading_policies(&mut self) {
        while self.loader.received.is_some() {
            self.advance_received(true);
        }
    }

    /// Runs with the background tasks.
    pub(super) fn tend_policies(&mut self, ctx: Ctx<'_>) {
        self.advance_received(false);
        while let Some(outcome) = self.advance_change(ctx) {
            if let Some((client, _)) = self.loader.changes.pop_front() {
                client.answer(outcome.unwrap_or_else(|Error(text)| Reply::Error(text)));
            }
        }
        if self.loader.receiving.is_some() || !self.loader.changes.is_empty() {
            self.background.do_by(self.now() + POLL);
        }
    }

    pub fn queue_policy_change(&mut self, ctx: Ctx<'_>, change: Change) -> Outcome {
        self.node.require_primary()?;
        self.require_policies_in_force()?;
        if self.loader.changes.len() >= QUEUED_CHANGES {
            return Err(Error::new("too many policies are waiting to be compiled"));
        }
        let client =
            (ctx.block()).ok_or_else(|| Error::new("a policy cannot be loaded inside MULTI"))?;
        self.loader.changes.push_back((client, change));
        self.background.do_soon();
        Ok(Reply::Later)
    }

    /// It does not queue behind a compile, since it is what an operator reaches for in a hurry.
    pub fn swap_policies(
        &mut self,
        ctx: Ctx<'_>,
        swap: impl FnOnce(&mut Policies) -> Result<Retired, NoSuchPolicy>,
    ) -> Result<(), Error> {
        self.node.require_primary()?;
        self.require_policies_in_force()?;
        let retired = swap(&mut self.node.engine.policy)?;
        self.policies_changed(ctx, retired);
        Ok(())
    }

    fn policies_changed(&mut self, ctx: Ctx<'_>, retired: Retired) {
        replication::send_policies(ctx, &self.policy_sources().encode());
        self.note_swap(retired);
    }

    fn note_swap(&self, retired: Retired) {
        let id = |slot| self.node.engine.policy.get(slot).map_or("none", Loaded::id);
        let (active, shadow) = (id(PolicySlot::Active), id(PolicySlot::Shadow));
        ffi::notice(&format!("policies: active {active}, shadow {shadow}"));
        discard(retired);
    }

    /// Moves the first change along, and gives its reply once it has one.
    fn advance_change(&mut self, ctx: Ctx<'_>) -> Option<Outcome> {
        let (loader, policies) = (&mut self.loader, &mut self.node.engine.policy);
        let (_, change) = loader.changes.front()?;
        if ctx.is_paused() || (loader.changing.as_ref()).is_some_and(|it| !it.is_finished()) {
            return None;
        }
        let worker = loader.changing.take();
        if !may_replicate(ctx) {
            return Some(Err(Error(
                "READONLY this node is no longer a primary".into(),
            )));
        }
        let source = match change.source(policies) {
            Ok(source) => source,
            Err(error) => return Some(Err(error)),
        };
        let Some(worker) = worker.filter(|worker| worker.input == source) else {
            let known = policies.codes();
            let load = move |source| Loaded::compile_reusing(source, &known);
            loader.changing = Some(Worker::start(source, load));
            return None;
        };
        let loaded = match worker.finish().flatten() {
            Ok(loaded) => loaded,
            Err(error) => return Some(Err(error.into())),
        };
        let id = Reply::bytes(loaded.id());
        let retired = match change.is_shadow {
            true => policies.install_shadow(loaded),
            false => policies.install(loaded),
        };
        self.policies_changed(ctx, retired);
        Some(Ok(id))
    }

    fn advance_received(&mut self, waits: bool) {
        let loader = &mut self.loader;
        if let Some(worker) = loader.receiving.take_if(|it| waits || it.is_finished()) {
            match loader.received.take_if(|wanted| *wanted == worker.input) {
                Some(sources) => {
                    let failed = |why| Lineup::unloadable(sources, &why);
                    self.take_lineup(worker.finish().unwrap_or_else(failed));
                }
                None => discard(worker),
            }
        }
        if let (Some(wanted), None) = (&self.loader.received, &self.loader.receiving) {
            let known = self.node.engine.policy.codes();
            let load = |sources| Lineup::load(sources, known);
            self.loader.receiving = Some(Worker::start(wanted.clone(), load));
        }
    }

    /// Locks must stay available, so a stored policy that no longer loads is only reported.
    fn take_lineup(&mut self, lineup: Lineup) {
        let retired = self.node.engine.policy.replace(lineup);
        self.note_swap(retired);
        policy_failures(&self.node.engine.policy, &PolicySlot::ALL).for_each(|it| ffi::warn(&it));
    }
}
