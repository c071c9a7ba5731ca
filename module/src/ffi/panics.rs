//! No panic crosses into Redis, and none is forgotten.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

static FIRST: OnceLock<String> = OnceLock::new();
static COUNT: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Only the hook is told where a panic began.
    static LATEST: RefCell<String> = const { RefCell::new(String::new()) };
}

/// The hook is this library's own, as each module has a copy of the standard library.
pub(super) fn set_hook() {
    std::panic::set_hook(Box::new(|panic| {
        _ = LATEST.try_with(|latest| latest.replace(panic.to_string().replace('\n', " ")));
    }));
}

/// Runs module code for Redis. A panic gives `None`.
#[inline(always)]
pub fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work))
        .inspect_err(|_| record())
        .ok()
}

/// Only the first is logged, since it may recur at every turn of the event loop.
#[cold]
fn record() {
    COUNT.fetch_add(1, Relaxed);
    FIRST.get_or_init(|| {
        let what = LATEST.take();
        super::warn(&format!("stopped granting after an internal error: {what}"));
        what
    });
}

/// How many panics have been caught.
#[inline]
pub fn panic_count() -> u64 {
    COUNT.load(Relaxed)
}

/// The first one's message and place.
pub fn first_panic() -> Option<&'static str> {
    FIRST.get().map(String::as_str)
}
