//! `LOCK.PURGE`, `LOCK.RECOVERY` and `LOCK.DOCTOR`.

use fencepost_core::Revocation;
use fencepost_core::bounds::CLOCK_SKEW;

use super::parser::Parser;
use super::{Call, Error, Outcome};
use crate::clock::with_wall;
use crate::ffi::{self, Reply};
use crate::node::Node;
use crate::settings;
use crate::slots::Shard;

pub fn purge(node: &mut Node, Call { ctx, args, .. }: Call<'_>) -> Outcome {
    let pattern = Parser(args).pattern()?;
    node.require_primary()?;
    if !ctx.may_block() {
        return Err(Error::new(
            "locks cannot be purged inside MULTI or a script",
        ));
    }
    node.queue_revocation(ctx, Revocation::purge(ctx.db(), pattern))
}

pub fn recovery_status(node: &mut Node, _: Call<'_>) -> Outcome {
    let status = node.recovery_status();
    Ok(Reply::Map(vec![
        ("active", Reply::Integer(status.is_some().into())),
        (
            "reason",
            status.map_or(Reply::Nil, |status| Reply::bytes(status.cause.describe())),
        ),
        (
            "remaining_ms",
            Reply::Integer(status.map_or(0, |status| status.remaining.0.into())),
        ),
        (
            "held_back_percent",
            Reply::Integer(status.map_or(0, |status| status.percent as u64)),
        ),
    ]))
}

pub fn recovery_end(node: &mut Node, call: Call<'_>) -> Outcome {
    node.require_primary()?;
    // Not the slots that it is importing, whose holders its operator knows nothing of.
    let owned = match Shard::read(call.ctx) {
        None if call.ctx.flags().in_cluster() => {
            return Err(Error::new("cannot tell which slots are this node's"));
        }
        shard => shard.map(|shard| shard.owned),
    };
    node.queue_revocation(call.ctx, Revocation::end_recovery(owned))
}

pub fn recovery_help(_: &mut Node, _: Call<'_>) -> Outcome {
    Ok(Reply::Array(vec![
        Reply::Status(
            c"LOCK.RECOVERY STATUS: what is held back after a restart, and for how long.",
        ),
        Reply::Status(c"LOCK.RECOVERY END: open those names, once their old holders are gone."),
    ]))
}

pub fn doctor(node: &mut Node, call: Call<'_>) -> Outcome {
    let confirmations = &node.outputs.callers.confirmations;
    let (online, in_sync) = (
        confirmations.replicas.online(),
        confirmations.replicas.in_sync(),
    );
    let mut findings = Vec::new();
    let mut find = |applies: bool, finding: String| findings.extend(applies.then_some(finding));

    if let Some(panic) = ffi::first_panic() {
        find(
            true,
            format!(
                "The module has stopped granting after an internal error: {panic}. Fail over, or restart this \
             server, and report the error."
            ),
        );
    }
    if node.is_primary {
        match settings::sync_replicas() {
            Some(0) => find(
                online > 0,
                "Grants are answered before replicas have them, so a failover can grant a lock twice. \
                 Set fencepost.sync-replicas to auto, or to the number of replicas that can be promoted.".into(),
            ),
            Some(count) if online < count => find(true, format!(
                "fencepost.sync-replicas is {count} but {online} are online, so every grant fails with \
                 UNCONFIRMED. Bring the replicas back, or lower the setting."
            )),
            Some(count) => find(count < online, format!(
                "fencepost.sync-replicas is {count} but {online} are online, so a failover can promote one \
                 that lacks a grant. Raise the setting, unless the others cannot be promoted."
            )),
            None => find(online > 0, format!(
                "With fencepost.sync-replicas auto, a replica that is disconnected or still syncing holds up \
                 no grant, and promoting it can grant a lock twice ({in_sync} of {online} are in sync now). \
                 To rule that out, set it to the number of replicas that can be promoted."
            )),
        }
    }
    find(
        confirmations.failures > 0,
        format!(
            "{} replies have failed with UNCONFIRMED. Check the replicas, their links and the disk, or raise \
         fencepost.sync-timeout.",
            confirmations.failures
        ),
    );
    find(
        !settings::recovery(),
        "Recovery is off, so a crash and restart can grant a lock twice. Set fencepost.recovery yes.".into(),
    );
    if let Some(problem) = node
        .recovery_file
        .problem()
        .filter(|_| settings::recovery())
    {
        find(
            true,
            format!(
                "Grants and renewals fail with UNCONFIRMED, because {problem}. They resume once it can be \
             written, or with fencepost.recovery no."
            ),
        );
    }
    if let Some(status) = node.recovery_status() {
        find(
            true,
            format!(
                "Recovery holds back {}% of names for up to {} ms, because {}. Wait, or run LOCK.RECOVERY END \
             once the old holders are gone.",
                status.percent,
                status.remaining.0,
                status.cause.describe()
            ),
        );
    }
    let step_ms = with_wall(call.now).wall_us.abs_diff(call.now.0) / 1000;
    find(
        step_ms > CLOCK_SKEW.0.into(),
        format!(
            "The wall clock has stepped by {step_ms} ms since the server started. Running leases are safe, but \
         a restart relies on the clock to within 5 s. Keep it synchronised by slewing."
        ),
    );
    find(
        node.outputs.keys.evictions > 0,
        format!(
            "Lock keys have been evicted {} times. The locks held, but it costs time and replication traffic. \
         Raise maxmemory, or set maxmemory-policy to noeviction or a volatile one.",
            node.outputs.keys.evictions
        ),
    );
    find(
        call.ctx.flags().is_out_of_memory(),
        "Memory is at maxmemory, so new grants may fail with OOM. Raise it, or free some.".into(),
    );
    findings.extend(node.policy_findings());
    Ok(Reply::Array(
        findings.into_iter().map(Reply::bytes).collect(),
    ))
}
