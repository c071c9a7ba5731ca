//! Checks the promises from what clients were told. It shares no logic with the engine.

use std::collections::BTreeMap;

/// A name is one byte, an owner an index, and times are microseconds.
#[derive(Clone, Debug)]
pub struct Ask {
    pub names: Vec<u8>,
    pub limit: usize,
    pub priority: i32,
}

#[derive(Debug)]
struct Belief {
    owner: usize,
    token: u64,
    limit: usize,
    until: u64,
}

#[derive(Debug)]
struct Wait {
    owner: usize,
    ask: Ask,
    arrival: u64,
    is_connected: bool,
}

impl Wait {
    fn is_ahead_of(&self, ask: &Ask, arrival: u64) -> bool {
        self.is_connected
            && (-self.ask.priority, self.arrival) < (-ask.priority, arrival)
            && self.ask.names.iter().any(|name| ask.names.contains(name))
    }
}

#[derive(Default)]
pub struct Auditor {
    beliefs: BTreeMap<u8, Vec<Belief>>,
    last_token: u64,
    last_exclusive: BTreeMap<u8, u64>,
    waits: Vec<Wait>,
    arrivals: u64,
}

impl Auditor {
    pub fn waits(&mut self, owner: usize, ask: &Ask) {
        self.arrivals += 1;
        match self.waits.iter_mut().find(|wait| wait.owner == owner) {
            Some(wait) => wait.is_connected = true,
            None => self.waits.push(Wait {
                owner,
                ask: ask.clone(),
                arrival: self.arrivals,
                is_connected: true,
            }),
        }
    }

    pub fn hangs_up(&mut self, owner: usize) {
        self.waits
            .iter_mut()
            .filter(|wait| wait.owner == owner)
            .for_each(|wait| wait.is_connected = false);
    }

    pub fn gives_up(&mut self, owner: usize) {
        self.waits.retain(|wait| wait.owner != owner);
    }

    /// Exclusion, fencing and, unless it claims a reserved turn, fairness.
    pub fn granted(
        &mut self,
        now: u64,
        owner: usize,
        ask: &Ask,
        (token, until): (u64, u64),
        is_claim: bool,
    ) {
        assert!(self.last_token < token, "token {token} does not rise");
        self.last_token = token;
        let arrival = self
            .waits
            .iter()
            .find(|wait| wait.owner == owner)
            .map_or(u64::MAX, |wait| wait.arrival);
        self.gives_up(owner);
        let overtaken = self
            .waits
            .iter()
            .find(|wait| wait.is_ahead_of(ask, arrival));
        assert!(
            is_claim || overtaken.is_none(),
            "{ask:?} overtook {overtaken:?}"
        );
        assert!(
            self.fits(now, ask, |_| true),
            "{ask:?} conflicts with {:?}",
            self.beliefs
        );
        for &name in &ask.names {
            if ask.limit == 1 {
                self.last_exclusive.insert(name, token);
            }
            let beliefs = self.beliefs.entry(name).or_default();
            beliefs.retain(|belief| now < belief.until);
            beliefs.push(Belief {
                owner,
                token,
                limit: ask.limit,
                until,
            });
        }
    }

    pub fn resent(&self, ask: &Ask, token: u64) {
        let is_superseded = |name| {
            self.last_exclusive
                .get(name)
                .is_some_and(|last| token < *last)
        };
        assert!(
            !ask.names.iter().any(is_superseded),
            "a resend revived {token}"
        );
    }

    pub fn holds(&self, now: u64, token: u64) -> bool {
        self.beliefs
            .values()
            .flatten()
            .any(|belief| belief.token == token && now < belief.until)
    }

    pub fn renewed(&mut self, now: u64, token: u64, until: u64) {
        assert!(self.holds(now, token), "a renewal revived {token}");
        for belief in self
            .beliefs
            .values_mut()
            .flatten()
            .filter(|belief| belief.token == token)
        {
            assert!(belief.until <= until, "a renewal shortened {token}");
            belief.until = until;
        }
    }

    pub fn released(&mut self, token: u64) {
        self.beliefs
            .values_mut()
            .for_each(|beliefs| beliefs.retain(|belief| belief.token != token));
    }

    fn fits(&self, now: u64, ask: &Ask, counts: impl Fn(usize) -> bool) -> bool {
        ask.names.iter().all(|name| {
            let beliefs = self.beliefs.get(name).into_iter().flatten();
            let held: Vec<_> = beliefs
                .filter(|belief| now < belief.until && counts(belief.owner))
                .collect();
            held.len() < ask.limit && held.iter().all(|belief| held.len() < belief.limit)
        })
    }

    /// A waiter whose turn has come and who still waits.
    pub fn missed_wake_up(&self, now: u64) -> Option<usize> {
        let is_first = |wait: &Wait| {
            !self
                .waits
                .iter()
                .any(|other| other.is_ahead_of(&wait.ask, wait.arrival))
        };
        let mut waits = self.waits.iter();
        waits
            .find(|wait| wait.is_connected && is_first(wait) && self.fits(now, &wait.ask, |_| true))
            .map(|wait| wait.owner)
    }

    /// Who still waits after every owner that can finish has finished.
    pub fn deadlocked(&self, now: u64) -> Vec<usize> {
        let mut stuck: Vec<_> = self.waits.iter().filter(|wait| wait.is_connected).collect();
        while let Some(index) = stuck.iter().position(|wait| {
            !stuck
                .iter()
                .any(|other| other.is_ahead_of(&wait.ask, wait.arrival))
                && self.fits(now, &wait.ask, |holder| {
                    stuck.iter().any(|other| other.owner == holder)
                })
        }) {
            stuck.remove(index);
        }
        stuck.iter().map(|wait| wait.owner).collect()
    }
}
