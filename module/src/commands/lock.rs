//! The lock commands. Each parses, checks its keys, lets the engine decide, and replies.

use fencepost_core::policy::Ending;
use fencepost_core::{
    Acquired, Answer, Engine, Grant, HashedKey, Instant, Key, Loss, Owner, Patience, Refusal,
};
use fencepost_host::Policies;
use smallvec::SmallVec;

use super::parser::Parser;
use super::{Call, Error, Outcome};
use crate::callers::grant_reply;
use crate::confirm::{Untold, awaited_sync, unsynced};
use crate::effects::{Effects, Names, Opened};
use crate::ffi::{Content, Ctx, Reply, Str};
use crate::keys::Missing;
use crate::node::Node;
use crate::slots::slot_of;

type Args<'a> = Parser<'a, Str<'a>>;

/// Reads a command's one name and opens its key. `body` is the rest of the command.
#[inline(always)]
pub fn on_name<'a>(
    node: &mut Node,
    call: Call<'a>,
    body: impl FnOnce(&mut Node, Call<'a>, Names<'_, 'a>, Args<'a>) -> Outcome,
) -> Outcome {
    let mut parser = Parser(call.args);
    let (db, name) = (call.ctx.db(), parser.name()?);
    node.require_primary()?;
    let hashed_keys = [node.engine.hash_key(Key { db, name })];
    let mut keys = [Opened::new(call.ctx, call.args[0])];
    let names = node.bring_into_step(call.now, &hashed_keys, &mut keys);
    body(node, call, names, parser)
}

#[inline(always)]
pub fn on_set<'a>(
    node: &mut Node,
    call: Call<'a>,
    body: impl FnOnce(&mut Node, Call<'a>, Names<'_, 'a>, Args<'a>) -> Outcome,
) -> Outcome {
    let mut parser = Parser(call.args);
    let (db, sorted) = (call.ctx.db(), parser.names()?);
    node.require_primary()?;
    let is_routed_in_part = sorted.len() > 1 && call.ctx.flags().in_cluster();
    // Before any is opened: inside a keyed command, another slot's key cannot be.
    if is_routed_in_part && !share_a_slot(sorted.clone().map(|(name, _)| name)) {
        return Err(Error(
            "CROSSSLOT Keys in request don't hash to the same slot".into(),
        ));
    }
    let mut hashed_keys = SmallVec::<[_; 4]>::with_capacity(sorted.len());
    let mut keys = SmallVec::<[_; 4]>::with_capacity(sorted.len());
    for (name, word) in sorted {
        hashed_keys.push(node.engine.hash_key(Key { db, name }));
        keys.push(Opened::new(call.ctx, word));
    }
    if is_routed_in_part
        && keys
            .iter()
            .any(|it| matches!(it.key.content(), Content::Nothing))
    {
        require_whole_slot(call.ctx, &hashed_keys)?;
    }
    let names = node.bring_into_step(call.now, &hashed_keys, &mut keys);
    body(node, call, names, parser)
}

/// The server may have routed a set by its first name alone. During a slot move, that name can be
/// here while another is held on the other node, and the set would give it a second holder.
fn require_whole_slot(ctx: Ctx<'_>, hashed_keys: &[HashedKey<'_>]) -> Result<(), Error> {
    let names: Vec<_> = hashed_keys.iter().map(|hashed| hashed.key.name).collect();
    let refusal =
        "TRYAGAIN the server refuses these names together, as it does while their slot moves";
    ctx.probe(&names).map_err(|_| Error(refusal.into()))
}

fn share_a_slot<'a>(names: impl Iterator<Item = &'a [u8]>) -> bool {
    let mut slots = names.map(slot_of);
    let first = slots.next();
    slots.all(|slot| Some(slot) == first)
}

