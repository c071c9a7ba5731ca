//! Taking slots that no shard holds: in a new cluster, or when their holder is gone for good.
//!
//! Every node must say twice that it neither holds nor wants them. Once is not enough: C says no,
//! then takes the slot from D, and then D says no. Each hand-over raises the title's number, so two
//! polls that find the same highest number have missed none.

use std::collections::BTreeMap;

use super::message::Report;
use super::{Authority, Local, NodeId, Slots, Stage, Title, View};
use crate::bounds::FIRST_POLL_PATIENCE;
use crate::policy::Policy;
use crate::{Clocks, Engine, Instant, Token};

#[derive(Default)]
pub(super) struct Poll {
    /// Sought without a break since it began. Empty if none is under way.
    slots: Slots,
    /// Reports of earlier rounds do not count.
    first_round: u64,
    began: Instant,
    reports: BTreeMap<NodeId, Report>,
    /// The slots that the last poll found vacant, each with its highest number.
    found_vacant: BTreeMap<u16, u64>,
    /// What this primary owned when it first saw its cluster up. Any other slot may have come from one.
    first_owned: Option<Slots>,
}

impl Poll {
    pub fn see(&mut self, view: &View) {
        if view.is_up && !view.peers.is_empty() {
            self.first_owned.get_or_insert_with(|| view.owned.clone());
        }
    }

    pub fn keep_only(&mut self, sought: &Slots) {
        self.slots = &self.slots & sought;
        self.found_vacant.retain(|&slot, _| sought.contains(slot));
    }

    pub fn begin_if_idle(&mut self, now: Instant, round: u64, sought: &Slots) {
        if self.slots.is_empty() {
            (self.slots, self.first_round) = (sought.clone(), round);
            self.reports.clear();
            if self.found_vacant.is_empty() {
                self.began = now;
            }
        }
    }

    pub fn take_report(&mut self, sender: NodeId, report: Report) {
        if self.first_round <= report.round && !self.slots.is_empty() {
            self.reports.insert(sender, report);
        }
    }
}

/// What a node that takes slots must stay clear of.
struct Past {
    leases_end: Instant,
    reading: Token,
}

impl Authority {
    /// The nodes whose word a poll still needs.
    pub(crate) fn silent_nodes(&self) -> impl Iterator<Item = &NodeId> {
        let needed = (self.view.peers.iter()).filter(|(_, peer)| !peer.is_gone());
        (needed.map(|(node, _)| node)).filter(|node| !self.poll.reports.contains_key(*node))
    }

    pub(super) fn conclude_poll<P: Policy>(&mut self, local: &mut Local<'_, P>) {
        let now = local.clocks.now;
        if self.poll.slots.is_empty() || !self.view.is_up {
            return;
        }
        // A node without this release of the module never answers, and has never had a title.
        let has_all = self.silent_nodes().next().is_none();
        let has_waited = self.poll.began + FIRST_POLL_PATIENCE <= now
            && !self.silent_nodes().any(|node| self.peers.knows(node));
        if !has_all && !has_waited {
            return;
        }
        // But a silent primary may be paused, and still have the locks of a slot that has moved here.
        let is_primary_silent = self
            .silent_nodes()
            .any(|node| self.view.peers[node].is_primary);
        let mut polled = std::mem::take(&mut self.poll.slots);
        if let Some(first_owned) = self.poll.first_owned.as_ref().filter(|_| is_primary_silent) {
            polled = &polled & first_owned;
        }
        let candidates = self.tidy_among(&(&polled - &self.arriving()));
        let vacant: BTreeMap<_, _> = (candidates.iter())
            .filter_map(|slot| {
                Some((
                    slot,
                    self.highest_if_vacant(slot, local.engine.ledger().title(slot))?,
                ))
            })
            .filter(|(_, highest)| has_all || *highest == Title::UNSEEN.number)
            .collect();
        let [mut first_use, mut abandoned, mut suspected]: [Slots; 3] = Default::default();
        for (&slot, &highest) in &vacant {
            match self.poll.found_vacant.get(&slot) {
                Some(0) if highest == 0 => first_use.insert(slot),
                Some(&before) if before == highest => abandoned.insert(slot),
                _ if highest == 0 => self.asking.hurry(now),
                _ => suspected.insert(slot),
            }
        }
        let highest = vacant.values().copied().max().unwrap_or(0);
        self.poll.found_vacant = vacant;
        self.mint(local, &first_use, None);
        if !suspected.is_empty() {
            // The second poll waits until this is stored. A power loss could otherwise keep the new
            // title and lose its holdback.
            let past = self.past_of(local, &suspected, highest);
            (local.engine).succeed(now, &suspected, past.reading, past.leases_end);
            self.outbox
                .await_storage(local.engine.ledger().disk.request());
            self.asking.hurry(now);
        }
        if !abandoned.is_empty() {
            let past = self.past_of(local, &abandoned, highest);
            self.mint(local, &abandoned, Some(past));
        }
    }

