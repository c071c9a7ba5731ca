//! Sets of names: all or nothing, in any order, under one token.

use std::sync::Mutex;
use std::thread;

use fencepost_tests::{LONG, Reply, Server, each_flavor, each_server};
use rand::prelude::*;

#[test]
fn a_set_is_granted_whole_under_one_token() {
    each_server(|_, mut client| {
        let token = client.take_set("4 z x y x alice");
        assert_eq!(client.lock_count(), 3);
        assert!(
            client
                .call(format!("LOCK.MRENEW 3 x y z alice {token} TTL 900000"))
                .int()
                > LONG
        );
        for name in ["x", "y", "z"] {
            assert!(client.call(format!("LOCK.CHECK {name} {token}")).int() > LONG);
            client.assert_refused(&format!("{name} bob"));
        }
        assert_eq!(
            client.call(format!("LOCK.MRELEASE 4 y y z x alice {token}")),
            1
        );
        assert_eq!(client.lock_count(), 0);
    });
}

#[test]
fn the_largest_set_is_handed_on_whole() {
    each_server(|server, mut client| {
        let forward: String = (0..1024).map(|n| format!("n{n} ")).collect();
        let backward: String = (0..1024).rev().map(|n| format!("n{n} ")).collect();
        let token = client.take_set(&format!("1024 {forward} alice"));
        let mut bob = server.set_waiter(&format!("1024 {backward} bob"));
        assert_eq!(
            client.call(format!("LOCK.MRELEASE 1024 {backward} alice {token}")),
            1
        );
        let token = bob.read().token();
        assert_eq!(client.lock_count(), 1024);
        assert_eq!(
            bob.call(format!("LOCK.MRELEASE 1024 {forward} bob {token}")),
            1
        );
    });
}

#[test]
fn a_set_that_is_refused_or_gives_up_leaves_nothing() {
    each_server(|_, mut client| {
        client.take("y holder");
        for options in ["", "WAIT 50"] {
            assert_eq!(
                client.call(format!("LOCK.MACQUIRE 3 x y z alice {options}")),
                Reply::Nil
            );
            assert_eq!(client.lock_count(), 1);
            assert_eq!(client.info_int("fencepost_waiters"), 0);
        }
    });
}

#[test]
fn a_waiting_set_holds_nothing_and_is_not_starved_by_single_requests() {
    each_server(|server, mut client| {
        let (x, y) = (client.take("x first"), client.take("y second"));
        let mut set = server.set_waiter("2 x y alice");
        let mut single = server.waiter("x bob");

        client.release("x first", x);
        assert!(client.holders("x").is_empty());
        client.assert_refused("x carol");
        client.release("y second", y);

        let token = set.read().token();
        assert_eq!(client.waiters("x"), ["bob"]);
        set.ok(format!("LOCK.MRELEASE 2 x y alice {token}"));
        assert!(single.read().token() > token);
    });
}

#[test]
fn a_set_that_leaves_the_queue_unblocks_those_behind_it() {
    each_server(|server, mut client| {
        client.take("y holder");

        let mut set = server.set_waiter("2 x y cancelled");
        let mut single = server.waiter("x bob");
        assert_eq!(client.call("LOCK.CANCEL y cancelled"), Reply::Nil);
        assert_eq!(set.read(), Reply::Nil);
        client.release("x bob", single.read().token());

        let set = server.set_waiter("2 x y disconnected");
        let mut single = server.waiter("x bob");
        drop(set);
        client.release("x bob", single.read().token());

        assert_eq!(
            client.call("LOCK.MACQUIRE 2 x y lapsed QUEUE 100"),
            Reply::Nil
        );
        client.take("x bob WAIT 600000");
    });
}

#[test]
fn a_set_that_lost_a_member_renews_nothing_and_releases_the_rest() {
    each_server(|_, mut client| {
        let token = client.take_set("3 x y z alice");
        assert_eq!(client.call(format!("LOCK.REVOKE y {token}")), 1);
        client.take("y bob");

        client
            .call(format!("LOCK.MRENEW 3 x y z alice {token} TTL 900000"))
            .assert_not_held("revoked");
        for name in ["x", "z"] {
            assert!(client.call(format!("LOCK.CHECK {name} {token}")).int() <= LONG);
        }
        client
            .call(format!("LOCK.MRELEASE 3 x y z alice {token}"))
            .assert_not_held("revoked");
        assert_eq!(client.lock_count(), 1);
        assert_eq!(client.holders("y"), ["bob"]);
    });
}

#[test]
fn single_name_commands_act_on_one_member() {
    each_server(|_, mut client| {
        let token = client.take_set("3 x y z alice");
        assert_eq!(client.take("x alice"), token);
        client.ok(format!("LOCK.RENEW x alice {token} TTL 900000"));
        assert!(client.call(format!("LOCK.CHECK y {token}")).int() <= LONG);
        let left = client
            .call(format!("LOCK.MRENEW 2 x y alice {token}"))
            .int();
        assert!(
            left <= LONG,
            "a set lasts as long as its shortest member, not {left}"
        );

        client.release("z alice", token);
        assert!(client.take("z bob") > token);
        assert_eq!(client.holders("y"), ["alice"]);
    });
}

#[test]
fn a_set_may_not_overlap_its_owners_other_holds() {
    each_server(|_, mut client| {
        client.take("x alice");
        client.take("y alice");
        client.take_set("2 v w alice SHARED");
        for request in [
            "2 x z alice",
            "2 x y alice WAIT 600000",
            "2 v w alice",
            "3 u v w alice SHARED",
        ] {
            assert!(
                client
                    .call(format!("LOCK.MACQUIRE {request}"))
                    .is_error("LOCKMODE"),
                "{request}"
            );
        }
        assert_eq!(client.lock_count(), 4);
    });
}

#[test]
fn an_expired_set_frees_every_name() {
    each_server(|_, mut client| {
        let stale = client.call("LOCK.MACQUIRE 2 x y alice TTL 100").token();
        assert!(client.take_set("2 y x bob WAIT 600000") > stale);
        client
            .call(format!("LOCK.MRELEASE 2 x y alice {stale}"))
            .assert_not_held("expired");
        assert_eq!(client.holders("x"), ["bob"]);
    });
}

#[test]
fn callers_that_ask_for_overlapping_sets_in_any_order_all_finish() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let last_tokens = [0; 4].map(Mutex::new);
        thread::scope(|scope| {
            for owner in 0..6 {
                let (mut client, last_tokens) = (server.client(), &last_tokens);
                scope.spawn(move || {
                    let mut random = StdRng::seed_from_u64(owner);
                    let mut names = [0, 1, 2, 3];
                    for _ in 0..100 {
                        names.shuffle(&mut random);
                        let names = &names[..random.random_range(1..=3)];
                        let list: String = names.iter().map(|name| format!("{name} ")).collect();
                        let set = format!("{} {list} {owner}", names.len());
                        let token = client.take_set(&format!("{set} WAIT {LONG}"));

                        let mut held: Vec<_> = names
                            .iter()
                            .map(|&name| last_tokens[name].try_lock().expect("two holders at once"))
                            .collect();
                        for last in &mut held {
                            assert!(token > **last);
                            **last = token;
                        }
                        client.ok(format!("LOCK.MRENEW {set} {token}"));
                        drop(held);
                        assert_eq!(client.call(format!("LOCK.MRELEASE {set} {token}")), 1);
                    }
                });
            }
        });
        assert_eq!(server.client().lock_count(), 0);
    });
}
