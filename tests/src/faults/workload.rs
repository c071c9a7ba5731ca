//! The clients. Each runs one job after another, under a new owner each time, and records it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::prelude::*;

use super::history::{Answer, Call, EXCLUSIVE, Job, Moment, Name, SHARED, Verb};
use super::recipe::{Recipe, TAGS, interpret, tag_of};
use super::router::Router;
use crate::eventually;

/// Few enough that dwellers queue for them.
const HOT: Range<Name> = 0..12;
const COLD: Range<Name> = 12..600;
pub const LEASE_MS: Range<u64> = 300..1_000;
/// The tenants' names.
const RENTED: Range<Name> = HOT.end..HOT.end + 12;
/// Longer than a cluster's primary takes to serve again, so that a lease which it lost still counts.
pub const TENANCY_MS: u64 = 4_000;
const STROLL_PAUSE: Duration = Duration::from_millis(30);

/// Longer than any run, so that only a grant or a fault ends the wait.
const WAIT_FOR_EVER: &str = "WAIT 86400000";
const NO_TIMEOUT: Duration = Duration::from_secs(86_400);
/// Shorter than some faults, so that resends meet their originals.
const TIMEOUT: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// Attempts at a call that the job can do without.
const ATTEMPTS: usize = 8;
/// Grants between two faults: a run in which the lock stops working must not pass.
const GRANTS_BETWEEN_FAULTS: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Waits for hot names, and holds them for a while.
    Dweller,
    /// Takes and frees names as fast as it can.
    Sprinter,
    /// Relies on a long lease.
    Tenant,
    /// Keeps trying the names of dwellers and tenants, at little cost to the machine.
    Stroller,
}

/// What the clients and the harness share.
pub struct Progress {
    start: Instant,
    grants: AtomicUsize,
    /// For each name, when a grant was last answered.
    last_grants: Mutex<BTreeMap<Name, Moment>>,
    finishing: AtomicBool,
    abandoned: AtomicBool,
}

pub struct Abandon<'a>(&'a Progress);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        self.0.finish();
        self.0.abandoned.store(true, Relaxed);
    }
}

impl Progress {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            grants: AtomicUsize::new(0),
            last_grants: Mutex::default(),
            finishing: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
        }
    }

    pub fn grants(&self) -> usize {
        self.grants.load(Relaxed)
    }

    pub fn now(&self) -> Moment {
        self.start.elapsed()
    }

    fn note_grant(&self, names: &[Name]) {
        self.grants.fetch_add(1, Relaxed);
        let mut last_grants = self.last_grants.lock().unwrap();
        last_grants.extend(names.iter().map(|&name| (name, self.now())));
    }

    /// The names of dwellers and tenants that nobody has been granted since then.
    pub fn names_closed_since(&self, then: Moment) -> Vec<Name> {
        let last_grants = self.last_grants.lock().unwrap();
        let is_closed = |name: &Name| last_grants.get(name).is_none_or(|&last| last < then);
        HOT.chain(RENTED).filter(is_closed).collect()
    }

    pub fn await_traffic(&self) {
        let goal = self.grants() + GRANTS_BETWEEN_FAULTS;
        eventually("locks are granted", || self.grants() >= goal);
    }

    /// No new job starts.
    pub fn finish(&self) {
        self.finishing.store(true, Relaxed);
    }

    /// Once the result is dropped, jobs that still wait give up.
    pub fn abandon_on_drop(&self) -> Abandon<'_> {
        Abandon(self)
    }
}

/// How a job asks for its names.
#[derive(Clone, Copy)]
struct Manner {
    options: &'static str,
    timeout: Duration,
    insists: bool,
}

impl Manner {
    const TRY: Self = Self::new("", TIMEOUT, false);
    /// A long lease whose answer is given up on would make its name seem closed.
    const TRY_CALMLY: Self = Self::new("", Duration::from_secs(2), false);
    const POLL: Self = Self::new("", TIMEOUT, true);
    const DWELLERS: [Self; 4] = [
        // Never resends by itself, so a missed wake-up leaves it waiting.
        Self::new(WAIT_FOR_EVER, NO_TIMEOUT, true),
        Self::new(WAIT_FOR_EVER, TIMEOUT, true),
        Self::new("QUEUE 500", TIMEOUT, true),
        Self::new("WAIT 50", TIMEOUT, false),
    ];

    const fn new(options: &'static str, timeout: Duration, insists: bool) -> Self {
        Self {
            options,
            timeout,
            insists,
        }
    }
}

pub struct Worker<'a> {
    next_owner: u64,
    role: Role,
    recipe: Recipe,
    router: Router,
    rng: StdRng,
    progress: &'a Progress,
}

/// A job in progress.
struct Errand {
    job: Job,
    manner: Manner,
    ttl_ms: u64,
    token: u64,
}

