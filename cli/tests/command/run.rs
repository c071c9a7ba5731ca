use crate::{Running, Terminal, fencepost, finish, text};
use fencepost_tests::{Flavor, Link, Proxy, Server, each_flavor, eventually, target_dir};
use nix::sys::signal::Signal;
use std::process::Command;

/// A shell, its child and its grandchild, all deaf to SIGTERM. Each prints its process id.
const STUBBORN_FAMILY: &str =
    "trap '' TERM; sh -c 'sleep 100 & echo $!; wait' & echo $!; echo $$; wait";

fn run(url: &str, options: &str, script: &str) -> Command {
    let mut command = fencepost(url, &format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

fn state(pid: &str) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

fn alive(pid: &str) -> bool {
    state(pid).is_some_and(|state| !"ZX".contains(state))
}

fn start_family(url: &str, options: &str) -> (Running, [String; 3]) {
    let mut wrapper = Running::start(&mut run(url, options, STUBBORN_FAMILY));
    let family = [(); 3].map(|()| wrapper.line());
    assert!(family.iter().all(|pid| alive(pid)));
    (wrapper, family)
}

/// Waits for the lock, and asserts that by then the last holder's processes are gone.
#[track_caller]
fn succeed(server: &Server, family: &[String]) {
    server.call("LOCK.ACQUIRE job successor WAIT 30000").token();
    assert!(!family.iter().any(|pid| alive(pid)));
}

#[test]
fn the_command_gets_the_token_and_gives_the_exit_code() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let script = "echo $FENCEPOST_TOKEN; read line; exit 7";
        let mut wrapper = Running::start(&mut run(&server.url(), "--ttl 2s job other", script));
        let token = wrapper.line();
        eventually("renewals", || server.info_int("fencepost_renewals") >= 4);
        for name in ["job", "other"] {
            assert!(server.ok(format!("LOCK.CHECK {name} {token}")).int() > 0);
        }
        assert_eq!(wrapper.finish().expect(7, "").stderr, "");
        assert_eq!(server.info_int("fencepost_locks"), 0);
    });
}

#[test]
fn a_held_lock_is_waited_for_or_reported() {
    let server = Server::start(Flavor::Redis88);
    let url = server.url();
    let mut holder = Running::start(&mut run(&url, "--owner cron job", "echo; cat"));
    holder.line();
    for options in ["--owner cron job", "--wait 50ms job"] {
        let rival = finish(&mut run(&url, options, "echo ran"));
        assert_eq!(rival.expect(75, "did not acquire job").stdout, "");
    }
    finish(&mut run(&url, "--json job", "true")).expect(75, r#""outcome":"not_acquired""#);

    let waiter = Running::start(&mut run(&url, "--wait 5m job", "echo ran"));
    server.await_waiters(1);
    holder.finish().expect(0, "");
    assert_eq!(waiter.finish().expect(0, "").stdout, "ran\n");
}

#[test]
fn readers_and_permits_run_together() {
    let server = Server::start(Flavor::Redis88);
    server.ok("LOCK.ACQUIRE doc reader SHARED");
    server.ok("LOCK.ACQUIRE pool worker LIMIT 2");
    for options in ["--shared doc", "--limit 2 --priority -1 pool"] {
        assert_eq!(
            text(&server.url(), &format!("run {options} -- echo ran")),
            "ran\n"
        );
    }
}

#[test]
fn failures_have_their_own_codes_and_leave_no_lock() {
    let server = Server::start(Flavor::Redis88);
    server.ok("ACL SETUSER default resetkeys ~job");
    for (line, code, complaint) in [
        (
            "run job -- /no/such/program",
            127,
            "cannot run /no/such/program",
        ),
        ("run job -- /", 126, "cannot run /"),
        ("run forbidden -- true", 125, "NOPERM"),
        ("run --ttl 2d job -- true", 125, "ERR"),
        ("run --ttl 0s job -- true", 2, "from 1ms"),
        ("run --ttl 30 job -- true", 2, "unit"),
        ("run job", 2, "COMMAND"),
    ] {
        finish(&mut fencepost(&server.url(), line)).expect(code, complaint);
    }
    assert_eq!(server.info_int("fencepost_locks"), 0);
}

#[test]
fn signals_are_forwarded() {
    let server = Server::start(Flavor::Redis88);
    let script = "trap 'echo reopened' USR1; echo; while :; do sleep 0.05; done";
    let mut wrapper = Running::start(&mut run(&server.url(), "job", script));
    wrapper.line();
    wrapper.signal(Signal::SIGUSR1);
    assert_eq!(wrapper.line(), "reopened");
    wrapper.signal(Signal::SIGTERM);
    wrapper.finish().expect(128 + 15, "");
    assert_eq!(server.info_int("fencepost_locks"), 0);
}

#[test]
fn nohup_covers_the_command() {
    let server = Server::start(Flavor::Redis88);
    let inner = run(&server.url(), "job", "kill -HUP $PPID $$; echo survived");
    let outcome = finish(
        Command::new("nohup")
            .arg(inner.get_program())
            .args(inner.get_args()),
    );
    assert_eq!(outcome.expect(0, "").stdout, "survived\n");
}

#[test]
fn a_wrapper_that_is_cut_off_stops_its_whole_group_before_the_lease_ends() {
    each_flavor(|flavor| {
        let server = Server::start(flavor);
        let proxy = Proxy::to(server.port());
        let url = format!("redis://127.0.0.1:{}", proxy.port());
        let (wrapper, family) = start_family(&url, "--ttl 8s job");
        proxy.set(Link::Stalled);
        succeed(&server, &family);
        wrapper.finish().expect(76, "lost job");
    });
}

#[test]
fn a_hung_server_gives_the_command_time_to_clean_up() {
    let server = Server::start(Flavor::Redis88);
    let script = "trap 'echo cleaned up; exit 0' TERM; echo; while :; do sleep 0.05; done";
    let mut wrapper = Running::start(&mut run(&server.url(), "--ttl 5s job", script));
    wrapper.line();
    server.freeze();
    assert_eq!(
        wrapper.finish().expect(76, "cannot renew").stdout,
        "cleaned up\n"
    );
}

#[test]
fn the_group_does_not_outlive_the_lease_of_a_killed_or_frozen_wrapper() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let server = Server::start(Flavor::Redis88);
        let (wrapper, family) = start_family(&server.url(), "--ttl 6s job");
        server.await_info("fencepost_renewals", 1);
        wrapper.signal(signal);
        succeed(&server, &family);
        if signal == Signal::SIGSTOP {
            wrapper.signal(Signal::SIGCONT);
            wrapper.finish().expect(76, "lost job");
        }
    }
}

