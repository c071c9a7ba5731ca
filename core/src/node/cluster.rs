//! A node's part in a cluster.

use super::{Node, Standing};
use crate::bounds::REMNANT_LIFE;
use crate::policy::{NoPolicy, Policy};
use crate::recovery::SyncId;
use crate::slots::{Authority, Message, NodeId, Output, Slots, View, slot_of};
use crate::{Clocks, Engine, Instant, Refusal, Revocation, Role};

pub(super) struct Cluster {
    authority: Authority,
    /// A demoted node must see the cluster before it knows whether it leaves a remnant.
    is_demotion_unseen: bool,
    remnant: Option<Remnant>,
}

/// It is in memory only. If it is lost, the slots' new owner waits their leases out.
struct Remnant {
    authority: Authority,
    engine: Engine<NoPolicy>,
    ends: Instant,
}

impl Cluster {
    pub fn new<P: Policy>(engine: &mut Engine<P>, now: Instant, view: View) -> Self {
        // A shard may have been lost while this node was down, and all others that knew of it too.
        let end = now + engine.longest_recent_lease();
        engine.ledger().note_orphans(end);
        Self {
            authority: Authority::new(now, view),
            is_demotion_unseen: false,
            remnant: None,
        }
    }

    pub fn assume<P: Policy>(&mut self, engine: &mut Engine<P>, now: Instant, role: Role) {
        self.is_demotion_unseen = role == Role::Replica && self.authority.is_primary();
        if !self.is_demotion_unseen {
            self.authority.resume(engine, now, role);
        }
    }

    fn see<P: Policy>(&mut self, engine: &mut Engine<P>, clocks: Clocks, view: View) {
        let now = clocks.now;
        if std::mem::take(&mut self.is_demotion_unseen) {
            if let Some(authority) = self.authority.leave_remnant(now, &view) {
                self.remnant = Some(Remnant {
                    authority,
                    engine: engine.split_off(now),
                    ends: now + REMNANT_LIFE,
                });
            }
            self.authority.resume(engine, now, Role::Replica);
        }
        if let Some(remnant) = &mut self.remnant {
            (remnant.authority).see(&mut remnant.engine, clocks, view.clone());
        }
        self.authority.see(engine, clocks, view);
    }

    fn wants_view(&self, now: Instant) -> bool {
        self.is_demotion_unseen
            || self.authority.wants_view(now)
            || (self.remnant.as_ref()).is_some_and(|it| it.authority.wants_view(now))
    }

    pub fn next_due(&self) -> Instant {
        let remnant = (self.remnant.as_ref()).map_or(Instant::NEVER, |it| it.authority.next_due());
        match self.is_demotion_unseen {
            true => Instant(0),
            false => self.authority.next_due().min(remnant),
        }
    }

    fn announce_if_due<P: Policy>(&mut self, engine: &Engine<P>, now: Instant) {
        if !self.is_demotion_unseen {
            self.authority.announce_if_due(engine, now);
        }
    }

    pub fn step<P: Policy>(&mut self, engine: &mut Engine<P>, clocks: Clocks) -> bool {
        self.announce_if_due(engine, clocks.now);
        let has_view = !self.wants_view(clocks.now);
        let remnant = self.remnant.as_mut();
        has_view
            && (remnant.is_some_and(|it| it.authority.step(&mut it.engine, clocks))
                || self.authority.step(engine, clocks))
    }

    pub fn pop_output(&mut self) -> Option<Output> {
        if self.is_demotion_unseen {
            return None;
        }
        (self.authority.outbox().pop()).or_else(|| self.remnant.as_mut()?.authority.outbox().pop())
    }

    pub fn note_storage(&mut self, head: u64, is_stored: impl Fn(SyncId, u64) -> bool) {
        self.authority.note_storage(head, is_stored);
    }
}

impl<P: Policy, R> Node<P, R> {
    #[inline]
    pub fn is_in_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    /// Whether this node may change the name's lock.
    #[inline]
    pub fn serves(&self, name: &[u8]) -> bool {
        self.standing == Standing::Primary
            && (self.cluster.as_ref()).is_none_or(|it| it.authority.is_open(slot_of(name)))
    }

