//! The module fits in with the server's own tools: introspection, ACLs, configs, events, databases.

use fencepost_tests::{Flavor, Reply, Server, each_flavor, each_server};

/// A call of each command that has keys, and those keys.
const KEYED: [(&str, &str); 10] = [
    ("LOCK.ACQUIRE x owner TTL 5", "x"),
    ("LOCK.RENEW x owner 1", "x"),
    ("LOCK.RELEASE x owner 1", "x"),
    ("LOCK.CANCEL x owner", "x"),
    ("LOCK.CHECK x 1", "x"),
    ("LOCK.INFO x", "x"),
    ("LOCK.REVOKE x 1", "x"),
    ("LOCK.MACQUIRE 2 w x owner TTL 5", "w x"),
    ("LOCK.MRENEW 2 w x owner 1", "w x"),
    ("LOCK.MRELEASE 2 w x owner 1", "w x"),
];

fn texts(list: &Reply) -> Vec<String> {
    list.items().iter().map(Reply::text).collect()
}

#[test]
fn commands_are_documented_and_declare_their_keys() {
    each_server(|_, mut client| {
        for name in texts(&client.ok("COMMAND LIST FILTERBY MODULE fencepost")) {
            let docs = client.ok(["COMMAND", "DOCS", &name]);
            assert!(
                !docs.items()[1].field("summary").text().is_empty(),
                "{name}"
            );
        }
        for (call, keys) in KEYED {
            assert_eq!(
                texts(&client.ok(format!("COMMAND GETKEYS {call}"))).join(" "),
                keys
            );
            let name = call.split(' ').next().unwrap();
            let docs = client.ok(["COMMAND", "DOCS", name]);
            assert!(
                !docs.items()[1].field("arguments").items().is_empty(),
                "{name}"
            );
            let info = client.ok(["COMMAND", "INFO", name]);
            let (flags, key_specs) = (&info.items()[0].items()[2], &info.items()[0].items()[8]);
            assert!(!key_specs.items().is_empty(), "{name}");
            let reads = ["LOCK.INFO", "LOCK.CHECK"].contains(&name);
            assert_eq!(texts(flags).contains(&"write".into()), !reads, "{name}");
        }
    });
}

#[test]
fn acl_key_patterns_and_command_rules_apply() {
    each_server(|_, mut client| {
        client.ok("ACL SETUSER app on nopass ~w +@all -lock.revoke");
        client.ok("AUTH app any");
        for (call, _) in KEYED {
            assert!(client.call(call).is_error("NOPERM"), "{call}");
        }
        let token = client.take("w alice");
        client
            .call(format!("LOCK.REVOKE w {token}"))
            .error("NOPERM");
    });
}

#[test]
fn a_user_with_only_the_lock_commands_can_hand_a_lock_on() {
    each_server(|server, mut client| {
        client.ok("ACL SETUSER app on nopass ~job +lock.acquire +lock.release");
        client.ok("AUTH app any");
        let token = client.take("job alice");
        let mut bob = server.waiter("job bob");
        client.release("job alice", token);
        assert!(bob.read().token() > token);
    });
}

#[test]
fn acl_categories_apply_where_a_module_can_set_them() {
    each_flavor(|flavor| {
        if flavor == Flavor::Redis70 {
            return;
        }
        let server = Server::start(flavor);
        for (rules, allowed, denied) in [
            ("+@all -@write", "LOCK.INFO x", "LOCK.ACQUIRE x alice"),
            ("+@read", "LOCK.INFO x", "LOCK.RELEASE x alice 1"),
            ("+@lock", "LOCK.ACQUIRE x alice", "GET y"),
            (
                "+@all -@admin",
                "LOCK.MACQUIRE 1 y alice",
                "LOCK.REVOKE x 1",
            ),
            ("+@all -@admin", "LOCK.CANCEL x bob", "LOCK.RECOVERY END"),
            (
                "+@all -@dangerous",
                "LOCK.ACQUIRE z alice",
                "LOCK.POLICY UNLOAD",
            ),
        ] {
            let mut client = server.client();
            client.ok(format!("ACL SETUSER app reset on nopass ~* {rules}"));
            client.ok("AUTH app any");
            client.ok(allowed);
            assert!(
                client.call(denied).is_error("NOPERM"),
                "{rules} allows {denied}"
            );
        }
    });
}

#[test]
fn settings_have_their_defaults_and_refuse_nonsense() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        for (name, default, nonsense) in [
            ("default-ttl", "30000", "0"),
            ("max-ttl", "86400000", "-1"),
            ("max-waiters", "100000", "many"),
            ("sync-replicas", "auto", "some"),
            ("sync-timeout", "1000", "-1"),
            ("recovery", "yes", "maybe"),
        ] {
            let name = format!("fencepost.{name}");
            server.call(["CONFIG", "SET", &name, nonsense]).error("ERR");
            assert_eq!(*server.ok(["CONFIG", "GET", &name]).field(&name), default);
        }
    });
}

