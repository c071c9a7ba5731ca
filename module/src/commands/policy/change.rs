//! The subcommands that change which policy is in which slot.

use fencepost_host::{Admission, OnFault, Policies, PolicySlot, Source};

use crate::commands::parser::{Parser, once};
use crate::commands::{Call, Error, Outcome};
use crate::ffi::Reply;
use crate::runtime::{Change, Module, Wanted};

pub fn load(module: &mut Module, call: Call<'_>) -> Outcome {
    let mut parser = Parser(&call.args[1..]);
    let wasm = (parser.0.split_off_last()).map_or(&[][..], |word| word.bytes());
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
    Admission::NEW.check_size(wasm, config)?;
    let wanted = Wanted::Policy(Source {
        module: wasm.into(),
        config: config.into(),
        on_fault: on_fault.unwrap_or_default(),
    });
    let is_shadow = shadow.is_some();
    module.queue_policy_change(call.ctx, Change { wanted, is_shadow })
}

pub fn config(module: &mut Module, call: Call<'_>) -> Outcome {
    let mut parser = Parser(&call.args[1..]);
    let is_shadow = parser.keyword("SHADOW");
    let config = not_empty(parser.next("the config")?)?;
    parser.end()?;
    Admission::NEW.check_size(&[], config)?;
    let wanted = Wanted::Config(config.into());
    module.queue_policy_change(call.ctx, Change { wanted, is_shadow })
}

/// `"$(cat missing.json)"` must not pass for "no rules".
fn not_empty(config: &[u8]) -> Result<&[u8], Error> {
    match config {
        [] => Err(Error::new("the config is empty")),
        _ => Ok(config),
    }
}

pub fn promote(module: &mut Module, call: Call<'_>) -> Outcome {
    module.swap_policies(call.ctx, Policies::promote)?;
    Ok(Reply::bytes(
        module
            .node()
            .engine
            .policy
            .require(PolicySlot::Active)?
            .id(),
    ))
}

pub fn rollback(module: &mut Module, call: Call<'_>) -> Outcome {
    module.swap_policies(call.ctx, Policies::rollback)?;
    Ok(Reply::bytes(
        module
            .node()
            .engine
            .policy
            .require(PolicySlot::Active)?
            .id(),
    ))
}

pub fn unload(module: &mut Module, call: Call<'_>) -> Outcome {
    let mut parser = Parser(&call.args[1..]);
    let unload = match parser.keyword("SHADOW") {
        true => Policies::unload_shadow,
        false => Policies::unload,
    };
    parser.end()?;
    module.swap_policies(call.ctx, |policies| Ok(unload(policies)))?;
    Ok(Reply::OK)
}
