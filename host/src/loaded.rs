//! A policy that is ready to be asked: its fuel, its faults and what its results mean.

use std::fmt::Display;
use std::sync::Arc;

use fencepost_abi::{Frame, Hook, Hooks};
use fencepost_core::policy::{Ending, Facts, NoPolicy, Objection, Offer, Policy};
use fencepost_core::{Instant, Millis};

use crate::guest::{Guest, Image, describe};
use crate::limits::StepFuel;
use crate::text::one_line;
use crate::{Admission, Backend, Code, LoadError, OnFault, Source, frame, limits};

/// Counted since the policy was loaded on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub calls: u64,
    pub denials: u64,
    pub faults: u64,
    pub fuel: u64,
    /// Calls left out because a step had spent its fuel for them.
    pub skipped: u64,
    pub last_fault: Option<String>,
}

/// A compiled and configured policy.
pub struct Loaded {
    source: Source,
    id: String,
    image: Arc<Image>,
    hooks: Hooks,
    /// Made again from the image when it is next needed.
    guest: Option<Guest>,
    allowed: StepFuel,
    step: Step,
    ends_paused_until: Instant,
    stats: Stats,
}

/// The fuel that the current step has spent, in the parts that [`StepFuel`] bounds.
#[derive(Clone, Copy, Default)]
struct Step {
    request: u64,
    queue: u64,
    end: u64,
    /// A request faults once. Its later hooks are not run, so a large set costs one reset.
    faulted: bool,
}

impl Step {
    #[inline(always)]
    fn charge(&mut self, hook: Hook, fuel: u64) {
        match hook {
            Hook::End => self.end += fuel,
            _ => self.request += fuel,
        }
        if hook == Hook::Queue {
            self.queue += fuel;
        }
    }
}

impl Loaded {
    /// Checks the limits, compiles, instantiates and applies the config. Slow.
    pub fn compile(source: Source) -> Result<Self, LoadError> {
        Self::compile_reusing(source, &[])
    }

    /// As [`compile`](Self::compile), but skips the compiler if one of `known` is this module.
    pub fn compile_reusing(source: Source, known: &[Code]) -> Result<Self, LoadError> {
        Self::load(source, known, Admission::NEW)
    }

    pub(crate) fn load(
        source: Source,
        known: &[Code],
        admission: Admission,
    ) -> Result<Self, LoadError> {
        admission.check_size(&source.module, &source.config)?;
        let code = Code::reuse_or_compile(source.module.clone(), known)?;
        let image = Image::build(code, &source.config, admission).map_err(LoadError::new)?;
        let guest = image.restore().map_err(LoadError::new)?;
        // Policies with one module share its bytes, which also makes them quick to compare.
        let module = image.code.bytes.clone();
        Ok(Self {
            guest: Some(guest),
            ..Self::idle(source.id(), Source { module, ..source }, image.into())
        })
    }

    /// Applies a config to a new instance of `code`. It runs guest code, so it may be slow.
    pub fn configure(code: Code, config: Arc<[u8]>, on_fault: OnFault) -> Result<Self, LoadError> {
        let source = Source {
            module: code.bytes.clone(),
            config,
            on_fault,
        };
        Self::compile_reusing(source, &[code])
    }

    fn idle(id: String, source: Source, image: Arc<Image>) -> Self {
        Self {
            source,
            id,
            hooks: image.hooks,
            allowed: StepFuel::of(image.code.backend()),
            image,
            guest: None,
            step: Step::default(),
            ends_paused_until: Instant::default(),
            stats: Stats::default(),
        }
    }

    /// The same policy as it was when loaded, with an instance and counters of its own.
    pub fn fresh(&self) -> Self {
        Self::idle(self.id.clone(), self.source.clone(), self.image.clone())
    }

    pub fn code(&self) -> Code {
        self.image.code.clone()
    }

