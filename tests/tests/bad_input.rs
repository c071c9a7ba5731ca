//! Bad input gets a clear error and changes nothing, and no client can crash the server.

use fencepost_tests::{Client, LONG, Reply, Request, Server, each_flavor, each_server};
use rand::prelude::*;

/// Asserts an `ERR` that mentions `cause`, in any case.
#[track_caller]
fn assert_rejected(client: &mut Client, request: impl Request, cause: &str) {
    let shown = request.args().join(&b' ').escape_ascii().to_string();
    let reply = client.call(request);
    assert!(reply.is_error("ERR"), "{shown:.100}: {reply:?}");
    let error = reply.error("ERR").to_lowercase();
    assert!(
        error.contains(&cause.to_lowercase()),
        "{shown:.100}: no {cause:?} in {error:?}"
    );
}

/// Runs `test` beside the lock `held`, whose token it is given, and asserts that nothing changed.
fn changes_nothing(test: impl Fn(&mut Client, i64) + Sync) {
    each_server(|_, mut client| {
        let token = client.take("held alice");
        test(&mut client, token);
        assert_eq!(client.lock_count(), 1);
        assert_eq!(client.info_int("fencepost_grants"), 1);
        assert_eq!(client.info_int("fencepost_renewals"), 0);
        assert_eq!(client.info_int("fencepost_waiters"), 0);
        assert!(client.call(format!("LOCK.CHECK held {token}")).int() <= LONG);
        client.release("held alice", token);
    });
}

#[test]
fn wrong_arity() {
    changes_nothing(|client, token| {
        for (command, least) in [
            ("LOCK.ACQUIRE job bob", 3),
            ("LOCK.RENEW held alice 1", 4),
            ("LOCK.RELEASE held alice 1", 4),
            ("LOCK.CANCEL held alice", 3),
            ("LOCK.CHECK held 1", 3),
            ("LOCK.MACQUIRE 1 job bob", 4),
            ("LOCK.MRENEW 1 held alice 1", 5),
            ("LOCK.MRELEASE 1 held alice 1", 5),
            ("LOCK.INFO held", 2),
            ("LOCK.REVOKE held 1", 3),
            ("LOCK.RECOVERY STATUS", 2),
        ] {
            let words = command.args();
            for count in 1..least {
                assert_rejected(client, &words[..count], "wrong number of arguments");
            }
            assert_rejected(client, format!("{command} surplus"), "");
        }
        assert_rejected(
            client,
            format!("LOCK.RELEASE held alice {token} surplus"),
            "",
        );
        assert_rejected(
            client,
            format!("LOCK.MRELEASE 1 held alice {token} surplus"),
            "",
        );
    });
}

#[test]
fn bad_numbers() {
    changes_nothing(|client, token| {
        let never_valid = [
            "-1",
            "soon",
            "1.5",
            "1e3",
            "10ms",
            "",
            " 5",
            "5\0",
            "9223372036854775807",
            "18446744073709551617",
        ];
        let renew = format!("LOCK.RENEW held alice {token} TTL");
        let renew_set = format!("LOCK.MRENEW 1 held alice {token} TTL");
        for (prefix, cause, out_of_range) in [
            ("LOCK.ACQUIRE job bob TTL", "ttl", &["0", "86400001"][..]),
            ("LOCK.MACQUIRE 2 x y bob TTL", "ttl", &["0", "86400001"]),
            ("LOCK.ACQUIRE job bob WAIT", "wait", &[]),
            ("LOCK.ACQUIRE job bob QUEUE", "queue", &[]),
            ("LOCK.ACQUIRE job bob LIMIT", "limit", &["0", "100001"]),
            (&renew, "ttl", &["0", "86400001"]),
            (&renew_set, "ttl", &["0", "86400001"]),
            ("LOCK.RENEW held alice", "token", &[]),
            ("LOCK.RELEASE held alice", "token", &[]),
            ("LOCK.CHECK held", "token", &[]),
            ("LOCK.REVOKE held", "token", &[]),
        ] {
            for number in never_valid.iter().chain(out_of_range) {
                let mut request = prefix.args();
                request.push(number.as_bytes());
                assert_rejected(client, request, cause);
            }
        }
        assert_rejected(client, "LOCK.ACQUIRE job bob PRIORITY high", "priority");
        assert_rejected(client, "LOCK.TOP COUNT -1", "count");
        assert_rejected(client, "LOCK.LOG COUNT many", "count");
    });
}

#[test]
fn bad_options() {
    changes_nothing(|client, token| {
        for (options, cause) in [
            ("TTL", "ttl"),
            ("TTL 5 TTL 6", "ttl"),
            ("FOREVER", "forever"),
            ("WAIT 5 QUEUE 5", "queue"),
            ("SHARED LIMIT 2", "limit"),
        ] {
            assert_rejected(client, format!("LOCK.ACQUIRE job bob {options}"), cause);
            assert_rejected(client, format!("LOCK.MACQUIRE 2 x y bob {options}"), cause);
        }
        assert_rejected(
            client,
            format!("LOCK.RENEW held alice {token} WAIT 5"),
            "wait",
        );
        assert_rejected(client, "LOCK.TOP BY colour", "waiters");
        assert_rejected(client, "LOCK.RECOVERY SOON", "soon");
        // An echoed argument must not end the error's line and pose as a second reply.
        assert_rejected(
            client,
            ["LOCK.ACQUIRE", "job", "bob", "x\r\n:1\r\n\0%s%n"],
            "",
        );
        assert_eq!(client.call("PING"), "PONG");
    });
}

