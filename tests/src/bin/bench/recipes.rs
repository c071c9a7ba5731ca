//! The locks under comparison, as the commands that a client sends.

use std::time::Duration;

use fencepost_tests::{Flavor, Server};

use crate::wire::{Command, Expect};

/// Commands that go out in one write.
pub type Step = Vec<Command>;

pub struct Recipe {
    pub acquire: Step,
    /// After a refusal the client goes round these until it has the lock.
    pub retry: Vec<Step>,
    /// How long it sleeps after each refusal.
    pub pause: Option<Duration>,
    pub release: Step,
}

impl Recipe {
    pub fn new(acquire: &str, release: &str) -> Self {
        Self {
            acquire: vec![Command::new(acquire, Expect::Token)],
            retry: Vec::new(),
            pause: None,
            release: vec![Command::new(release, Expect::One)],
        }
    }
}

pub const ACQUIRE: &str = "LOCK.ACQUIRE $name $owner TTL $ttl";
pub const RELEASE: &str = "LOCK.RELEASE $name $owner $token";

/// `options` follow the TTL: `WAIT 1000`, `SHARED`.
pub fn fencepost(options: &str) -> Recipe {
    Recipe::new(&format!("{ACQUIRE} {options}"), RELEASE)
}

pub fn fencepost_set(size: usize) -> Recipe {
    let names = members(size);
    Recipe::new(
        &format!("LOCK.MACQUIRE {size} {names} $owner TTL $ttl"),
        &format!("LOCK.MRELEASE {size} {names} $owner $token"),
    )
}

/// The names of a set, out of order.
fn members(size: usize) -> String {
    let names = (0..size).map(|index| format!("$name:{}", (index * 37 + 1) % size));
    names.collect::<Vec<_>>().join(" ")
}

/// `SET NX PX` and the server's own compare-and-delete, which Redis 7.0 lacks.
pub fn set_nx(server: &Server) -> Recipe {
    let release = match server.flavor() {
        Flavor::Redis88 => "DELEX $name IFEQ $owner".into(),
        Flavor::Valkey91 => "DELIFEQ $name $owner".into(),
        Flavor::Redis70 => format!("{} 1 $name $owner", script(server, UNLOCK)),
    };
    Recipe {
        acquire: vec![Command::new("SET $name $owner NX PX $ttl", Expect::Set)],
        ..Recipe::new("", &release)
    }
}

pub fn set_nx_label(flavor: Flavor) -> &'static str {
    match flavor {
        Flavor::Redis88 => "SET NX PX + DELEX",
        Flavor::Valkey91 => "SET NX PX + DELIFEQ",
        Flavor::Redis70 => "SET NX PX + Lua delete",
    }
}

/// Loads a script, and gives the start of the command that runs it.
fn script(server: &Server, source: &str) -> String {
    format!("EVALSHA {}", server.ok(["SCRIPT", "LOAD", source]).text())
}

const LOCK: &str = "
    if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then
        return redis.call('INCR', KEYS[2])
    end";

const UNLOCK: &str = "
    if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end
    return 0";

const UNLOCK_AND_WAKE: &str = "
    if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
    if redis.call('RPUSH', KEYS[2], '1') > 1 then redis.call('RPOP', KEYS[2]) end
    return redis.call('DEL', KEYS[1])";

fn lua_try(server: &Server) -> Command {
    let line = format!("{} 2 $name fence $owner $ttl", script(server, LOCK));
    Command::new(&line, Expect::Token)
}

/// The fenced Lua lock: `SET NX PX` with `INCR`, then a compare-and-delete script.
pub fn lua(server: &Server) -> Recipe {
    Recipe {
        acquire: vec![lua_try(server)],
        ..Recipe::new("", &format!("{} 1 $name $owner", script(server, UNLOCK)))
    }
}

/// `WAIT` goes in the same write as the script, and the release is not confirmed.
pub fn lua_confirmed(server: &Server) -> Recipe {
    let mut recipe = lua(server);
    recipe
        .acquire
        .push(Command::new("WAIT 1 5000", Expect::One));
    recipe
}

pub fn lua_polling(server: &Server) -> Recipe {
    Recipe {
        retry: vec![vec![lua_try(server)]],
        pause: Some(Duration::from_millis(100)),
        ..lua(server)
    }
}

/// A release pushes to a list, which wakes one waiter. It then tries again.
pub fn lua_blpop(server: &Server) -> Recipe {
    let wake = script(server, UNLOCK_AND_WAKE);
    let release = format!("{wake} 2 $name $name:wake $owner");
    Recipe {
        retry: vec![
            vec![Command::new("BLPOP $name:wake 30", Expect::Any)],
            vec![lua_try(server)],
        ],
        release: vec![Command::new(&release, Expect::One)],
        ..lua(server)
    }
}

/// The next try waits on the server behind its `BLPOP`, which saves the waiter a round trip.
pub fn lua_blpop_pipelined(server: &Server) -> Recipe {
    let mut recipe = lua_blpop(server);
    recipe.retry = vec![recipe.retry.into_iter().flatten().collect()];
    recipe
}

const LOCK_SET: &str = "
    if redis.call('EXISTS', unpack(KEYS, 2)) > 0 then return false end
    local call, owner, ttl = redis.call, ARGV[1], ARGV[2]
    for i = 2, #KEYS do call('SET', KEYS[i], owner, 'PX', ttl) end
    return call('INCR', KEYS[1])";

const UNLOCK_SET: &str = "
    local owners, owner, mine = redis.call('MGET', unpack(KEYS)), ARGV[1], {}
    for i = 1, #KEYS do
        if owners[i] == owner then mine[#mine + 1] = KEYS[i] end
    end
    if #mine > 0 then redis.call('DEL', unpack(mine)) end
    return #mine == #KEYS and 1 or 0";

pub fn lua_set(server: &Server, size: usize) -> Recipe {
    let (lock, unlock) = (script(server, LOCK_SET), script(server, UNLOCK_SET));
    let names = members(size);
    Recipe::new(
        &format!("{lock} {} fence {names} $owner $ttl", size + 1),
        &format!("{unlock} {size} {names} $owner"),
    )
}

/// Holders are a sorted set by deadline, so the release needs no script. `refusal` is a Lua
/// condition, in which `KEYS[3]` is the writer's key and `ARGV[3]` the limit.
fn lua_holders(server: &Server, refusal: &str, keys_and_args: &str) -> Recipe {
    let source = format!(
        "local time = redis.call('TIME')
        local now = time[1] * 1000 + math.floor(time[2] / 1000)
        redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
        if {refusal} then return false end
        redis.call('ZADD', KEYS[1], 'NX', now + ARGV[2], ARGV[1])
        redis.call('PEXPIRE', KEYS[1], ARGV[2])
        return redis.call('INCR', KEYS[2])"
    );
    let acquire = format!("{} {keys_and_args}", script(server, &source));
    Recipe::new(&acquire, "ZREM $name $owner")
}

pub fn lua_shared(server: &Server) -> Recipe {
    lua_holders(
        server,
        "redis.call('EXISTS', KEYS[3]) == 1",
        "3 $name fence $name:writer $owner $ttl",
    )
}

pub fn lua_semaphore(server: &Server, limit: u64) -> Recipe {
    lua_holders(
        server,
        "redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[3])",
        &format!("2 $name fence $owner $ttl {limit}"),
    )
}