    pub fn backend(&self) -> Backend {
        self.image.code.backend()
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// The hooks that the module exports and its config left on.
    pub fn hooks(&self) -> Hooks {
        self.hooks
    }

    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// The fuel that the start function and the config took.
    pub fn load_fuel(&self) -> u64 {
        self.image.fuel
    }

    pub(crate) fn has_queue_fuel(&self) -> bool {
        self.step.queue < self.allowed.queue
    }

    /// Forgets what the guest has learned, and returns the instance for the caller to drop.
    pub(crate) fn reset(&mut self) -> Option<Guest> {
        self.guest.take()
    }

    /// By all hooks, in the current step.
    pub(crate) fn spent(&self) -> u64 {
        self.step.request + self.step.end
    }

    /// Passes on whether there is fuel for a call that can be left out, and counts it if not.
    pub(crate) fn may_call(&mut self, has_fuel: bool) -> bool {
        self.stats.skipped += u64::from(!has_fuel);
        has_fuel
    }

    /// Calls a hook of the current request.
    #[inline(always)]
    fn ask(
        &mut self,
        hook: Hook,
        fill: impl FnOnce(&mut Frame),
    ) -> Result<(i64, &mut Frame), Objection> {
        if self.step.faulted {
            return Err(Objection::Fault(
                self.stats.last_fault.clone().unwrap_or_default(),
            ));
        }
        let spent = self.step.request + limits::HOOK_COST;
        let left = self.allowed.request.saturating_sub(spent);
        self.call(hook, left.min(limits::HOOK_FUEL), fill)
    }

    #[inline(always)]
    fn call(
        &mut self,
        hook: Hook,
        fuel: u64,
        fill: impl FnOnce(&mut Frame),
    ) -> Result<(i64, &mut Frame), Objection> {
        if self.guest.is_none() {
            self.restore(hook)?;
        }
        let guest = self.guest.as_mut().expect("just restored");
        fill(guest.frame());
        let result = guest.call(hook, fuel);
        let used = fuel - guest.fuel();
        self.stats.calls += 1;
        self.stats.fuel += used;
        self.step.charge(hook, used + limits::HOOK_COST);
        match result {
            Ok(result) => Ok((result, self.guest.as_mut().expect("just called").frame())),
            Err(error) => Err(self.fault(hook, describe(error))),
        }
    }

    #[cold]
    fn restore(&mut self, hook: Hook) -> Result<(), Objection> {
        let guest = self.image.restore();
        self.guest = Some(guest.map_err(|error| self.fault(hook, error))?);
        Ok(())
    }

    #[cold]
    fn fault(&mut self, hook: Hook, why: impl Display) -> Objection {
        let why = one_line(&format!("{} failed: {why:#}", hook.export()));
        self.guest = None;
        // A lease may end in the middle of someone else's request.
        self.step.faulted |= hook != Hook::End;
        self.stats.faults += 1;
        self.stats.last_fault = Some(why.clone());
        Objection::Fault(why)
    }

    #[cold]
    fn deny(&mut self, refusal: Objection) -> Objection {
        self.stats.denials += 1;
        refusal
    }

    /// Asks a hook whose result is a TTL.
    #[inline(always)]
    fn ask_ttl(&mut self, hook: Hook, facts: &Facts<'_>) -> Result<Offer, Objection> {
        match self.ask(hook, |frame| frame::write(frame, facts))? {
            (ttl @ 1.., frame) => Ok(Offer {
                ttl: Millis(ttl.min(facts.max_ttl.0.into()) as u32),
                terms: frame::terms(frame, facts.max_ttl),
            }),
            (0, _) => Err(self.fault(hook, "it returned a TTL of 0")),
            (_, frame) => {
                let refusal = frame::refusal(frame);
                Err(self.deny(refusal))
            }
        }
    }

    fn ask_nest(&mut self, facts: &Facts<'_>, held: &[u8]) -> Result<(), Objection> {
        let fill = |frame: &mut Frame| {
            frame::write(frame, facts);
            frame.held_name_len = frame::copy(&mut frame.held_name, held);
        };
        match self.ask(Hook::Nest, fill)? {
            (0, _) => Ok(()),
            (1.., _) => Err(self.fault(Hook::Nest, "it returned a positive number")),
            (_, frame) => {
                let refusal = frame::refusal(frame);
                Err(self.deny(refusal))
            }
        }
    }

    fn forgives(&self, objection: &Objection) -> bool {
        matches!(objection, Objection::Fault(_)) && self.source.on_fault == OnFault::Builtin
    }
}

impl Policy for Loaded {
    #[inline]
    fn begin(&mut self, _names: usize) {
        self.step = Step::default();
    }

    #[inline]
    fn watches_nesting(&self) -> bool {
        self.hooks.contains(Hook::Nest)
    }

    #[inline]
    fn checks_nesting(&self) -> bool {
        self.watches_nesting() && !(self.step.faulted && self.source.on_fault == OnFault::Builtin)
    }

    #[inline]
    fn watches_endings(&self) -> bool {
        self.hooks.contains(Hook::End)
    }

    #[inline]
    fn on_acquire(&mut self, facts: &Facts<'_>) -> Result<Offer, Objection> {
        if !self.hooks.contains(Hook::Acquire) {
            return NoPolicy.on_acquire(facts);
        }
        match self.ask_ttl(Hook::Acquire, facts) {
            Err(fault) if self.forgives(&fault) => NoPolicy.on_acquire(facts),
            answer => answer,
        }
    }

    fn on_nest(&mut self, facts: &Facts<'_>, held: &[u8]) -> Result<(), Objection> {
        if !self.checks_nesting() {
            return Ok(());
        }
        match self.ask_nest(facts, held) {
            Err(fault) if self.forgives(&fault) => Ok(()),
            answer => answer,
        }
    }

    fn on_queue(&mut self, facts: &Facts<'_>) -> Result<i64, Objection> {
        if !self.hooks.contains(Hook::Queue) {
            return NoPolicy.on_queue(facts);
        }
        if !self.may_call(self.has_queue_fuel()) {
            // A set takes the latest of its names' places, so this one changes nothing.
            return Ok(i64::MIN);
        }
        Ok(self.ask(Hook::Queue, |frame| frame::write(frame, facts))?.0)
    }

    fn on_renew(&mut self, facts: &Facts<'_>) -> Result<Millis, Objection> {
        if !self.hooks.contains(Hook::Renew) {
            return NoPolicy.on_renew(facts);
        }
        Ok(self.ask_ttl(Hook::Renew, facts)?.ttl)
    }

    fn on_end(&mut self, facts: &Facts<'_>, ending: Ending) -> Result<(), Objection> {
        if !self.watches_endings()
            || facts.now < self.ends_paused_until
            || !self.may_call(self.step.end < self.allowed.end)
        {
            return Ok(());
        }
        let fill = |frame: &mut Frame| {
            frame::write(frame, facts);
            frame.ending = frame::ending(ending);
        };
        let outcome = self.call(Hook::End, limits::END_FUEL, fill).map(drop);
        if outcome.is_err() {
            self.ends_paused_until = Instant(facts.now.0.saturating_add(limits::END_PAUSE_MICROS));
        }
        outcome
    }
}
