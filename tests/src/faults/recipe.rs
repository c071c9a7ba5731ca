//! How a job's calls are written for each lock under test, and how the replies are read.

use std::time::Duration;

use super::history::{Answer, EXCLUSIVE, Job, Name, SHARED, Verb};
use crate::Reply;

/// Hash tags: one in each shard of a new cluster. A set's names share one.
pub const TAGS: [&str; 3] = ["{a}", "{b}", "{c}"];

/// Errors after which a client resends, here or to another node.
const PASSING_ERRORS: [&str; 11] = [
    "ASK",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MOVED",
    "NOREPLICAS",
    "OOM",
    "READONLY",
    "TRYAGAIN",
    "UNBLOCKED",
    "UNCONFIRMED",
];

const SET_NX_ACQUIRE: &str = "if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then \
    return {redis.call('INCR', KEYS[2]), tonumber(ARGV[2]), 0} end";
const SET_NX_RENEW: &str = "if redis.call('GET', KEYS[1]) == ARGV[1] then \
    redis.call('PEXPIRE', KEYS[1], ARGV[2], 'GT') return tonumber(ARGV[2]) end";
const SET_NX_RELEASE: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recipe {
    Fencepost,
    /// `SET NX PX` with `INCR` for tokens, on a server without the module. Single exclusive names.
    SetNx,
}

pub fn tag_of(name: Name) -> usize {
    usize::from(name) % TAGS.len()
}

pub fn key_of(name: Name) -> String {
    format!("{}{name}", TAGS[tag_of(name)])
}

impl Recipe {
    /// `options` say how an acquire waits. `token` is that of the job's grant, once it has one.
    pub fn command(
        self,
        verb: Verb,
        job: &Job,
        ttl_ms: u64,
        options: &str,
        token: u64,
    ) -> Vec<String> {
        let (first, owner) = (key_of(job.names[0]), job.owner);
        let words = |line: String| line.split_ascii_whitespace().map(str::to_owned).collect();
        if self == Self::SetNx {
            let script = match verb {
                Verb::Acquire => SET_NX_ACQUIRE,
                Verb::Renew => SET_NX_RENEW,
                Verb::Release | Verb::Cancel => SET_NX_RELEASE,
            };
            let arguments = words(match verb {
                Verb::Acquire => format!("2 {first} {first}:token {owner} {ttl_ms}"),
                _ => format!("1 {first} {owner} {ttl_ms}"),
            });
            return [vec!["EVAL".into(), script.into()], arguments].concat();
        }
        let (set, names) = match job.names.len() {
            1 => ("", first.clone()),
            count => {
                let keys: Vec<_> = job.names.iter().copied().map(key_of).collect();
                ("M", format!("{count} {}", keys.join(" ")))
            }
        };
        let mode = match job.limit {
            EXCLUSIVE => String::new(),
            SHARED => "SHARED".into(),
            limit => format!("LIMIT {limit}"),
        };
        words(match verb {
            Verb::Acquire => {
                format!("LOCK.{set}ACQUIRE {names} {owner} TTL {ttl_ms} {mode} {options}")
            }
            Verb::Renew => format!("LOCK.{set}RENEW {names} {owner} {token} TTL {ttl_ms}"),
            Verb::Release => format!("LOCK.{set}RELEASE {names} {owner} {token}"),
            Verb::Cancel => format!("LOCK.CANCEL {first} {owner}"),
        })
    }
}

pub fn interpret(verb: Verb, reply: &Reply) -> Answer {
    match reply {
        Reply::Nil => Answer::No,
        Reply::Array(_) if verb == Verb::Acquire => {
            let (token, ttl, waited) = reply.grant();
            Answer::Granted {
                token: token as u64,
                lease: Duration::from_millis((waited + ttl) as u64),
            }
        }
        &Reply::Int(number @ 0..) if verb != Verb::Acquire => Answer::Number(number as u64),
        _ if reply.is_error("NOTHELD") && verb != Verb::Acquire => Answer::No,
        _ if PASSING_ERRORS.iter().any(|code| reply.is_error(code)) => Answer::Unknown,
        _ => Answer::Unexpected(format!("{verb:?}: {reply:?}").into()),
    }
}
