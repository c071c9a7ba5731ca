//! Caps every TTL at 10 s, and serves waiters by priority.

use fencepost_policy::{Grant, Refusal, Request, export};

const TTL_MAX_MS: u32 = 10_000;

#[derive(Default)]
struct Priority;

impl Priority {
    fn on_acquire(&mut self, request: &Request) -> Result<Grant, Refusal> {
        Ok(Grant::ttl(request.ttl_ms().min(TTL_MAX_MS)))
    }

    fn on_renew(&mut self, request: &Request) -> Result<u32, Refusal> {
        Ok(request.ttl_ms().min(TTL_MAX_MS))
    }

    /// A point of priority is worth a minute of waiting, so nobody waits for ever.
    fn on_queue(&mut self, request: &Request) -> i64 {
        request.now_ms - i64::from(request.priority) * 60_000
    }
}

export!(Priority: on_acquire, on_renew, on_queue);

#[test]
fn a_long_ttl_is_capped() {
    let request = Request {
        requested_ttl_ms: Some(60_000),
        ..Request::default()
    };
    assert_eq!(Priority.on_acquire(&request), Ok(Grant::ttl(10_000)));
}
