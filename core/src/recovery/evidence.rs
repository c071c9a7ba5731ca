//! What the last run's ledger says about leases that may still be running.

use std::collections::BTreeMap;

use super::words::{self, SlotHoldback, boot_value, checked, word};
use super::{Cause, Holdback, Ledger};
use crate::bounds::{CELLS, CLOCK_SKEW, SLOTS, UNSYNCED_TOKENS};
use crate::slots::{Slots, Stage, Title, Titles};
use crate::{Clocks, Instant, Millis, Token, record};

#[derive(Clone, Copy)]
struct Cell {
    /// `None` if it cannot be believed.
    digest: Option<u64>,
    leased_until: Instant,
    held_back_until: Instant,
}

pub struct Evidence {
    /// No token of the last run is above this.
    pub token_floor: Token,
    cause: Cause,
    cells: Vec<Cell>,
    /// The slots to which the cells' holdbacks apply.
    scope: Slots,
    /// Slots that were held back whole, by when they open.
    closed_slots: BTreeMap<Instant, Slots>,
    pub(crate) titles: Titles,
    pub(crate) orphans_end: Instant,
}

impl Evidence {
    /// Reads any bytes at all. What cannot be believed counts as held. An empty `boot` means
    /// that the machine's boot cannot be identified.
    pub fn read(bytes: &[u8], boot: &[u8], clocks: Clocks, max_ttl: Millis) -> Self {
        let boot = (!boot.is_empty()).then(|| boot_value(boot));
        Self::read_with_header(bytes, boot, clocks)
            .unwrap_or_else(|| Self::damaged(clocks.now, max_ttl))
    }

    pub(super) fn damaged(now: Instant, max_ttl: Millis) -> Self {
        let unknown = Cell {
            digest: None,
            leased_until: now + max_ttl,
            held_back_until: now,
        };
        Self {
            token_floor: Token((now + UNSYNCED_TOKENS).0),
            cause: Cause::Damage,
            cells: vec![unknown; CELLS],
            scope: Slots::all(),
            closed_slots: BTreeMap::new(),
            titles: Titles::default(),
            orphans_end: now,
        }
    }

    /// `None` if nothing at all can be believed.
    pub(super) fn read_with_header(
        bytes: &[u8],
        boot: Option<u64>,
        clocks: Clocks,
    ) -> Option<Self> {
        let bytes = words::complete(bytes)?;
        let field = |index| checked(&bytes, index);
        let heartbeat = field(word::HEARTBEAT)?;
        let stamp = (heartbeat + field(word::WALL_LEAD)?) * 1000;
        let longest = Millis(field(word::LONGEST_RECENT_LEASE)?.try_into().ok()?);
        let ceiling = field(word::TOKEN_CEILING)? * 1000;
        record::check_token(Token(ceiling + 1), clocks.now).ok()?;
        let same_boot = Some(field(word::BOOT)?) == boot;
        let is_current = same_boot || field(word::CLOSED)? == 1;

        let localise = |time_ms: u64| {
            let left_ms = time_ms.saturating_sub(heartbeat);
            clocks.deadline(stamp, left_ms.min(2 * u64::from(Millis::MAX.0)) * 1000)
        };
        let time = |index| field(index).map(localise);
        let of_slot = |slot| field(word::slot_holdback(slot)).map(SlotHoldback::from_word);
        let times = |cell| [word::leased_until(cell), word::held_back_until(cell)].map(time);
        // A cell that was lost may have had a recent lease, or one as long as any other cell's.
        let recent = clocks.now + longest;
        let latest = (0..CELLS)
            .flat_map(times)
            .flatten()
            .chain((0..SLOTS).filter_map(|slot| Some(localise(of_slot(slot)?.until_ms))))
            .fold(recent, Instant::max);

        let mut cause = if is_current {
            Cause::Crash
        } else {
            Cause::Reboot
        };
        let cells = (0..CELLS).map(|cell| {
            let [leased, held_back] = times(cell);
            let digest = field(word::digest(cell));
            if leased.is_none() || held_back.is_none() || digest.is_none() {
                cause = Cause::Damage;
            }
            let at_least = if is_current { clocks.now } else { recent };
            Cell {
                digest: digest.filter(|_| is_current && leased.is_some()),
                leased_until: leased.unwrap_or(latest).max(at_least),
                held_back_until: held_back.unwrap_or(latest),
            }
        });
        let cells = cells.collect();
        let (mut scope, mut closed_slots) = (Slots::default(), BTreeMap::<_, Slots>::new());
        for slot in 0..SLOTS {
            let holdback = of_slot(slot);
            let until = holdback.map_or(latest, |it| localise(it.until_ms));
            if clocks.now < until {
                closed_slots.entry(until).or_default().insert(slot as u16);
            }
            if holdback.is_none_or(|it| !it.is_spared) {
                scope.insert(slot as u16);
            }
        }
        // A damaged title is a lost one, and the other shards are asked about its slot.
        let title = |slot| match Title::from_word(field(word::title(slot))?) {
            // This page may have reached the disk without those that account for the copy. It falls to
            // the lowest title, which on a replica cannot outrank what its primary sends next.
            title if title.stage == Stage::Prepared && !is_current => {
                Some((slot as u16, Title::SEEN))
            }
            title => Some((slot as u16, title)),
        };
        let token_floor = match is_current {
            true => ceiling,
            false => ceiling.max((clocks.now + CLOCK_SKEW).0) + UNSYNCED_TOKENS.micros(),
        };
        Some(Self {
            token_floor: Token(token_floor),
            cause,
            cells,
            scope,
            closed_slots,
            titles: (0..SLOTS).filter_map(title).collect(),
            orphans_end: time(word::ORPHANS_END).unwrap_or(latest),
        })
    }

    /// For each cell, when all that the file knows of it is over.
    pub(super) fn ends(&self) -> impl Iterator<Item = Instant> {
        let slots_end = self.closed_slots.keys().max().copied().unwrap_or_default();
        (self.cells.iter()).map(move |it| it.leased_until.max(it.held_back_until).max(slots_end))
    }

    /// Unless the loaded data is proved complete for a cell, when its leases have surely ended.
    pub(crate) fn stale_leases_end(&self, loaded: &Ledger, index: usize) -> Option<Instant> {
        let cell = &self.cells[index];
        match cell.digest {
            Some(digest) => (digest != loaded.digest(index)).then_some(cell.leased_until),
            None => Some(Instant::NEVER),
        }
    }

    /// What was held back already, and each cell whose leases the loaded data, summed up in `loaded`,
    /// does not match. They get ids from `id` down.
    pub(crate) fn compare(&self, loaded: &Ledger, id: u64) -> Vec<Holdback> {
        let lost = self.cells.iter().enumerate().map(|(index, cell)| {
            match cell.digest == Some(loaded.digest(index)) {
                true => Instant(0),
                false => cell.leased_until,
            }
        });
        let earlier = self.cells.iter().map(|cell| cell.held_back_until).collect();
        let of_cells = [
            Holdback::of_cells(id, self.cause, Slots::all(), lost.collect()),
            Holdback::of_cells(id - 1, self.cause, self.scope.clone(), earlier),
        ];
        let of_slots = (self.closed_slots.iter().zip(2..))
            .map(|((until, slots), index)| Holdback::of_slots(id - index, slots.clone(), *until));
        of_cells.into_iter().chain(of_slots).collect()
    }
}
