//! The active, shadow and previous policy, and the swaps between them.

use fencepost_abi::Hook;
use fencepost_core::Millis;
use fencepost_core::policy::{Ending, Facts, NoPolicy, Objection, Offer, Policy};

use crate::guest::Guest;
use crate::shadow::Shadow;
use crate::{Admission, Code, Comparison, Decision, LoadError, Loaded, Source, Sources};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicySlot {
    Active,
    Shadow,
    Previous,
}

impl PolicySlot {
    pub const ALL: [Self; 3] = [Self::Active, Self::Shadow, Self::Previous];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Shadow => "shadow",
            Self::Previous => "previous",
        }
    }
}

/// A slot has no policy that can run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoSuchPolicy {
    #[error("there is no {} policy", .0.as_str())]
    Empty(PolicySlot),
    #[error("the stored {} policy cannot be loaded: {}", .0.as_str(), .1)]
    Unloadable(PolicySlot, LoadError),
}

/// A stored policy that this node cannot load. It decides nothing, but keeps its slot: another
/// version may load it, and the operator may have no other copy.
struct Unloadable {
    source: Source,
    /// Kept, since hashing a large policy is too slow for the main thread.
    id: String,
    why: LoadError,
}

/// What a swap put out of use. Dropping it unmaps code and memory, so do that on a worker.
#[derive(Default)]
#[must_use]
pub struct Retired {
    policies: Vec<Loaded>,
    guests: Vec<Guest>,
}

impl Retired {
    fn of(policies: impl IntoIterator<Item = Loaded>) -> Self {
        Self {
            policies: policies.into_iter().collect(),
            guests: Vec::new(),
        }
    }
}

/// [`Sources`], loaded and ready for [`Policies::replace`].
pub struct Lineup(Policies);

impl Lineup {
    /// Slow. Each module is compiled once at most, and not at all if it is among `known`. A policy
    /// that fails to load affects no other.
    pub fn load(sources: Sources, mut known: Vec<Code>) -> Self {
        Self::with(sources, |source| {
            Loaded::load(source, &known, Admission::STORED)
                .inspect(|loaded| known.push(loaded.code()))
        })
    }

    /// For when loading could not even be tried.
    pub fn unloadable(sources: Sources, why: &LoadError) -> Self {
        Self::with(sources, |_| Err(why.clone()))
    }

    fn with(sources: Sources, mut load: impl FnMut(Source) -> Result<Loaded, LoadError>) -> Self {
        let mut policies = Policies::default();
        let mut fill = |slot: PolicySlot, source: Option<Source>| {
            let source = source?;
            load(source.clone())
                .map_err(|why| {
                    let id = source.id();
                    policies.unloadable[slot as usize] = Some(Unloadable { source, id, why })
                })
                .ok()
        };
        policies.active = fill(PolicySlot::Active, sources.active);
        policies.shadow =
            fill(PolicySlot::Shadow, sources.shadow).map(|it| Box::new(Shadow::new(it)));
        policies.previous = fill(PolicySlot::Previous, sources.previous);
        Self(policies)
    }
}

/// A server's policies. The active one decides.
#[derive(Default)]
pub struct Policies {
    active: Option<Loaded>,
    shadow: Option<Box<Shadow>>,
    /// What was active before the last swap.
    previous: Option<Loaded>,
    /// By slot, in place of a loaded policy.
    unloadable: [Option<Unloadable>; PolicySlot::ALL.len()],
    generation: u64,
}

impl Policies {
    pub fn get(&self, slot: PolicySlot) -> Option<&Loaded> {
        match slot {
            PolicySlot::Active => self.active.as_ref(),
            PolicySlot::Shadow => self.shadow.as_ref().map(|shadow| &shadow.policy),
            PolicySlot::Previous => self.previous.as_ref(),
        }
    }

    pub fn require(&self, slot: PolicySlot) -> Result<&Loaded, NoSuchPolicy> {
        self.get(slot).ok_or_else(|| self.lack(slot))
    }

