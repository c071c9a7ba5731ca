//! A fixed-size summary of the running leases, in memory that outlives the process.
//!
//! Names fall into cells by hash. A cell has a digest of its leases, and a time by which they all
//! end. Every field is one little-endian word, 44 bits of value under a 20-bit check, so a crash
//! between two stores leaves nothing half-written and damage shows. Times are in milliseconds.

use std::ops::DerefMut;

use crate::bounds::CELLS;
use crate::table::Spot;
use crate::{Clocks, Instant, Lease, Millis, Token};

pub(super) const VERSION: u64 = 1;
const VALUE_BITS: u32 = 44;
const VALUE_MASK: u64 = (1 << VALUE_BITS) - 1;

/// Each word's index.
pub(super) mod word {
    pub const VERSION: usize = 0;
    /// Identifies the boot of the machine, since a power loss takes unwritten pages with it.
    pub const BOOT: usize = 1;
    /// 1 once every page is known to be on disk and nothing more will change.
    pub const CLOSED: usize = 2;
    /// A recent time on the writer's own clock.
    pub const HEARTBEAT: usize = 3;
    /// How far the writer's wall stamp is ahead of that clock.
    pub const WALL_LEAD: usize = 4;
    pub const TOKEN_CEILING: usize = 5;
    pub const LONGEST_RECENT_LEASE: usize = 6;
    pub const HEADER_LEN: usize = 8;
    pub const COUNT: usize = held_back_until(super::CELLS);

    pub const fn digest(cell: usize) -> usize {
        HEADER_LEN + 2 * cell
    }

    pub const fn leased_until(cell: usize) -> usize {
        digest(cell) + 1
    }

    pub const fn held_back_until(cell: usize) -> usize {
        digest(super::CELLS) + cell
    }
}

/// A lease counts as recent for one to two of these.
const RECENT: Millis = Millis(60_000);

/// [`Ledger::BYTES`] of memory: a mapped file in a server, a vector in a test.
pub type Storage = Box<dyn DerefMut<Target = [u8]> + Send>;

pub struct Ledger {
    storage: Storage,
    ceiling: Token,
    longest: Millis,
    longest_this_period: Millis,
    period_ends: Instant,
    wants_sync: bool,
}

impl Ledger {
    pub const BYTES: usize = word::COUNT * 8;

