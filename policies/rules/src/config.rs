//! The JSON config, and what makes one wrong.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::Deserialize;

use crate::adaptive::Learned;
use crate::quoted;

/// That many fit in a policy's memory, whatever they say.
const RULES: usize = 10_000;
/// Placing a waiter looks at each of its rule's tenants.
const TENANTS: usize = 32;
/// Keeps the smallest step between two of a tenant's places well above the rounding.
const WEIGHT: u32 = 100;
/// The longest name and owner. A longer prefix could never match.
const NAME_BYTES: usize = 1024;
const OWNER_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a list of rules")]
struct Config {
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a rule, as an object")]
pub struct Rule {
    pub prefix: Box<str>,
    pub ttl_default_ms: Option<NonZeroU32>,
    pub ttl_min_ms: Option<NonZeroU32>,
    pub ttl_max_ms: Option<NonZeroU32>,
    #[serde(default)]
    pub ttl_adaptive: bool,
    pub hold_max_ms: Option<NonZeroU32>,
    pub hold_min_ms: Option<NonZeroU32>,
    pub expiry_delay_ms: Option<NonZeroU32>,
    #[serde(default)]
    pub yield_to_waiters: bool,
    pub queue_max: Option<u32>,
    pub freeze: Option<Box<str>>,
    #[serde(default)]
    pub order: Order,
    pub priority_boost_ms: Option<NonZeroU32>,
    #[serde(default)]
    pub shares: Box<[Share]>,
    pub rank: Option<i32>,
    #[serde(default)]
    pub alphabetical: bool,
    #[serde(skip)]
    pub learned: Learned,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    #[default]
    Arrival,
    Priority,
    Shares,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a share, as an object")]
pub struct Share {
    pub owner_prefix: Box<str>,
    pub weight: u32,
}

/// No config at all means no rules, so that the module can be loaded first and configured later.
pub fn parse(config: &str) -> Result<Vec<Rule>, String> {
    if config.is_empty() {
        return Ok(Vec::new());
    }
    // serde would read a list as the object's fields, in order.
    if config.trim_start().starts_with('[') {
        return Err(r#"it is a list; write {"rules": [...]}"#.to_owned());
    }
    let Config { rules } = serde_json::from_str(config).map_err(place_first)?;
    if rules.len() > RULES {
        return Err(format!("{} rules, and the limit is {RULES}", rules.len()));
    }
    let mut seen = BTreeMap::new();
    for (index, rule) in rules.iter().enumerate() {
        match seen.insert(&rule.prefix, index) {
            Some(first) => Err(format!("rules[{first}] has the same prefix")),
            None => rule.check(),
        }
        .map_err(|why| format!("rules[{index}] ({}): {why}", quoted(rule.prefix.as_bytes())))?;
    }
    Ok(rules)
}

/// A long message is cut at its end, which is where serde puts the place.
fn place_first(error: serde_json::Error) -> String {
    let place = format!("line {} column {}", error.line(), error.column());
    let message = error.to_string();
    let what = message.trim_end_matches(&format!(" at {place}"));
    format!("{place}: {what}")
}

impl Rule {
    fn check(&self) -> Result<(), String> {
        let ttl_min = ("ttl_min_ms", self.ttl_min_ms);
        let ttl_default = ("ttl_default_ms", self.ttl_default_ms);
        let ttl_max = ("ttl_max_ms", self.ttl_max_ms);
        let hold_min = ("hold_min_ms", self.hold_min_ms);
        let hold_max = ("hold_max_ms", self.hold_max_ms);
        for ((lower, low), (upper, high)) in [
            (ttl_min, ttl_max),
            (ttl_min, ttl_default),
            (ttl_default, ttl_max),
            (ttl_min, hold_max),
            (ttl_default, hold_max),
            (hold_min, hold_max),
        ] {
            if let Some((low, high)) = low.zip(high).filter(|(low, high)| low > high) {
                return Err(format!("{lower} {low} is above {upper} {high}"));
            }
        }

        let mistakes = [
            (
                self.prefix.len() > NAME_BYTES,
                "the prefix is longer than any name",
            ),
            (
                self.ttl_adaptive && self.ttl_min_ms.and(self.ttl_max_ms).is_none(),
                "ttl_adaptive needs ttl_min_ms and ttl_max_ms",
            ),
            (
                self.priority_boost_ms.is_some() && self.order != Order::Priority,
                r#"priority_boost_ms needs "order": "priority""#,
            ),
            (
                self.shares.is_empty() == (self.order == Order::Shares),
                r#""order": "shares" and a list of shares go together"#,
            ),
            (
                self.freeze.as_deref() == Some(""),
                "freeze needs a message; leave it out to lift the freeze",
            ),
        ];
        match mistakes.into_iter().find(|&(made, _)| made) {
            Some((_, why)) => Err(why.to_owned()),
            None => check_shares(&self.shares),
        }
    }
}

fn check_shares(shares: &[Share]) -> Result<(), String> {
    if shares.len() > TENANTS {
        let count = shares.len();
        return Err(format!("{count} shares, and the limit is {TENANTS}"));
    }
    for (index, share) in shares.iter().enumerate() {
        if !(1..=WEIGHT).contains(&share.weight) {
            return Err(format!("shares[{index}] needs a weight of 1 to {WEIGHT}"));
        }
        if share.owner_prefix.len() > OWNER_BYTES {
            return Err(format!("shares[{index}] is longer than any owner"));
        }
        if (shares[..index].iter()).any(|it| it.owner_prefix == share.owner_prefix) {
            return Err(format!("shares[{index}] repeats an owner_prefix"));
        }
    }
    Ok(())
}
