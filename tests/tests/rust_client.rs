//! The Rust client against real servers.

use fencepost_client::{Client, Config, Error, Guard, Request};
use fencepost_tests::{
    Deployment, Flavor, Link, Migration, PATIENCE, Proxy, SERVICE, Sentinels, Server, each_flavor,
    eventually,
};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const LONG: Duration = Duration::from_secs(600);

fn connect(port: u16) -> Client {
    Client::connect(&format!("redis://127.0.0.1:{port}")).unwrap()
}

fn impatient(port: u16) -> Client {
    let config = Config::new(&format!("redis://127.0.0.1:{port}")).unwrap();
    Client::with_config(config.timeout(Duration::from_millis(500))).unwrap()
}

fn job(ttl_ms: u64) -> Request {
    Request::new("job").ttl(Duration::from_millis(ttl_ms))
}

#[track_caller]
fn take(client: &Client, request: &Request) -> Guard {
    let guard = client.owner("test").acquire(request);
    guard.unwrap().expect("the lock is granted")
}

/// Waits for the lock on another thread, releases it, and gives the token.
fn take_turn(client: &Client, request: Request) -> JoinHandle<u64> {
    let client = client.clone();
    thread::spawn(move || take(&client, &request.wait(PATIENCE)).token())
}

fn notices(guard: &Guard) -> Receiver<Error> {
    let (sender, receiver) = mpsc::channel();
    guard.on_lost(move |cause| sender.send(cause).unwrap());
    receiver
}

#[test]
fn a_guard_excludes_others_until_it_is_dropped() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let client = connect(server.port());
        let guard = take(&client, &job(60_000));
        let (token, notices) = (guard.token(), notices(&guard));
        for wait in [Duration::ZERO, Duration::from_millis(50)] {
            let rival = client.owner("test").acquire(&job(60_000).wait(wait));
            assert!(rival.unwrap().is_none());
        }
        let waiter = take_turn(&client, job(60_000));
        server.await_waiters(1);
        drop(guard);
        assert!(waiter.join().unwrap() > token);
        assert!(notices.recv().is_err(), "a release is not a loss");
        assert_eq!(server.info_int("fencepost_locks"), 0);
    });
}

#[test]
fn the_watchdog_keeps_a_lock_past_its_first_lease() {
    let server = Server::start(Flavor::Redis88);
    let client = connect(server.port());
    let _later = take(&client, &Request::new("other").ttl(LONG));
    let guard = take(&client, &job(2_000));
    eventually("renewals", || server.info_int("fencepost_renewals") >= 4);
    guard.release().unwrap();
}

#[test]
fn reentry_is_counted() {
    let server = Server::start(Flavor::Redis88);
    let owner = connect(server.port()).owner("test");
    let set = Request::all(["b", "a", "b"]);
    let outer = owner.acquire(&set).unwrap().unwrap();
    let member = owner.acquire(&Request::new("a")).unwrap().unwrap();
    assert_eq!(member.token(), outer.token());
    for other in [set.clone().shared(), Request::all(["b", "c"])] {
        assert!(matches!(owner.acquire(&other), Err(Error::Invalid(_))));
    }
    let token = outer.token();
    outer.release().unwrap();
    assert_eq!(server.info_int("fencepost_locks"), 2);
    member.release().unwrap();
    assert_eq!(server.info_int("fencepost_locks"), 0);
    assert!(owner.acquire(&set).unwrap().unwrap().token() > token);
}

#[test]
fn readers_and_permits() {
    let server = Server::start(Flavor::Redis88);
    let client = connect(server.port());
    let (reader, permit) = (Request::new("doc").shared(), Request::new("pool").limit(2));
    let _held = [&reader, &reader, &permit, &permit].map(|request| take(&client, request));
    for request in [Request::new("doc"), permit] {
        assert!(client.owner("late").acquire(&request).unwrap().is_none());
    }
}

#[test]
fn a_holder_whose_lease_ran_out_is_told_and_harms_nobody() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let client = connect(server.port());
        let stale = take(&client, &job(500).without_renewal());
        let notices = notices(&stale);
        let successor = take(&client, &job(60_000).wait(PATIENCE));
        assert!(matches!(stale.deadline(), Err(Error::Lost(_))));
        let notice = notices.recv_timeout(PATIENCE).unwrap();
        assert!(notice.to_string().contains("ran out"), "{notice}");
        assert!(matches!(stale.release(), Err(Error::Lost(_))));
        successor.release().unwrap();
    });
}

#[test]
fn a_revoked_lock_is_reported_with_the_cause() {
    let server = Server::start(Flavor::Redis88);
    let guard = take(&connect(server.port()), &job(3_000));
    server.ok(format!("LOCK.REVOKE job {}", guard.token()));
    let notice = notices(&guard).recv_timeout(PATIENCE).unwrap();
    assert!(notice.to_string().contains("revoked"), "{notice}");
}

#[test]
fn a_holder_that_is_cut_off_knows_before_its_successor_is_granted() {
    let server = Server::start(Flavor::Redis88);
    let proxy = Proxy::to(server.port());
    let guard = take(&connect(proxy.port()), &job(1_000));
    proxy.set(Link::Stalled);
    let _successor = take(&connect(server.port()), &job(60_000).wait(PATIENCE));
    assert!(matches!(guard.deadline(), Err(Error::Lost(_))));
    assert!(notices(&guard).recv_timeout(PATIENCE).is_ok());
}

