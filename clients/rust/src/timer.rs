//! One thread that starts watchdogs when their first renewal is due. Most locks are released
//! before then, and so never pay for a thread of their own.

use crate::client::locked;
use crate::lease::Lease;
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, Once};
use std::thread;
use std::time::{Duration, Instant};

struct Agenda {
    due: BTreeMap<(Instant, usize), Arc<Lease>>,
    /// When the thread will look again if nobody wakes it.
    alarm: Option<Instant>,
}

static AGENDA: Mutex<Agenda> = Mutex::new(Agenda {
    due: BTreeMap::new(),
    alarm: None,
});
static CHANGED: Condvar = Condvar::new();

pub(crate) fn schedule(lease: &Arc<Lease>) {
    static START: Once = Once::new();
    START.call_once(|| drop(thread::spawn(run)));
    let mut agenda = locked(&AGENDA);
    agenda.due.insert(key(lease), lease.clone());
    if agenda.alarm.is_none_or(|alarm| lease.first_renewal < alarm) {
        agenda.alarm = Some(lease.first_renewal);
        CHANGED.notify_one();
    }
}

pub(crate) fn cancel(lease: &Arc<Lease>) {
    locked(&AGENDA).due.remove(&key(lease));
}

fn key(lease: &Arc<Lease>) -> (Instant, usize) {
    (lease.first_renewal, Arc::as_ptr(lease).addr())
}

fn run() {
    loop {
        let mut agenda = locked(&AGENDA);
        let now = Instant::now();
        if let Some(first) = agenda.due.first_entry().filter(|e| e.key().0 <= now) {
            let lease = first.remove();
            drop(agenda);
            // Without a thread the lease runs out, which its guard reports as any other loss.
            let watchdog = thread::Builder::new().name("fencepost-watchdog".into());
            let _ = watchdog.spawn(move || lease.keep_alive());
            continue;
        }
        let next = agenda.due.keys().next().map(|key| key.0);
        agenda.alarm = next.or(agenda.alarm.filter(|&alarm| alarm > now));
        let sleep = agenda.alarm.map_or(Duration::MAX, |alarm| alarm - now);
        drop(CHANGED.wait_timeout(agenda, sleep));
    }
}
