//! The lock commands. Each parses, lets the engine decide, and replies.

use fencepost_core::node::Untold;
use fencepost_core::policy::Ending;
use fencepost_core::slots::slot_of;
use fencepost_core::{Acquired, Grant, HashedKey, Key, Owner, Patience, Refusal};
use smallvec::SmallVec;

use super::parser::Parser;
use super::{Call, Error, Outcome};
use crate::ffi::{Ctx, Reply, Str};
use crate::runtime::{Module, Names, grant_reply};

type Args<'a> = Parser<'a, Str<'a>>;

/// Reads a command's one name. `body` is the rest of the command.
#[inline(always)]
pub fn on_name<'a>(
    module: &mut Module,
    call: Call<'a>,
    body: impl FnOnce(&mut Module, Call<'a>, Names<'_>, Args<'a>) -> Outcome,
) -> Outcome {
    let mut parser = Parser(call.args);
    let (db, name) = (call.ctx.db(), parser.name()?);
    let hashed_keys = &[module.node().engine.hash_key(Key { db, name })];
    let words = &call.args[..1];
    body(module, call, Names { hashed_keys, words }, parser)
}

#[inline(always)]
pub fn on_set<'a>(
    module: &mut Module,
    call: Call<'a>,
    body: impl FnOnce(&mut Module, Call<'a>, Names<'_>, Args<'a>) -> Outcome,
) -> Outcome {
    let mut parser = Parser(call.args);
    let (db, sorted) = (call.ctx.db(), parser.names()?);
    // The server may have routed it by its first name alone.
    if module.node().is_in_cluster() && !share_a_slot(sorted.clone().map(|(name, _)| name)) {
        return Err(Error(
            "CROSSSLOT Keys in request don't hash to the same slot".into(),
        ));
    }
    let mut hashed_keys = SmallVec::<[_; 4]>::with_capacity(sorted.len());
    let mut words = SmallVec::<[_; 4]>::with_capacity(sorted.len());
    for (name, word) in sorted {
        hashed_keys.push(module.node().engine.hash_key(Key { db, name }));
        words.push(word);
    }
    let (hashed_keys, words) = (&*hashed_keys, &*words);
    body(module, call, Names { hashed_keys, words }, parser)
}

fn share_a_slot<'a>(names: impl Iterator<Item = &'a [u8]>) -> bool {
    let mut slots = names.map(slot_of);
    let first = slots.next();
    slots.all(|slot| Some(slot) == first)
}

#[inline(always)]
pub fn acquire(module: &mut Module, call: Call<'_>, names: Names<'_>, parser: Args<'_>) -> Outcome {
    let (Call { ctx, now, .. }, hashed_keys) = (call, names.hashed_keys);
    let mut request = parser.request()?;
    if matches!(request.patience, Patience::Wait(_)) && !ctx.may_block() {
        request.patience = Patience::Try;
    }
    module.require_policies_in_force()?;
    if request.mirrors && module.node().is_in_cluster() {
        require_keys_here(module, ctx, hashed_keys)?;
    }
    let acquired = module.decide(
        (ctx, now),
        names,
        #[inline(always)]
        |engine, effects| engine.acquire(now, hashed_keys, &request, effects),
    )?;
    match acquired {
        Acquired::Granted(grant) => {
            let untold = || untold(grant, hashed_keys, request.owner);
            module.tell(
                ctx,
                (grant, hashed_keys.len()),
                grant_reply(grant, now),
                untold,
            )
        }
        Acquired::NotGranted => Ok(Reply::Nil),
        Acquired::Waiting(waiter) => Ok(module.park(ctx, now, waiter)),
    }
}

/// In a half-moved slot, a key that is in a mirror's way may be on the other node. Redis has routed a
/// lone name to the node that has its key, but that must then be the node that has its lock.
#[cold]
fn require_keys_here(
    module: &Module,
    ctx: Ctx<'_>,
    hashed_keys: &[HashedKey<'_>],
) -> Result<(), Refusal> {
    let names: Vec<_> = hashed_keys.iter().map(|hashed| hashed.key.name).collect();
    let is_split = match names[..] {
        [name] => !module.node().serves(name) && ctx.has_key(ctx.string(name).as_str()),
        _ => ctx.probe(&names).is_err(),
    };
    module.node().require_primary()?;
    if is_split {
        Err(Refusal::SlotAwaited(slot_of(names[0])))
    } else {
        Ok(())
    }
}

fn untold(grant: Grant, hashed_keys: &[HashedKey<'_>], owner: Owner<'_>) -> Untold {
    let names = hashed_keys.iter().map(|hashed| hashed.key.name.into());
    Untold::new(grant.token, hashed_keys[0].key.db, names.collect(), owner)
}

#[inline(always)]
pub fn renew(
    module: &mut Module,
    call: Call<'_>,
    names: Names<'_>,
    mut parser: Args<'_>,
) -> Outcome {
    let (Call { ctx, now, .. }, hashed_keys) = (call, names.hashed_keys);
    let (owner, token) = (parser.owner()?, parser.token()?);
    let ttl = (parser.keyword("TTL").then(|| parser.millis("TTL", 1))).transpose()?;
    parser.end()?;
    module.require_policies_in_force()?;
    let grant = module.decide((ctx, now), names, |engine, effects| {
        engine.renew(now, hashed_keys, (owner, token), ttl, effects)
    })?;
    module.told(token);
    let left = Reply::Integer(grant.ttl.0.into());
    module.tell(ctx, (grant, hashed_keys.len()), left, || {
        untold(grant, hashed_keys, owner)
    })
}

#[inline(always)]
pub fn release(
    module: &mut Module,
    call: Call<'_>,
    names: Names<'_>,
    mut parser: Args<'_>,
) -> Outcome {
    let (Call { ctx, now, .. }, holder) = (call, (parser.owner()?, parser.token()?));
    parser.end()?;
    let released = module.decide(
        (ctx, now),
        names,
        #[inline(always)]
        |engine, effects| engine.release(now, names.hashed_keys, holder, effects),
    )?;
    Ok(Reply::Integer(released.into()))
}

pub fn cancel(
    module: &mut Module,
    call: Call<'_>,
    names: Names<'_>,
    mut parser: Args<'_>,
) -> Outcome {
    let (Call { ctx, now, .. }, owner) = (call, parser.owner()?);
    let token = module.decide((ctx, now), names, |engine, effects| {
        Ok(engine.cancel(now, names.hashed_keys[0].key, owner, effects))
    })?;
    Ok(token.map_or(Reply::Nil, |token| {
        module.told(token);
        Reply::Integer(token.0)
    }))
}

pub fn check(
    module: &mut Module,
    call: Call<'_>,
    names: Names<'_>,
    mut parser: Args<'_>,
) -> Outcome {
    let (Call { ctx, now, .. }, token) = (call, parser.token()?);
    let left = module.decide((ctx, now), names, |engine, _| {
        engine.check(now, &names.hashed_keys[0], token)
    })?;
    module.told(token);
    Ok(Reply::Integer(left.0.into()))
}

pub fn revoke(
    module: &mut Module,
    call: Call<'_>,
    names: Names<'_>,
    mut parser: Args<'_>,
) -> Outcome {
    let (Call { ctx, now, .. }, token) = (call, parser.token()?);
    let revoked = module.decide((ctx, now), names, |engine, effects| {
        Ok(engine.revoke(now, names.hashed_keys, (token, Ending::Revoked), effects))
    })?;
    Ok(Reply::Integer(revoked.into()))
}
