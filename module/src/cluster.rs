//! What a cluster's primaries tell the other nodes, so that a slot can move at any moment.
//!
//! | Gossip              | Because                              | Whoever hears it                 |
//! |---------------------|--------------------------------------|----------------------------------|
//! | Its token clock     | A free name carries no token with it | Keeps pace                       |
//! | Its holdbacks       | A name under recovery has no key     | Honours it for slots it takes    |
//! | Its unsettled slots | A replica may not know of a move     | Holds them back if it's promoted |

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use fencepost_core::recovery::gossip::{IMPORTING, Unsettled, decode, encode};
use fencepost_core::recovery::{Cause, Holdback, Slots};
use fencepost_core::{Instant, Key, Millis, WaiterId};

use crate::ffi::Ctx;
use crate::node::Node;
use crate::settings;
use crate::slots::{Shard, slot_of};

/// The pause between messages for each node of the cluster, so that none hears over 100 a second.
const GOSSIP_PAUSE_MS: u32 = 10;

/// Lets one message cover a run of arrivals.
const ARRIVAL_PAUSE: Millis = Millis(2);

#[derive(Default)]
pub struct Cluster {
    /// The last waiter whose slot was found to be still here.
    pub last_checked: Option<WaiterId>,
    /// Set once the server is known to be a primary in a cluster.
    is_primary: bool,
    next_gossip: Instant,
    /// The id of the primary that this node last followed.
    followed: Vec<u8>,
    /// Slots into which locks have arrived that a replica may lack.
    arrivals: BTreeMap<u16, Arrival>,
    /// Each other primary's last word on its unsettled slots.
    unsettled: BTreeMap<Vec<u8>, Vec<Unsettled>>,
}

struct Arrival {
    leases_end: Instant,
    /// The replication offset that covers it, once known.
    offset: Option<u64>,
}

pub fn unique_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

impl Node {
    /// A lock has come from another node, by a command whose reply waited for no replica.
    pub fn note_arrival(&mut self, key: Key<'_>) {
        let is_at_risk = self.cluster.is_primary && self.outputs.callers.confirmations.are_needed();
        let Some((_, leases_end)) = self.engine.deadlines(key).filter(|_| is_at_risk) else {
            return;
        };
        // Its replicas must hear of the new offset at once.
        self.cluster.next_gossip = Instant(0);
        self.background.do_by(self.clock.now() + ARRIVAL_PAUSE);
        let arrival = self
            .cluster
            .arrivals
            .entry(slot_of(key.name))
            .or_insert(Arrival {
                leases_end,
                offset: None,
            });
        *arrival = Arrival {
            leases_end: leases_end.max(arrival.leases_end),
            offset: None,
        };
    }

    pub fn tend_cluster(&mut self, ctx: Ctx<'_>) {
        let clocks = self.clock.both();
        let Some(shard) = (self.cluster.next_gossip <= clocks.now)
            .then(|| Shard::read(ctx))
            .flatten()
        else {
            return;
        };
        self.cluster.next_gossip = clocks.now + Millis(GOSSIP_PAUSE_MS * ctx.cluster_size() as u32);
        self.cluster.is_primary = shard.primary.is_none();
        self.engine.serve_slots(Some(shard.served()));
        if let Some(primary) = shard.primary {
            self.cluster.followed = primary.into();
            return self.cluster.arrivals.clear();
        }
        let reading = self.engine.token_reading(clocks.now);
        // A raised floor must run on here as it will on the others.
        self.engine.keep_pace(clocks.now, reading);
        let holdbacks = self.engine.recovery().to_pass_on();
        let node_record = Holdback::encode(clocks, reading, holdbacks);
        ctx.gossip(&encode(
            &self.unsettled_slots(ctx, clocks.now, &shard),
            &node_record,
        ));
    }