#[test]
fn names_owners_and_sets_out_of_bounds() {
    changes_nothing(|client, _| {
        let (long_name, long_owner) = ("n".repeat(1025), "o".repeat(257));
        assert_rejected(client, ["LOCK.ACQUIRE", &long_name, "bob"], "name");
        assert_rejected(
            client,
            ["LOCK.MACQUIRE", "2", "x", &long_name, "bob"],
            "name",
        );
        assert_rejected(client, ["LOCK.ACQUIRE", "job", &long_owner], "owner");
        assert_rejected(client, ["LOCK.ACQUIRE", "job", ""], "owner");
        for numkeys in ["0", "-1", "two", "3", "4", "9223372036854775807"] {
            assert_rejected(client, format!("LOCK.MACQUIRE {numkeys} x y bob"), "");
            assert_rejected(client, format!("LOCK.MRENEW {numkeys} x y bob 1"), "");
            assert_rejected(client, format!("LOCK.MRELEASE {numkeys} x y bob 1"), "");
        }
        let names: String = (0..1025).map(|n| format!("{n} ")).collect();
        assert_rejected(client, format!("LOCK.MACQUIRE 1025 {names} bob"), "1024");
    });
}

#[test]
fn clients_cannot_send_the_replication_command() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor)
            .args("--appendonly yes --appendfsync always")
            .start();
        let mut client = server.client();
        let token = client.take("job alice");
        client.release("job alice", token);

        // Genuine records, so that a refusal is not merely the decoder's.
        let aof =
            std::fs::read(server.dir().join("appendonlydir/appendonly.aof.1.incr.aof")).unwrap();
        let mut aof = aof.as_slice();
        let records: Vec<_> = std::iter::from_fn(|| Reply::read_from(&mut aof).ok())
            .filter(|command| {
                command.items()[0]
                    .bytes()
                    .eq_ignore_ascii_case(b"LOCK.APPLY")
            })
            .collect();
        assert!(!records.is_empty());

        for record in &records {
            let record: Vec<_> = record.items().iter().map(Reply::bytes).collect();
            let script = [
                &"EVAL".args(),
                &[b"return redis.call(unpack(ARGV))".as_slice(), b"0"][..],
                &record,
            ]
            .concat();
            let mut replies = client.pipeline([
                record.clone(),
                script,
                "MULTI".args(),
                record,
                "EXEC".args(),
            ]);
            let in_multi = replies.pop().unwrap();
            let in_multi = if let Reply::Array(results) = &in_multi {
                &results[0]
            } else {
                &in_multi
            };
            for reply in [&replies[0], &replies[1], in_multi] {
                assert!(matches!(reply, Reply::Error(_)), "{reply:?}");
            }
            assert!(client.holders("job").is_empty());
        }
    });
}

#[test]
fn random_commands_neither_crash_nor_panic() {
    const COMMANDS: &str = "LOCK.ACQUIRE LOCK.ACQUIRE LOCK.ACQUIRE LOCK.MACQUIRE LOCK.RENEW LOCK.MRENEW \
        LOCK.RELEASE LOCK.MRELEASE LOCK.CANCEL LOCK.CHECK LOCK.INFO LOCK.TOP LOCK.LOG LOCK.REVOKE \
        LOCK.RECOVERY LOCK.DOCTOR LOCK.APPLY LOCK.PROBE DEL SET RENAME MOVE SWAPDB SELECT PEXPIRE";
    const WORDS: &str =
        "0 1 1 1 2 2 2 3 3 -1 TTL QUEUE SHARED LIMIT MIRROR PRIORITY BY COUNT \0 9007199254740992";
    each_server(|server, mut client| {
        let mut random = StdRng::seed_from_u64(2);
        let (commands, words) = (COMMANDS.args(), WORDS.args());
        let mut token = String::from("1");
        let mut grants = 0;
        for _ in 0..200 {
            let mut request = |_| {
                let mut request = vec![*commands.choose(&mut random).unwrap()];
                for _ in 0..random.random_range(0..6) {
                    request.push(if random.random_ratio(1, 8) {
                        token.as_bytes()
                    } else {
                        words.choose(&mut random).unwrap()
                    });
                }
                // Valkey 9.1 with I/O threads dies of one of its own commands that lacks a key.
                if !request[0].starts_with(b"LOCK.") {
                    request.resize(request.len().max(3), b"1");
                }
                request
            };
            let requests: Vec<_> = (0..100).map(&mut request).collect();
            for reply in client.pipeline(requests) {
                if let Reply::Array(items) = reply
                    && let [Reply::Int(granted), _, _] = items[..]
                {
                    token = granted.to_string();
                    grants += 1;
                }
            }
        }
        assert!(grants > 20, "only {grants} requests were granted");
        assert!(!server.log().contains("panic"), "{}", server.log());
        client.take("afterwards alice");
    });
}
