//! `LOCK.INFO`, `LOCK.LIST`, `LOCK.TOP`, `LOCK.LOG` and the `INFO` section.

use fencepost_core::bounds::{LOG_ENTRIES, PAGE_LOCKS, RANKED_NAMES};
use fencepost_core::insight::{Blocker, Event, Link, RankBy, WaiterView};
use fencepost_core::{Cursor, Hold, Key, Millis, Pattern};
use fencepost_host::{Loaded, PolicySlot};

use super::parser::{Parser, once};
use super::{Call, Error, Outcome};
use crate::clock::with_wall;
use crate::ffi::{self, Content, Reply, Str};
use crate::runtime::Module;

const DEFAULT_COUNT: usize = 10;

fn millis(span: Millis) -> Reply {
    Reply::Integer(span.0.into())
}

fn count(count: usize) -> Reply {
    Reply::Integer(count as u64)
}

fn list<T>(items: impl IntoIterator<Item = T>, reply: impl FnMut(T) -> Reply) -> Reply {
    Reply::Array(items.into_iter().map(reply).collect())
}

pub fn info(module: &mut Module, Call { ctx, now, args }: Call<'_>) -> Outcome {
    let key = Key {
        db: ctx.db(),
        name: Parser(args).name()?,
    };
    module.admit_question(ctx, now, args[0])?;
    let node = module.node();
    let view = node.engine.view(now, key);
    let holder = |Hold { owner, lease }: Hold<'_>| {
        Reply::Map(vec![
            ("owner", Reply::bytes(owner.0)),
            ("token", Reply::Integer(lease.token.0)),
            ("ttl_ms", millis(lease.deadline - now)),
            ("held_ms", millis(now - lease.granted)),
            ("mode", Reply::bytes(lease.limit.to_string())),
        ])
    };
    let closure = view.closure.map_or(Reply::Nil, holder);
    let recovery = (view.recovery != Millis::ZERO).then(|| node.engine.recovery_status(now));
    let mirrored = view.holders.first().filter(|hold| hold.lease.is_mirrored);
    let has_other_key = match mirrored {
        Some(hold) => matches!(
            ctx.compare_key(args[0], hold.owner.0),
            Content::Marker | Content::Other
        ),
        None => ctx.has_key(args[0]),
    };
    Ok(Reply::Map(vec![
        (
            "mode",
            Reply::bytes(view.mode.map_or("free".into(), |limit| limit.to_string())),
        ),
        ("holder_count", count(view.holder_count)),
        ("waiter_count", count(view.waiter_count)),
        ("recovery_ms", millis(view.recovery)),
        (
            "recovery_reason",
            (recovery.flatten()).map_or(Reply::Nil, |status| Reply::bytes(status.cause.describe())),
        ),
        ("closed_by", closure),
        ("other_key", Reply::Integer(has_other_key.into())),
        ("holders", list(view.holders, holder)),
        ("waiters", list(view.waiters, waiter)),
    ]))
}

fn waiter(waiter: WaiterView<'_>) -> Reply {
    Reply::Map(vec![
        ("owner", Reply::bytes(waiter.owner.0)),
        ("state", Reply::bytes(waiter.state)),
        ("mode", Reply::bytes(waiter.limit.to_string())),
        ("waited_ms", millis(waiter.waited)),
        ("names", count(waiter.names)),
        ("blocked_by", list(waiter.blocked_by, link)),
    ])
}

fn link(Link { name, blocker }: Link<'_>) -> Reply {
    let (reason, owner) = match blocker {
        Blocker::Holder(owner) => ("holder", Reply::bytes(owner.0)),
        Blocker::Waiter(owner) => ("waiter", Reply::bytes(owner.0)),
        Blocker::Closed => ("closed", Reply::Nil),
        Blocker::Reserved => ("reserved", Reply::Nil),
        Blocker::Recovery => ("recovery", Reply::Nil),
        Blocker::Key => ("key", Reply::Nil),
    };
    Reply::Map(vec![
        ("name", Reply::bytes(name)),
        ("reason", Reply::bytes(reason)),
        ("owner", owner),
    ])
}

/// More than is kept may be asked for.
fn read_count<'a>(parser: &mut Parser<'a, Str<'a>>, kept: usize) -> Result<usize, Error> {
    Ok((parser.integer("COUNT", 1..=i64::MAX)? as usize).min(kept))
}

pub fn page(module: &mut Module, Call { ctx, now, args }: Call<'_>) -> Outcome {
    let (mut parser, mut pattern, mut most) = (Parser(args), None, None);
    let cursor = Cursor(parser.integer("cursor", 0..=i64::MAX)? as u64);
    while !parser.0.is_empty() {
        if parser.keyword("COUNT") {
            once(&mut most, read_count(&mut parser, PAGE_LOCKS)?, "COUNT")?;
        } else if parser.keyword("MATCH") {
            once(&mut pattern, parser.pattern()?, "MATCH")?;
        } else {
            parser.end()?;
        }
    }
    let (page, pattern) = (
        (cursor, most.unwrap_or(DEFAULT_COUNT)),
        pattern.unwrap_or_else(|| Pattern::new(b"*")),
    );
    let (locks, next) = module.node().engine.list(now, ctx.db(), page, &pattern);
    let locks = list(locks, |lock| {
        let Hold { owner, lease } = lock.first;
        Reply::Map(vec![
            ("name", Reply::bytes(lock.name)),
            ("mode", Reply::bytes(lock.mode.to_string())),
            ("holder_count", count(lock.holder_count)),
            ("waiter_count", count(lock.waiter_count)),
            ("owner", Reply::bytes(owner.0)),
            ("token", Reply::Integer(lease.token.0)),
            ("ttl_ms", millis(lease.deadline - now)),
            ("held_ms", millis(now - lease.granted)),
        ])
    });
    let next = Reply::bytes(next.unwrap_or_default().0.to_string());
    Ok(Reply::Array(vec![next, locks]))
}

