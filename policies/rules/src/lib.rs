//! The stock policy: rules by name prefix, from a JSON config. See `docs/policies.md`.

mod adaptive;
mod config;
mod prefixes;
mod shares;

use std::cmp::Ordering;
use std::fmt::Display;
use std::num::NonZeroU32;

use fencepost_policy::{Ending, Grant, Hook, Hooks, Refusal, Request, export};

use crate::config::{Order, Rule};
use crate::prefixes::Prefixes;
use crate::shares::Queues;

/// What a point of priority is worth, unless a rule says.
const PRIORITY_BOOST_MS: u32 = 1_000;
/// Bytes of a name or prefix that a reason quotes, so that the rest of the reason has room.
const QUOTED_BYTES: usize = 100;

#[derive(Default)]
pub struct Rules {
    rules: Vec<Rule>,
    prefixes: Prefixes,
    queues: Queues,
}

export!(Rules: configure, on_acquire, on_renew, on_queue, on_nest, on_end);

impl Rules {
    pub fn configure(&mut self, config: &str) -> Result<Hooks, Refusal> {
        self.rules = config::parse(config)?;
        self.prefixes = Prefixes::new(self.rules.iter().map(|rule| rule.prefix.as_bytes()));
        if self.rules.iter().any(|rule| rule.order == Order::Shares) {
            self.queues = Queues::new();
        }
        let unused = |&hook: &Hook| !self.rules.iter().any(|rule| rule.needs(hook));
        Ok(Hook::ALL.into_iter().filter(unused).collect())
    }

    #[inline(always)]
    fn rule(&self, name: &[u8]) -> Option<&Rule> {
        self.rules.get(self.prefixes.longest(name)?)
    }

    #[inline(always)]
    pub fn on_acquire(&mut self, request: &Request) -> Result<Grant, Refusal> {
        let Some(rule) = self.rule(request.name) else {
            return Ok(Grant::ttl(request.ttl_ms()));
        };
        if let Some(message) = &rule.freeze {
            return Err(rule.says(format_args!("frozen: {message}")).into());
        }
        if request.will_wait
            && let Some(max) = rule.queue_max.filter(|&max| request.waiters >= max)
        {
            let reason = rule.says(format_args!("at most {max} may wait"));
            return Err(Refusal::QueueFull(reason));
        }
        let ttl_ms = (request.requested_ttl_ms).unwrap_or_else(|| rule.default_ttl_ms(request));
        Ok(Grant {
            ttl_ms: rule.bound(ttl_ms, 0),
            hold_max_ms: or_zero(rule.hold_max_ms),
            hold_min_ms: or_zero(rule.hold_min_ms),
            expiry_delay_ms: or_zero(rule.expiry_delay_ms),
        })
    }

    pub fn on_renew(&mut self, lease: &Request) -> Result<u32, Refusal> {
        let Some(rule) = self.rule(lease.name) else {
            return Ok(lease.ttl_ms());
        };
        if rule.yield_to_waiters && lease.waiters > 0 {
            return Err(rule.says("no renewal while others wait").into());
        }
        // The server enforces the cap on grants made under it. This reaches the older ones.
        if let Some(max) = rule.hold_max_ms.filter(|max| lease.held_ms >= max.get()) {
            let reason = rule.says(format_args!("held for the longest allowed, {max} ms"));
            return Err(reason.into());
        }
        Ok(rule.bound(lease.ttl_ms(), lease.held_ms))
    }

    /// Places are microseconds under every order, since a set takes the latest of its names'.
    pub fn on_queue(&mut self, request: &Request) -> i64 {
        let now_us = request.now_ms * 1000;
        let Some(index) = self.prefixes.longest(request.name) else {
            return now_us;
        };
        let rule = &self.rules[index];
        match rule.order {
            Order::Arrival => now_us,
            Order::Priority => {
                let boost_ms = (rule.priority_boost_ms).map_or(PRIORITY_BOOST_MS, NonZeroU32::get);
                let boost_us = i64::from(boost_ms) * 1000;
                now_us.saturating_sub(boost_us.saturating_mul(request.priority.into()))
            }
            Order::Shares => self.queues.place(&rule.shares, request),
        }
    }

    pub fn on_nest(&mut self, request: &Request, held: &[u8]) -> Result<(), Refusal> {
        let (Some(rule), Some(other)) = (self.rule(request.name), self.rule(held)) else {
            return Ok(());
        };
        let reason = match rule.rank.zip(other.rank).map(|(a, b)| (a.cmp(&b), a, b)) {
            Some((Ordering::Less, rank, higher)) => rule.says(format_args!(
                "rank {rank} may not be taken while {}, of rank {higher}, is held",
                quoted(held)
            )),
            Some((Ordering::Greater, ..)) => return Ok(()),
            _ if rule.alphabetical && other.alphabetical && request.name < held => {
                rule.says(format_args!(
                    "names are taken in alphabetical order, and {} is held",
                    quoted(held)
                ))
            }
            _ => return Ok(()),
        };
        Err(reason.into())
    }

    pub fn on_end(&mut self, lease: &Request, ending: Ending) {
        if let Some(index) = self.prefixes.longest(lease.name)
            && let rule = &mut self.rules[index]
            && rule.ttl_adaptive
        {
            let ttl_ms = rule.bound(rule.default_ttl_ms(lease), 0);
            rule.learned.observe(lease.held_ms, ending, ttl_ms);
        }
    }
}

impl Rule {
    fn needs(&self, hook: Hook) -> bool {
        let bounds = (self.ttl_min_ms.or(self.ttl_max_ms).or(self.hold_max_ms)).is_some();
        match hook {
            Hook::Acquire => {
                bounds
                    || (self.ttl_default_ms.or(self.hold_min_ms)).is_some()
                    || self.expiry_delay_ms.is_some()
                    || self.queue_max.is_some()
                    || self.freeze.is_some()
            }
            Hook::Renew => bounds || self.yield_to_waiters,
            Hook::Queue => self.order != Order::Arrival,
            Hook::Nest => self.rank.is_some() || self.alphabetical,
            Hook::End => self.ttl_adaptive,
        }
    }

    #[inline(always)]
    fn default_ttl_ms(&self, request: &Request) -> u32 {
        let configured = self.ttl_default_ms.map(NonZeroU32::get);
        (self.learned.ttl_ms().or(configured)).unwrap_or(request.default_ttl_ms)
    }

    /// `held_ms` is below the longest hold.
    #[inline(always)]
    fn bound(&self, ttl_ms: u32, held_ms: u32) -> u32 {
        ttl_ms
            .max(or_zero(self.ttl_min_ms))
            .min(self.ttl_max_ms.map_or(u32::MAX, NonZeroU32::get))
            .min((self.hold_max_ms).map_or(u32::MAX, |longest| longest.get() - held_ms))
    }

    /// A reason that names this rule.
    #[cold]
    fn says(&self, what: impl Display) -> String {
        format!("rule {}: {what}", quoted(self.prefix.as_bytes()))
    }
}

#[inline(always)]
fn or_zero(ms: Option<NonZeroU32>) -> u32 {
    ms.map_or(0, NonZeroU32::get)
}

/// The host escapes what is not printable.
fn quoted(text: &[u8]) -> String {
    let shown = &text[..text.len().min(QUOTED_BYTES)];
    let cut = if shown.len() < text.len() { "..." } else { "" };
    format!("\"{}{cut}\"", String::from_utf8_lossy(shown))
}
