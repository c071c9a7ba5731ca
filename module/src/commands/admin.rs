//! `LOCK.PURGE`, `LOCK.RECOVERY` and `LOCK.DOCTOR`.

use fencepost_core::bounds::CLOCK_SKEW;
use fencepost_core::node::{Standing, SyncReplicas};

use super::parser::Parser;
use super::{Call, Error, Outcome, policy};
use crate::clock::with_wall;
use crate::ffi::{self, Reply};
use crate::runtime::Module;

pub fn purge(module: &mut Module, Call { ctx, args, .. }: Call<'_>) -> Outcome {
    let pattern = Parser(args).pattern()?;
    module.node().require_primary()?;
    if !ctx.may_block() {
        return Err(Error::new(
            "locks cannot be purged inside MULTI or a script",
        ));
    }
    module.purge(ctx, pattern)
}

pub fn recovery_status(module: &mut Module, call: Call<'_>) -> Outcome {
    let status = module.node().engine.recovery_status(call.now);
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

pub fn recovery_end(module: &mut Module, call: Call<'_>) -> Outcome {
    module.node().require_primary()?;
    module.end_recovery(call.ctx)
}

pub fn recovery_help(_: &mut Module, _: Call<'_>) -> Outcome {
    Ok(Reply::Array(vec![
        Reply::Status(
            c"LOCK.RECOVERY STATUS: what is held back after a restart, and for how long.",
        ),
        Reply::Status(c"LOCK.RECOVERY END: open those names, once their old holders are gone."),
    ]))
}

pub fn doctor(module: &mut Module, call: Call<'_>) -> Outcome {
    let node = module.node();
    let (confirmations, settings) = (&node.confirmations, node.engine.settings);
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
    if node.standing() == Standing::Primary {
        match settings.sync_replicas {
            SyncReplicas::Count(0) => find(
                online > 0,
                "Grants are answered before replicas have them, so a failover can grant a lock twice. \
                 Set fencepost.sync-replicas to auto, or to the number of replicas that can be promoted.".into(),
            ),
            SyncReplicas::Count(count) if online < count => find(true, format!(
                "fencepost.sync-replicas is {count} but {online} are online, so every grant fails with \
                 UNCONFIRMED. Bring the replicas back, or lower the setting."
            )),
            SyncReplicas::Count(count) => find(count < online, format!(
                "fencepost.sync-replicas is {count} but {online} are online, so a failover can promote one \
                 that lacks a grant. Raise the setting, unless the others cannot be promoted."
            )),
            SyncReplicas::Auto => find(online > 0, format!(
                "With fencepost.sync-replicas auto, a replica that is disconnected or still syncing holds up \
                 no grant, and promoting it can grant a lock twice ({in_sync} of {online} are in sync now). \
                 To rule that out, set it to the number of replicas that can be promoted."
            )),
        }
    }
    find(
        confirmations.failures() > 0,
        format!(
            "{} replies have failed with UNCONFIRMED. Check the replicas, their links and the disk, or raise \
         fencepost.sync-timeout.",
            confirmations.failures()
        ),
    );
    find(
        !settings.recovery,
        "Recovery is off, so a crash and restart can grant a lock twice. Set fencepost.recovery yes.".into(),
    );
    if let Some(problem) = module.disk_problem().filter(|_| settings.recovery) {
        find(
            true,
            format!(
                "Grants and renewals fail with UNCONFIRMED, because {problem}. They resume once it can be \
             written, or with fencepost.recovery no."
            ),
        );
    }
    if let Some(status) = node.engine.recovery_status(call.now) {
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
    let carried_ms = (module.engine().ledger().carried_until() - call.now).0;
    find(
        carried_ms > 0,
        format!(
            "The recovery file replaced another's, so a restart within {carried_ms} ms will hold names back for \
         that one's leases. If they are over, run LOCK.RECOVERY END."
        ),
    );
    findings.extend(slot_findings(module));
    let mut find = |applies: bool, finding: String| findings.extend(applies.then_some(finding));
    find(
        call.ctx.flags().is_out_of_memory(),
        "Memory is at maxmemory, so new grants may fail with OOM. Raise it, or free some.".into(),
    );
    findings.extend(policy::findings(&module.node().engine.policy));
    Ok(Reply::Array(
        findings.into_iter().map(Reply::bytes).collect(),
    ))
}

fn slot_findings(module: &Module) -> Option<String> {
    let node = module.node();
    if module.is_view_unreadable() {
        return Some(
            "The server refuses the module's CLUSTER NODES, so no slot can move to or from here. Do not rename \
             CLUSTER. Valkey 9.1 also does this after a script has named keys of two slots: restart it."
                .into(),
        );
    }
    let (_, awaited) = node.slot_counts();
    let silent: Vec<_> = (node.silent_nodes().iter())
        .map(|id| id.escape_ascii().to_string())
        .collect();
    let cause = match silent.is_empty() {
        true => "the shard that has them, or a disk or a replica here, has not finished".into(),
        false => format!(
            "these nodes have not answered, or lack the module: {}",
            silent.join(", ")
        ),
    };
    (awaited > 0).then(|| format!(
        "Commands in {awaited} slots get TRYAGAIN until their locks are handed over, and {cause}. If a node is \
         gone for good, run CLUSTER FORGET. If no holder of those locks is left, run LOCK.RECOVERY END."
    ))
}