    pub fn new(mut storage: Storage, boot: &[u8]) -> Self {
        for index in 0..word::COUNT {
            set(&mut storage, index, 0);
        }
        set(&mut storage, word::VERSION, VERSION);
        set(&mut storage, word::BOOT, boot_value(boot));
        Self {
            storage,
            ceiling: Token(0),
            longest: Millis::ZERO,
            longest_this_period: Millis::ZERO,
            period_ends: Instant(0),
            wants_sync: false,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.storage
    }

    /// Marks a clean stop. The caller flushes the storage before and after.
    pub fn close(&mut self) {
        set(&mut self.storage, word::CLOSED, 1);
    }

    /// Whether something that a power loss must not undo has been written since the last call.
    #[inline]
    pub fn take_sync_request(&mut self) -> bool {
        std::mem::take(&mut self.wants_sync)
    }

    pub(crate) fn beat(&mut self, clocks: Clocks, default_ttl: Millis) {
        let lead_us = clocks.stamp() - clocks.now.0;
        set(&mut self.storage, word::WALL_LEAD, lead_us.div_ceil(1000));
        set(&mut self.storage, word::HEARTBEAT, clocks.now.0 / 1000);
        if self.period_ends <= clocks.now {
            // Older leases are forgotten here only because the last period's sync stored their cells.
            self.period_ends = clocks.now + RECENT;
            let longest = std::mem::take(&mut self.longest_this_period);
            self.set_longest(longest.max(default_ttl));
        }
        self.note_length(default_ttl);
    }

    #[inline]
    pub(crate) fn note_length(&mut self, length: Millis) {
        self.longest_this_period = self.longest_this_period.max(length);
        if self.longest < length {
            self.set_longest(length);
        }
    }

    fn set_longest(&mut self, longest: Millis) {
        self.longest = longest;
        set(
            &mut self.storage,
            word::LONGEST_RECENT_LEASE,
            longest.0.into(),
        );
        self.wants_sync = true;
    }

    #[inline]
    pub(crate) fn note_token(&mut self, token: Token) {
        if self.ceiling < token {
            let ceiling_ms = token.0.div_ceil(1000);
            self.ceiling = Token(ceiling_ms * 1000);
            set(&mut self.storage, word::TOKEN_CEILING, ceiling_ms);
        }
    }

    #[inline]
    pub(crate) fn add(&mut self, spot: &Spot<'_>, lease: &Lease) {
        self.note_token(lease.token);
        let words: &mut [u8] = &mut self.storage;
        let until = word::leased_until(spot.cell());
        set(words, until, get(words, until).max(millis(lease.deadline)));
        toggle(words, spot, lease);
    }

    /// Says whether the cell's time may now be later than its leases need.
    #[inline]
    pub(crate) fn remove(&mut self, spot: &Spot<'_>, lease: &Lease) -> bool {
        let words: &mut [u8] = &mut self.storage;
        let until = word::leased_until(spot.cell());
        if toggle(words, spot, lease) == 0 {
            set(words, until, 0);
        }
        get(words, until) == millis(lease.deadline)
    }

    /// Makes room for a lease that replaces another, so that the cell never looks free between.
    pub(crate) fn toggle_placeholder(&mut self, spot: &Spot<'_>) {
        let index = word::digest(spot.cell());
        let digest = get(&self.storage, index) ^ VALUE_MASK;
        set(&mut self.storage, index, digest);
    }

    pub(crate) fn tighten(&mut self, cell: usize, last_deadline: Instant) {
        self.update(word::leased_until(cell), millis(last_deadline));
    }

    pub(crate) fn hold_back(&mut self, cell: usize, until: Instant) {
        self.wants_sync |= self.update(word::held_back_until(cell), millis(until));
    }

    pub(crate) fn forget_digests(&mut self) {
        for cell in 0..CELLS {
            self.update(word::digest(cell), 0);
        }
    }

    pub(super) fn digest(&self, cell: usize) -> u64 {
        get(&self.storage, word::digest(cell))
    }

    /// Leaves a page clean if it can.
    fn update(&mut self, index: usize, value: u64) -> bool {
        let differs = get(&self.storage, index) != value;
        if differs {
            set(&mut self.storage, index, value);
        }
        differs
    }
}

#[inline]
fn millis(instant: Instant) -> u64 {
    instant.0.div_ceil(1000)
}

/// Adds a lease to its cell's digest, or takes it out again.
#[inline]
fn toggle(words: &mut [u8], spot: &Spot<'_>, lease: &Lease) -> u64 {
    let identity = mix(lease.token.0 ^ spot.stable_hash) ^ u64::from(lease.revision);
    let index = word::digest(spot.cell());
    let digest = get(words, index) ^ (mix(identity) & VALUE_MASK);
    set(words, index, digest);
    digest
}

/// A folded multiplication. It is part of the format.
#[inline]
fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9E37_79B9_7F4A_7C15;
    product as u64 ^ (product >> 64) as u64
}

/// The top two bits are fixed, so neither a zeroed nor an erased page passes.
#[inline]
fn seal(index: usize, value: u64) -> u64 {
    let check = mix(value ^ ((index as u64 + 1) << VALUE_BITS)) >> (VALUE_BITS + 2);
    (1 << 63) | (check << VALUE_BITS) | value
}

#[inline]
fn raw(words: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(words.as_chunks().0[index])
}

#[inline]
fn get(words: &[u8], index: usize) -> u64 {
    raw(words, index) & VALUE_MASK
}

#[inline]
fn set(words: &mut [u8], index: usize, value: u64) {
    words.as_chunks_mut().0[index] = seal(index, value.min(VALUE_MASK)).to_le_bytes();
}

/// A word of another run's ledger, unless it is damaged.
pub(super) fn checked(words: &[u8], index: usize) -> Option<u64> {
    let value = get(words, index);
    (raw(words, index) == seal(index, value)).then_some(value)
}

pub(super) fn boot_value(boot: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(boot) & VALUE_MASK
}
