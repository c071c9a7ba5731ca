//! Sets on servers with I/O threads, which may look for a command's keys off the main thread.
//! Nodes 0, 1 and 2 of a cluster serve the tags `{b}`, `{c}` and `{a}`.

use std::thread;
use std::time::{Duration, Instant};

use fencepost_tests::{
    Client, Deployment, Flavor, LONG, Reply, Server, ServerBuilder, each_flavor, eventually,
};

const CLIENTS: usize = 40;
/// A client stops at whichever of these comes first.
const ROUNDS: usize = 500;
const LOAD_TIME: Duration = Duration::from_secs(5);

const SCRIPT: &str = "return redis.pcall(unpack(ARGV))";

fn threaded(flavor: Flavor) -> ServerBuilder {
    Server::builder(flavor).args(flavor.io_threads())
}

/// Only some nodes get threads, because idle ones spin.
fn cluster(flavor: Flavor, replicated: bool, threaded_nodes: [usize; 2]) -> Deployment {
    Deployment::cluster(replicated, |node| match threaded_nodes.contains(&node) {
        true => threaded(flavor),
        false => Server::builder(flavor),
    })
}

/// Each command that takes a set, for these names.
fn set_commands(names: &[&str], token: i64) -> [String; 3] {
    let set = format!("{} {} alice", names.len(), names.join(" "));
    [
        format!("LOCK.MACQUIRE {set}"),
        format!("LOCK.MRENEW {set} {token}"),
        format!("LOCK.MRELEASE {set} {token}"),
    ]
}

/// A set of three, with `odd` at each position in turn.
fn at_each_position(odd: &str) -> impl Iterator<Item = String> {
    (0..3).flat_map(move |position| {
        let mut names = vec!["{b}x", "{b}y"];
        names.insert(position, odd);
        set_commands(&names, 1)
    })
}

/// The command's error when it is queued, or else what `EXEC` makes of it.
fn in_transaction(client: &mut Client, command: &str) -> Reply {
    let replies = client.pipeline(["MULTI", command, "EXEC"]);
    match &replies[1..] {
        [error @ Reply::Error(_), _] | [_, error @ Reply::Error(_)] => error.clone(),
        _ => replies[2].items()[0].clone(),
    }
}

/// The script declares no key, so that only the command's names can be at fault.
fn in_script(client: &mut Client, command: &str) -> Reply {
    let mut args = vec!["EVAL", SCRIPT, "0"];
    args.extend(command.split(' '));
    client.call(args)
}

#[track_caller]
fn assert_error(command: &str, reply: Reply, any_of: &[&str]) {
    assert!(
        matches!(&reply, Reply::Error(text) if any_of.iter().any(|part| text.contains(part))),
        "{command}: {reply:?}"
    );
}

#[track_caller]
fn assert_untouched(server: &Server) {
    assert_eq!(server.info_int("fencepost_grants"), 0);
}

/// Takes and frees sets, each of which shares a name with another client's. Counts the grants.
fn take_sets(mut client: Client, index: usize) -> usize {
    let start = Instant::now();
    let set = format!("2 {{b}}own:{index} {{b}}pair:{} owner:{index}", index / 2);
    let rounds = (0..ROUNDS).take_while(|_| start.elapsed() < LOAD_TIME);
    let mut last = 0;
    rounds
        .inspect(|_| {
            let token = client.take_set(&format!("{set} WAIT {LONG}"));
            assert!(token > last);
            last = token;
            assert!(client.call(format!("LOCK.MRENEW {set} {token}")).int() > 0);
            assert!(client.call(format!("LOCK.MRELEASE {set} {token}")).int() > 0);
        })
        .count()
}

#[test]
fn a_cluster_node_with_a_replica_serves_sets_to_many_clients() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, true, [0, 3]);
        let (primary, replica) = (&cluster.nodes[0], &cluster.nodes[3]);
        primary.ok("CONFIG SET fencepost.sync-timeout 30000");
        primary.ok("CONFIG RESETSTAT");
        let grants: usize = thread::scope(|scope| {
            let clients: Vec<_> = (0..CLIENTS)
                .map(|index| scope.spawn(move || take_sets(primary.client(), index)))
                .collect();
            clients.into_iter().map(|c| c.join().unwrap()).sum()
        });
        let threaded_reads = primary.info_int("io_threaded_reads_processed");
        println!("{flavor}: {grants} grants, {threaded_reads} threaded reads");
        assert!(threaded_reads > 0, "the I/O thread was never used");
        assert_eq!(primary.info_int("fencepost_grants"), grants as i64);

        primary.client().take_set("2 {b}x {b}y alice");
        replica.catch_up(primary);
        for node in [primary, replica] {
            eventually("only the last set is left", || {
                node.info_int("fencepost_locks") == 2
            });
        }
    });
}

