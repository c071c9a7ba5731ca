//! The subcommands that only look, and what `INFO` and `LOCK.DOCTOR` say of policies.

use fencepost_host::{CASE_SYNTAX, Case, Comparison, Difference, Loaded, Setting, Slot};

use crate::commands::words::Words;
use crate::commands::{Call, Outcome};
use crate::ffi::Reply;
use crate::node::Node;

pub fn info(node: &mut Node, _: Call<'_>) -> Outcome {
    let policies = &node.engine.policy;
    let slots = Slot::ALL.map(|slot| {
        let described = policies.get(slot).map(|policy| {
            let comparison = policies.comparison().filter(|_| slot == Slot::Shadow);
            let dissent = comparison.into_iter().flat_map(dissent);
            Reply::Map(describe(policy).into_iter().chain(dissent).collect())
        });
        (slot.as_str(), described.unwrap_or(Reply::Nil))
    });
    Ok(Reply::Map(slots.into()))
}

fn identify(policy: &Loaded) -> Vec<(&'static str, Reply)> {
    vec![
        ("id", Reply::bytes(policy.id())),
        ("on_fault", Reply::bytes(policy.source().on_fault.as_str())),
        ("config", Reply::bytes(&policy.source().config)),
    ]
}

fn describe(policy: &Loaded) -> Vec<(&'static str, Reply)> {
    let hooks = policy.hooks().iter().map(|it| Reply::bytes(it.export()));
    let stats = policy.stats();
    let last_fault = stats.last_fault.as_ref().map_or(Reply::Nil, Reply::bytes);
    let mut fields = identify(policy);
    fields.extend([
        ("hooks", Reply::Array(hooks.collect())),
        ("calls", Reply::Integer(stats.calls)),
        ("denials", Reply::Integer(stats.denials)),
        ("faults", Reply::Integer(stats.faults)),
        ("fuel", Reply::Integer(stats.fuel)),
        ("last_fault", last_fault),
    ]);
    fields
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

fn slot(words: &mut Words<'_>) -> Slot {
    let named = Slot::ALL.into_iter().find(|it| words.keyword(it.as_str()));
    named.unwrap_or(Slot::Active)
}

pub fn dump(node: &mut Node, call: Call<'_>) -> Outcome {
    let mut words = Words(&call.words[1..]);
    let policy = node.engine.policy.get(slot(&mut words));
    words.end()?;
    Ok(policy.map_or(Reply::Nil, |policy| {
        let mut fields = identify(policy);
        fields.push(("module", Reply::bytes(&policy.source().module)));
        Reply::Map(fields)
    }))
}

pub fn test(node: &mut Node, call: Call<'_>) -> Outcome {
    let mut words = Words(&call.words[1..]);
    let policy = node.engine.policy.require(slot(&mut words))?;
    let setting = Setting {
        now: call.now,
        default_ttl: node.engine.settings.default_ttl,
        max_ttl: node.engine.settings.max_ttl,
    };
    let Case { question, facts } = Case::parse(words.0, setting)?;
    let verdict = policy.fresh().answer(question, &facts);
    Ok(Reply::Map(vec![
        ("id", Reply::bytes(policy.id())),
        ("decision", Reply::bytes(verdict.decision.to_string())),
        ("fuel", Reply::Integer(verdict.fuel)),
    ]))
}

pub fn help(_: &mut Node, _: Call<'_>) -> Outcome {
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

impl Node {
    pub fn policy_id(&self) -> Option<&str> {
        self.engine.policy.get(Slot::Active).map(Loaded::id)
    }

    /// What is wrong with the policies, for `LOCK.DOCTOR`.
    pub fn policy_findings(&self) -> Vec<String> {
        let faulted = self.engine.policy.get(Slot::Active).and_then(|active| {
            let (faults, last) = (active.stats().faults, active.stats().last_fault.as_ref()?);
            Some(format!(
                "The policy has faulted {faults} times. The last time, {last}. \
                 Mend it, or run LOCK.POLICY ROLLBACK or UNLOAD."
            ))
        });
        let failures = self.loader.failures.iter();
        (failures.map(|failure| format!("{failure} It is not in force: load it again.")))
            .chain(faulted)
            .collect()
    }
}