    /// The same, for a command. A slot that is refused is asked for.
    #[inline]
    pub fn admit(&mut self, now: Instant, name: &[u8]) -> Result<(), Refusal> {
        if self.serves(name) {
            return Ok(());
        }
        self.require_primary()?;
        Err(self.refuse_slot(now, slot_of(name)))
    }

    #[cold]
    fn refuse_slot(&mut self, now: Instant, slot: u16) -> Refusal {
        let Some(Cluster { authority, .. }) = self.cluster.as_deref_mut() else {
            return Refusal::Moved;
        };
        authority.demand(now, slot);
        match authority.target_of(slot) {
            Some(address) => Refusal::Ask(slot, address.into()),
            None => Refusal::SlotAwaited(slot),
        }
    }

    pub fn wants_view(&self, now: Instant) -> bool {
        self.cluster.as_ref().is_some_and(|it| it.wants_view(now))
    }

    pub fn see(&mut self, clocks: Clocks, view: View) {
        if let Some(cluster) = &mut self.cluster {
            cluster.see(&mut self.engine, clocks, view);
        }
    }

    /// In place of a [step](Self::step), while the server cannot replicate. It puts out no record.
    pub fn announce_if_due(&mut self, now: Instant) {
        if let Some(cluster) = &mut self.cluster {
            cluster.announce_if_due(&self.engine, now);
        }
    }

    /// Takes a message off the cluster bus. One that cannot be read is dropped.
    pub fn receive(&mut self, now: Instant, sender: NodeId, bytes: &[u8]) {
        let is_running = matches!(self.standing, Standing::Primary | Standing::Replica);
        let Some(cluster) = self.cluster.as_deref_mut().filter(|_| is_running) else {
            return;
        };
        let Ok(message) = Message::decode(bytes, now) else {
            return;
        };
        // A node answers once. While it has a remnant and no shard of its own, that speaks for it.
        match &mut cluster.remnant {
            Some(remnant) if self.standing == Standing::Replica => {
                if let Message::Announce { .. } = message {
                    cluster.authority.receive(now, sender, message.clone());
                }
                remnant.authority.receive(now, sender, message);
            }
            _ => cluster.authority.receive(now, sender, message),
        }
    }

    /// Housekeeping, for a few times a second. Dropping the result may free many locks.
    pub fn tick(&mut self, clocks: Clocks) -> Option<impl Send + use<P, R>> {
        self.engine.tick(clocks);
        let (cluster, is_replica) = (self.cluster.as_mut()?, self.standing == Standing::Replica);
        let remnant = (cluster.remnant).take_if(|it| it.ends <= clocks.now || !is_replica)?;
        Some(remnant.engine)
    }

    #[inline]
    pub(super) fn awaits_titles(&self) -> bool {
        self.standing == Standing::Primary
            && (self.cluster.as_ref()).is_some_and(|it| it.authority.awaits_storage())
    }

    /// How many slots it holds, and how many it refuses although their commands come here.
    pub fn slot_counts(&self) -> (usize, usize) {
        self.cluster.as_deref().map_or(
            (0, 0),
            |Cluster {
                 authority, remnant, ..
             }| {
                let in_remnant = remnant
                    .as_ref()
                    .map_or(0, |it| it.authority.answers_for().len());
                (
                    authority.answers_for().len() + in_remnant,
                    authority.awaited().len(),
                )
            },
        )
    }

    /// Nodes that have not answered the question who holds the awaited slots.
    pub fn silent_nodes(&self) -> Vec<NodeId> {
        let authority = self.cluster.iter().map(|it| &it.authority);
        authority
            .flat_map(Authority::silent_nodes)
            .copied()
            .collect()
    }

    /// The operator's word that no holder of any name that waits here is left. It takes the awaited
    /// slots at once, and the revocation then ends recovery.
    pub fn end_recovery(&mut self, clocks: Clocks) -> Revocation {
        let mut vouched_for = Slots::all();
        if let Some(cluster) = &mut self.cluster {
            cluster.authority.seize(&mut self.engine, clocks);
            vouched_for -= &cluster.authority.on_their_way();
        }
        Revocation::end_recovery(vouched_for)
    }
}
