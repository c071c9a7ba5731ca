//! The heaviest work that the limits allow is all done, and what passes them is refused.
//! `core/tests/steps.rs` counts the work of each step, and `make bench` times it.

use fencepost_core::bounds::{CALLERS, SET_BYTES, SET_NAMES};
use fencepost_tests::{Client, LONG, Server, each_flavor, each_server};

fn set(name_bytes: usize) -> String {
    let names = (0..SET_NAMES).map(|index| format!(" {index:0name_bytes$}"));
    format!("{SET_NAMES}{}", String::from_iter(names))
}

#[test]
fn many_large_shared_sets_are_shown_and_then_all_granted_in_order() {
    each_server(|server, mut client| {
        let names = set(4);
        let token = client.take_set(&format!("{names} writer"));
        let wait = |index| server.set_waiter(&format!("{names} reader:{index} SHARED"));
        let mut readers: Vec<_> = (0..60).map(wait).collect();
        let info = client.ok("LOCK.INFO 0500");
        let reasons = (info.field("waiters").items().iter())
            .map(|waiter| waiter.field("blocked_by").column("owner"));
        assert!(reasons.eq(vec![["writer"]; readers.len()]));

        assert_eq!(
            client.call(format!("LOCK.MRELEASE {names} writer {token}")),
            1
        );
        assert!(
            readers
                .iter_mut()
                .map(|reader| reader.read().token())
                .is_sorted()
        );
    });
}

#[test]
fn abandoned_sets_are_bounded_by_names_and_by_time() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor)
            .args("--fencepost.max-waiters 3000")
            .start();
        let names = set(4);
        server.client().take_set(&format!("{names} holder"));
        let queue =
            |owner: &str, ms: i64| server.call(format!("LOCK.MACQUIRE {names} {owner} QUEUE {ms}"));
        assert!(
            queue("endless", u32::MAX.into())
                .error("ERR")
                .contains("from 1 to 600000")
        );
        assert!(queue("first", LONG).is_nil() && queue("second", LONG).is_nil());
        assert!(
            queue("third", LONG)
                .error("QUEUEFULL")
                .contains("max-waiters")
        );
        assert!(queue("second", 1).is_nil());
        server.await_waiters(1);
        assert!(queue("third", LONG).is_nil());
    });
}

#[test]
fn a_sets_names_are_bounded_in_all() {
    each_server(|_, mut client| {
        let longest = SET_BYTES / SET_NAMES;
        let refusal = client.call(format!("LOCK.MACQUIRE {} alice", set(longest + 1)));
        assert!(refusal.error("ERR").contains(&SET_BYTES.to_string()));
        client.take_set(&format!("{} alice", set(longest)));
    });
}

#[test]
fn hundreds_of_blocked_clients_all_hear_of_their_grants_and_timeouts() {
    each_server(|server, mut client| {
        let token = client.take("job writer");
        let ask = |request: String| {
            let mut client = server.client();
            client.send(request);
            client
        };
        let ask_all = |rest: &str| -> Vec<Client> {
            (0..300)
                .map(|index| ask(format!("LOCK.ACQUIRE job {index}:{rest}")))
                .collect()
        };
        assert!(
            ask_all("hasty WAIT 300")
                .iter_mut()
                .all(|it| it.read().is_nil())
        );
        let mut readers = ask_all(&format!("reader SHARED WAIT {LONG}"));
        server.await_waiters(readers.len());
        client.release("job writer", token);
        assert!(
            readers
                .iter_mut()
                .all(|reader| reader.read().token() > token)
        );
    });
}

#[test]
fn a_request_waits_on_its_latest_connections_only() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        let mut resends: Vec<_> = (0..=CALLERS).map(|_| server.waiter("job bob")).collect();
        assert!(resends.remove(0).read().is_nil());
        client.release("job alice", token);
        assert!(
            resends
                .iter_mut()
                .all(|resend| resend.read().token() > token)
        );
    });
}
