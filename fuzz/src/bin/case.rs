//! The cases of `LOCK.POLICY TEST`.

#![no_main]
#![allow(dead_code, reason = "the included files have other uses")]

#[path = "../../../host/src/case.rs"]
mod case;
#[path = "../../../host/src/text.rs"]
mod text;

use case::{Case, Setting};
use fencepost_core::bounds::{NAME_BYTES, OWNER_BYTES};
use fencepost_core::policy::Ending;
use fencepost_core::{Limit, Millis, Settings};
use fencepost_fuzz::support::START;
use fencepost_fuzz::{assert_one_line, words};
use text::LoadError;

/// Stands in for the host's, whose file needs wasmtime.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Question<'a> {
    Acquire,
    Renew,
    Queue,
    Nest(&'a [u8]),
    End(Ending),
}

const SETTING: Setting = Setting {
    now: START,
    default_ttl: Settings::DEFAULT.default_ttl,
    max_ttl: Settings::DEFAULT.max_ttl,
};

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    let words = words(line);
    let Case { question, facts } = match Case::parse(&words, SETTING) {
        Ok(case) => case,
        Err(error) => return assert_one_line(&error.to_string()),
    };
    assert_eq!([facts.name, facts.owner.0], words[1..3]);
    // A policy's frame has room for no more.
    assert!(facts.name.len() <= NAME_BYTES && (1..=OWNER_BYTES).contains(&facts.owner.0.len()));
    assert!(!matches!(question, Question::Nest(held) if held.len() > NAME_BYTES));
    assert!(facts.limit.is_valid() && facts.limit != Limit::Closed);
    let ttls = Millis(1)..=SETTING.max_ttl;
    assert!(facts.requested_ttl.is_none_or(|ttl| ttls.contains(&ttl)));
    assert!(!facts.will_wait || question == Question::Queue || facts.wait > Millis::ZERO);
});