    fn lack(&self, slot: PolicySlot) -> NoSuchPolicy {
        match self.failure(slot) {
            Some(why) => NoSuchPolicy::Unloadable(slot, why.clone()),
            None => NoSuchPolicy::Empty(slot),
        }
    }

    /// Why the policy stored in a slot is not loaded.
    pub fn failure(&self, slot: PolicySlot) -> Option<&LoadError> {
        self.unloadable[slot as usize].as_ref().map(|it| &it.why)
    }

    /// What is stored in a slot, loaded or not.
    pub fn source(&self, slot: PolicySlot) -> Option<&Source> {
        let unloadable = self.unloadable[slot as usize].as_ref();
        (self.get(slot).map(Loaded::source)).or(unloadable.map(|it| &it.source))
    }

    /// The id of what is stored in a slot, loaded or not.
    pub fn id(&self, slot: PolicySlot) -> Option<&str> {
        let unloadable = self.unloadable[slot as usize].as_ref();
        (self.get(slot).map(Loaded::id)).or(unloadable.map(|it| &*it.id))
    }

    /// How the shadow, if there is one, compares with the active policy.
    pub fn comparison(&self) -> Option<&Comparison> {
        self.shadow.as_ref().map(|shadow| &shadow.comparison)
    }

    /// Does not touch wasmtime, so a forked child may call it.
    pub fn sources(&self) -> Sources {
        let [active, shadow, previous] = PolicySlot::ALL.map(|slot| self.source(slot).cloned());
        Sources {
            active,
            shadow,
            previous,
        }
    }

    /// The compiled modules, for a worker to reuse.
    pub fn codes(&self) -> Vec<Code> {
        let loaded = PolicySlot::ALL
            .into_iter()
            .filter_map(|slot| self.get(slot));
        loaded.map(Loaded::code).collect()
    }

    /// Makes `policy` active, and the active one previous.
    pub fn install(&mut self, policy: Loaded) -> Retired {
        self.activate(Some(policy))
    }

    pub fn install_shadow(&mut self, policy: Loaded) -> Retired {
        let retired = self.unload_shadow();
        self.shadow = Some(Box::new(Shadow::new(policy)));
        retired
    }

    /// Makes the shadow active, and the active one previous.
    pub fn promote(&mut self) -> Result<Retired, NoSuchPolicy> {
        let shadow = self
            .shadow
            .take()
            .ok_or_else(|| self.lack(PolicySlot::Shadow))?;
        let mut retired = self.install(shadow.policy.fresh());
        retired.policies.push(shadow.policy);
        Ok(retired)
    }

    /// Exchanges the active and the previous policy.
    pub fn rollback(&mut self) -> Result<Retired, NoSuchPolicy> {
        let previous = self
            .previous
            .take()
            .ok_or_else(|| self.lack(PolicySlot::Previous))?;
        Ok(self.install(previous))
    }

    /// Makes the active policy previous, and leaves none active.
    pub fn unload(&mut self) -> Retired {
        self.activate(None)
    }

    pub fn unload_shadow(&mut self) -> Retired {
        self.unloadable[PolicySlot::Shadow as usize] = None;
        Retired::of(self.shadow.take().map(|shadow| shadow.policy))
    }

    /// Takes on a whole state, from a snapshot or a primary.
    pub fn replace(&mut self, lineup: Lineup) -> Retired {
        let next = Self {
            generation: self.generation + 1,
            ..lineup.0
        };
        let old = std::mem::replace(self, next);
        let shadow = old.shadow.map(|shadow| shadow.policy);
        Retired::of([old.active, shadow, old.previous].into_iter().flatten())
    }

    fn activate(&mut self, policy: Option<Loaded>) -> Retired {
        // A resent command must not push the real previous policy out.
        let unloadable = self.unloadable[PolicySlot::Active as usize].take();
        if unloadable.is_none()
            && policy.as_ref().map(Loaded::source) == self.source(PolicySlot::Active)
        {
            return Retired::of(policy);
        }
        self.unloadable[PolicySlot::Previous as usize] = unloadable;
        self.generation += 1;
        self.shadow = (self.shadow.take()).map(|old| Box::new(Shadow::new(old.policy)));
        let mut demoted = std::mem::replace(&mut self.active, policy);
        let guest = demoted.as_mut().and_then(Loaded::reset);
        let mut retired = Retired::of(std::mem::replace(&mut self.previous, demoted));
        retired.guests.extend(guest);
        retired
    }