    /// Slots being imported, of which Redis does not tell the source's replicas, and slots whose
    /// imported locks this node's own replicas have not confirmed.
    fn unsettled_slots(&mut self, ctx: Ctx<'_>, now: Instant, shard: &Shard) -> Vec<Unsettled> {
        let (arrivals, replicas) = (
            &mut self.cluster.arrivals,
            &mut self.outputs.callers.confirmations.replicas,
        );
        if !arrivals.is_empty() {
            let head = replicas.poll(ctx, now);
            let confirmed = replicas.confirmed_offset(settings::sync_replicas());
            arrivals.retain(|_, arrival| {
                now < arrival.leases_end && confirmed < *arrival.offset.get_or_insert(head)
            });
            replicas.wants_offsets = !arrivals.is_empty();
        }
        let importing = shard.importing.iter().map(|&slot| Unsettled {
            slot: slot.into(),
            left_ms: self.engine.settings.max_ttl.0,
            offset: IMPORTING,
        });
        let arrived = arrivals.iter().map(|(&slot, arrival)| Unsettled {
            slot: slot.into(),
            left_ms: (arrival.leases_end - now).0.saturating_add(1),
            offset: arrival.offset.unwrap_or_default(),
        });
        importing.chain(arrived).collect()
    }

    pub fn hear_gossip(&mut self, ctx: Ctx<'_>, sender: &[u8], message: &[u8]) {
        let clocks = self.clock.both();
        let Some((unsettled, Ok((reading, holdbacks)))) =
            decode(message).map(|(slots, node)| (slots, Holdback::decode(node, clocks)))
        else {
            return;
        };
        self.engine.keep_pace(clocks.now, reading);
        match unsettled.is_empty() {
            true => self.cluster.unsettled.remove(sender),
            false => self.cluster.unsettled.insert(sender.into(), unsettled),
        };
        if !self.cluster.is_primary {
            // A replica learns of holdbacks from its primary.
            return;
        }
        for mut holdback in holdbacks {
            if !self.engine.recovery().knows(&holdback)
                && let Some(shard) = Shard::read(ctx)
            {
                holdback.spare(&shard.owned);
            }
            if self.engine.learn_holdback(clocks.now, holdback) {
                self.announce_soon();
            }
        }
    }

    /// On promotion, holds back this shard's unsettled slots, and speaks at once.
    pub fn take_over_slots(&mut self, ctx: Ctx<'_>) {
        let Some(shard) = Shard::read(ctx) else {
            return;
        };
        let reached = ctx
            .info(c"replication")
            .number("master_repl_offset")
            .unwrap_or(0);
        let (mut half_moved, mut lost) = (Vec::new(), Vec::new());
        for (sender, unsettled) in std::mem::take(&mut self.cluster.unsettled) {
            for each in unsettled {
                let (slot, is_own_shard) = (each.slot as u16, sender == self.cluster.followed);
                match (each.offset, is_own_shard) {
                    // Redis gives a promoted node its slots only later, so ask what it last served.
                    (IMPORTING, false)
                        if !shard.migrating.contains(&slot)
                            && self.engine.recovery().serves(slot) =>
                    {
                        half_moved.push(each);
                    }
                    (offset @ ..IMPORTING, true) if reached < offset => lost.push(each),
                    _ => {}
                }
            }
        }
        self.hold_back(Cause::HalfMove, &half_moved);
        self.hold_back(Cause::LostImport, &lost);
        self.cluster.next_gossip = Instant(0);
    }

    fn hold_back(&mut self, cause: Cause, slots: &[Unsettled]) {
        let longest_ms = slots.iter().map(|each| each.left_ms).max();
        if let Some(longest_ms) = longest_ms.filter(|_| settings::recovery()) {
            let scope: Slots = slots.iter().map(|each| each.slot as u16).collect();
            let now = self.now();
            let holdback =
                Holdback::after_slot_move(unique_id(), cause, scope, now + Millis(longest_ms));
            self.engine.learn_holdback(now, holdback);
            self.log_recovery();
        }
    }
}