pub fn top(module: &mut Module, call: Call<'_>) -> Outcome {
    let (mut parser, mut by, mut most) = (Parser(call.args), None, None);
    while !parser.0.is_empty() {
        if parser.keyword("COUNT") {
            once(&mut most, read_count(&mut parser, RANKED_NAMES)?, "COUNT")?;
        } else if parser.keyword("BY") {
            let measures = [
                ("waiters", RankBy::Waiters),
                ("wait", RankBy::Wait),
                ("hold", RankBy::Hold),
            ];
            let measure = measures.into_iter().find(|(word, _)| parser.keyword(word));
            once(
                &mut by,
                measure
                    .ok_or_else(|| Error::new("BY must be waiters, wait or hold"))?
                    .1,
                "BY",
            )?;
        } else {
            parser.end()?;
        }
    }
    let ranks = module.engine().top(
        call.now,
        by.unwrap_or(RankBy::Waiters),
        most.unwrap_or(DEFAULT_COUNT),
    );
    Ok(list(ranks, |rank| {
        Reply::Map(vec![
            ("name", Reply::bytes(rank.key.name)),
            ("db", Reply::Integer(rank.key.db.0.into())),
            ("waiters", count(rank.waiters)),
            ("wait_ms", millis(rank.wait)),
            ("hold_ms", millis(rank.hold)),
            ("owner", rank.owner.map_or(Reply::Nil, Reply::bytes)),
        ])
    }))
}

pub fn log(module: &mut Module, call: Call<'_>) -> Outcome {
    let mut parser = Parser(call.args);
    let most = parser
        .keyword("COUNT")
        .then(|| read_count(&mut parser, LOG_ENTRIES))
        .transpose()?;
    parser.end()?;
    let wall_us = with_wall(call.now).wall_us;
    Ok(list(
        module
            .node()
            .engine
            .insight
            .log()
            .take(most.unwrap_or(DEFAULT_COUNT)),
        |entry| {
            Reply::Map(vec![
                ("id", Reply::Integer(entry.id)),
                (
                    "time_ms",
                    Reply::Integer(wall_us.saturating_sub(call.now.micros_since(entry.at)) / 1000),
                ),
                ("event", Reply::bytes(entry.event.name())),
                ("db", Reply::Integer(entry.key.db.0.into())),
                ("name", Reply::bytes(&entry.key.name)),
                ("owner", Reply::bytes(&entry.owner)),
                ("detail", Reply::bytes(&entry.detail)),
            ])
        },
    ))
}

pub fn info_fields(module: &Module) -> Vec<(&'static str, String)> {
    let node = module.node();
    let (insight, confirmations) = (&node.engine.insight, &node.confirmations);
    let recovery = node.engine.recovery_status(module.now());
    let (slots_held, slots_awaited) = node.slot_counts();
    let policy = node.engine.policy.get(PolicySlot::Active);
    let numbers = [
        ("locks", node.engine.lock_count() as u64),
        ("waiters", node.engine.waiter_count() as u64),
        ("grants", insight.grants),
        ("renewals", insight.renewals),
        ("releases", insight.releases),
        ("expiries", insight.count(Event::Expired)),
        ("revocations", insight.count(Event::Revoked)),
        ("timeouts", insight.timeouts),
        ("deadlocks", insight.count(Event::Deadlock)),
        ("denials", insight.count(Event::Denied)),
        ("faults", insight.count(Event::Fault)),
        ("unconfirmed", confirmations.failures()),
        ("wait_p50_us", insight.waits.quantile_us(0.5)),
        ("wait_p99_us", insight.waits.quantile_us(0.99)),
        ("wait_max_us", insight.waits.quantile_us(1.0)),
        ("hold_p50_us", insight.holds.quantile_us(0.5)),
        ("hold_p99_us", insight.holds.quantile_us(0.99)),
        ("hold_max_us", insight.holds.quantile_us(1.0)),
        ("internal_errors", ffi::panic_count()),
        ("sync_replicas", confirmations.replicas.in_sync() as u64),
        ("slots", slots_held as u64),
        ("slots_awaited", slots_awaited as u64),
        (
            "recovery_remaining_ms",
            recovery.map_or(0, |status| status.remaining.0.into()),
        ),
    ];
    let texts = [
        (
            "recovery_reason",
            recovery.map_or("none", |status| status.cause.describe()),
        ),
        ("policy", policy.map_or("none", Loaded::id)),
    ];
    let numbers = numbers.map(|(name, number)| (name, number.to_string()));
    numbers
        .into_iter()
        .chain(texts.map(|(name, text)| (name, text.into())))
        .collect()
}