#[test]
fn settings_take_effect_and_survive_a_config_rewrite() {
    each_flavor(|flavor| {
        let mut server = Server::builder(flavor)
            .config_file("fencepost.default-ttl 50000\n")
            .start();
        let default_ttl =
            |server: &Server, name| server.call(["LOCK.ACQUIRE", name, "alice"]).grant().1;
        assert!((49_999..=50_000).contains(&default_ttl(&server, "x")));

        server.ok("CONFIG SET fencepost.default-ttl 60000 fencepost.max-ttl 70000");
        assert!((59_999..=60_000).contains(&default_ttl(&server, "y")));
        server.ok("CONFIG REWRITE");
        server.shutdown("SAVE");
        // The rewritten file loads the module now.
        server.setup.module = None;
        server.restart();

        assert!((59_999..=60_000).contains(&default_ttl(&server, "z")));
        let error = server.call("LOCK.ACQUIRE job alice TTL 70001").error("ERR");
        assert!(error.contains("max-ttl"), "{error}");
        server.call("LOCK.ACQUIRE job alice TTL 70000").token();
    });
}

#[test]
fn every_change_is_a_keyspace_event() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor)
            .args("--notify-keyspace-events Kd")
            .start();
        let (mut client, mut listener) = (server.client(), server.client());
        listener.ok("SUBSCRIBE __keyspace@2__:job");
        client.ok("SELECT 2");

        let token = client.take("job alice");
        client.take("job alice");
        client.assert_refused("job bob");
        client.ok(format!("LOCK.RENEW job alice {token} TTL 700000"));
        client.release("job alice", token);
        let token = client.take("job bob");
        client.ok(format!("LOCK.REVOKE job {token}"));
        client.ok("LOCK.ACQUIRE job carol TTL 20");

        for event in [
            "acquire", "renew", "release", "acquire", "revoke", "acquire", "expire",
        ] {
            assert_eq!(listener.read().items()[2].text(), format!("lock.{event}"));
        }
    });
}

#[test]
fn watch_sees_changes_and_only_changes() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let (mut client, mut watcher) = (server.client(), server.client());
        let mut aborts = |action: &mut dyn FnMut()| {
            watcher.ok("WATCH job");
            action();
            watcher.pipeline(["MULTI", "PING", "EXEC"])[2].is_nil()
        };
        let (mut token, mut reader) = (0, 0);
        assert!(aborts(&mut || token = client.take("job alice SHARED")));
        assert!(aborts(&mut || reader = client.take("job bob SHARED")));
        assert!(aborts(&mut || client.release("job bob", reader)));
        assert!(!aborts(&mut || client.assert_refused("job carol")));
        assert!(!aborts(&mut || drop(
            client.ok(format!("LOCK.CHECK job {token}"))
        )));
        assert!(aborts(&mut || drop(
            client.ok(format!("LOCK.RENEW job alice {token} TTL 700000"))
        )));
        assert!(aborts(&mut || client.release("job alice", token)));
    });
}

#[test]
fn watch_sees_a_lease_run_out_and_a_replica_follow() {
    each_flavor(|flavor| {
        let primary = Server::start(flavor);
        let replica = primary.replica();
        let mut watchers = [primary.client(), replica.client()];
        watchers[1].ok("WATCH job");
        watchers[0].pipeline([
            "MULTI",
            "LOCK.ACQUIRE job alice TTL 500",
            "EXEC",
            "WATCH job",
        ]);
        primary.await_info("fencepost_expiries", 1);
        replica.catch_up(&primary);
        for mut watcher in watchers {
            assert!(watcher.pipeline(["MULTI", "PING", "EXEC"])[2].is_nil());
        }
    });
}

#[test]
fn each_database_has_its_own_locks_and_queues() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let (mut zero, mut nine, mut waiter) = (server.client(), server.client(), server.client());
        nine.ok("SELECT 9");
        waiter.ok("SELECT 9");
        let in_zero = zero.take("job alice");
        let in_nine = nine.take("job bob");
        waiter.send("LOCK.ACQUIRE job carol TTL 600000 WAIT 600000");
        server.await_waiters(1);

        nine.call(format!("LOCK.RELEASE job alice {in_zero}"))
            .error("NOTHELD");
        assert!(zero.waiters("job").is_empty());
        assert_eq!(zero.call("LOCK.PURGE *"), 1);
        nine.release("job bob", in_nine);
        assert!(waiter.read().token() > in_nine);
        assert_eq!(nine.holders("job"), ["carol"]);
        assert!(zero.holders("job").is_empty());
    });
}

#[test]
fn the_module_loads_into_a_running_server_and_stays() {
    each_flavor(|flavor| {
        let server = Server::builder(flavor)
            .without_module()
            .args("--enable-module-command yes")
            .start();
        let mut client = server.client();
        client.ok([
            "MODULE",
            "LOAD",
            fencepost_tests::module_path().to_str().unwrap(),
        ]);
        let token = client.take("job alice");
        client.call("MODULE UNLOAD fencepost").error("ERR");
        client.ok("LOCK.ACQUIRE short alice TTL 20");
        client.take("short bob WAIT 600000");
        client.release("job alice", token);
    });
}