#[test]
fn a_revoked_lock_stops_the_group() {
    let server = Server::start(Flavor::Redis88);
    let (wrapper, family) = start_family(&server.url(), "--ttl 3s job");
    let token = server.ok("LOCK.INFO job").field("holders").items()[0]
        .field("token")
        .int();
    server.ok(format!("LOCK.REVOKE job {token}"));
    wrapper.finish().expect(76, "revoked");
    assert!(!family.iter().any(|pid| alive(pid)));
}

#[test]
fn a_loss_that_only_the_release_finds_is_still_a_loss() {
    let server = Server::start(Flavor::Redis88);
    let mut wrapper = Running::start(&mut run(&server.url(), "--ttl 1h job", "echo; cat"));
    wrapper.line();
    server.ok("LOCK.PURGE job");
    wrapper.finish().expect(76, "lost job");
}

#[test]
fn what_the_command_leaves_behind_is_stopped_before_the_release() {
    let server = Server::start(Flavor::Redis88);
    let script = "trap '' TERM; sleep 100 & echo $!; exit 3";
    let mut wrapper = Running::start(&mut run(&server.url(), "--grace 200ms job", script));
    succeed(&server, &[wrapper.line()]);
    wrapper.finish().expect(3, "");
}

#[test]
fn on_a_terminal_the_command_reads_suspends_and_resumes() {
    let server = Server::start(Flavor::Redis88);
    let mut terminal = Terminal::open(&server.url());
    terminal.type_in("$FENCEPOST run job -- sed s/^/got:/\n");
    server.await_info("fencepost_locks", 1);
    terminal.type_in("one\n");
    terminal.await_text("got:one");
    terminal.type_in("\x1a");
    terminal.await_text("Stopped");
    terminal.type_in("fg\n");
    terminal.await_text("got:/");
    terminal.type_in("two\n");
    terminal.await_text("got:two");
    terminal.type_in("\x03");
    server.await_info("fencepost_locks", 0);
    terminal.type_in("echo code:$?\n");
    terminal.await_text("code:130");
}

