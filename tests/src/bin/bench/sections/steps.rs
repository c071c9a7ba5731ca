//! The longest that the main thread is taken, by the heaviest work that the limits allow.

use anyhow::{Context, Result};
use fencepost_core::bounds::{SET_BYTES, SET_NAMES};
use fencepost_tests::{Client, LONG, Port, Reply, Server, eventually};

use super::scale::STALL;
use crate::figure::Figure;
use crate::rig::{Rig, median, rules_command};

const RUNS: usize = 3;
const BATCH: usize = 1000;
/// Ten times the default.
const WAITERS: usize = 1_000_000;

/// It sets a scene, and then times one or more things in it.
type Scene = fn(&mut Stage) -> Result<()>;

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let scenes: [Scene; 8] = [
        waiting_sets,
        largest_sets,
        awaited_names,
        blocked_readers,
        many_holders,
        long_cycle,
        lock_order,
        recovery,
    ];
    let mut figures = Vec::new();
    for scene in scenes {
        let mut runs = Vec::new();
        for _ in 0..RUNS {
            let mut stage = Stage::new(rig)?;
            scene(&mut stage)?;
            runs.push(stage.times);
        }
        figures.extend((runs[0].iter().enumerate()).map(|(index, (what, _))| {
            Figure::time(*what, median(runs.iter().map(|run| run[index].1))).target(STALL)
        }));
    }
    Ok(figures)
}

struct Stage {
    server: Server,
    client: Client,
    times: Vec<(&'static str, f64)>,
}

impl Stage {
    fn new(rig: Rig) -> Result<Self> {
        let server = rig.without_policy(&format!(
            "--fencepost.max-waiters {WAITERS} --enable-protected-configs yes --slowlog-log-slower-than 100 \
             --slowlog-max-len 100000"
        ));
        let mut client = server.client();
        client.ok(rules_command(1000)?);
        Ok(Self {
            server,
            client,
            times: Vec::new(),
        })
    }

    /// The longest turn of the event loop, which takes in the background work that follows.
    fn time_turns<T>(
        &mut self,
        what: &'static str,
        work: impl FnOnce(&mut Self) -> T,
    ) -> Result<T> {
        self.client.ok("CONFIG RESETSTAT");
        let result = work(self);
        let info = self.client.ok("INFO debug").text();
        let longest = info
            .lines()
            .find_map(|line| line.strip_prefix("eventloop_duration_max:"));
        let micros: f64 = longest
            .context("this server does not time its event loop")?
            .parse()?;
        self.times.push((what, micros / 1e6));
        Ok(result)
    }

    /// The longest command, for work that comes many commands to a turn.
    fn time_commands(&mut self, what: &'static str, work: impl FnOnce(&mut Self)) {
        self.client.ok("SLOWLOG RESET");
        work(self);
        let log = self.client.ok("SLOWLOG GET -1");
        let micros = log.items().iter().map(|entry| entry.items()[2].int()).max();
        self.times.push((what, micros.unwrap_or(100) as f64 / 1e6));
    }

    fn send_all(&mut self, count: usize, request: impl Fn(usize) -> String) {
        for start in (0..count).step_by(BATCH) {
            let replies = self
                .client
                .pipeline((start..count.min(start + BATCH)).map(&request));
            let error = replies
                .iter()
                .find(|reply| matches!(reply, Reply::Error(_)));
            assert_eq!(error, None);
        }
    }

    fn count(&mut self, field: &str) -> usize {
        let info = self.client.ok("INFO fencepost").text();
        let value = info
            .lines()
            .find_map(|line| line.strip_prefix(&format!("fencepost_{field}:")));
        value.and_then(|value| value.parse().ok()).expect("a count")
    }

    fn await_count(&mut self, field: &str, count: usize) {
        eventually(field, || self.count(field) == count);
    }

