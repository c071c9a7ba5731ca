//! The lock commands. Each parses, checks its keys, lets the engine decide, and replies.

use fencepost_core::policy::Ending;
use fencepost_core::{Acquired, Db, Engine, Key, Patience, Refusal};
use fencepost_host::Policies;

use super::words::Words;
use super::{Call, Error, Outcome};
use crate::callers::grant_reply;
use crate::effects::Effects;
use crate::ffi::Reply;
use crate::keys::Missing;
use crate::node::Node;

/// The rest of a command, once its names are read.
pub type Body = for<'a> fn(&mut Node, Call<'a>, Db, &'a [&'a [u8]], Words<'a>) -> Outcome;

#[inline(always)]
pub fn on_name(node: &mut Node, call: Call<'_>, body: Body) -> Outcome {
    let mut words = Words(call.words);
    words.name()?;
    call.require_primary()?;
    body(node, call, call.ctx.db(), &call.words[..1], words)
}

#[inline(always)]
pub fn on_set(node: &mut Node, call: Call<'_>, body: Body) -> Outcome {
    let mut words = Words(call.words);
    let names = words.names()?;
    call.require_primary()?;
    // Redis's own strings no longer line up with the sorted names.
    body(
        node,
        Call { args: &[], ..call },
        call.ctx.db(),
        &names,
        words,
    )
}

impl Node {
    /// Brings the names' keys and locks into step, and then runs `decide` and its effects.
    #[inline(always)]
    fn decide<T>(
        &mut self,
        Call {
            ctx,
            flags,
            now,
            args,
            ..
        }: Call<'_>,
        (db, names): (Db, &[&[u8]]),
        decide: impl FnOnce(&mut Engine<Policies>, &mut Effects<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut checked = None;
        if let (&[name], Some(&string)) = (names, args.first()) {
            let (key, mut open) = (Key { db, name }, ctx.open(string));
            let exists = self.reconcile(now, key, &mut open, Missing::Deleted)?;
            checked = Some((key, string, open, exists));
        } else {
            for &name in names {
                self.reconcile_name(ctx, now, Key { db, name }, Missing::Deleted)?;
            }
        }
        let mut effects = Effects::in_command(ctx, &mut self.site, now, flags);
        if let Some((key, string, open, exists)) = checked {
            effects.reuse(key, string, open, exists);
        }
        decide(&mut self.engine, &mut effects)
    }
}

pub fn acquire<'a>(
    node: &mut Node,
    call: Call<'a>,
    db: Db,
    names: &'a [&'a [u8]],
    words: Words<'a>,
) -> Outcome {
    let Call {
        ctx, flags, now, ..
    } = call;
    let mut request = words.request(db, names)?;
    if matches!(request.patience, Patience::Wait(_)) && !flags.may_block() {
        request.patience = Patience::Try;
    }
    // Redis counts an evicted key as memory freed, but a lock's comes back.
    if flags.is_out_of_memory()
        && !node.site.keys.evicted.is_empty()
        && node.has_only_locks(ctx, db)
    {
        return Err(Error(
            "OOM command not allowed when held locks fill 'maxmemory'.".into(),
        ));
    }
    let acquired = node.decide(call, (db, names), |engine, effects| {
        engine.acquire(now, &request, effects)
    })?;
    let callers = &mut node.site.callers;
    Ok(match acquired {
        Acquired::Granted(grant) if callers.confirmations.are_needed() && flags.may_block() => {
            callers
                .confirmations
                .hold_grant(ctx.block(), grant, now, (db, names, request.owner));
            Reply::Later
        }
        Acquired::Granted(grant) => {
            callers.confirmations.told(grant.token);
            grant_reply(grant, now)
        }
        Acquired::NotGranted => Reply::Nil,
        Acquired::Waiting(waiter) => {
            node.engine
                .attach(waiter, callers.park(ctx.block(), waiter, now));
            Reply::Later
        }
    })
}

pub fn renew<'a>(
    node: &mut Node,
    call: Call<'a>,
    db: Db,
    names: &'a [&'a [u8]],
    mut words: Words<'a>,
) -> Outcome {
    let (owner, token) = (words.owner()?, words.token()?);
    let ttl = words
        .keyword("TTL")
        .then(|| words.millis("TTL", 1))
        .transpose()?;
    words.end()?;
    let left = node.decide(call, (db, names), |engine, effects| {
        engine.renew(call.now, (db, names), (owner, token), ttl, effects)
    })?;
    let (reply, confirmations) = (
        Reply::Integer(left.0.into()),
        &mut node.site.callers.confirmations,
    );
    confirmations.told(token);
    if confirmations.are_needed() && call.flags.may_block() {
        confirmations.hold(call.ctx.block(), reply, token, call.now);
        return Ok(Reply::Later);
    }
    Ok(reply)
}

pub fn release<'a>(
    node: &mut Node,
    call: Call<'a>,
    db: Db,
    names: &'a [&'a [u8]],
    mut words: Words<'a>,
) -> Outcome {
    let (owner, token) = (words.owner()?, words.token()?);
    words.end()?;
    let released = node.decide(call, (db, names), |engine, effects| {
        engine.release(call.now, (db, names), (owner, token), effects)
    })?;
    Ok(Reply::Integer(released.into()))
}

pub fn cancel<'a>(
    node: &mut Node,
    call: Call<'a>,
    db: Db,
    names: &'a [&'a [u8]],
    mut words: Words<'a>,
) -> Outcome {
    let (key, owner) = (Key { db, name: names[0] }, words.owner()?);
    let token = node.decide(call, (db, names), |engine, effects| {
        Ok(engine.cancel(call.now, key, owner, effects))
    })?;
    Ok(token.map_or(Reply::Nil, |token| {
        node.site.callers.confirmations.told(token);
        Reply::Integer(token.0)
    }))
}

pub fn check<'a>(
    node: &mut Node,
    call: Call<'a>,
    db: Db,
    names: &'a [&'a [u8]],
    mut words: Words<'a>,
) -> Outcome {
    let (key, token) = (Key { db, name: names[0] }, words.token()?);
    let left = node.decide(call, (db, names), |engine, _| {
        engine.check(call.now, key, token)
    })?;
    node.site.callers.confirmations.told(token);
    Ok(Reply::Integer(left.0.into()))
}

pub fn revoke<'a>(
    node: &mut Node,
    call: Call<'a>,
    db: Db,
    names: &'a [&'a [u8]],
    mut words: Words<'a>,
) -> Outcome {
    let (key, token) = (Key { db, name: names[0] }, words.token()?);
    let revoked = node.decide(call, (db, names), |engine, effects| {
        Ok(engine.revoke(call.now, key, (token, Ending::Revoked), effects))
    })?;
    Ok(Reply::Integer(revoked.into()))
}
