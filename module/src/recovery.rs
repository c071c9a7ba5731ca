//! The recovery file, and the first moment of a server's life.
//!
//! The ledger is a mapped file, so the kernel has every store at once and a killed process loses
//! nothing. Only a thread of its own waits for the disk.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};

use anyhow::{Context, Result};
use fencepost_core::recovery::{Evidence, Holdback, Ledger, Status, Storage};
use fencepost_core::{Clocks, Token};

use crate::ffi::{self, Ctx};
use crate::node::Node;
use crate::slots::Shard;
use crate::{cluster, settings};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub struct RecoveryFile {
    path: PathBuf,
    /// `None` if it could not be made and `recovery` is off.
    file: Option<File>,
    evidence: Option<Evidence>,
    /// The id of the holdback from this restart, and the last run's token ceiling.
    pub own_holdback: Option<(u64, Token)>,
    syncer: Option<SyncSender<()>>,
}

impl RecoveryFile {
    /// Reads the last run's file, and starts a draft beside it. The old one stays until the data has
    /// been compared with it, in case this run dies while loading.
    pub fn open(ctx: Ctx<'_>, clocks: Clocks) -> Result<(Self, Ledger)> {
        let port = ctx.info(c"server").number("tcp_port").unwrap_or(0);
        let path = std::path::absolute(format!("fencepost-{port}.recovery"))?;
        let boot = fs::read(BOOT_ID).unwrap_or_default();
        let evidence = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => Some(read.unwrap_or_default()),
        };
        let max_ttl = settings::for_engine().max_ttl;
        let evidence = evidence.map(|bytes| Evidence::read(&bytes, &boot, clocks, max_ttl));

        let mut this = Self {
            path,
            file: None,
            evidence,
            own_holdback: None,
            syncer: None,
        };
        let storage = match this.create_draft() {
            Err(_) if !settings::recovery() => Box::new(vec![0; Ledger::BYTES]),
            made => made.with_context(|| {
                format!(
                    "cannot create {:?}; make `dir` writable, or set fencepost.recovery no",
                    this.draft()
                )
            })?,
        };
        Ok((this, Ledger::new(storage, &boot)))
    }

    fn draft(&self) -> PathBuf {
        self.path.with_extension("recovery.new")
    }

    fn create_draft(&mut self) -> Result<Storage> {
        let mut file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .open(self.draft())?;
        // Real blocks, since a store into a hole on a full disk would kill the server.
        file.write_all(&vec![0; Ledger::BYTES])?;
        let map = ffi::map_file(&file)?;
        self.file = Some(file);
        Ok(Box::new(map))
    }

    /// Puts the draft in the old file's place.
    fn commit(&mut self) -> Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        file.sync_data()?;
        fs::rename(self.draft(), &self.path)?;
        File::open(self.path.parent().context("it has no directory")?)?.sync_all()?;

        let (file, (syncer, requests)) = (file.try_clone()?, sync_channel(1));
        let sync = move || requests.iter().for_each(|()| _ = file.sync_data());
        std::thread::Builder::new()
            .name("fencepost-sync".into())
            .spawn(sync)?;
        self.syncer = Some(syncer);
        Ok(())
    }

    pub fn is_kept(&self) -> bool {
        self.syncer.is_some() && self.path.exists()
    }

    pub fn sync_soon(&self) {
        // A full channel means that a sync is yet to start, which will do.
        _ = self.syncer.as_ref().map(|syncer| syncer.try_send(()));
    }

    /// After this, the file can be believed even on another boot or machine.
    pub fn close(&self, ledger: &mut Ledger) {
        if let Some(file) = self.file.as_ref().filter(|file| file.sync_data().is_ok()) {
            ledger.close();
            _ = file.sync_data();
        }
    }
}

impl Node {
    /// Runs once, after loading and before any grant.
    #[inline]
    pub fn ensure_started(&mut self, ctx: Ctx<'_>) {
        if !self.has_started {
            self.start(ctx);
        }
    }

    #[cold]
    fn start(&mut self, ctx: Ctx<'_>) {
        self.is_primary = ctx.flags().is_primary();
        if ctx.flags().is_loading() {
            return;
        }
        let clocks = self.clock.both();
        self.engine.settings = settings::for_engine();
        if let Some(evidence) = self.recovery_file.evidence.take() {
            self.engine.resume_tokens(clocks.now, &evidence);
            if settings::recovery() {
                let (id, served) = (
                    cluster::unique_id(),
                    Shard::read(ctx).map(|shard| shard.served()),
                );
                self.recovery_file.own_holdback = Some((id, evidence.token_floor));
                self.engine.recover(clocks.now, &evidence, id, served);
            }
        }
        self.engine.tick(clocks);
        self.has_started = true;
        if let Err(error) = self.recovery_file.commit() {
            ffi::warn(&format!(
                "cannot keep {:?}, so a crash could lose leases: {error:#}",
                self.recovery_file.path
            ));
        }
        self.tend_cluster(ctx);
        if self.log_recovery() && Shard::read(ctx).is_none_or(|shard| shard.primary.is_none()) {
            self.announce_soon();
        }
    }

    /// Says whether anything is held back.
    pub fn log_recovery(&self) -> bool {
        let log = |status: &Status| {
            ffi::warn(&format!(
                "recovery holds back {}% of names for up to {} ms, because {}; see LOCK.RECOVERY",
                status.percent,
                status.remaining.0,
                status.cause.describe()
            ))
        };
        self.recovery_status().inspect(log).is_some()
    }

    pub fn recovery_status(&self) -> Option<Status> {
        self.engine.recovery().status(self.now())
    }

    /// Takes in a primary's node record. A reading that the last run never saw comes after all that
    /// the restart lost.
    pub fn follow_primary(&mut self, (reading, holdbacks): (Token, Vec<Holdback>)) {
        let own = &mut self.recovery_file.own_holdback;
        match own.take_if(|(_, last_seen)| *last_seen < reading) {
            Some((id, _)) => {
                let now = self.now();
                self.engine.observe_token(now, reading);
                self.engine.catch_up(now, id, holdbacks);
            }
            None => self.learn((reading, holdbacks)),
        }
    }
}
