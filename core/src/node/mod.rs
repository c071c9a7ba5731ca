//! One server's life: whether it may grant, and what it does at a start, a sync and a change of role.
//!
//! A server reports what has happened to it, and carries out each [`Output`]. The simulator does the
//! same, so no decision is out of its reach.

mod cluster;
mod confirmations;
mod record;
mod replicas;

use std::collections::VecDeque;

use self::cluster::Cluster;
pub use self::confirmations::{Confirmations, Telling, Unconfirmed, Untold};
pub use self::record::NodeRecord;
pub use self::replicas::{Replicas, SyncReplicas};
use crate::bounds::CLOCK_SKEW;
use crate::policy::Policy;
use crate::recovery::{Evidence, Ledger};
use crate::slots::{Output, Slots, Title, View};
use crate::{Clocks, Engine, Instant, KeyBuf, Millis, Refusal, Role, Settings, Token};

/// Whether this node may grant. In a cluster it must also hold the name's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The data has yet to be loaded, and compared with the recovery file.
    Starting,
    Primary,
    Replica,
    /// A panic may have left the engine half changed. Until it restarts, the node only follows its
    /// primary and saves what it has.
    Stopped,
    /// Loaded only to remove every trace of the module from the data.
    Uninstalling,
}

/// What a replica that has restarted needs to see before it believes that it has caught up.
#[derive(Clone, Copy)]
struct Restart {
    last_token: Token,
    stamp: u64,
}

/// `R` is a reply that waits for its confirmation.
pub struct Node<P, R> {
    pub engine: Engine<P>,
    pub confirmations: Confirmations<R>,
    standing: Standing,
    restart: Option<Restart>,
    /// The data that it started from was saved after a panic. No partial resync mends that.
    has_damaged_data: bool,
    cluster: Option<Box<Cluster>>,
    /// When replicas are due a node record, and when another.
    records_due: [Instant; 2],
    /// Locks whose leases it has come to doubt, which replicas are due.
    doubted: Vec<KeyBuf>,
    outputs: VecDeque<Output>,
}

impl<P: Policy, R> Node<P, R> {
    pub fn new(policy: P, ledger: Ledger) -> Self {
        Self {
            engine: Engine::new(policy, ledger),
            confirmations: Confirmations::new(),
            standing: Standing::Starting,
            restart: None,
            has_damaged_data: false,
            cluster: None,
            records_due: [Instant::NEVER; 2],
            doubted: Vec::new(),
            outputs: VecDeque::new(),
        }
    }

    pub fn configure(&mut self, settings: Settings) {
        self.engine.settings = settings;
        self.confirmations.configure(settings);
    }

    #[inline]
    pub fn standing(&self) -> Standing {
        self.standing
    }

    #[inline]
    pub fn require_primary(&self) -> Result<(), Refusal> {
        match self.standing {
            Standing::Primary => Ok(()),
            Standing::Starting | Standing::Replica => Err(Refusal::NotPrimary),
            Standing::Stopped => Err(Refusal::Stopped),
            Standing::Uninstalling => Err(Refusal::Uninstalling),
        }
    }

    /// Runs once, after loading. `evidence` is from the last run's file, and `view` is a cluster's.
    pub fn start(
        &mut self,
        clocks: Clocks,
        evidence: Option<&Evidence>,
        role: Role,
        view: Option<View>,
    ) {
        if let Some(evidence) = evidence {
            self.restart = Some(Restart {
                last_token: evidence.token_floor,
                stamp: clocks.stamp(),
            });
            self.doubted = self.engine.resume(clocks.now, evidence, role);
        }
        self.engine.tick(clocks);
        self.has_damaged_data = self.engine.waits_out_panic(clocks.now);
        self.cluster = view.map(|view| Cluster::new(&mut self.engine, clocks.now, view).into());
        if self.standing == Standing::Starting {
            self.assume(clocks.now, role);
        }
    }

    /// It may be called with the role that the node has already.
    pub fn set_role(&mut self, now: Instant, role: Role) {
        match (self.standing, role) {
            (Standing::Replica, Role::Primary) => {
                self.engine.take_over(now);
                self.doubted = self.engine.keep_doubts();
            }
            (Standing::Primary, Role::Replica) => self.stop_granting(),
            _ => return,
        }
        self.assume(now, role);
    }

    fn assume(&mut self, now: Instant, role: Role) {
        self.confirmations.replicas = Replicas::default();
        self.standing = match role {
            Role::Primary => Standing::Primary,
            Role::Replica => Standing::Replica,
        };
        if role == Role::Primary {
            // Its loss is now the shard's, and its holdback travels with every node record.
            self.restart = None;
            self.send_record_soon();
        }
        if let Some(cluster) = &mut self.cluster {
            cluster.assume(&mut self.engine, now, role);
        }
    }

    /// The server then turns away each waiter that is woken.
    fn stop_granting(&mut self) {
        self.confirmations.abandon();
        self.outputs.clear();
        self.engine.wake_all();
    }

    /// After each panic. Whoever starts from what this node saves waits out any lease that it lost.
    pub fn stop(&mut self, now: Instant) {
        self.standing = Standing::Stopped;
        self.confirmations.abandon();
        self.outputs.clear();
        self.engine.distrust_table(now);
    }

    pub fn uninstall(&mut self) {
        self.standing = Standing::Uninstalling;
    }

    /// A load is about to replace the data. Dropping the result frees the old locks.
    pub fn begin_load(&mut self, is_from_primary: bool) -> impl Send + use<P, R> {
        if is_from_primary {
            // It answers for its primary's past from now on. If the load fails, it holds no slot.
            (self.restart, self.has_damaged_data) = (None, false);
            self.engine.forget_past();
        }
        self.engine.clear()
    }

