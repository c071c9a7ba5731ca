//! One exclusive lock: its grant, token, renewal, check, release and end.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use fencepost_tests::{LONG, Reply, Server, each_flavor, each_server, eventually};

#[test]
fn a_lock_has_one_holder_at_a_time_in_both_protocols() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        for protocol in [2, 3] {
            let mut client = server.client();
            client.ok(format!("HELLO {protocol}"));
            let (token, ttl, _) = client.call("LOCK.ACQUIRE job alice TTL 90000").grant();
            assert!((1..1 << 53).contains(&token), "token {token}");
            assert!((89_999..=90_000).contains(&ttl), "ttl {ttl}");
            client.assert_refused("job bob");
            client.assert_refused("job bob WAIT 0");
            assert!(client.waiters("job").is_empty());
            assert_eq!(
                matches!(client.ok("LOCK.INFO job"), Reply::Map(_)),
                protocol == 3
            );

            client.release("job alice", token);
            assert_eq!(client.lock_count(), 0);
            let next = client.take("job bob");
            assert!(next > token);
            client.release("job bob", next);
        }
    });
}

#[test]
fn keywords_take_any_case_and_order() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        for (name, options) in [
            "ttl 70000 Wait 5 priority -3",
            "PRIORITY 9 qUeUe 50 Ttl 70000",
        ]
        .iter()
        .enumerate()
        {
            let (_, ttl, _) = server
                .call(format!("lock.acquire {name} alice {options}"))
                .grant();
            assert!((69_999..=70_000).contains(&ttl), "ttl {ttl}");
        }
    });
}

#[test]
fn renewal_extends_and_never_shortens() {
    each_server(|_, mut client| {
        let token = client.call("LOCK.ACQUIRE job alice TTL 100000").token();
        let renew = format!("LOCK.RENEW job alice {token}");
        let check = format!("LOCK.CHECK job {token}");

        eventually("time passes", || client.call(&check).int() < 99_900);
        let own_ttl = client.call(&renew).int();
        assert!(
            (99_900..=100_000).contains(&own_ttl),
            "the grant's own TTL, not {own_ttl}"
        );

        assert!(client.call(format!("{renew} TTL 500000")).int() > 499_000);
        for command in [format!("{renew} TTL 1"), renew, check] {
            let left = client.call(&command).int();
            assert!((400_000..=500_000).contains(&left), "{command}: {left}");
        }
    });
}

#[test]
fn a_renewed_lease_outlives_its_first_deadline() {
    each_server(|_, mut client| {
        // A script cannot wait for the sync that the first long lease needs.
        client.take("first alice");
        // A script does both steps at once, so a slow machine cannot lose the short lease.
        let script = "local token = redis.call('LOCK.ACQUIRE', KEYS[1], 'alice', 'TTL', 1000)[1]
                      redis.call('LOCK.RENEW', KEYS[1], 'alice', token, 'TTL', 600000)
                      return token";
        let token = client.call(["EVAL", script, "1", "job"]).int();
        client.assert_refused("job bob WAIT 1300");
        client.release("job alice", token);
    });
}

#[test]
fn only_the_holder_with_its_token_renews_or_releases() {
    each_server(|server, mut client| {
        let token = client.take("job alice");
        for verb in ["RENEW", "RELEASE"] {
            client
                .call(format!("LOCK.{verb} job bob {token}"))
                .assert_not_held("held by another owner");
            client
                .call(format!("LOCK.{verb} job alice {}", token + 1))
                .error("NOTHELD");
            client
                .call(format!("LOCK.{verb} other alice {token}"))
                .assert_not_held("no record of this grant");
        }
        client
            .call(format!("LOCK.CHECK job {}", token - 1))
            .error("NOTHELD");
        assert_eq!(client.lock_count(), 1);
        // The owner holds the lock, and not its connection.
        drop(client);
        server.client().release("job alice", token);
    });
}

#[test]
fn a_holder_whose_lease_ran_out_is_told_so_by_every_command() {
    each_server(|_, mut client| {
        let stale = client.take_and_lose("job", "alice");
        client
            .call(format!("LOCK.RENEW job alice {stale}"))
            .assert_not_held("expired");
        assert!(
            client.holders("job").is_empty(),
            "a renewal re-created the lease"
        );

        let token = client.take("job bob");
        assert!(token > stale);
        for command in ["RENEW job alice", "CHECK job", "RELEASE job alice"] {
            client
                .call(format!("LOCK.{command} {stale}"))
                .assert_not_held("expired");
        }
        client.release("job bob", token);
    });
}

#[test]
fn a_lease_is_not_cut_short() {
    each_server(|_, mut client| {
        let sent = Instant::now();
        let (_, ttl, waited) = client.call("LOCK.ACQUIRE job alice TTL 300").grant();
        eventually("bob is granted", || {
            !client.call("LOCK.ACQUIRE job bob TTL 600000").is_nil()
        });
        assert!(sent.elapsed() >= Duration::from_millis((waited + ttl) as u64));
    });
}

#[test]
fn check_aborts_a_script_that_it_guards() {
    each_server(|_, mut client| {
        let script =
            "redis.call('LOCK.CHECK', KEYS[1], ARGV[1]) return redis.call('INCR', KEYS[2])";
        let token = client.take("job alice");
        let guarded = ["EVAL", script, "2", "job", "count", &token.to_string()];
        assert_eq!(client.call(guarded), 1);
        client.release("job alice", token);
        client.call(guarded).error("NOTHELD");
        assert_eq!(client.call("GET count"), "1");
    });
}

#[test]
fn names_and_owners_are_bytes() {
    each_server(|_, mut client| {
        let every_byte: Vec<u8> = (0..=255).collect();
        let longest_name = every_byte.repeat(4);
        let names: [&[u8]; 5] = [b"a", b"a\0b", b"a\0c", b"\r\n+OK\r\n\xff", &longest_name];
        for name in names {
            let token = client
                .call([b"LOCK.ACQUIRE", name, &every_byte])
                .token()
                .to_string();
            let info = client.ok([b"LOCK.INFO", name]);
            assert_eq!(
                info.field("holders").items()[0].field("owner").bytes(),
                every_byte
            );
            client
                .call([b"LOCK.RELEASE", name, b"\0", token.as_bytes()])
                .error("NOTHELD");
            assert!(
                client
                    .call([b"LOCK.RENEW", name, &every_byte, token.as_bytes()])
                    .int()
                    > 0
            );
        }
        assert_eq!(client.lock_count(), names.len() as i64);
        // A keyword is an ordinary name or owner where a name or an owner belongs.
        let token = client.take("TTL WAIT");
        client.release("TTL WAIT", token);
    });
}

#[test]
fn contending_clients_never_overlap_and_their_tokens_rise() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let last_token = Mutex::new(0);
        thread::scope(|scope| {
            for owner in 0..8 {
                let (mut client, last_token) = (server.client(), &last_token);
                scope.spawn(move || {
                    for _ in 0..100 {
                        let token = client.take(&format!("job {owner} WAIT {LONG}"));
                        let mut last = last_token.try_lock().expect("two holders at once");
                        assert!(token > *last);
                        *last = token;
                        client.ok(format!("LOCK.CHECK job {token}"));
                        drop(last);
                        client.release(&format!("job {owner}"), token);
                    }
                });
            }
        });
        assert_eq!(server.info_int("fencepost_grants"), 800);
        assert_eq!(server.client().lock_count(), 0);
    });
}
