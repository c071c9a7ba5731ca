//! A million names: nothing is left behind, and no view walks them all.

use std::time::{Duration, Instant};

use fencepost_tests::{Client, Reply, each_server, eventually};

const NAMES: usize = 1_000_000;
const BATCH: usize = 2_000;
/// Covers the bounded memory of ended grants. One word left per name would exceed it.
const SLACK_BYTES: i64 = 6 << 20;

fn for_every_name(
    client: &mut Client,
    command: impl Fn(usize) -> String,
    read: impl Fn(&Reply) -> i64,
) -> Vec<i64> {
    let mut results = Vec::with_capacity(NAMES);
    for start in (0..NAMES).step_by(BATCH) {
        results.extend(
            client
                .pipeline((start..start + BATCH).map(&command))
                .iter()
                .map(&read),
        );
    }
    results
}

fn assert_nothing_is_left(client: &mut Client, memory_before: i64) {
    eventually("every lock is gone", || client.lock_count() == 0);
    eventually("the memory is returned", || {
        client.info_int("used_memory") < memory_before + SLACK_BYTES
    });
}

/// The best of many tries, which a busy machine does not inflate.
fn fastest(client: &mut Client, command: &str) -> Duration {
    let time = |_| {
        let start = Instant::now();
        client.ok(command);
        start.elapsed()
    };
    (0..50).map(time).min().expect("there were tries")
}

#[test]
fn a_million_locks_are_viewed_without_a_stall_and_freed_without_a_trace() {
    each_server(|_, mut client| {
        let memory_before = client.info_int("used_memory");
        let tokens = for_every_name(
            &mut client,
            |n| format!("LOCK.ACQUIRE job:{n} o{n} TTL 3600000"),
            Reply::token,
        );
        assert!(tokens.is_sorted_by(|a, b| a < b));
        assert_eq!(client.info_int("fencepost_locks"), NAMES as i64);

        for view in [
            "LOCK.TOP",
            "LOCK.TOP BY wait",
            "LOCK.TOP BY hold",
            "LOCK.LOG",
            "LOCK.DOCTOR",
            "INFO fencepost",
        ] {
            let time = fastest(&mut client, view);
            assert!(time < Duration::from_millis(10), "{view} takes {time:?}");
        }

        let released = for_every_name(
            &mut client,
            |n| format!("LOCK.RELEASE job:{n} o{n} {}", tokens[n]),
            Reply::int,
        );
        assert!(released.iter().all(|&answer| answer == 1));
        assert_nothing_is_left(&mut client, memory_before);
    });
}

#[test]
fn a_million_locks_expire_without_a_trace() {
    each_server(|_, mut client| {
        let memory_before = client.info_int("used_memory");
        for_every_name(
            &mut client,
            |n| format!("LOCK.ACQUIRE job:{n} o{n} TTL 2000"),
            Reply::token,
        );
        assert_nothing_is_left(&mut client, memory_before);
        assert_eq!(client.info_int("fencepost_expiries"), NAMES as i64);
    });
}
