//! The subcommands that change which policy is in which slot.

use fencepost_host::{Admission, NoSuchPolicy, OnFault, Policies, PolicySlot, Retired, Source};

use super::loader::{Change, Wanted};
use crate::commands::parser::{Parser, once};
use crate::commands::{Call, Error, Outcome};
use crate::ffi::Reply;
use crate::node::Node;

pub fn load(node: &mut Node, call: Call<'_>) -> Outcome {
    let mut parser = Parser(&call.args[1..]);
    let module = (parser.0.split_off_last()).map_or(&[][..], |word| word.bytes());
    let (mut config, mut shadow, mut on_fault) = (None, None, None);
    while !parser.0.is_empty() {
        if parser.keyword("CONFIG") {
            let text = parser.next("the module comes last, so the config")?;
            once(&mut config, not_empty(text)?, "CONFIG")?;
        } else if parser.keyword("SHADOW") {
            once(&mut shadow, (), "SHADOW")?;
        } else if parser.keyword("ONFAULT") {
            let choice = [OnFault::Deny, OnFault::Builtin]
                .into_iter()
                .find(|choice| parser.keyword(choice.as_str()))
                .ok_or_else(|| Error::new("ONFAULT must be DENY or BUILTIN"))?;
            once(&mut on_fault, choice, "ONFAULT")?;
        } else {
            parser.end()?;
        }
    }
    let config = config.unwrap_or_default();
    Admission::NEW.check_size(module, config)?;
    let wanted = Wanted::Policy(Source {
        module: module.into(),
        config: config.into(),
        on_fault: on_fault.unwrap_or_default(),
    });
    let is_shadow = shadow.is_some();
    node.queue_policy_change(call, Change { wanted, is_shadow })
}

pub fn config(node: &mut Node, call: Call<'_>) -> Outcome {
    let mut parser = Parser(&call.args[1..]);
    let is_shadow = parser.keyword("SHADOW");
    let config = not_empty(parser.next("the config")?)?;
    parser.end()?;
    Admission::NEW.check_size(&[], config)?;
    let wanted = Wanted::Config(config.into());
    node.queue_policy_change(call, Change { wanted, is_shadow })
}

/// `"$(cat missing.json)"` must not pass for "no rules".
fn not_empty(config: &[u8]) -> Result<&[u8], Error> {
    match config {
        [] => Err(Error::new("the config is empty")),
        _ => Ok(config),
    }
}

pub fn promote(node: &mut Node, call: Call<'_>) -> Outcome {
    swap(node, call, Policies::promote)?;
    Ok(Reply::bytes(
        node.engine.policy.require(PolicySlot::Active)?.id(),
    ))
}

pub fn rollback(node: &mut Node, call: Call<'_>) -> Outcome {
    swap(node, call, Policies::rollback)?;
    Ok(Reply::bytes(
        node.engine.policy.require(PolicySlot::Active)?.id(),
    ))
}

pub fn unload(node: &mut Node, call: Call<'_>) -> Outcome {
    let mut parser = Parser(&call.args[1..]);
    let unload = match parser.keyword("SHADOW") {
        true => Policies::unload_shadow,
        false => Policies::unload,
    };
    parser.end()?;
    swap(node, call, |policies| Ok(unload(policies)))?;
    Ok(Reply::OK)
}

/// These do not queue behind a compile, since they are what an operator reaches for in a hurry.
fn swap(
    node: &mut Node,
    call: Call<'_>,
    swap: impl FnOnce(&mut Policies) -> Result<Retired, NoSuchPolicy>,
) -> Result<(), Error> {
    node.require_primary()?;
    node.require_policies_in_force()?;
    let retired = swap(&mut node.engine.policy)?;
    node.policies_changed(call.ctx, retired);
    Ok(())
}
