//! Acquiring, re-entry and the guard.

use crate::client::locked;
use crate::lease::{End, Lease};
use crate::{Client, Error, Request, Result, timer};
use redis::cmd;
use std::cell::Cell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use uuid::Uuid;

/// One unit of work, such as a request or a job run. Take all its locks through one `Owner`:
/// that is how the server sees deadlocks and lock order.
pub struct Owner {
    client: Client,
    id: String,
    holds: Holds,
    /// Not `Sync`: two threads under one owner would both be let in.
    one_thread: PhantomData<Cell<()>>,
}

/// By name. An entry outlives its guards until the server has answered the release.
type Holds = Arc<Mutex<HashMap<Vec<u8>, (Arc<Lease>, Weak<Hold>)>>>;

/// A held lock. It is renewed in the background, and released when its last guard goes.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard(Arc<Hold>);

struct Hold {
    lease: Arc<Lease>,
    holds: Holds,
    finished: bool,
}

impl Owner {
    pub(crate) fn new(client: Client, label: &str) -> Self {
        Self {
            client,
            id: format!("{label}:{}", Uuid::new_v4().simple()),
            holds: Holds::default(),
            one_thread: PhantomData,
        }
    }

    /// The owner as `LOCK.INFO` shows it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Takes the lock, or returns `None` if the request's wait ends first. If this owner holds
    /// it already, the result is one more guard of the same grant.
    pub fn acquire(&self, request: &Request) -> Result<Option<Guard>> {
        if request.names.is_empty() {
            return Err(Error::Invalid("a request needs at least one name".into()));
        }
        if let Some(guard) = self.reenter(request)? {
            return Ok(Some(guard));
        }
        // Whatever the error, an earlier copy of the request may have been queued or granted.
        // If withdrawing fails too, an unseen grant lasts one lease.
        self.ask(request)
            .inspect_err(|_| _ = self.withdraw(request))
    }

    fn ask(&self, request: &Request) -> Result<Option<Guard>> {
        let (name, timeout) = (&request.names[0], self.client.timeout());
        let wait_ends = Instant::now() + request.wait;
        let give_up = wait_ends + timeout;
        let command =
            |_: Option<&Error>| Some(request.acquire(&self.id, wait_ends - Instant::now()));
        loop {
            match self.client.resend(name, timeout, give_up, command)? {
                (sent, Some((token, ttl_ms, waited_ms))) => {
                    let start = sent + Duration::from_millis(waited_ms);
                    let ttl = Duration::from_millis(ttl_ms);
                    // A reply that outlasted its lease grants nothing: ask again.
                    if Instant::now() < start + ttl {
                        return Ok(Some(self.hold(request, token, start, ttl)));
                    } else if give_up <= Instant::now() {
                        return Err(Error::Lost("the grant arrived after its lease".into()));
                    }
                }
                (_, None) if wait_ends <= Instant::now() => return Ok(None),
                (_, None) => {}
            }
        }
    }

    fn reenter(&self, request: &Request) -> Result<Option<Guard>> {
        for name in &request.names {
            let Some((lease, hold)) = locked(&self.holds).get(name).cloned() else {
                continue;
            };
            let Some(hold) = hold.upgrade() else {
                // Asking now could return the old token, for a late release to free.
                match settle(&lease, &self.holds) {
                    Ok(()) | Err(Error::Lost(_)) => continue,
                    Err(error) => return Err(error),
                }
            };
            let held = |name| lease.request.names.binary_search(name).is_ok();
            let lacks_mirror = request.mirror && !lease.request.mirror;
            if lease.request.mode != request.mode || lacks_mirror || !request.names.iter().all(held)
            {
                let name = name.escape_ascii();
                return Err(Error::Invalid(format!(
                    "this owner holds \"{name}\" in another mode, with other names or with no mirror"
                )));
            }
            return lease.deadline().map(|_| Some(Guard(hold)));
        }
        Ok(None)
    }

    fn hold(&self, request: &Request, token: u64, start: Instant, ttl: Duration) -> Guard {
        let (client, owner) = (self.client.clone(), self.id.clone());
        let lease = Arc::new(Lease::new(
            client,
            owner,
            request.clone(),
            token,
            start,
            ttl,
        ));
        if request.renew {
            timer::schedule(&lease);
        }
        let hold = Arc::new(Hold {
            lease,
            holds: self.holds.clone(),
            finished: false,
        });
        let entry = |name: &Vec<u8>| (name.clone(), (hold.lease.clone(), Arc::downgrade(&hold)));
        locked(&self.holds).extend(request.names.iter().map(entry));
        Guard(hold)
    }

    /// Leaves the queue after a request that failed, and gives back what it won.
    fn withdraw(&self, request: &Request) -> Result<()> {
        let name = &request.names[0];
        let mut cancel = cmd("LOCK.CANCEL");
        cancel.arg(name).arg(&self.id);
        let (timeout, now) = (self.client.timeout(), Instant::now());
        let reply = (self.client).resend(name, timeout, now, |_| Some(cancel.clone()))?;
        match reply.1 {
            Some(token) => self.hold(request, token, now, timeout).release(),
            None => Ok(()),
        }
    }
}

impl Guard {
    /// The fencing token. Send it with every write that the lock protects.
    pub fn token(&self) -> u64 {
        self.0.lease.token
    }

    /// The lease as it was last granted or renewed, which a policy may have changed.
    pub fn ttl(&self) -> Duration {
        self.0.lease.ttl()
    }

    /// Until when the lock may be relied on, or [`Error::Lost`]. It does not ask the server.
    pub fn deadline(&self) -> Result<Instant> {
        self.0.lease.deadline()
    }

    /// Why the last attempt to renew failed, if it did. The lease runs on to its deadline.
    pub fn renewal_error(&self) -> Option<Error> {
        self.0.lease.trouble()
    }

    /// Calls `notice` with the cause, on another thread, if the lock is lost before its release.
    pub fn on_lost(&self, notice: impl FnOnce(Error) + Send + 'static) {
        let lease = self.0.lease.clone();
        std::thread::spawn(move || {
            if let Some(End::Lost(why)) = lease.wait(None) {
                notice(Error::Lost(why));
            }
        });
    }

    /// As dropping the guard, but with [`Error::Lost`] if the lock did not last until now.
    pub fn release(self) -> Result<()> {
        let lease = self.0.lease.clone();
        match Arc::into_inner(self.0) {
            Some(mut hold) => hold.finish(),
            None => lease.deadline().map(drop),
        }
    }
}

impl Hold {
    fn finish(&mut self) -> Result<()> {
        self.finished = true;
        timer::cancel(&self.lease);
        let lasted = self.lease.stop();
        lasted.and(settle(&self.lease, &self.holds))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.finished {
            let _ = self.finish();
        }
    }
}

/// Releases on the server, and forgets the lease once the server has answered.
fn settle(lease: &Arc<Lease>, holds: &Holds) -> Result<()> {
    let released = lease.release();
    if matches!(released, Ok(()) | Err(Error::Lost(_))) {
        let mut holds = locked(holds);
        for name in &lease.request.names {
            if holds.get(name).is_some_and(|h| Arc::ptr_eq(&h.0, lease)) {
                holds.remove(name);
            }
        }
    }
    released
}
