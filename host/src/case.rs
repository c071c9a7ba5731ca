//! A made-up request in words, as `LOCK.POLICY TEST` and `fencepost policy test` take it.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use fencepost_core::policy::{Ending, Facts};
use fencepost_core::{Instant, Limit, Millis, Owner, Quoted, bounds};

use crate::{LoadError, Question};

pub const CASE_SYNTAX: &str = "ACQUIRE|RENEW|QUEUE|NEST|END name owner [TTL ms] [WAIT ms] \
    [SHARED|LIMIT n] [PRIORITY n] [HOLDERS n] [WAITERS n] [HELD ms] [HOLDING name] [EXPIRED|REVOKED]";

/// One question and the facts to go with it.
#[derive(Clone, Copy, Debug)]
pub struct Case<'a> {
    pub question: Question<'a>,
    pub facts: Facts<'a>,
}

/// What a case takes from its server.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub now: Instant,
    pub default_ttl: Millis,
    pub max_ttl: Millis,
}

impl<'a> Case<'a> {
    /// Reads [`CASE_SYNTAX`]. Keywords take any case and any order.
    pub fn parse(words: &[&'a [u8]], setting: Setting) -> Result<Self, LoadError> {
        parse(words, setting).map_err(LoadError::new)
    }
}

fn parse<'a>(words: &[&'a [u8]], setting: Setting) -> Result<Case<'a>> {
    let &[hook, name, owner, ref options @ ..] = words else {
        bail!("a case is {CASE_SYNTAX}");
    };
    let mut facts = Facts {
        now: setting.now,
        name: sized(name, "name", 0..=bounds::NAME_BYTES)?,
        owner: Owner(sized(owner, "owner", 1..=bounds::OWNER_BYTES)?),
        limit: Limit::EXCLUSIVE,
        requested_ttl: None,
        default_ttl: setting.default_ttl,
        max_ttl: setting.max_ttl,
        priority: 0,
        wait: Millis::ZERO,
        will_wait: false,
        holders: 0,
        waiters: 0,
        held: Millis::ZERO,
    };
    let (mut holding, mut ending) = (None, None);
    let mut options = options.iter().copied();
    while let Some(option) = options.next() {
        let keyword = String::from_utf8_lossy(option).to_ascii_uppercase();
        let mut number = |least: i64, most: u32| {
            let text = options.next().and_then(|it| str::from_utf8(it).ok());
            text.and_then(|it| it.parse().ok())
                .filter(|it| (least..=most.into()).contains(it))
                .with_context(|| format!("{keyword} needs a whole number from {least} to {most}"))
        };
        match keyword.as_str() {
            "TTL" => facts.requested_ttl = Some(Millis(number(1, setting.max_ttl.0)? as u32)),
            "WAIT" => facts.wait = Millis(number(0, u32::MAX)? as u32),
            "HELD" => facts.held = Millis(number(0, u32::MAX)? as u32),
            "LIMIT" => facts.limit = Limit::from(number(1, bounds::PERMITS)? as u32),
            "HOLDERS" => facts.holders = number(0, u32::MAX)? as u32,
            "WAITERS" => facts.waiters = number(0, u32::MAX)? as u32,
            "PRIORITY" => facts.priority = number(i32::MIN.into(), i32::MAX as u32)? as i32,
            "SHARED" => facts.limit = Limit::Shared,
            "EXPIRED" => ending = Some(Ending::Expired),
            "REVOKED" => ending = Some(Ending::Revoked),
            "HOLDING" => {
                let held = options.next().context("HOLDING needs a name")?;
                holding = Some(sized(held, "name", 0..=bounds::NAME_BYTES)?);
            }
            _ => bail!("unknown option {}", Quoted(option)),
        }
    }

    let question = match &hook.to_ascii_uppercase()[..] {
        b"ACQUIRE" => Question::Acquire,
        b"RENEW" => Question::Renew,
        b"QUEUE" => Question::Queue,
        b"NEST" => Question::Nest(holding.take().context("NEST needs HOLDING name")?),
        b"END" => Question::End(ending.take().unwrap_or(Ending::Released)),
        _ => bail!("unknown hook {}: a case is {CASE_SYNTAX}", Quoted(hook)),
    };
    ensure!(holding.is_none(), "HOLDING goes with NEST");
    ensure!(ending.is_none(), "EXPIRED and REVOKED go with END");
    let blocked = facts.waiters > 0 || facts.holders >= facts.limit.most();
    facts.will_wait = question == Question::Queue || blocked && facts.wait > Millis::ZERO;
    Ok(Case { question, facts })
}

fn sized<'a>(word: &'a [u8], what: &str, bytes: RangeInclusive<usize>) -> Result<&'a [u8]> {
    let (least, most) = (bytes.start(), bytes.end());
    ensure!(
        bytes.contains(&word.len()),
        "the {what} must have {least} to {most} bytes"
    );
    Ok(word)
}