    fn block(&mut self, count: usize, request: impl Fn(usize) -> String) -> Vec<Client> {
        let before = self.count("waiters");
        let connect = |index| {
            let mut client = self.server.client();
            client.send(format!("{} WAIT {LONG}", request(index)));
            client
        };
        let clients = (0..count).map(connect).collect();
        self.await_count("waiters", before + count);
        clients
    }
}

fn set(prefix: usize, name_bytes: usize) -> String {
    let name = |index| format!(" app{prefix:04}{index:0width$}", width = name_bytes - 7);
    format!("{SET_NAMES}{}", String::from_iter((0..SET_NAMES).map(name)))
}

fn waiting_sets(stage: &mut Stage) -> Result<()> {
    let names = set(0, 32);
    let token = stage.client.take_set(&format!("{names} writer"));
    let acquire = |owner: String| format!("LOCK.MACQUIRE {names} {owner} TTL {LONG}");
    let _readers = stage.block(500, |index| acquire(format!("reader:{index} SHARED")));
    let writers = stage.block(100, |index| acquire(format!("writer:{index}")));
    stage.time_turns(
        "A set of 1,024 joins 600 that wait for its names",
        |stage| {
            stage
                .client
                .ok(format!("{} QUEUE 1", acquire("late".into())));
            stage.await_count("waiters", 600);
        },
    )?;
    let first = names.split(' ').nth(1).context("it has names")?;
    stage.time_turns("`LOCK.INFO` on one of those", |stage| {
        stage.client.ok(["LOCK.INFO", first])
    })?;
    stage.time_turns("`LOCK.MRELEASE` lets 500 of those sets in", |stage| {
        stage
            .client
            .ok(format!("LOCK.MRELEASE {names} writer {token}"));
        stage.await_count("waiters", 100);
    })?;
    stage.time_turns("The other 100 hang up together", |stage| {
        drop(writers);
        stage.await_count("waiters", 0);
    })
}

fn largest_sets(stage: &mut Stage) -> Result<()> {
    let names = set(0, SET_BYTES / SET_NAMES);
    stage.time_commands(
        "A set of 1,024 names of 256 bytes: take, queue, renew, release",
        |stage| {
            let token = stage.client.take_set(&format!("{names} alice"));
            stage
                .client
                .ok(format!("LOCK.MACQUIRE {names} bob QUEUE {LONG}"));
            stage
                .client
                .ok(format!("LOCK.MRENEW {names} alice {token} TTL {LONG}"));
            stage
                .client
                .ok(format!("LOCK.MRELEASE {names} alice {token}"));
            stage.client.take_set(&format!("{names} bob"));
        },
    );
    Ok(())
}

fn awaited_names(stage: &mut Stage) -> Result<()> {
    let request = |index, rest: &str| format!("LOCK.ACQUIRE app{index:07} {rest} TTL {LONG}");
    stage.send_all(WAITERS, |index| request(index, "holder"));
    stage.time_commands("A million names become awaited", |stage| {
        stage.send_all(WAITERS, |index| {
            request(index, &format!("waiter:{index} QUEUE {LONG}"))
        });
    });
    stage.time_turns("`LOCK.TOP` there, by each measure", |stage| {
        for by in ["waiters", "wait", "hold"] {
            stage.client.ok(format!("LOCK.TOP BY {by} COUNT 128"));
        }
    })?;
    stage.time_turns("A page of `LOCK.LIST` there", |stage| {
        stage.client.ok("LOCK.LIST 0 COUNT 500")
    })?;
    stage.time_turns("`LOCK.PURGE` ends a tenth of them", |stage| {
        stage.client.ok("LOCK.PURGE *0")
    })?;
    let unused = Port::claim();
    stage.time_turns("A demotion turns the other waiters away", |stage| {
        stage
            .client
            .ok(format!("REPLICAOF 127.0.0.1 {}", unused.number()));
        stage.await_count("waiters", 0);
    })
}

fn blocked_readers(stage: &mut Stage) -> Result<()> {
    let token = stage.client.take("app0 writer");
    let _readers = stage.block(9000, |index| {
        format!("LOCK.ACQUIRE app0 reader:{index} SHARED")
    });
    stage.time_turns("A release lets in 9,000 blocked readers", |stage| {
        stage.client.release("app0 writer", token);
        stage.await_count("waiters", 0);
    })
}

fn many_holders(stage: &mut Stage) -> Result<()> {
    stage.time_commands("A million holders join one name", |stage| {
        stage.send_all(1_000_000, |index| {
            format!("LOCK.ACQUIRE app0 reader:{index} SHARED TTL 6000")
        });
    });
    stage.time_turns("Their leases run out", |stage| {
        stage.await_count("locks", 0)
    })
}

fn long_cycle(stage: &mut Stage) -> Result<()> {
    const OWNERS: usize = 20_000;
    let request = |name: usize, owner: usize| {
        format!("LOCK.ACQUIRE app{name} owner:{owner} TTL {LONG} QUEUE {LONG}")
    };
    stage.send_all(OWNERS, |index| request(index, index));
    stage.send_all(OWNERS - 1, |index| request(index + 1, index));
    let names = set(0, 32);
    stage.client.take_set(&format!("{names} owner:0"));
    stage.time_turns(
        "A set of 1,024 starts a deadlock search that reaches its bound",
        |stage| {
            stage.client.ok(format!(
                "LOCK.MACQUIRE {names} owner:{} QUEUE {LONG}",
                OWNERS - 1
            ));
        },
    )
}

fn lock_order(stage: &mut Stage) -> Result<()> {
    let rules =
        r#"{"rules": [{"prefix": "app0000", "rank": 1}, {"prefix": "app0001", "rank": 2}]}"#;
    stage.client.ok(["LOCK.POLICY", "CONFIG", rules]);
    stage.client.take_set(&format!("{} alice", set(0, 32)));
    let request = format!("LOCK.MACQUIRE {} alice", set(1, 32));
    stage.time_turns(
        "A request under a lock-order rule runs out of fuel",
        |stage| {
            stage.client.call(request).error("POLICYFAULT");
        },
    )
}

fn recovery(stage: &mut Stage) -> Result<()> {
    let take = |stage: &mut Stage, count, owner: &str| {
        stage.send_all(count, |index| {
            format!("LOCK.ACQUIRE app{index}{owner} {owner} TTL {LONG}")
        });
    };
    take(stage, 1_000_000, "saved");
    stage.client.ok("SAVE");
    take(stage, 200_000, "lost");
    stage.server.restart();
    stage.client = stage.server.client();
    stage.time_turns("`LOCK.RECOVERY END` revokes a million grants", |stage| {
        stage.client.ok("LOCK.RECOVERY END")
    })?;
    let dir = tempfile::tempdir()?;
    let path = dir.path().to_str().context("its name is text")?;
    stage.time_turns("`CONFIG SET dir` moves the recovery file", |stage| {
        stage.client.ok(["CONFIG", "SET", "dir", path]);
    })
}