    #[inline]
    fn any(&self, watches: impl Fn(&Loaded) -> bool) -> bool {
        self.active.as_ref().is_some_and(&watches)
            || self.shadow.as_ref().is_some_and(|it| watches(&it.policy))
    }

    #[inline(always)]
    fn fuelled_shadow(&mut self) -> Option<&mut Shadow> {
        self.shadow.as_mut()?.if_fuelled()
    }

    /// Asks the active policy, and lets the shadow compare its own answer.
    #[inline(always)]
    fn ask_both<T: Clone>(
        &mut self,
        hook: Hook,
        facts: &Facts<'_>,
        ask: impl Fn(&mut dyn Policy) -> Result<T, Objection>,
        yes: fn(T) -> Decision,
    ) -> Result<T, Objection> {
        let answer = match &mut self.active {
            Some(active) => ask(active),
            None => ask(&mut NoPolicy),
        };
        if let Some(shadow) = self.fuelled_shadow() {
            let own = Decision::of(ask(&mut shadow.policy), yes);
            shadow.compare(hook, facts, Decision::of(answer.clone(), yes), own);
        }
        answer
    }
}

impl Policy for Policies {
    #[inline]
    fn begin(&mut self, names: usize) {
        if let Some(active) = &mut self.active {
            active.begin(names);
        }
        if let Some(shadow) = &mut self.shadow {
            shadow.begin(names);
        }
    }

    #[inline]
    fn generation(&self) -> u64 {
        self.generation
    }

    #[inline]
    fn watches_nesting(&self) -> bool {
        self.any(Loaded::watches_nesting)
    }

    #[inline]
    fn checks_nesting(&self) -> bool {
        self.active.as_ref().is_some_and(Loaded::checks_nesting)
            || self.shadow.as_deref().is_some_and(Shadow::checks_nesting)
    }

    #[inline]
    fn watches_endings(&self) -> bool {
        self.any(Loaded::watches_endings)
    }

    #[inline]
    fn on_acquire(&mut self, facts: &Facts<'_>) -> Result<Offer, Objection> {
        let ask = |policy: &mut dyn Policy| policy.on_acquire(facts);
        self.ask_both(Hook::Acquire, facts, ask, Decision::Grant)
    }

    fn on_nest(&mut self, facts: &Facts<'_>, held: &[u8]) -> Result<(), Objection> {
        let ask = |policy: &mut dyn Policy| policy.on_nest(facts, held);
        self.ask_both(Hook::Nest, facts, ask, |()| Decision::Allow)
    }

    fn on_renew(&mut self, facts: &Facts<'_>) -> Result<Millis, Objection> {
        let ask = |policy: &mut dyn Policy| policy.on_renew(facts);
        self.ask_both(Hook::Renew, facts, ask, Decision::Renew)
    }

    fn on_queue(&mut self, facts: &Facts<'_>) -> Result<i64, Objection> {
        // A place that was not asked for cannot be compared.
        let is_asked = self.active.as_ref().is_none_or(Loaded::has_queue_fuel);
        let place = match &mut self.active {
            Some(active) => active.on_queue(facts),
            None => NoPolicy.on_queue(facts),
        };
        if let Some(shadow) = self.fuelled_shadow().filter(|_| is_asked) {
            let own = shadow.policy.on_queue(facts);
            shadow.compare_places(facts, &place, &own);
        }
        place
    }

    fn on_end(&mut self, facts: &Facts<'_>, ending: Ending) -> Result<(), Objection> {
        if let Some(shadow) = self.fuelled_shadow() {
            // Its own counters record a fault.
            let _ = shadow.policy.on_end(facts, ending);
        }
        (self.active.as_mut()).map_or(Ok(()), |active| active.on_end(facts, ending))
    }
}
