//! The lock commands. Each parses, checks its keys, lets the engine decide, and replies.

use fencepost_core::policy::Ending;
use fencepost_core::{
    Acquired, Answer, Engine, Grant, Instant, Key, Loss, Owner, Patience, Refusal, Spot,
};
use fencepost_host::Policies;
use smallvec::SmallVec;

use super::words::Words;
use super::{Call, Error, Outcome};
use crate::callers::grant_reply;
use crate::confirm::{Untold, awaited_sync, unsynced};
use crate::effects::{Effects, Names, Opened};
use crate::ffi::{Content, Ctx, Reply, Str};
use crate::keys::Missing;
use crate::node::Node;
use crate::slots::slot_of;

type Args<'a> = Words<'a, Str<'a>>;

/// Reads a command's one name and opens its key. `body` is the rest of the command.
#[inline(always)]
pub fn on_name<'a>(
    node: &mut Node,
    call: Call<'a>,
    body: impl FnOnce(&mut Node, Call<'a>, Names<'_, 'a>, Args<'a>) -> Outcome,
) -> Outcome {
    let mut words = Words(call.args);
    let (db, name) = (call.ctx.db(), words.name()?);
    node.require_primary()?;
    let spots = [node.engine.spot(Key { db, name })];
    let mut keys = [Opened::new(call.ctx, call.args[0])];
    let names = node.bring_into_step(call.now, &spots, &mut keys);
    body(node, call, names, words)
}

#[inline(always)]
pub fn on_set<'a>(
    node: &mut Node,
    call: Call<'a>,
    body: impl FnOnce(&mut Node, Call<'a>, Names<'_, 'a>, Args<'a>) -> Outcome,
) -> Outcome {
    let mut words = Words(call.args);
    let (db, sorted) = (call.ctx.db(), words.names()?);
    node.require_primary()?;
    let is_routed_in_part = sorted.len() > 1 && call.ctx.flags().in_cluster();
    // Before any is opened: inside a keyed command, another slot's key cannot be.
    if is_routed_in_part && !share_a_slot(sorted.clone().map(|(name, _)| name)) {
        return Err(Error(
            "CROSSSLOT Keys in request don't hash to the same slot".into(),
        ));
    }
    let mut spots = SmallVec::<[_; 4]>::with_capacity(sorted.len());
    let mut keys = SmallVec::<[_; 4]>::with_capacity(sorted.len());
    for (name, word) in sorted {
        spots.push(node.engine.spot(Key { db, name }));
        keys.push(Opened::new(call.ctx, word));
    }
    if is_routed_in_part
        && keys
            .iter()
            .any(|it| matches!(it.key.content(), Content::Nothing))
    {
        require_whole_slot(call.ctx, &spots)?;
    }
    let names = node.bring_into_step(call.now, &spots, &mut keys);
    body(node, call, names, words)
}