    fn highest_if_vacant(&self, slot: u16, mine: Title) -> Option<u64> {
        let mut highest = mine.number;
        for (node, report) in &self.poll.reports {
            let theirs = report.titles.get(slot)?;
            highest = highest.max(theirs.number);
            // Its own replicas only know what this node has since lost or outdated.
            if report.is_replica && self.view.peers.get(node).is_some_and(|it| it.follows_me) {
                continue;
            }
            // A shard that has a copy of the locks goes first, or each would wait for the other.
            let is_rival = match (mine.stage, theirs.stage) {
                (_, Stage::Held) => true,
                (Stage::Prepared, Stage::Prepared | Stage::Given) => mine.number <= theirs.number,
                (Stage::Prepared, _) => false,
                (_, stage) => stage == Stage::Prepared || report.seeks.contains(slot),
            };
            if is_rival {
                return None;
            }
        }
        Some(highest)
    }

    fn past_of<P: Policy>(&self, local: &mut Local<'_, P>, slots: &Slots, highest: u64) -> Past {
        let now = local.clocks.now;
        let mut past = Past {
            leases_end: local.engine.ledger().orphans_end(),
            reading: self.peers.highest_reading().max(Token(highest * 1000)),
        };
        // The giver may have gone on granting, so no lease of the copy may ever be trusted.
        if self.prepared.overlaps(slots) {
            past.leases_end = past
                .leases_end
                .max(now + local.engine.time_to_last_end(now));
        }
        for report in self.poll.reports.values() {
            past.reading = past.reading.max(report.reading);
            past.leases_end = past.leases_end.max(now + report.orphans_left);
            // It may have held them, and lost its titles to a damaged file.
            let has_forgotten = |slot| report.titles.get(slot) == Some(Title::UNSEEN);
            if !report.is_replica && slots.iter().any(has_forgotten) {
                past.leases_end = past.leases_end.max(now + report.own_left);
            }
        }
        past
    }

    /// Renews the titles to slots in which another shard has granted too.
    pub(super) fn outrank<P: Policy>(
        &mut self,
        local: &mut Local<'_, P>,
        slots: &Slots,
        other: &Report,
    ) {
        if slots.is_empty() {
            return;
        }
        let now = local.clocks.now;
        let left = (local.engine.time_to_last_end(now)).max(other.own_left.max(other.orphans_left));
        let past = Past {
            leases_end: now + left,
            reading: other.reading,
        };
        self.withdraw_offers(slots);
        self.mint(local, slots, Some(past));
    }

    /// On the operator's word that no holder of the sought slots is left.
    pub(crate) fn seize<P: Policy>(&mut self, engine: &mut Engine<P>, clocks: Clocks) {
        let local = &mut Local { engine, clocks };
        let slots = self.tidy_among(&(&self.asking.sought - &self.arriving()));
        let past = self.past_of(local, &slots, 0);
        self.mint(local, &slots, Some(past));
    }

    fn mint<P: Policy>(&mut self, local: &mut Local<'_, P>, slots: &Slots, past: Option<Past>) {
        if slots.is_empty() {
            return;
        }
        let now = local.clocks.now;
        if let Some(past) = past {
            local
                .engine
                .succeed(now, slots, past.reading, past.leases_end);
        }
        let title = Title::new(Stage::Held, local.engine.next_title_number(now, slots));
        self.retitle(local, slots, |_| title);
        // After a power loss, a title that was not stored would be minted again, and its locks dropped.
        self.outbox.keep_closed(slots);
        self.reopen();
        self.announce_due = now;
    }
}