impl Node {
    /// It must follow the opening at once, which may have expired a key with no word to the module.
    #[inline(always)]
    fn bring_into_step<'a, 'k>(
        &mut self,
        now: Instant,
        hashed_keys: &'a [HashedKey<'a>],
        keys: &'a mut [Opened<'k>],
    ) -> Names<'a, 'k> {
        for (hashed, opened) in hashed_keys.iter().zip(&mut *keys) {
            match self.reconcile(now, hashed, &mut opened.key, Missing::Deleted) {
                Ok(exists) => opened.exists = exists,
                Err(_) => opened.is_other_type = true,
            }
        }
        Names { hashed_keys, keys }
    }

    /// Runs `decide` and its effects.
    ///
    /// A key of another type is an error, unless `decide` is about an earlier grant: its holder
    /// must learn of the loss, and may still release the rest of its set.
    #[inline(always)]
    fn with_effects<'k, T>(
        &mut self,
        Call { ctx, now, .. }: Call<'k>,
        names: Names<'_, 'k>,
        about: About,
        decide: impl FnOnce(&mut Engine<Policies>, &mut Effects<'_, '_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let has_other_type = names.keys.iter().any(|opened| opened.is_other_type);
        if has_other_type && about == About::Name {
            return Err(Refusal::WrongType);
        }
        let mut effects = Effects::in_command(ctx, &mut self.outputs, now, names);
        let decided = decide(&mut self.engine, &mut effects);
        match decided {
            Err(Refusal::NotHeld(Loss::Unknown)) if has_other_type => Err(Refusal::WrongType),
            decided => decided,
        }
    }

    /// Gives the reply to a grant or a renewal, now or once it is safe to.
    #[inline(always)]
    fn tell(
        &mut self,
        call: Call<'_>,
        mut grant: Grant,
        reply: Reply,
        untold: impl FnOnce() -> Untold,
    ) -> Outcome {
        if awaited_sync(&grant).is_some_and(|sync| self.hurry_sync(call, sync)) {
            grant.awaits = None;
        }
        let confirmations = &mut self.outputs.callers.confirmations;
        if confirmations.must_wait(&grant)
            && let Some(client) = call.ctx.block()
        {
            confirmations.hold(client, reply, grant, untold);
            return Ok(Reply::Later);
        }
        if awaited_sync(&grant).is_some() {
            confirmations.failures += 1;
            if grant.is_new {
                confirmations.withdraw_soon(untold());
                self.background.do_soon();
            }
            return Err(Error(unsynced(self.recovery_file.problem())));
        }
        confirmations.told(grant.token);
        Ok(reply)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum About {
    Name,
    Grant,
}

#[inline(always)]
pub fn acquire<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    parser: Args<'a>,
) -> Outcome {
    let Call { ctx, now, .. } = call;
    let mut request = parser.request()?;
    node.require_policies_in_force()?;
    let hashed_keys = names.hashed_keys;
    if matches!(request.patience, Patience::Wait(_)) && !ctx.may_block() {
        request.patience = Patience::Try;
    }
    // Redis counts an evicted key as memory freed, but a lock's comes back.
    if !node.outputs.keys.evicted.is_empty()
        && ctx.flags().is_out_of_memory()
        && node.has_only_locks(ctx, ctx.db())
    {
        return Err(Error(
            "OOM command not allowed when held locks fill 'maxmemory'.".into(),
        ));
    }
    let acquired = node.with_effects(
        call,
        names,
        About::Name,
        #[inline(always)]
        |engine, effects| engine.acquire(now, hashed_keys, &request, effects),
    )?;
    match acquired {
        Acquired::Granted(grant) => {
            let untold = || untold(grant, hashed_keys, request.owner);
            node.tell(call, grant, grant_reply(grant, now), untold)
        }
        Acquired::NotGranted => Ok(Reply::Nil),
        Acquired::Waiting(waiter) => {
            let client = ctx.block().expect("only a client that may block waits");
            let caller = node.outputs.callers.park(client, waiter, now);
            if let Some(displaced) = node.engine.attach(waiter, caller) {
                node.outputs.callers.answer(displaced, Answer::NotGranted);
            }
            Ok(Reply::Later)
        }
    }
}

fn untold(grant: Grant, hashed_keys: &[HashedKey<'_>], owner: Owner<'_>) -> Untold {
    let names = hashed_keys.iter().map(|hashed| hashed.key.name.into());
    Untold::new(grant.token, hashed_keys[0].key.db, names.collect(), owner)
}

#[inline(always)]
pub fn renew<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut parser: Args<'a>,
) -> Outcome {
    let (hashed_keys, owner, token) = (names.hashed_keys, parser.owner()?, parser.token()?);
    let ttl = parser
        .keyword("TTL")
        .then(|| parser.millis("TTL", 1))
        .transpose()?;
    parser.end()?;
    node.require_policies_in_force()?;
    let grant = node.with_effects(call, names, About::Grant, |engine, effects| {
        engine.renew(call.now, hashed_keys, (owner, token), ttl, effects)
    })?;
    node.outputs.callers.confirmations.told(token);
    let left = Reply::Integer(grant.ttl.0.into());
    node.tell(call, grant, left, || untold(grant, hashed_keys, owner))
}

#[inline(always)]
pub fn release<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut parser: Args<'a>,
) -> Outcome {
    let (hashed_keys, owner, token) = (names.hashed_keys, parser.owner()?, parser.token()?);
    parser.end()?;
    let released = node.with_effects(
        call,
        names,
        About::Grant,
        #[inline(always)]
        |engine, effects| engine.release(call.now, hashed_keys, (owner, token), effects),
    )?;
    Ok(Reply::Integer(released.into()))
}

#[inline(always)]
pub fn cancel<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut parser: Args<'a>,
) -> Outcome {
    let (key, owner) = (names.hashed_keys[0].key, parser.owner()?);
    let token = node.with_effects(call, names, About::Name, |engine, effects| {
        Ok(engine.cancel(call.now, key, owner, effects))
    })?;
    Ok(token.map_or(Reply::Nil, |token| {
        node.outputs.callers.confirmations.told(token);
        Reply::Integer(token.0)
    }))
}

#[inline(always)]
pub fn check<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut parser: Args<'a>,
) -> Outcome {
    let (hashed, token) = (&names.hashed_keys[0], parser.token()?);
    let left = node.with_effects(call, names, About::Grant, |engine, _| {
        engine.check(call.now, hashed, token)
    })?;
    node.outputs.callers.confirmations.told(token);
    Ok(Reply::Integer(left.0.into()))
}

#[inline(always)]
pub fn revoke<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut parser: Args<'a>,
) -> Outcome {
    let (hashed_keys, token) = (names.hashed_keys, parser.token()?);
    let revoked = node.with_effects(call, names, About::Name, |engine, effects| {
        Ok(engine.revoke(call.now, hashed_keys, (token, Ending::Revoked), effects))
    })?;
    Ok(Reply::Integer(revoked.into()))
}