impl<'a> Worker<'a> {
    pub fn new(
        id: u64,
        role: Role,
        recipe: Recipe,
        router: Router,
        rng: StdRng,
        progress: &'a Progress,
    ) -> Self {
        Self {
            next_owner: id * 1_000_000_000,
            role,
            recipe,
            router,
            rng,
            progress,
        }
    }

    pub fn run(mut self) -> Vec<Job> {
        let mut history = Vec::new();
        while !self.progress.finishing.load(Relaxed) {
            let mut errand = self.choose();
            if self.acquire(&mut errand) {
                self.progress.note_grant(&errand.job.names);
                self.hold(&mut errand);
            }
            if matches!(self.role, Role::Tenant | Role::Stroller) {
                sleep(STROLL_PAUSE);
            }
            errand.job.calls.shrink_to_fit();
            history.push(errand.job);
        }
        history
    }

    fn choose(&mut self) -> Errand {
        let rng = &mut self.rng;
        let dwells = self.role == Role::Dweller;
        let pool = match self.role {
            Role::Dweller => HOT,
            Role::Sprinter if rng.random_bool(0.1) => HOT,
            Role::Sprinter => COLD,
            Role::Tenant => RENTED,
            Role::Stroller => HOT.start..RENTED.end,
        };
        let mut names = vec![rng.random_range(pool.clone())];
        if self.role == Role::Stroller && rng.random() {
            // Else a name could seem closed for want of anyone asking for it.
            let then = (self.progress.now()).saturating_sub(Duration::from_millis(TENANCY_MS));
            let overdue = self.progress.names_closed_since(then);
            names[0] = *overdue.choose(rng).unwrap_or(&names[0]);
        }
        let mut limit = EXCLUSIVE;
        let mut manner = match self.role {
            Role::Dweller => Manner::POLL,
            Role::Sprinter => Manner::TRY,
            Role::Tenant | Role::Stroller => Manner::TRY_CALMLY,
        };
        if self.recipe == Recipe::Fencepost {
            limit = [EXCLUSIVE, EXCLUSIVE, EXCLUSIVE, SHARED, 2, 3][rng.random_range(0..6)];
            if rng.random_bool(0.2) {
                let tagged = pool.skip(tag_of(names[0])).step_by(TAGS.len());
                let count = rng.random_range(2..=3);
                names = tagged.choose_multiple(rng, count);
                names.shuffle(rng);
            }
            if dwells {
                manner = *Manner::DWELLERS.choose(rng).expect("some manners");
            }
        }
        self.next_owner += 1;
        Errand {
            job: Job {
                owner: self.next_owner,
                names,
                limit,
                insists: manner.insists,
                calls: Vec::new(),
            },
            manner,
            ttl_ms: match self.role {
                Role::Tenant => TENANCY_MS,
                _ => rng.random_range(LEASE_MS),
            },
            token: 0,
        }
    }

    fn acquire(&mut self, errand: &mut Errand) -> bool {
        while !self.progress.abandoned.load(Relaxed) {
            match self.persist(errand, Verb::Acquire) {
                Answer::Granted { token, .. } => {
                    errand.token = token;
                    return true;
                }
                Answer::Unexpected(_) => break,
                _ if errand.manner.insists => sleep(RETRY_PAUSE),
                _ if self.role != Role::Dweller => break,
                _ => {
                    if let Answer::Number(token) = self.persist(errand, Verb::Cancel) {
                        errand.token = token;
                        self.persist(errand, Verb::Release);
                    }
                    break;
                }
            }
        }
        false
    }

    fn hold(&mut self, errand: &mut Errand) {
        if self.role == Role::Tenant {
            sleep(Duration::from_millis(self.rng.random_range(0..TENANCY_MS)));
        }
        if self.role == Role::Dweller {
            loop {
                sleep(Duration::from_millis(self.rng.random_range(0..250)));
                if self.rng.random_bool(0.6) {
                    break;
                }
                self.persist(errand, Verb::Renew);
            }
            // Some holders never release, and so rely on the lock to the end of their lease.
            if self.rng.random_bool(0.2) {
                return;
            }
        }
        self.persist(errand, Verb::Release);
    }

    /// Resends until there is an answer, a bounded number of times.
    fn persist(&mut self, errand: &mut Errand, verb: Verb) -> Answer {
        let Errand {
            job,
            manner,
            ttl_ms,
            token,
        } = errand;
        let command = self
            .recipe
            .command(verb, job, *ttl_ms, manner.options, *token);
        let timeout = if verb == Verb::Acquire {
            manner.timeout
        } else {
            TIMEOUT
        };
        for _ in 0..ATTEMPTS {
            let sent = self.progress.now();
            let reply = self.router.call(tag_of(job.names[0]), &command, timeout);
            let ended = self.progress.now();
            let answer = reply.map_or(Answer::Unknown, |reply| interpret(verb, &reply));
            job.calls.push(Call {
                verb,
                sent,
                ended,
                answer: answer.clone(),
            });
            if answer != Answer::Unknown {
                return answer;
            }
            sleep(RETRY_PAUSE);
        }
        Answer::Unknown
    }
}