#[test]
fn a_set_is_routed_by_every_name() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false, [0, 2]);
        let mut client = cluster.nodes[0].client();
        // What a script makes of MOVED and CROSSSLOT.
        let elsewhere = ["non local key", "same slot"];
        for command in set_commands(&["{a}x", "{a}y"], 1) {
            assert_error(&command, client.call(&command), &["MOVED"]);
            assert_error(&command, in_transaction(&mut client, &command), &["MOVED"]);
            assert_error(&command, in_script(&mut client, &command), &elsewhere);
        }
        // Node 0 serves `{f}` too.
        for command in at_each_position("{f}z") {
            assert_error(&command, client.call(&command), &["CROSSSLOT"]);
            let reply = in_transaction(&mut client, &command);
            assert_error(&command, reply, &["CROSSSLOT"]);
            assert_error(&command, in_script(&mut client, &command), &elsewhere);
        }
        // A server may first send the command to the node of its first name.
        for command in at_each_position("{a}z") {
            let mut reply = client.call(&command);
            if reply.is_error("MOVED") {
                reply = cluster.nodes[2].call(&command);
            }
            assert_error(&command, reply, &["CROSSSLOT"]);
            let reply = in_transaction(&mut client, &command);
            assert_error(&command, reply, &["CROSSSLOT", "MOVED"]);
            assert_error(&command, in_script(&mut client, &command), &elsewhere);
        }
        cluster.nodes.iter().for_each(|node| assert_untouched(node));

        // Shows that the refusals above were for the names.
        in_transaction(&mut client, "LOCK.MACQUIRE 2 {b}1 {b}2 alice").token();
        in_script(&mut client, "LOCK.MACQUIRE 2 {b}3 {b}4 alice").token();
    });
}

#[test]
fn a_set_is_checked_against_the_acl_by_every_name() {
    each_flavor(|flavor| {
        let (single, cluster) = (threaded(flavor).start(), cluster(flavor, false, [0, 1]));
        for server in [&single, &cluster.nodes[0]] {
            let mut client = server.client();
            client.ok("ACL SETUSER app on nopass ~{b}x ~{b}y %R~{b}read +@all");
            client.ok("AUTH app any");
            for command in at_each_position("{b}secret").chain(at_each_position("{b}read")) {
                assert_error(&command, client.call(&command), &["NOPERM"]);
                assert_error(&command, in_transaction(&mut client, &command), &["NOPERM"]);
                let reply = in_script(&mut client, &command);
                assert_error(&command, reply, &["ACL failure", "can't access"]);
            }
            assert_untouched(server);
            // Neither the count nor the owner is taken for a key.
            client.take_set("2 {b}x {b}y alice");
        }
    });
}

#[test]
fn a_set_in_a_half_moved_slot_is_served_only_where_the_locks_are() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false, [0, 1]);
        let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
        let token = source.client().take_set("2 {b}here {b}gone alice");
        // Redis routes a command by where keys of its names are.
        source.ok("MSET {b}here data {b}gone data");
        let slot = source.slot("{b}");
        source.begin_move(slot, target);
        source.migrate(&["{b}gone"], target);

        let names = ["{b}here", "{b}gone", "{b}free"];
        let pairs = names.into_iter().flat_map(|a| names.map(|b| [a, b]));
        let sets: Vec<_> = pairs.filter(|[a, b]| a != b).collect();
        let in_each_way = |node: &Server, first: &str, command: &str| {
            let directly = |client: &mut Client, command: &str| client.call(command);
            [directly, in_transaction, in_script].map(|send| {
                let mut client = node.client();
                client.ok(first);
                send(&mut client, command)
            })
        };
        let refusals = ["TRYAGAIN", "ASK", "MOVED", "non local key", "migrat"];
        let assert_no_rival = |node: &Server| {
            for [a, b] in &sets {
                let command = format!("LOCK.MACQUIRE 2 {a} {b} bob");
                let replies = in_each_way(node, "ASKING", &command).into_iter();
                for reply in replies.filter(|reply| !reply.is_nil()) {
                    assert_error(&command, reply, &refusals);
                }
            }
        };
        assert_no_rival(source);
        // This makes the target fetch the locks.
        assert!(cluster.route(0, "LOCK.ACQUIRE {b}gone bob").is_nil());
        assert_no_rival(target);
        for command in sets.iter().flat_map(|names| set_commands(names, token)) {
            for (node, first) in [(source, "PING"), (source, "ASKING"), (target, "PING")] {
                let what = format!("{first}, {command} on port {}", node.port());
                for reply in in_each_way(node, first, &command) {
                    assert_error(&what, reply, &refusals);
                }
            }
        }

        source.finish_move(slot, target);
        assert_untouched(target);
        let [_, renew, _] = set_commands(&["{b}here", "{b}gone"], token);
        assert!(target.call(renew).int() > 0);
        assert!(target.client().holders("{b}free").is_empty());
    });
}

/// Scripts and modules draw on one pool of clients, and Valkey 9.1 leaves its mark of a cross-slot
/// call on the client that made it.
#[test]
fn a_script_that_spans_slots_costs_no_holder_its_set() {
    each_flavor(|flavor| {
        let cluster = cluster(flavor, false, [0, 1]);
        let mut client = cluster.nodes[0].client();
        let token = client.take_set("2 {b}x {b}y alice");
        in_script(&mut client, "MSET {b}data 1 {f}data 2").error("ERR");
        client.ok(format!("LOCK.MRENEW 2 {{b}}x {{b}}y alice {token}"));
        assert_eq!(
            client.call(format!("LOCK.MRELEASE 2 {{b}}x {{b}}y alice {token}")),
            1
        );
    });
}
