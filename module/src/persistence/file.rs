//! Keeping the ledger in the file that the next start will read.
//!
//! The file is mapped, so the kernel has every store at once and a killed process loses nothing.
//! Syncs run on a thread. While the file is not as it should be none begins, so no grant is told.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, bail};
use fencepost_core::recovery::{Evidence, Ledger};
use fencepost_core::{Clocks, Instant, Millis};

use super::claim::{Claim, follow_forwards};
use crate::clock::with_wall;
use crate::ffi::{self, Ctx, Locked};
use crate::settings;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// How often to look whether something else has changed or removed the file.
const CHECK_PERIOD: Millis = Millis(250);

/// How long a shutdown waits for each of its syncs. A file that was not closed is safe too.
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);

pub struct RecoveryFile {
    /// Within `dir`, which is the working directory.
    name: PathBuf,
    claim: Option<Arc<Claim>>,
    /// The file to which this server is moving, until that has been written.
    next: Option<Arc<Claim>>,
    /// Each that it has claimed in this run.
    own_paths: BTreeSet<PathBuf>,
    /// What the last run left. It stays as it is until the data has been compared with it, in case
    /// this run dies while loading.
    inherited: Option<Vec<u8>>,
    /// Where the last run's file really was, if it had left a forward here.
    moved_to: Option<PathBuf>,
    /// Files whose making or forwarding a power loss could still undo.
    unsynced: Vec<Arc<Claim>>,
    sync: Option<(Instant, Receiver<io::Result<()>>)>,
    /// The kernel reports a failed write once, and then forgets the pages.
    needs_rewrite: bool,
    problem: Option<String>,
    next_check: Instant,
}

fn file_name(ctx: Ctx<'_>) -> PathBuf {
    let port = ctx.info(c"server").number("tcp_port").unwrap_or(0);
    format!("fencepost-{port}.recovery").into()
}

impl RecoveryFile {
    /// Claims the file, and reads what the last run left in it.
    pub fn open(ctx: Ctx<'_>, clocks: Clocks) -> Result<(Self, Ledger, Option<Evidence>)> {
        let (name, boot) = (file_name(ctx), fs::read(BOOT_ID).unwrap_or_default());
        let claim = Claim::take(&name).and_then(|(claim, is_new)| {
            if !is_new {
                return Ok((Some(claim.read()), claim));
            }
            let mut without_leases = Ledger::new(&boot);
            without_leases.close();
            // There was no last run, so the next start must not find a damaged file.
            (claim.write(&without_leases.bytes())).inspect_err(|_| _ = fs::remove_file(&name))?;
            Ok((None, claim))
        });
        let (inherited, claim) = match claim {
            Ok((inherited, claim)) => (inherited, Some(Arc::new(claim))),
            Err(_) if !settings::read().recovery => (None, None),
            Err(error) => {
                let path = std::path::absolute(&name)?;
                match error.kind() {
                    ErrorKind::ResourceBusy => bail!("cannot use {path:?}: {error}"),
                    _ => bail!(
                        "cannot write {path:?}: {error}; make `dir` writable, or set fencepost.recovery no"
                    ),
                }
            }
        };
        let max_ttl = settings::read().max_ttl;
        let (bytes, moved_to) = (inherited.clone())
            .and_then(|bytes| follow_forwards(bytes, None))
            .unzip();
        let evidence = bytes.map(|bytes| Evidence::read(&bytes, &boot, clocks, max_ttl));
        let moved_to = moved_to.flatten();
        if let Some(path) = &moved_to {
            ffi::warn(&format!(
                "the last run moved its recovery file to {path:?}, which is read instead"
            ));
        }
        let this = Self {
            name,
            unsynced: claim.iter().cloned().collect(),
            claim,
            next: None,
            own_paths: BTreeSet::new(),
            inherited,
            moved_to,
            sync: None,
            needs_rewrite: false,
            problem: None,
            next_check: Instant(0),
        };
        Ok((this, Ledger::new(&boot), evidence))
    }

    /// Puts this run's ledger in place of the last, and waits for the disk. No client is served yet.
    pub fn take_over(&mut self, ctx: Ctx<'_>, clocks: Clocks, ledger: &mut Ledger) {
        if let (Some(claim), inherited) = (&self.claim, self.inherited.take()) {
            let stages = inherited.map(|old| ledger.takeover_stages(&old, clocks));
            let mapped = (stages.into_iter().flatten())
                .try_for_each(|stage| claim.write(&stage).and_then(|()| claim.file().sync_data()))
                .and_then(|()| ffi::map_file(ctx.locked(), claim.file()));
            // After a failure, `tend` tries again and reports it.
            _ = mapped.map(|words| ledger.keep_in(words));
        }
        self.reconfigured(ctx, clocks.now, ledger);
        self.await_sync(ledger, Duration::MAX);
    }

    /// `dir` or the port may have changed, and the file must follow before the operator is told.
    pub fn reconfigured(&mut self, ctx: Ctx<'_>, now: Instant, ledger: &mut Ledger) {
        ffi::guard_mapping(ctx.locked());
        (self.name, self.next_check) = (file_name(ctx), now);
        self.tend(ctx.locked(), now, ledger);
    }

    /// Takes in a sync that has ended, mends the file, and begins a sync if one is wanted.
    pub fn tend(&mut self, locked: Locked<'_>, now: Instant, ledger: &mut Ledger) {
        self.await_sync(ledger, Duration::ZERO);
        if self.next_check <= now || self.is_sync_due(ledger) {
            self.next_check = now + CHECK_PERIOD;
            let mended = self.mend(locked, now, ledger);
            self.report(ledger, mended);
        }
        if self.is_sync_due(ledger) {
            // A file that a live server has is none of ours.
            if let Some(Ok(last)) = self.moved_to.take().map(|path| Claim::open(&path, false)) {
                self.leave(Arc::new(last));
            }
            self.begin_sync(now, ledger);
        }
    }

