//! A fixed-size summary of the running leases, copied word by word to memory that outlives the
//! process.
//!
//! Names fall into cells by hash. A cell has a digest of its leases, and a time by which their names
//! are all free again. Each cluster slot has its title.

use std::sync::atomic::AtomicU64;

use super::words::{self, SlotHoldback, VALUE_MASK, VERSION, Words, boot_value, mix, word};
use super::{Disk, Evidence, SyncId};
use crate::bounds::{CELLS, SLOTS, UNSYNCED_TOKENS};
use crate::slots::{Slots, Title};
use crate::table::HashedKey;
use crate::{Clocks, Instant, Lease, Millis, Token};

/// A lease counts as recent for one to two of these.
const RECENT: Millis = Millis(60_000);

const DOUBT: u64 = VALUE_MASK / 3;

pub struct Ledger {
    words: Words,
    pub disk: Disk,
    /// For each cell, the end of what an overwritten file knew. Empty if there was none.
    carried: Vec<Instant>,
    /// Cells whose leases may have ended long ago. Their digests match no data, or a second restart
    /// from the same stale snapshot would trust them.
    doubted: Vec<usize>,
    ceiling: Token,
    /// The ceiling when grants were last made to wait for a sync of it.
    stored_ceiling: Token,
    longest: Millis,
    longest_this_period: Millis,
    period_ends: Instant,
}

impl Ledger {
    pub const WORDS: usize = word::COUNT;
    pub const BYTES: usize = Self::WORDS * 8;

    pub fn new(boot: &[u8]) -> Self {
        let mut words = Words::zeroed();
        words.set(word::VERSION, VERSION);
        words.set(word::BOOT, boot_value(boot));
        Self {
            words,
            disk: Disk::default(),
            carried: Vec::new(),
            doubted: Vec::new(),
            ceiling: Token(0),
            stored_ceiling: Token(0),
            longest: Millis::ZERO,
            longest_this_period: Millis::ZERO,
            period_ends: Instant(0),
        }
    }