fn load_rule(server: &Server, rule: &str) {
    let module = std::fs::read(target_dir().join("policies/rules.wasm")).unwrap();
    let config = format!(r#"{{"rules": [{{"prefix": "job", {rule}}}]}}"#);
    server.ok([
        b"LOCK.POLICY".as_slice(),
        b"LOAD",
        b"CONFIG",
        config.as_bytes(),
        &module,
    ]);
}

#[test]
fn a_hold_cap_stops_the_group_in_time_and_says_why() {
    let server = Server::start(Flavor::Redis88);
    load_rule(&server, r#""hold_max_ms": 8000"#);
    let (wrapper, family) = start_family(&server.url(), "--ttl 6s job");
    succeed(&server, &family);
    wrapper.finish().expect(76, "POLICYDENIED");
}

#[test]
fn a_policy_that_shortens_leases_does_not_stop_a_running_command() {
    let server = Server::start(Flavor::Redis88);
    let mut wrapper = Running::start(&mut run(&server.url(), "--ttl 8s job", "echo; cat"));
    wrapper.line();
    load_rule(&server, r#""ttl_max_ms": 2000"#);
    eventually("renewals", || server.info_int("fencepost_renewals") >= 5);
    wrapper.finish().expect(0, "");
}

#[test]
fn under_a_shortest_hold_a_job_runs_once_and_inspect_says_why() {
    let server = Server::start(Flavor::Redis88);
    let url = server.url();
    load_rule(&server, r#""hold_min_ms": 600000"#);
    let token = finish(&mut run(&url, "job", "printf $FENCEPOST_TOKEN"))
        .expect(0, "")
        .stdout;
    finish(&mut run(&url, "job", "true")).expect(75, "did not acquire");
    for view in ["inspect job", "list"] {
        let page = text(&url, view);
        assert!(page.contains("closed") && page.contains(&token), "{page}");
    }
}

#[test]
fn a_command_that_a_real_time_signal_ends_frees_the_lock() {
    let server = Server::start(Flavor::Redis88);
    let wrapper = Running::start(&mut run(&server.url(), "job", "kill -40 $$"));
    wrapper.finish().expect(128 + 40, "");
    assert_eq!(server.info_int("fencepost_locks"), 0);
}

#[test]
fn a_grant_that_was_never_seen_is_given_back_when_the_resend_is_refused() {
    let server = Server::start(Flavor::Redis88);
    let token = server.ok("LOCK.ACQUIRE job holder TTL 600000").token();
    let proxy = Proxy::to(server.port());
    let url = format!("redis://127.0.0.1:{}", proxy.port());
    let options = "--timeout 1m --ttl 10m --wait 5m job";
    let wrapper = Running::start(&mut run(&url, options, "echo ran"));
    server.await_waiters(1);
    proxy.set(Link::Stalled);
    server.ok(format!("LOCK.RELEASE job holder {token}"));
    server.await_info("fencepost_grants", 2);
    server.ok("ACL SETUSER default -lock.acquire");
    proxy.set(Link::Cut);
    proxy.set(Link::Open);
    assert_eq!(wrapper.finish().expect(125, "NOPERM").stdout, "");
    assert_eq!(server.info_int("fencepost_locks"), 0);
}

#[test]
fn a_loss_names_the_error_that_renewals_kept_getting() {
    let server = Server::start(Flavor::Redis88);
    let mut wrapper = Running::start(&mut run(&server.url(), "--ttl 4s job", "echo; sleep 100"));
    wrapper.line();
    server.ok("CONFIG SET min-replicas-to-write 1");
    wrapper.finish().expect(76, "NOREPLICAS");
}

#[test]
fn the_program_may_be_replaced_while_it_waits() {
    let server = Server::start(Flavor::Redis88);
    let token = server.ok("LOCK.ACQUIRE job holder TTL 600000").token();
    let program = format!(
        "{}/fencepost-{}",
        env!("CARGO_TARGET_TMPDIR"),
        server.port()
    );
    std::fs::hard_link(crate::PROGRAM, &program).unwrap();
    let line = run(&server.url(), "--wait 5m job", "echo ran");
    let wrapper = Running::start(Command::new(&program).args(line.get_args()));
    server.await_waiters(1);
    std::fs::remove_file(program).unwrap();
    server.ok(format!("LOCK.RELEASE job holder {token}"));
    assert_eq!(wrapper.finish().expect(0, "").stdout, "ran\n");
}

#[test]
fn json_keeps_a_name_whole_and_harmless_to_a_terminal() {
    let server = Server::start(Flavor::Redis88);
    let (name, spelled) = ("a\u{9b}2J\u{202e}", r"a\u009b2J\u202e");
    server.ok(["LOCK.ACQUIRE", name, "holder", "TTL", "600000"]);
    finish(&mut run(&server.url(), &format!("--json {name}"), "true")).expect(75, spelled);
    assert!(text(&server.url(), "--json list").contains(spelled));
    assert_eq!(crate::json(&server.url(), "list")[0]["name"], name);
}