/// The server may have routed a set by its first name alone. During a slot move, that name can be
/// here while another is held on the other node, and the set would give it a second holder.
fn require_whole_slot(ctx: Ctx<'_>, spots: &[Spot<'_>]) -> Result<(), Error> {
    let names: Vec<_> = spots.iter().map(|spot| spot.key.name).collect();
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
        spots: &'a [Spot<'a>],
        keys: &'a mut [Opened<'k>],
    ) -> Names<'a, 'k> {
        for (spot, opened) in spots.iter().zip(&mut *keys) {
            match self.reconcile(now, spot, &mut opened.key, Missing::Deleted) {
                Ok(exists) => opened.exists = exists,
                Err(_) => opened.is_other_type = true,
            }
        }
        Names { spots, keys }
    }

    /// Runs `decide` and its effects.
    ///
    /// A key of another type is an error, unless `decide` is about an earlier grant: its holder
    /// must learn of the loss, and may still release the rest of its set.
    #[inline(always)]
    fn decide<'k, T>(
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
        let mut effects = Effects::in_command(ctx, &mut self.site, now, names);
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
        let confirmations = &mut self.site.callers.confirmations;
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
                self.chores.do_soon();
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
    words: Args<'a>,
) -> Outcome {
    let Call { ctx, now, .. } = call;
    let mut request = words.request()?;
    node.require_policies_in_force()?;
    let spots = names.spots;
    if matches!(request.patience, Patience::Wait(_)) && !ctx.may_block() {
        request.patience = Patience::Try;
    }
    // Redis counts an evicted key as memory freed, but a lock's comes back.
    if !node.site.keys.evicted.is_empty()
        && ctx.flags().is_out_of_memory()
        && node.has_only_locks(ctx, ctx.db())
    {
        return Err(Error(
            "OOM command not allowed when held locks fill 'maxmemory'.".into(),
        ));
    }
    let acquired = node.decide(
        call,
        names,
        About::Name,
        #[inline(always)]
        |engine, effects| engine.acquire(now, spots, &request, effects),
    )?;
    match acquired {
        Acquired::Granted(grant) => {
            let untold = || untold(grant, spots, request.owner);
            node.tell(call, grant, grant_reply(grant, now), untold)
        }
        Acquired::NotGranted => Ok(Reply::Nil),
        Acquired::Waiting(waiter) => {
            let client = ctx.block().expect("only a client that may block waits");
            let caller = node.site.callers.park(client, waiter, now);
            if let Some(displaced) = node.engine.attach(waiter, caller) {
                node.site.callers.answer(displaced, Answer::NotGranted);
            }
            Ok(Reply::Later)
        }
    }
}

fn untold(grant: Grant, spots: &[Spot<'_>], owner: Owner<'_>) -> Untold {
    let names = spots.iter().map(|spot| spot.key.name.into());
    Untold::new(grant.token, spots[0].key.db, names.collect(), owner)
}

#[inline(always)]
pub fn renew<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut words: Args<'a>,
) -> Outcome {
    let (spots, owner, token) = (names.spots, words.owner()?, words.token()?);
    let ttl = words
        .keyword("TTL")
        .then(|| words.millis("TTL", 1))
        .transpose()?;
    words.end()?;
    node.require_policies_in_force()?;
    let grant = node.decide(call, names, About::Grant, |engine, effects| {
        engine.renew(call.now, spots, (owner, token), ttl, effects)
    })?;
    node.site.callers.confirmations.told(token);
    let left = Reply::Integer(grant.ttl.0.into());
    node.tell(call, grant, left, || untold(grant, spots, owner))
}

#[inline(always)]
pub fn release<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut words: Args<'a>,
) -> Outcome {
    let (spots, owner, token) = (names.spots, words.owner()?, words.token()?);
    words.end()?;
    let released = node.decide(
        call,
        names,
        About::Grant,
        #[inline(always)]
        |engine, effects| engine.release(call.now, spots, (owner, token), effects),
    )?;
    Ok(Reply::Integer(released.into()))
}

#[inline(always)]
pub fn cancel<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut words: Args<'a>,
) -> Outcome {
    let (key, owner) = (names.spots[0].key, words.owner()?);
    let token = node.decide(call, names, About::Name, |engine, effects| {
        Ok(engine.cancel(call.now, key, owner, effects))
    })?;
    Ok(token.map_or(Reply::Nil, |token| {
        node.site.callers.confirmations.told(token);
        Reply::Integer(token.0)
    }))
}

#[inline(always)]
pub fn check<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut words: Args<'a>,
) -> Outcome {
    let (spot, token) = (&names.spots[0], words.token()?);
    let left = node.decide(call, names, About::Grant, |engine, _| {
        engine.check(call.now, spot, token)
    })?;
    node.site.callers.confirmations.told(token);
    Ok(Reply::Integer(left.0.into()))
}

#[inline(always)]
pub fn revoke<'a>(
    node: &mut Node,
    call: Call<'a>,
    names: Names<'_, 'a>,
    mut words: Args<'a>,
) -> Outcome {
    let (spots, token) = (names.spots, words.token()?);
    let revoked = node.decide(call, names, About::Name, |engine, effects| {
        Ok(engine.revoke(call.now, spots, (token, Ending::Revoked), effects))
    })?;
    Ok(Reply::Integer(revoked.into()))
}
