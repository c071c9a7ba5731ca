//! Revoking every grant of many names, a step at a time: for `LOCK.PURGE` and `LOCK.RECOVERY END`.

use super::{Engine, HoldBuf};
use crate::bounds::{PAGE_LOCKS, SEGMENTS};
use crate::policy::{Ending, Policy};
use crate::slots::{Slots, slot_of};
use crate::table::HashedKey;
use crate::{Cursor, Db, Instant, Key, KeyBuf, Outside, Pattern, Refusal, WaiterId};

pub struct Revocation {
    search: Search,
    /// Found, and not yet finished with. The last is the one in hand.
    names: Vec<KeyBuf>,
    has_ended_a_lease: bool,
    /// Names on which it has ended a running lease.
    pub count: usize,
}

enum Search {
    /// A purge starts with these, since a name can be awaited without being held.
    Awaited(Db, Pattern, Option<WaiterId>),
    Held(Db, Pattern, Option<Cursor>),
    HeldBack {
        vouched_for: Slots,
        next_segment: usize,
    },
}

pub enum Next {
    /// The server must [revoke](Engine::revoke_next) or [skip](Revocation::skip) it.
    Name(KeyBuf),
    StillSearching,
    Done,
}

impl Revocation {
    /// Of the names that match. Their waiters are turned away.
    pub fn purge(db: Db, pattern: Pattern) -> Self {
        Self::of(Search::Awaited(db, pattern, None))
    }

    /// Of the names that recovery holds back in these slots. It then opens them.
    ///
    /// Their grants must go first. Else one from an old snapshot, long since released and followed
    /// by others, would be trusted again, and its owner's resend would get a lower token.
    pub fn end_recovery(vouched_for: Slots) -> Self {
        Self::of(Search::HeldBack {
            vouched_for,
            next_segment: 0,
        })
    }

    fn of(search: Search) -> Self {
        Self {
            search,
            names: Vec::new(),
            has_ended_a_lease: false,
            count: 0,
        }
    }

    pub fn is_purge(&self) -> bool {
        !matches!(self.search, Search::HeldBack { .. })
    }

    /// Leaves the name in hand as it is.
    pub fn skip(&mut self) {
        self.names.pop();
        self.count += usize::from(std::mem::take(&mut self.has_ended_a_lease));
    }
}

impl<P: Policy> Engine<P> {
    /// Searches a little further if no name is in hand.
    pub fn next_to_revoke(&mut self, now: Instant, revocation: &mut Revocation) -> Next {
        let Revocation { search, names, .. } = revocation;
        if let Some(name) = names.last() {
            // A set's names are matched here, one to a step.
            if let Search::Awaited(_, pattern, _) = search
                && !pattern.matches(&name.name, &mut 0)
            {
                names.pop();
                return Next::StillSearching;
            }
            return Next::Name(name.clone());
        }
        match search {
            Search::Awaited(db, pattern, last) => match self.waiting.after(*last).next() {
                Some(waiter) => {
                    *last = Some(waiter.place.id);
                    names.extend(waiter.keys().filter(|key| key.db == *db).map(KeyBuf::from));
                }
                None => *search = Search::Held(*db, pattern.clone(), Some(Cursor::default())),
            },
            Search::Held(db, pattern, next) => {
                let (db, Some(cursor)) = (*db, *next) else {
                    return Next::Done;
                };
                let locks;
                (locks, *next) = self.matching(db, (cursor, PAGE_LOCKS), pattern);
                names.extend(locks.iter().map(|lock| {
                    KeyBuf::from(Key {
                        db,
                        name: lock.name(),
                    })
                }));
            }
            Search::HeldBack {
                vouched_for,
                next_segment,
            } => {
                if *next_segment == SEGMENTS || self.recovery.holdbacks().is_empty() {
                    self.change_holdbacks(now, vouched_for, Vec::new());
                    self.table.ledger.forget_carried();
                    self.recovery.store_in(&mut self.table.ledger);
                    return Next::Done;
                }
                let is_opened = |hashed: &HashedKey<'_>| {
                    self.recovery.closed_until(now, hashed).is_some()
                        && vouched_for.contains(slot_of(hashed.key.name))
                };
                let hashed_keys =
                    (self.table.segment(*next_segment)).map(|(key, _)| self.table.hash_key(key));
                names.extend(
                    hashed_keys
                        .filter(is_opened)
                        .map(|hashed| KeyBuf::from(hashed.key)),
                );
                *next_segment += 1;
            }
        }
        Next::StillSearching
    }

    /// Does one step's work on the name in hand.
    pub fn revoke_next(
        &mut self,
        now: Instant,
        revocation: &mut Revocation,
        out: &mut impl Outside,
    ) {
        let Some(name) = revocation.names.last().cloned() else {
            return;
        };
        let hashed = &self.table.hash_key(name.as_key());
        if revocation.is_purge() {
            // First, or they would be granted the name.
            self.turn_away(now, hashed.key, &Refusal::Purged, out);
        } else if self.recovery.closed_until(now, hashed).is_some() {
            self.begin_step(1);
        } else {
            // It has opened by itself, and may have a new holder.
            return revocation.skip();
        }
        while self.work_left > 0 {
            let Some(hold) = self.table.get(hashed).and_then(|lock| lock.first_to_end()) else {
                return revocation.skip();
            };
            revocation.has_ended_a_lease |= now < hold.lease.deadline;
            self.end(
                now,
                hashed,
                HoldBuf::from(hold).as_hold(),
                Ending::Revoked,
                out,
            );
            self.spend(1);
        }
    }
}
