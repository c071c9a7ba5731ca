//! After any mix of lock commands and ordinary key commands, every copy of the data agrees.

use fencepost_tests::{Client, LONG, Reply, Server, each_flavor};
use rand::prelude::*;

const NAMES: [&str; 4] = ["w", "x", "y", "z"];
const ROUNDS: u64 = 40;

/// Every hold, as `db name owner token mode`, and what the keys of those names have.
fn holds(client: &mut Client) -> Vec<String> {
    let mut holds = Vec::new();
    for db in 0..2 {
        client.ok(format!("SELECT {db}"));
        for name in NAMES {
            let (info, value) = (client.ok(["LOCK.INFO", name]), client.ok(["GET", name]));
            holds.extend((!value.is_nil()).then(|| format!("{db} {name} has {value:?}")));
            for holder in info.field("holders").items() {
                let [owner, token, mode] = ["owner", "token", "mode"].map(|key| holder.field(key));
                holds.push(format!("{db} {name} {owner:?} {token:?} {mode:?}"));
            }
        }
    }
    holds.sort();
    holds
}

fn random_command(client: &mut Client, random: &mut StdRng) -> String {
    let [name, other] = NAMES.choose_multiple_array(random).unwrap();
    let owner = ["alice", "bob", "carol"].choose(random).unwrap();
    let kind = ["", "MIRROR", "SHARED", "LIMIT 2"].choose(random).unwrap();
    let token = match client.call(["LOCK.CANCEL", name, owner]) {
        Reply::Int(token) => token,
        _ => 1,
    };
    match random.random_range(0..24) {
        0..6 => format!("LOCK.ACQUIRE {name} {owner} {kind} TTL {LONG}"),
        6..9 => format!("LOCK.MACQUIRE 2 {name} {other} {owner} {kind} TTL {LONG}"),
        9..12 => format!("LOCK.RELEASE {name} {owner} {token}"),
        12 => format!("LOCK.MRELEASE 2 {name} {other} {owner} {token}"),
        13 => format!("LOCK.RENEW {name} {owner} {token}"),
        14 => format!("LOCK.REVOKE {name} {token}"),
        15 | 16 => format!("DEL {name}"),
        17 => format!("SET {name} data"),
        18 => format!("RENAME {name} {other}"),
        19 => format!("MOVE {name} {}", random.random_range(0..2)),
        20 => format!("SELECT {}", random.random_range(0..2)),
        21 => format!("EXPIRE {name} 0"),
        22 => "SWAPDB 0 1".into(),
        _ => "FLUSHDB".into(),
    }
}

#[test]
fn primary_replica_snapshot_and_aof_agree() {
    each_flavor(|flavor| {
        let primary = Server::builder(flavor)
            .args("--appendonly yes --fencepost.sync-replicas 0")
            .start();
        let replica = primary.replica();
        let mut holds_compared = 0;
        for seed in 0..ROUNDS {
            let mut random = StdRng::seed_from_u64(seed);
            let mut client = primary.client();
            let mut history = Vec::new();
            for _ in 0..25 {
                // Commands in one write leave the module no turn of the event loop between them.
                let burst: Vec<_> = (0..4)
                    .map(|_| random_command(&mut client, &mut random))
                    .collect();
                client.pipeline(&burst);
                history.extend(burst);
            }

            let expected = holds(&mut client);
            holds_compared += client.lock_count();
            replica.catch_up(&primary);
            assert_eq!(
                holds(&mut replica.client()),
                expected,
                "replica, after {history:?}"
            );
            let reload = ["DEBUG LOADAOF", "DEBUG RELOAD"][seed as usize % 2];
            client.ok(reload);
            assert_eq!(holds(&mut client), expected, "{reload}, after {history:?}");
            client.pipeline([
                "SELECT 0",
                "LOCK.PURGE *",
                "SELECT 1",
                "LOCK.PURGE *",
                "FLUSHALL",
            ]);
            assert_eq!(client.lock_count(), 0);
        }
        assert!(
            holds_compared > ROUNDS as i64,
            "the rounds left too few holds to compare"
        );
    });
}