    #[inline]
    pub fn is_sync_due(&self, ledger: &Ledger) -> bool {
        ledger.disk.wants_sync() && self.sync.is_none() && self.problem.is_none()
    }

    #[inline]
    pub fn syncing_since(&self) -> Option<Instant> {
        self.sync.as_ref().map(|(since, _)| *since)
    }

    /// Why the file cannot be kept.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    fn mend(&mut self, locked: Locked<'_>, now: Instant, ledger: &mut Ledger) -> io::Result<()> {
        if let Some(abandoned) = self.next.take_if(|next| !next.is_at(&self.name)) {
            self.leave(abandoned);
        }
        let claim = match self.claim.as_ref().filter(|claim| claim.is_at(&self.name)) {
            Some(claim) => {
                claim.lock()?;
                if !self.needs_rewrite && claim.has_full_size() && ledger.is_kept() {
                    return Ok(());
                }
                claim.clone()
            }
            None => self.claim_next(now, ledger)?,
        };
        claim.write(&ledger.unfinished_bytes())?;
        ledger.keep_in(ffi::map_file(locked, claim.file())?);
        (self.needs_rewrite, self.next) = (false, None);
        if let Some(last) = self.claim.replace(claim.clone()) {
            self.leave(last);
        }
        ffi::notice(&format!("wrote the recovery file {:?} afresh", claim.path));
        Ok(())
    }

    /// Claims the file that now has the name, and takes over what it says. If it cannot then be
    /// written it stays, so that a restart there holds every name back.
    fn claim_next(&mut self, now: Instant, ledger: &mut Ledger) -> io::Result<Arc<Claim>> {
        if let Some(next) = &self.next {
            return Ok(next.clone());
        }
        let (next, is_new) = Claim::take(&self.name)?;
        let own = self.claim.as_deref();
        self.own_paths.extend(own.map(|own| own.path.clone()));
        if let Some((bytes, _)) = follow_forwards(next.read(), own).filter(|_| !is_new) {
            // Where this server has been, what cannot be read is the remains of its own file.
            let is_strange = !self.own_paths.contains(&next.path);
            let if_damaged = is_strange.then(|| settings::read().max_ttl);
            ledger.carry(&bytes, with_wall(now), if_damaged);
        }
        self.own_paths.insert(next.path.clone());
        Ok(self.next.insert(Arc::new(next)).clone())
    }

    /// Makes a file that is no longer written name the one that is. Else a later start from there
    /// would believe it, and know nothing of the leases granted since.
    fn leave(&mut self, last: Arc<Claim>) {
        let Some(claim) = self
            .claim
            .clone()
            .filter(|claim| !claim.is_same_file(&last))
        else {
            return;
        };
        if let Err(error) = last.forward_to(&claim) {
            ffi::warn(&format!(
                "{:?} is out of date, so do not restart there: {error}",
                last.path
            ));
        }
        self.unsynced.extend([last, claim]);
    }

    fn report(&mut self, ledger: &mut Ledger, outcome: io::Result<()>) {
        let problem = outcome.err().map(|error| {
            ledger.disk.lose();
            format!("the recovery file {:?} cannot be kept: {error}", self.name)
        });
        if problem != self.problem && settings::read().recovery {
            problem.as_deref().inspect(|problem| ffi::warn(problem));
        }
        self.problem = problem;
    }

    fn begin_sync(&mut self, now: Instant, ledger: &mut Ledger) {
        let (claim, unsynced) = (self.claim.clone(), std::mem::take(&mut self.unsynced));
        let (sender, outcome) = sync_channel(1);
        let sync = move || {
            // A file that has been left may be on a disk that has failed, which must stop nothing.
            unsynced.iter().for_each(|it| _ = it.sync_with_name());
            _ = sender.send(claim.map_or(Ok(()), |claim| claim.file().sync_data()));
        };
        ledger.begin_sync();
        // If it cannot start, the closed channel says so.
        _ = thread::Builder::new()
            .name("fencepost-sync".into())
            .spawn(sync);
        self.sync = Some((now, outcome));
    }

    /// Waits up to `patience` for the sync that is under way, if any.
    pub fn await_sync(&mut self, ledger: &mut Ledger, patience: Duration) {
        let outcome = match self
            .sync
            .as_ref()
            .map(|(_, sync)| sync.recv_timeout(patience))
        {
            None | Some(Err(RecvTimeoutError::Timeout)) => return,
            Some(Err(RecvTimeoutError::Disconnected)) => {
                Err(io::Error::other("no thread can start"))
            }
            Some(Ok(outcome)) => outcome,
        };
        self.sync = None;
        match outcome {
            Ok(()) => ledger.disk.synced(),
            failed => {
                self.needs_rewrite = true;
                self.report(ledger, failed);
            }
        }
    }

    /// After this, the file can be believed even on another boot or machine.
    pub fn close(&mut self, locked: Locked<'_>, now: Instant, ledger: &mut Ledger) {
        let mut store = |ledger: &mut Ledger| {
            self.await_sync(ledger, CLOSING_PATIENCE);
            let sync = ledger.disk.request();
            self.tend(locked, now, ledger);
            self.await_sync(ledger, CLOSING_PATIENCE);
            ledger.disk.has_ended(sync)
        };
        if store(ledger) {
            ledger.close();
            store(ledger);
        }
    }
}
