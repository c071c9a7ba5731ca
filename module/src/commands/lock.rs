//! The lock commands. Each parses, checks its keys, lets the engine decide, and replies.

use fencepost_core::policy::Ending;
use fencepost_core::{Acquired, Db, Engine, Key, Loss, Patience, Refusal};
use fencepost_host::Policies;
use smallvec::SmallVec;

use super::words::Words;
use super::{Call, Error, Outcome};
use crate::callers::grant_reply;
use crate::effects::{Effects, Opened};
use crate::ffi::Reply;
use crate::keys::Missing;
use crate::node::Node;

/// The rest of a command, once its names are read. The call's `args` start with those names.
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
    let positions = words.names()?;
    call.require_primary()?;
    let names: SmallVec<[_; 4]> = positions.iter().map(|&(name, _)| name).collect();
    let args: SmallVec<[_; 4]> = positions.iter().map(|&(_, at)| call.args[at]).collect();
    body(
        node,
        Call {
            args: &args,
            ..call
        },
        call.ctx.db(),
        &names,
        words,
    )
}

impl Node {
    /// Brings the names' keys and locks into step, and then runs `decide` and its effects.
    ///
    /// A key of another type is an error, unless `decide` is about an earlier grant: its holder
    /// must learn of the loss, and may still release the rest of its set.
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
        about: About,
        decide: impl FnOnce(&mut Engine<Policies>, &mut Effects<'_, '_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut checked = SmallVec::<[Opened<'_>; 1]>::with_capacity(names.len());
        let mut has_other_type = false;
        // All the keys first, so that a set's cache misses in the lock table overlap.
        let mut keys = SmallVec::<[_; 1]>::with_capacity(names.len());
        args[..names.len()]
            .iter()
            .for_each(|&string| keys.push((string, ctx.open(string))));
        for (&name, (string, mut open)) in names.iter().zip(keys) {
            let key = Key { db, name };
            match self.reconcile(now, key, &mut open, Missing::Deleted) {
                Ok(exists) => checked.push(Opened::lent(key, string, open, exists)),
                Err(why) if about == About::Name => return Err(why),
                Err(why) => {
                    has_other_type = true;
                    let effects = &mut Effects::in_background(ctx, &mut self.site, now);
                    self.engine.turn_away(now, Some(key), &why, effects);
                }
            }
        }
        let mut effects = Effects::in_command(ctx, &mut self.site, now, flags, &mut checked);
        let decided = decide(&mut self.engine, &mut effects);
        match decided {
            Err(Refusal::NotHeld(Loss::Unknown)) if has_other_type => Err(Refusal::WrongType),
            decided => decided,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum About {
    Name,
    Grant,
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
    let acquired = node.decide(call, (db, names), About::Name, |engine, effects| {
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
    let left = node.decide(call, (db, names), About::Grant, |engine, effects| {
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
    let released = node.decide(call, (db, names), About::Grant, |engine, effects| {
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
    let token = node.decide(call, (db, names), About::Name, |engine, effects| {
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
    let left = node.decide(call, (db, names), About::Grant, |engine, _| {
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
    let revoked = node.decide(call, (db, names), About::Name, |engine, effects| {
        Ok(engine.revoke(call.now, key, (token, Ending::Revoked), effects))
    })?;
    Ok(Reply::Integer(revoked.into()))
}