    pub(crate) fn without_file(&self) -> Self {
        Self {
            words: self.words.without_file(),
            disk: Disk::default(),
            carried: Vec::new(),
            doubted: self.doubted.clone(),
            ..*self
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.words.bytes()
    }

    /// The bytes, with a header that no reader believes.
    pub fn unfinished_bytes(&self) -> Vec<u8> {
        let mut bytes = self.bytes();
        bytes.as_chunks_mut().0[word::VERSION] = [0; 8];
        bytes
    }

    /// What to write over the last run's file, with a sync after each, before [`Self::keep_in`].
    ///
    /// Times are on their writer's clock, and pages reach the disk in any order. Say that the last
    /// run's clock was an hour ahead: under its header, this run's times would all seem to have
    /// passed. So times first rise to suit both headers, then the header changes, then the rest.
    pub fn takeover_stages(&self, old: &[u8], clocks: Clocks) -> Vec<Vec<u8>> {
        let is_believed = |old: &Vec<u8>| Evidence::read_with_header(old, None, clocks).is_some();
        let Some(old) = &words::complete(old).filter(is_believed) else {
            return vec![self.unfinished_bytes()];
        };
        let mut raised = old.clone();
        let times = (0..CELLS)
            .flat_map(|cell| [word::leased_until, word::held_back_until].map(|of| of(cell)));
        for index in times.chain([word::ORPHANS_END]) {
            if let Some(time) = words::checked(old, index) {
                words::put(&mut raised, index, time.max(self.words.get(index)));
            }
        }
        for index in (0..SLOTS).map(word::slot_holdback) {
            if let Some(old) = words::checked(old, index).map(SlotHoldback::from_word) {
                let new = SlotHoldback::from_word(self.words.get(index));
                let both = SlotHoldback {
                    until_ms: old.until_ms.max(new.until_ms),
                    is_spared: old.is_spared && new.is_spared,
                };
                words::put(&mut raised, index, both.to_word());
            }
        }
        let mut restamped = raised.clone();
        for index in [word::HEARTBEAT, word::WALL_LEAD] {
            words::put(&mut restamped, index, self.words.get(index));
        }
        vec![raised, restamped]
    }

    /// Keeps what a file says that this ledger is about to replace while it runs. That may be all
    /// that is left of a crashed server's leases, which its restart will look for here. They are
    /// not this server's, so it holds nothing back for them itself. A file that cannot be read
    /// stands for leases as long as `if_damaged`.
    pub fn carry(&mut self, other: &[u8], clocks: Clocks, if_damaged: Option<Millis>) {
        let boot = self.words.get(word::BOOT);
        let Some(evidence) = Evidence::read_with_header(other, Some(boot), clocks)
            .or_else(|| Some(Evidence::damaged(clocks.now, if_damaged?)))
        else {
            return;
        };
        self.note_token(evidence.token_floor);
        self.carried.resize(CELLS, Instant(0));
        for (cell, end) in (evidence.ends().enumerate()).filter(|(_, end)| clocks.now < *end) {
            self.carried[cell] = self.carried[cell].max(end);
            let index = word::held_back_until(cell);
            self.update(index, self.words.get(index).max(millis(end)));
        }
        for index in (0..SLOTS).map(word::slot_holdback) {
            let holdback = SlotHoldback {
                is_spared: false,
                ..SlotHoldback::from_word(self.words.get(index))
            };
            self.update(index, holdback.to_word());
        }
    }

    /// Until what a restart would hold back for another server's leases is over.
    pub fn carried_until(&self) -> Instant {
        self.carried.iter().copied().max().unwrap_or_default()
    }

    pub(crate) fn forget_carried(&mut self) {
        self.carried = Vec::new();
    }

    /// Copies every word to a mapped file, and from now on each change.
    pub fn keep_in(&mut self, file: &'static [AtomicU64]) {
        self.words.keep_in(file);
        self.disk.lose();
    }

    /// False if there is no file, or something else has changed it.
    pub fn is_kept(&self) -> bool {
        (0..Self::WORDS).all(|index| self.words.is_in_file(index))
    }

    /// Marks a clean stop. The caller syncs the file before and after.
    pub fn close(&mut self) {
        self.words.set(word::CLOSED, 1);
    }

    /// The caller starts a sync of the file, and then tells [`Self::disk`] how it ended.
    pub fn begin_sync(&mut self) {
        self.disk.begin(self.longest);
    }

    pub(crate) fn beat(&mut self, clocks: Clocks, default_ttl: Millis) {
        let lead_us = clocks.stamp() - clocks.now.0;
        self.words.set(word::WALL_LEAD, lead_us.div_ceil(1000));
        self.words.set(word::HEARTBEAT, clocks.now.0 / 1000);
        // Older leases are forgotten here only because the last period's sync stored their cells.
        if self.period_ends <= clocks.now && self.disk.is_idle() {
            self.period_ends = clocks.now + RECENT;
            let longest = std::mem::take(&mut self.longest_this_period);
            self.set_longest(longest.max(default_ttl));
        }
        self.note_length(default_ttl);
    }

    /// Takes note of a lease whose name `reopens` then, once its cell has it. Gives the sync that
    /// must end before anybody is told of it, unless a power loss could do it no harm already.
    #[inline]
    pub(crate) fn cover(&mut self, now: Instant, reopens: Instant) -> Option<SyncId> {
        let length = Millis::from_micros(reopens.micros_since(now) + 999);
        self.note_length(length);
        // A mapping that has failed reads as zeros.
        let is_covered = self.disk.covers(length) && self.words.is_in_file(word::VERSION);
        (!is_covered).then(|| self.disk.request())
    }

    #[inline]
    fn note_length(&mut self, length: Millis) {
        self.longest_this_period = self.longest_this_period.max(length);
        if self.longest < length {
            self.set_longest(length);
        }
    }

    fn set_longest(&mut self, longest: Millis) {
        self.longest = longest;
        (self.words).set(word::LONGEST_RECENT_LEASE, longest.0.into());
        self.disk.stated(longest);
    }

    #[inline]
    pub(crate) fn note_token(&mut self, token: Token) {
        if self.ceiling < token {
            let ceiling_ms = token.0.div_ceil(1000);
            self.ceiling = Token(ceiling_ms * 1000);
            self.words.set(word::TOKEN_CEILING, ceiling_ms);
        }
    }

    /// A power loss is followed by tokens only so far above the clock and the stored ceiling. After a
    /// longer leap than half of that, grants wait for the disk.
    pub(crate) fn note_leap(&mut self, now: Instant, token: Token) {
        self.note_token(token);
        if self.stored_ceiling.0.max(now.0) + UNSYNCED_TOKENS.micros() / 2 < token.0 {
            self.stored_ceiling = token;
            self.disk.lose();
        }
    }

    #[inline]
    pub(crate) fn add(&mut self, hashed: &HashedKey<'_>, lease: &Lease) {
        self.note_token(lease.token);
        let until = word::leased_until(hashed.cell());
        (self.words).set(until, self.words.get(until).max(millis(lease.reopens())));
        self.toggle(hashed, fingerprint(hashed, lease));
    }

    /// Says whether the cell's time may now be later than its leases need.
    #[inline]
    pub(crate) fn remove(&mut self, hashed: &HashedKey<'_>, lease: &Lease) -> bool {
        let until = word::leased_until(hashed.cell());
        if self.toggle(hashed, fingerprint(hashed, lease)) == 0 {
            self.words.set(until, 0);
        }
        self.words.get(until) == millis(lease.reopens())
    }

    /// Makes room for a lease that replaces another, so that the cell never looks free between.
    pub(crate) fn toggle_placeholder(&mut self, hashed: &HashedKey<'_>) {
        self.toggle(hashed, VALUE_MASK);
    }

    /// Adds to a cell's digest, or takes out again.
    #[inline]
    fn toggle(&mut self, hashed: &HashedKey<'_>, fingerprint: u64) -> u64 {
        let digest = self.digest(hashed.cell()) ^ fingerprint;
        self.words.set(word::digest(hashed.cell()), digest);
        digest
    }

    pub(crate) fn tighten(&mut self, cell: usize, reopens: Instant) {
        self.update(word::leased_until(cell), millis(reopens));
    }

    /// `by_cell` applies to the slots in `scope`.
    pub(crate) fn hold_back(&mut self, by_cell: &[Instant], scope: &Slots, by_slot: &[Instant]) {
        let spares_any = !scope.is_empty() && self.carried.is_empty();
        let mut has_changed = false;
        for (slot, until) in by_slot.iter().enumerate() {
            let holdback = SlotHoldback {
                until_ms: millis(*until),
                is_spared: spares_any && !scope.contains(slot as u16),
            };
            has_changed |= self.update(word::slot_holdback(slot), holdback.to_word());
        }
        for (cell, until) in by_cell.iter().enumerate() {
            let until = self.carried.get(cell).unwrap_or(until).max(until);
            has_changed |= self.update(word::held_back_until(cell), millis(*until));
        }
        if has_changed {
            self.disk.request();
        }
    }

    #[inline]
    pub fn title(&self, slot: u16) -> Title {
        Title::from_word(self.words.get(word::title(slot.into())))
    }

    pub(crate) fn set_title(&mut self, slot: u16, title: Title) {
        if self.update(word::title(slot.into()), title.to_word()) {
            self.disk.request();
        }
    }

    pub(crate) fn orphans_end(&self) -> Instant {
        Instant(self.words.get(word::ORPHANS_END) * 1000)
    }

    /// Leases that this node has let go of, or whose node it has lost sight of, may run until `end`.
    pub(crate) fn note_orphans(&mut self, end: Instant) {
        if self.update(word::ORPHANS_END, millis(end.max(self.orphans_end()))) {
            self.disk.request();
        }
    }

    pub(crate) fn longest(&self) -> Millis {
        self.longest
    }

    /// When every lease in the cells is over.
    pub(crate) fn last_end(&self) -> Instant {
        let ends_ms = (0..CELLS).map(|cell| self.words.get(word::leased_until(cell)));
        Instant(ends_ms.max().unwrap_or(0) * 1000)
    }

    pub(crate) fn forget_digests(&mut self) {
        for cell in 0..CELLS {
            self.update(word::digest(cell), 0);
        }
        self.toggle_doubts();
    }

    /// Gives the cells that were doubted before.
    pub(crate) fn doubt(&mut self, cells: Vec<usize>) -> Vec<usize> {
        self.toggle_doubts();
        let before = std::mem::replace(&mut self.doubted, cells);
        self.toggle_doubts();
        before
    }

    fn toggle_doubts(&mut self) {
        for &cell in &self.doubted {
            let index = word::digest(cell);
            self.words.set(index, self.words.get(index) ^ DOUBT);
        }
    }

    #[inline]
    pub(super) fn digest(&self, cell: usize) -> u64 {
        self.words.get(word::digest(cell))
    }

    /// For each cell, when its leases are over, even if a recent one is missing from it.
    pub(crate) fn leases_end(&self, now: Instant) -> Vec<Instant> {
        let stated = |cell| Instant(self.words.get(word::leased_until(cell)) * 1000);
        (0..CELLS)
            .map(|cell| stated(cell).max(now + self.longest))
            .collect()
    }

    /// Panics unless the cell sums up exactly these leases.
    pub(crate) fn check_cell<'a>(
        &self,
        cell: usize,
        leases: impl Iterator<Item = (&'a HashedKey<'a>, Lease)>,
    ) {
        let mut digest = 0;
        for (hashed, lease) in leases {
            let until = self.words.get(word::leased_until(cell));
            assert!(
                millis(lease.reopens()) <= until,
                "{lease:?} outlasts its cell"
            );
            assert!(
                lease.token <= self.ceiling,
                "{lease:?} is above the ceiling"
            );
            digest ^= fingerprint(hashed, &lease);
        }
        assert_eq!(self.digest(cell), digest, "the digest of cell {cell}");
    }

    /// Leaves a page clean if it can.
    fn update(&mut self, index: usize, value: u64) -> bool {
        let differs = self.words.get(index) != value;
        if differs {
            self.words.set(index, value);
        }
        differs
    }
}

#[inline]
fn millis(instant: Instant) -> u64 {
    instant.0.div_ceil(1000)
}

#[inline]
fn fingerprint(hashed: &HashedKey<'_>, lease: &Lease) -> u64 {
    mix(mix(lease.token.0 ^ hashed.stable_hash) ^ u64::from(lease.revision.stored())) & VALUE_MASK
}
