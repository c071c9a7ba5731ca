//! One machine: `core`'s node, and all that the module and Redis would do around it.

use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fencepost_core::node::{Confirmations, Node, NodeRecord, Standing, Telling, Untold};
use fencepost_core::policy::{Ending, NoPolicy};
use fencepost_core::record::{self, Writer};
use fencepost_core::recovery::{Evidence, Ledger};
use fencepost_core::slots::{NodeId, Output};
use fencepost_core::*;
use rand::prelude::*;

use crate::redis::{Config, NODES, Topology};
use crate::{Flaw, Random};

/// Redis reports the cluster as down for this long after a start.
const STARTING_US: u64 = 2_000_000;
/// The parts of the recovery file that reach the disk one by one.
const PAGE_WORDS: usize = 8;

thread_local! {
    static FILES: [&'static [AtomicU64]; NODES] =
        std::array::from_fn(|_| &*Vec::from_iter((0..Ledger::WORDS).map(|_| AtomicU64::new(0))).leak());
}

/// A grant or a renewal, with the number of the request that it answers.
pub type Reply = (usize, Grant);

#[derive(Debug)]
pub enum Record {
    Lock(KeyBuf, Vec<u8>),
    Node(Vec<u8>),
}

/// Every record since the cluster began. Its length is the replication offset.
pub type Log = Vec<Rc<Record>>;

#[derive(Clone, Default)]
pub struct Snapshot {
    log: Log,
    records: Vec<Rc<Record>>,
}

/// A replica's connection to its primary.
#[derive(Clone, Copy)]
pub struct Link {
    pub primary: usize,
    pub acknowledged: usize,
}

pub struct Server {
    pub me: usize,
    pub node: Option<Node<NoPolicy, Reply>>,
    pub config: Config,
    pub log: Log,
    pub link: Option<Link>,
    /// For clients, and for the cluster bus.
    pub replies: Vec<Reply>,
    pub messages: Vec<(Option<NodeId>, Vec<u8>)>,
    pub frozen_until: u64,
    /// Off the cluster bus.
    pub cut_until: u64,
    pub link_cut_until: u64,
    pub link_stalled_until: u64,
    pub disk_stalled_until: u64,
    up_at: u64,
    skew_us: i64,
    settings: Settings,
    flaw: Option<Flaw>,
    snapshot: Snapshot,
    boot: u8,
    has_file: bool,
    on_disk: Vec<u64>,
    being_synced: Option<Vec<u64>>,
    tick_due: u64,
}

impl Server {
    pub fn new(me: usize, rng: &mut Random, settings: Settings, flaw: Option<Flaw>) -> Self {
        let most_skew_us = if flaw == Some(Flaw::ClocksFarApart) {
            30_000_000
        } else {
            2_400_000
        };
        Self {
            me,
            node: None,
            config: Config::FIRST,
            log: Log::new(),
            link: None,
            replies: Vec::new(),
            messages: Vec::new(),
            frozen_until: 0,
            cut_until: 0,
            link_cut_until: 0,
            link_stalled_until: 0,
            disk_stalled_until: 0,
            up_at: 0,
            skew_us: rng.random_range(-most_skew_us..=most_skew_us),
            settings,
            flaw,
            snapshot: Snapshot::default(),
            boot: 0,
            has_file: false,
            on_disk: Vec::new(),
            being_synced: None,
            tick_due: 0,
        }
    }

    pub fn clocks(&self, time: u64) -> Clocks {
        let wall_us = time.strict_add_signed(self.skew_us);
        let now = Instant(wall_us);
        Clocks { now, wall_us }
    }

    pub fn is_running(&self, time: u64) -> bool {
        self.node.is_some() && self.frozen_until <= time
    }

    pub fn is_up(&self, time: u64) -> bool {
        self.is_running(time) && self.up_at <= time
    }

    pub fn has_synced(&mut self) -> bool {
        let wants_sync = |node: &mut Node<_, _>| node.engine.ledger().disk.wants_sync();
        self.being_synced.is_none() && !self.node.as_mut().is_some_and(wants_sync)
    }

    pub fn is_primary(&self) -> bool {
        (self.node.as_ref()).is_some_and(|node| node.standing() == Standing::Primary)
    }

    /// Its standing, its titles and why it holds names back.
    pub fn describe(&mut self, time: u64) -> String {
        let now = self.clocks(time).now;
        let node = self.node.as_mut().expect("it runs");
        let titles = (0..bounds::SLOTS as u16).map(|slot| node.engine.ledger().title(slot));
        let titles =
            Vec::from_iter(titles.map(|it| format!("{:?} {}", it.stage, it.number % 1_000_000)));
        let cause = node.engine.recovery_status(now).map(|status| status.cause);
        format!("{:?}: {}; {cause:?}", node.standing(), titles.join(", "))
    }

    fn role(&self) -> Role {
        self.config.known.follows[self.me].map_or(Role::Primary, |_| Role::Replica)
    }

    fn file(&self) -> &'static [AtomicU64] {
        FILES.with(|files| files[self.me])
    }

    fn words(&self) -> Vec<u64> {
        self.file().iter().map(|word| word.load(Relaxed)).collect()
    }

    pub fn start(&mut self, time: u64) {
        let clocks = self.clocks(time);
        let bytes = Vec::from_iter(self.words().iter().flat_map(|word| word.to_ne_bytes()));
        let evidence = (self.has_file)
            .then(|| Evidence::read(&bytes, &[self.boot], clocks, self.settings.max_ttl));
        self.up_at = time + if self.has_file { STARTING_US } else { 0 };
        let mut node = Node::new(NoPolicy, Ledger::new(&[self.boot]));
        node.configure(self.settings);
        self.node = Some(node);
        self.load(time, &self.snapshot.clone(), false);

        let (role, view, file) = (
            self.role(),
            self.config.view(self.me, self.is_up(time)),
            self.file(),
        );
        let node = self.node.as_mut().expect("it was just made");
        node.start(clocks, evidence.as_ref(), role, Some(view));
        node.engine.ledger().keep_in(file);
        node.engine.ledger().begin_sync();
        node.engine.ledger().disk.synced();
        (self.has_file, self.on_disk, self.being_synced) = (true, self.words(), None);
        self.carry_out();
    }

    pub fn kill(&mut self) {
        (self.node, self.link, self.frozen_until) = (None, None, 0);
    }

    pub fn shut_down(&mut self, time: u64) {
        self.save(time);
        self.node.as_mut().expect("it runs").engine.ledger().close();
        self.on_disk = self.words();
        self.kill();
    }

    /// Any page that was written since the last sync may be lost.
    pub fn lose_power(&mut self, rng: &mut Random) {
        self.kill();
        self.boot += 1;
        for (page, stored) in (self.file().chunks(PAGE_WORDS)).zip(self.on_disk.chunks(PAGE_WORDS))
        {
            if rng.random() {
                (page.iter().zip(stored)).for_each(|(word, stored)| word.store(*stored, Relaxed));
            }
        }
        self.on_disk = self.words();
    }

    pub fn save(&mut self, time: u64) {
        self.snapshot = self.take_snapshot(time);
    }

    pub fn take_snapshot(&self, time: u64) -> Snapshot {
        let (node, clocks) = (self.node.as_ref().expect("it runs"), self.clocks(time));
        let lock = |key: Key<'_>| Record::Lock(key.into(), node.engine.lock_record(clocks, key));
        let records = [Record::Node(node.record(clocks))]
            .into_iter()
            .chain(node.engine.keys().map(lock));
        Snapshot {
            log: self.log.clone(),
            records: records.map(Rc::new).collect(),
        }
    }

    /// A full sync also replaces the snapshot on disk.
    pub fn load(&mut self, time: u64, snapshot: &Snapshot, is_from_primary: bool) {
        self.refresh_view(time);
        drop(
            self.node
                .as_mut()
                .expect("it runs")
                .begin_load(is_from_primary),
        );
        (snapshot.records.iter()).for_each(|record| self.apply(time, record, is_from_primary));
        (self.log, self.snapshot) = (snapshot.log.clone(), snapshot.clone());
    }

    pub fn apply(&mut self, time: u64, record: &Record, is_from_primary: bool) {
        let clocks = self.clocks(time);
        let node = self.node.as_mut().expect("it runs");
        match record {
            Record::Lock(key, bytes) => {
                (node.engine).apply(
                    clocks.now,
                    key.as_key(),
                    &record::read(bytes, clocks).unwrap(),
                );
            }
            Record::Node(bytes) => {
                node.follow(
                    clocks.now,
                    NodeRecord::decode(bytes, clocks).unwrap(),
                    is_from_primary,
                );
            }
        }
    }

    pub fn learn(&mut self, time: u64, topology: Topology) {
        let (before, now) = (
            std::mem::replace(&mut self.config.known, topology),
            self.clocks(time).now,
        );
        if before.follows[self.me] != topology.follows[self.me] {
            // Redis 7.0 does not tell replicas of moves.
            self.config = Config {
                known: topology,
                ..Config::FIRST
            };
            self.link = None;
        }
        let role = self.role();
        self.node.as_mut().expect("it runs").set_role(now, role);
    }

    fn refresh_view(&mut self, time: u64) {
        let (clocks, is_up) = (self.clocks(time), self.is_up(time));
        if let Some(node) = self
            .node
            .as_mut()
            .filter(|node| node.wants_view(clocks.now))
        {
            node.see(clocks, self.config.view(self.me, is_up));
        }
    }

    /// One turn of the event loop. `replicas` has each one's address and offset.
    pub fn turn(&mut self, time: u64, rng: &mut Random, replicas: &[(&'static str, u64)]) {
        let clocks = self.clocks(time);
        let is_cron = self.tick_due <= time;
        if is_cron {
            self.tick_due = time + 100_000;
            self.node.as_mut().expect("it runs").tick(clocks);
            self.sweep(clocks);
        }
        for _ in 0..rng.random_range(1..20) {
            if clocks.now < self.node.as_ref().expect("it runs").next_due() {
                break;
            }
            self.refresh_view(time);
            let may_have_more = self.node.as_mut().expect("it runs").step(clocks);
            self.carry_out();
            if !may_have_more {
                break;
            }
        }
        self.sync(time);
        self.withdraw(clocks);
        let (node, head) = (self.node.as_mut().expect("it runs"), self.log.len() as u64);
        if node.awaits_replicas() || is_cron {
            node.observe_replicas(clocks.now, head, replicas.iter().copied());
        }
        while let Some((reply, failure)) = node.pop_reply(clocks.now) {
            self.replies.extend(failure.is_none().then_some(reply));
        }
        self.carry_out();
    }

    fn sync(&mut self, time: u64) {
        let is_due = self.being_synced.is_none()
            && self
                .node
                .as_mut()
                .expect("it runs")
                .engine
                .ledger()
                .disk
                .wants_sync();
        let words = is_due.then(|| self.words());
        let ledger = self.node.as_mut().expect("it runs").engine.ledger();
        if let Some(words) = self
            .being_synced
            .take_if(|_| self.disk_stalled_until <= time)
        {
            if self.flaw != Some(Flaw::DiskLies) {
                self.on_disk = words;
            }
            ledger.disk.synced();
        } else if is_due {
            ledger.begin_sync();
            self.being_synced = words;
        }
    }

    fn carry_out(&mut self) {
        while let Some(output) = self.node.as_mut().expect("it runs").pop_output() {
            match output {
                Output::Message(to, bytes) => self.messages.push((to, bytes)),
                Output::Lock(key, bytes) => self.log.push(Record::Lock(key, bytes).into()),
                Output::Node(bytes) => self.log.push(Record::Node(bytes).into()),
            }
        }
    }

    fn sweep(&mut self, clocks: Clocks) {
        let node = self.node.as_mut().expect("it runs");
        let out = &mut Effects(clocks, &mut self.log);
        while let Some(overdue) = node.engine.sweep(clocks.now) {
            for key in overdue {
                if node.serves(&key.name) {
                    node.engine.expire_and_serve(clocks.now, key.as_key(), out);
                }
            }
        }
    }

    fn withdraw(&mut self, clocks: Clocks) {
        let node = self.node.as_mut().expect("it runs");
        while let Some(Untold {
            token, db, names, ..
        }) = node.confirmations.pop_withdrawal()
        {
            if node.serves(&names[0]) {
                let (hashed_keys, out) = (
                    node.engine.hash_keys(db, &names),
                    &mut Effects(clocks, &mut self.log),
                );
                node.engine
                    .revoke(clocks.now, &hashed_keys, (token, Ending::Withdrawn), out);
            }
        }
    }

    /// Runs a command. If it gives a grant, that goes to `replies` once it may be told.
    pub fn command(
        &mut self,
        time: u64,
        (request, name): (usize, &[u8]),
        decide: impl FnOnce(
            &mut Engine<NoPolicy>,
            Instant,
            &[HashedKey<'_>],
            &mut Effects<'_>,
        ) -> Result<Option<Grant>, Refusal>,
    ) -> Result<(), Refusal> {
        let clocks = self.clocks(time);
        let node = self.node.as_mut().expect("it runs");
        let admitted = node.admit(clocks.now, name);
        if self.flaw != Some(Flaw::TrustsRedisWithSlots) {
            admitted?;
        }
        let hashed_keys = [node.engine.hash_key(Key { db: Db(0), name })];
        let out = &mut Effects(clocks, &mut self.log);
        if let Some(grant) = decide(&mut node.engine, clocks.now, &hashed_keys, out)? {
            self.replies
                .extend(tell(&mut node.confirmations, (request, grant), name));
        }
        Ok(())
    }
}

fn tell(confirmations: &mut Confirmations<Reply>, reply: Reply, name: &[u8]) -> Option<Reply> {
    let (_, grant) = reply;
    let untold = || Untold::new(grant.token, Db(0), vec![name.into()], Owner(b"any"));
    match confirmations.decide(&grant, || true, untold) {
        Telling::Now => return Some(reply),
        _ => confirmations.hold(reply, &grant),
    }
    None
}

/// No client of this simulation waits in a queue.
pub struct Effects<'a>(Clocks, &'a mut Log);

impl Outside for Effects<'_> {
    fn admit(&mut self, _: Db, _: &[Bytes], _: bool) -> Admission {
        Admission::Now
    }

    fn has_key(&mut self, _: Key<'_>) -> bool {
        false
    }

    fn changed(&mut self, key: Key<'_>, change: Change<'_>) {
        let mut writer = Writer::default();
        writer.change(self.0, change);
        self.1
            .push(Record::Lock(key.into(), writer.into_bytes()).into());
    }

    fn answer(&mut self, _: Caller, _: Answer<'_>) {}
}