#[test]
fn a_wait_longer_than_the_socket_timeout_keeps_its_place() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let holder = take(&connect(server.port()), &job(60_000));
        let first = take_turn(&impatient(server.port()), job(2_000));
        server.await_waiters(1);
        let mut second = server.client();
        second.send("LOCK.ACQUIRE job second WAIT 60000");
        server.await_waiters(2);
        let mut admin = server.client();
        let connections = admin.info_int("total_connections_received");
        eventually("the first waiter times out and resends", || {
            admin.info_int("total_connections_received") >= connections + 10
        });
        drop(holder);
        assert!(first.join().unwrap() < second.read().token().cast_unsigned());
    });
}

#[test]
fn a_lost_reply_costs_nothing() {
    let server = Server::start(Flavor::Redis88);
    let proxy = Proxy::to(server.port());
    let client = connect(proxy.port());
    drop(take(&client, &Request::new("opens a connection")));
    proxy.set(Link::Deaf);
    let turn = take_turn(&client, job(60_000));
    server.await_info("fencepost_locks", 1);
    proxy.set(Link::Open);
    turn.join().unwrap();
    assert_eq!(server.info_int("fencepost_grants"), 2);
    assert_eq!(server.info_int("fencepost_locks"), 0);
}

#[test]
fn a_grant_whose_release_went_unanswered_is_never_reused() {
    let server = Server::start(Flavor::Redis88);
    let proxy = Proxy::to(server.port());
    let owner = connect(proxy.port()).owner("test");
    let guard = owner.acquire(&job(1_000)).unwrap().unwrap();
    let token = guard.token();
    server.ok(format!("LOCK.RENEW job {} {token} TTL 60000", owner.id()));
    proxy.set(Link::Cut);
    assert!(guard.release().is_err());
    proxy.set(Link::Open);
    assert!(owner.acquire(&job(60_000)).unwrap().unwrap().token() > token);
}

#[test]
fn refusals_come_at_once_with_the_servers_code() {
    let server = Server::start(Flavor::Redis88);
    let client = connect(server.port());
    let code = |owner: &fencepost_client::Owner, request: Request| {
        let error = owner.acquire(&request.wait(Duration::MAX)).err().unwrap();
        error.code().map(str::to_owned)
    };
    let owner = client.owner("test");
    server.ok("ACL SETUSER default resetkeys ~job ~x ~y");
    assert_eq!(code(&owner, Request::new("forbidden")).unwrap(), "NOPERM");
    assert_eq!(code(&owner, job(0)).unwrap(), "ERR");
    assert_eq!(code(&owner, Request::all([""; 0])), None);

    let _x = owner.acquire(&Request::new("x")).unwrap().unwrap();
    let mut other = server.client();
    other.ok("LOCK.ACQUIRE y other");
    other.send("LOCK.ACQUIRE x other WAIT 60000");
    server.await_waiters(1);
    assert_eq!(code(&owner, Request::new("y")).unwrap(), "DEADLOCK");
}

#[test]
fn holder_and_waiter_ride_out_a_sentinel_failover() {
    let primary = Server::start(Flavor::Redis88);
    let replica = primary.replica();
    primary.await_info("fencepost_sync_replicas", 1);
    let sentinels = Sentinels::watch(&primary, 1);
    let hosts = sentinels.servers.iter();
    let hosts: Vec<_> = hosts.map(|s| format!("127.0.0.1:{}", s.port())).collect();
    let client =
        Client::connect(&format!("redis+sentinel://{}/{SERVICE}", hosts.join(","))).unwrap();

    let guard = take(&client, &job(30_000));
    let (token, first_deadline) = (guard.token(), guard.deadline().unwrap());
    let waiter = take_turn(&client, job(30_000));
    primary.await_waiters(1);
    // Unlike a dead primary, a frozen one closes no connection.
    primary.freeze();
    sentinels.await_failover(primary.port());
    replica.await_waiters(1);
    eventually("a renewal", || guard.deadline().unwrap() > first_deadline);
    guard.release().unwrap();
    assert!(waiter.join().unwrap() > token);
}

#[test]
fn a_holder_follows_its_lock_through_a_slot_move_and_a_cluster_failover() {
    let mut cluster = Deployment::cluster(true, |_| Server::builder(Flavor::Redis88));
    let client = connect(cluster.nodes[0].port());
    let request = Request::all(["{a}1", "{a}2"]).ttl(LONG);
    let guard = take(&client, &request);
    let token = guard.token();
    let waiter = take_turn(&client, request);
    cluster.nodes[2].await_waiters(1);

    cluster.move_slot("{a}1", 0, Migration::Atomic);
    cluster.nodes[0].await_waiters(1);
    cluster.settle();
    // The only node in the URL dies.
    cluster.fail_over(0, 3);
    guard.release().unwrap();
    assert!(waiter.join().unwrap() > token);
}

#[test]
fn a_release_follows_a_lock_whose_slot_is_half_moved() {
    let cluster = Deployment::cluster(false, |_| Server::builder(Flavor::Redis70));
    let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
    let guard = take(&connect(source.port()), &Request::new("{b}").ttl(LONG));
    source.begin_move(source.slot("{b}"), target);
    guard.release().unwrap();
    assert_eq!(target.info_int("fencepost_releases"), 1);
    assert_eq!(target.info_int("fencepost_locks"), 0);
}
