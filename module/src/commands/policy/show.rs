//! The subcommands that only look, and what `LOCK.DOCTOR` says of policies.

use fencepost_host::{
    CASE_SYNTAX, Case, Comparison, Difference, Loaded, Policies, PolicySlot, Setting,
};

use crate::commands::parser::Parser;
use crate::commands::{Call, Outcome};
use crate::ffi::{Reply, Str};
use crate::runtime::{Module, policy_failures};

pub fn info(module: &mut Module, _: Call<'_>) -> Outcome {
    let policies = &module.node().engine.policy;
    let slots = PolicySlot::ALL.map(|slot| {
        let described = identify(policies, slot).map(|mut fields| {
            let comparison = policies.comparison().filter(|_| slot == PolicySlot::Shadow);
            fields.extend(policies.get(slot).into_iter().flat_map(activity));
            fields.extend(policies.get(slot).into_iter().flat_map(backend));
            fields.extend(comparison.into_iter().flat_map(dissent));
            let failure = policies.failure(slot);
            fields.extend(failure.map(|why| ("load_error", Reply::bytes(why.to_string()))));
            Reply::Map(fields)
        });
        (slot.as_str(), described.unwrap_or(Reply::Nil))
    });
    Ok(Reply::Map(slots.into()))
}

fn identify(policies: &Policies, slot: PolicySlot) -> Option<Vec<(&'static str, Reply)>> {
    let source = policies.source(slot)?;
    Some(vec![
        ("id", Reply::bytes(policies.id(slot)?)),
        ("on_fault", Reply::bytes(source.on_fault.as_str())),
        ("config", Reply::bytes(&source.config)),
    ])
}

fn activity(policy: &Loaded) -> [(&'static str, Reply); 7] {
    let hooks = policy.hooks().iter().map(|it| Reply::bytes(it.export()));
    let stats = policy.stats();
    let last_fault = stats.last_fault.as_ref().map_or(Reply::Nil, Reply::bytes);
    [
        ("hooks", Reply::Array(hooks.collect())),
        ("calls", Reply::Integer(stats.calls)),
        ("denials", Reply::Integer(stats.denials)),
        ("faults", Reply::Integer(stats.faults)),
        ("fuel", Reply::Integer(stats.fuel)),
        ("skipped", Reply::Integer(stats.skipped)),
        ("last_fault", last_fault),
    ]
}

fn backend(policy: &Loaded) -> [(&'static str, Reply); 2] {
    let backend = policy.backend();
    [
        ("backend", Reply::bytes(backend.as_str())),
        (
            "backend_note",
            backend.note().map_or(Reply::Nil, Reply::bytes),
        ),
    ]
}

fn dissent(comparison: &Comparison) -> [(&'static str, Reply); 3] {
    let sample = |difference: &Difference| {
        Reply::Map(vec![
            ("hook", Reply::bytes(difference.hook.export())),
            ("name", Reply::bytes(&difference.name)),
            ("owner", Reply::bytes(&difference.owner)),
            ("active", Reply::bytes(&difference.active)),
            ("shadow", Reply::bytes(&difference.shadow)),
        ])
    };
    let samples = comparison.samples.iter().map(sample).collect();
    [
        ("decisions", Reply::Integer(comparison.decisions)),
        ("differences", Reply::Integer(comparison.differences)),
        ("samples", Reply::Array(samples)),
    ]
}

fn slot<'a>(words: &mut Parser<'a, Str<'a>>) -> PolicySlot {
    let named = PolicySlot::ALL
        .into_iter()
        .find(|it| words.keyword(it.as_str()));
    named.unwrap_or(PolicySlot::Active)
}

pub fn dump(module: &mut Module, call: Call<'_>) -> Outcome {
    let mut words = Parser(&call.args[1..]);
    let (policies, slot) = (&module.node().engine.policy, slot(&mut words));
    words.end()?;
    let stored = identify(policies, slot).zip(policies.source(slot));
    Ok(stored.map_or(Reply::Nil, |(mut fields, source)| {
        fields.push(("module", Reply::bytes(&source.module)));
        Reply::Map(fields)
    }))
}

pub fn test(module: &mut Module, call: Call<'_>) -> Outcome {
    let mut words = Parser(&call.args[1..]);
    let policy = module.node().engine.policy.require(slot(&mut words))?;
    let setting = Setting {
        now: call.now,
        default_ttl: module.node().engine.settings.default_ttl,
        max_ttl: module.node().engine.settings.max_ttl,
    };
    let words: Vec<_> = words.0.iter().map(|word| word.bytes()).collect();
    let Case { question, facts } = Case::parse(&words, setting)?;
    let verdict = policy.fresh().answer(question, &facts);
    Ok(Reply::Map(vec![
        ("id", Reply::bytes(policy.id())),
        ("decision", Reply::bytes(verdict.decision.to_string())),
        ("fuel", Reply::Integer(verdict.fuel)),
    ]))
}

pub fn help(_: &mut Module, _: Call<'_>) -> Outcome {
    let lines = super::SUBCOMMANDS.iter().flat_map(|subcommand| {
        let name = subcommand.name.to_string_lossy().to_uppercase();
        let args = match name.as_str() {
            "LOAD" => " [CONFIG json] [SHADOW] [ONFAULT DENY|BUILTIN] module",
            "CONFIG" => " [SHADOW] json",
            "UNLOAD" => " [SHADOW]",
            "DUMP" => " [ACTIVE|SHADOW|PREVIOUS]",
            "TEST" => &format!(" [ACTIVE|SHADOW|PREVIOUS] {CASE_SYNTAX}"),
            _ => "",
        };
        let summary = subcommand.summary.to_string_lossy();
        [name + args, format!("    {summary}")]
    });
    Ok(Reply::Array(lines.map(Reply::bytes).collect()))
}

/// What is wrong with the policies, for `LOCK.DOCTOR`.
pub fn findings(policies: &Policies) -> Vec<String> {
    let faulted = policies.get(PolicySlot::Active).and_then(|active| {
        let (faults, last) = (active.stats().faults, active.stats().last_fault.as_ref()?);
        Some(format!(
            "The policy has faulted {faults} times. The last time, {last}. \
             Mend it, or run LOCK.POLICY ROLLBACK or UNLOAD."
        ))
    });
    // The previous policy affects no request, and `ROLLBACK` gives its reason.
    let failures = policy_failures(policies, &[PolicySlot::Active, PolicySlot::Shadow]);
    failures.chain(faulted).collect()
}