    /// Takes in a node record from a primary, or from the data that is being loaded.
    pub fn follow(&mut self, now: Instant, record: NodeRecord, is_from_primary: bool) {
        // A partial resync first replays records that the last run had seen, and what the restart
        // lost comes after them.
        let is_news = |restart: &mut Restart| {
            restart.last_token < record.reading
                || restart.stamp + CLOCK_SKEW.micros() < record.stamp
        };
        if is_from_primary && self.restart.take_if(is_news).is_some() {
            self.engine.trust_loaded_leases();
        }
        match self.restart {
            // Stored titles may be stale. At a start, only the recovery file's count.
            _ if !is_from_primary => {}
            Some(_) => self.engine.take_titles(&record.titles, Title::max),
            None => self.engine.take_titles(&record.titles, |_, new| new),
        }
        self.has_damaged_data &= self.engine.waits_out_panic(now);
        let keeps_own =
            self.restart.is_some() || self.has_damaged_data || self.standing == Standing::Stopped;
        let lifted = if keeps_own {
            Slots::default()
        } else {
            Slots::all()
        };
        self.engine.take_handover(now, &lifted, record);
    }

    /// A replica has connected or gone.
    pub fn replicas_changed(&mut self, now: Instant) {
        self.confirmations.replicas.changed();
        if self.standing == Standing::Primary {
            // One that has restarted tells that it has caught up by a reading above its file's, which
            // is rounded up. If that is far ahead, as after a reboot, it goes by the second one's stamp.
            let reading = self.engine.token_reading(now);
            self.engine
                .observe_token(now, Token(reading.0 + Millis(2).micros()));
        }
        self.records_due = [now, now + Millis(2 * CLOCK_SKEW.0 + 1)];
    }

    pub fn send_record_soon(&mut self) {
        self.records_due[0] = Instant(0);
    }

    /// All that a snapshot needs, but for the locks and the policies.
    pub fn record(&self, clocks: Clocks) -> Vec<u8> {
        let slots = self
            .cluster
            .as_ref()
            .map_or_else(Slots::default, |_| Slots::all());
        let reading = match self.standing {
            // Its own clock would pass for its primary's when it next looks whether it has caught up.
            Standing::Replica => self.engine.last_token().max(Token(1)),
            _ => self.engine.token_reading(clocks.now),
        };
        self.engine.node_record(clocks, reading, &slots)
    }

    /// Whether the server must [report](Self::observe_replicas) offsets at each turn.
    #[inline]
    pub fn awaits_replicas(&self) -> bool {
        self.confirmations.awaits_replicas() || self.awaits_titles()
    }

    /// Takes in the primary's offset, and each online replica's address and offset.
    pub fn observe_replicas<'a>(
        &mut self,
        now: Instant,
        head: u64,
        online: impl Iterator<Item = (&'a str, u64)>,
    ) {
        let settings = self.engine.settings;
        (self.confirmations.replicas).observe(now, head, online, settings.sync_timeout);
        self.confirmations.note_head(head);
        if let Some(cluster) = &mut self.cluster {
            let (disk, replicas) = (&self.engine.ledger().disk, &self.confirmations.replicas);
            cluster.note_storage(head, |sync, offset| {
                (disk.has_ended(sync) || !settings.recovery)
                    && replicas.confirm(offset, settings.sync_replicas)
            });
        }
    }

    /// A held reply that need wait no longer, and why it must be an error if so.
    #[inline]
    pub fn pop_reply(&mut self, now: Instant) -> Option<(R, Option<Unconfirmed>)> {
        self.confirmations.pop(now, &self.engine.ledger().disk)
    }

    /// When [`pop_reply`](Self::pop_reply) next has one, if nothing is confirmed sooner.
    #[inline]
    pub fn next_reply_due(&self) -> Instant {
        self.confirmations.next_due()
    }

    /// When [`step`](Self::step) or [`see`](Self::see) is next needed.
    #[inline]
    pub fn next_due(&self) -> Instant {
        let cluster = (self.cluster.as_ref()).map_or(Instant::NEVER, |it| it.next_due());
        match self.standing {
            Standing::Primary if !self.doubted.is_empty() => Instant(0),
            Standing::Primary => cluster.min(self.records_due[0]).min(self.records_due[1]),
            Standing::Replica => cluster,
            _ => Instant::NEVER,
        }
    }

    /// Does one short piece of work, and says whether there may be more. On a primary the server must
    /// be able to replicate, and must take every [output](Self::pop_output) before it writes again.
    pub fn step(&mut self, clocks: Clocks) -> bool {
        // All at once and first, so that no replica is in sync with only some.
        if self.standing == Standing::Primary && !self.doubted.is_empty() {
            for key in std::mem::take(&mut self.doubted) {
                let record = self.engine.lock_record(clocks, key.as_key());
                self.outputs.push_back(Output::Lock(key, record));
            }
            return true;
        }
        let due = self.records_due.iter_mut().find(|due| **due <= clocks.now);
        if let Some(due) = due.filter(|_| self.standing == Standing::Primary) {
            *due = Instant::NEVER;
            self.outputs.push_back(Output::Node(self.record(clocks)));
            return true;
        }
        let is_running = matches!(self.standing, Standing::Primary | Standing::Replica);
        is_running && (self.cluster.as_mut()).is_some_and(|it| it.step(&mut self.engine, clocks))
    }

    pub fn pop_output(&mut self) -> Option<Output> {
        (self.outputs.pop_front()).or_else(|| self.cluster.as_mut()?.pop_output())
    }
}
