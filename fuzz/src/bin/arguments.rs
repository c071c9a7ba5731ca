//! The arguments of `LOCK.MACQUIRE`, which has all that the other commands have but a token and
//! a pattern.

#![no_main]
#![allow(dead_code, reason = "the included files have other uses")]

#[path = "../../../module/src/error.rs"]
mod error;
#[path = "../../../module/src/commands/parser.rs"]
mod parser;

use std::collections::BTreeSet;

use error::Error;
use fencepost_core::bounds::{NAME_BYTES, OWNER_BYTES, SET_NAMES, TOKENS};
use fencepost_core::{Limit, Millis, Patience, Pattern};
use parser::Parser;

fn number(word: &[u8]) -> u64 {
    let text = str::from_utf8(word).expect("digits");
    (text.parse::<i64>().expect("a number").try_into()).expect("not negative")
}

fn check_token(args: &[&[u8]]) -> Result<(), Error> {
    let token = Parser(args).token()?;
    assert!(token.0 == number(args[0]) && token.0 < TOKENS);
    Ok(())
}

/// A run in front can only widen a match, and the work stays within its stated bound.
fn check_pattern(args: &[&[u8]]) -> Result<(), Error> {
    let (pattern, name) = (Parser(args).pattern()?, args[args.len() - 1]);
    let mut steps = 0;
    if pattern.matches(name, &mut steps) {
        let wider = Pattern::new(&[b"*", args[0]].concat());
        assert!(wider.matches(&[b"x", name].concat(), &mut 0));
    }
    assert!(steps <= (name.len() + 1) * (args[0].len() + 1));
    Ok(())
}

fn check_set(args: &[&[u8]]) -> Result<(), Error> {
    let mut parser = Parser(args);
    let names = parser
        .names()?
        .inspect(|(name, word)| assert_eq!(name, word));
    let names: Vec<_> = names.map(|(name, _)| name).collect();
    let (given, rest) = args[1..].split_at(number(args[0]) as usize);
    assert!(names.iter().eq(BTreeSet::from_iter(given)));
    assert!((1..=SET_NAMES).contains(&names.len()));
    assert!(names.iter().all(|name| name.len() <= NAME_BYTES));

    let request = parser.request()?;
    assert!(request.owner.0 == rest[0] && (1..=OWNER_BYTES).contains(&rest[0].len()));
    let after = |keyword: &[u8]| {
        let mut pairs = rest[1..].windows(2);
        let pair = pairs.find(|pair| pair[0].eq_ignore_ascii_case(keyword))?;
        Some(Millis(number(pair[1]).try_into().expect("32 bits")))
    };
    assert!(request.ttl == after(b"TTL") && request.ttl != Some(Millis::ZERO));
    match request.patience {
        Patience::Try => assert!(after(b"WAIT").or(after(b"QUEUE")) <= Some(Millis::ZERO)),
        Patience::Wait(span) => assert!(Some(span) == after(b"WAIT") && span > Millis::ZERO),
        Patience::Queue(span) => assert!(Some(span) == after(b"QUEUE") && span > Millis::ZERO),
    }
    assert!(request.limit.is_valid() && request.limit != Limit::Closed);
    Ok(())
}

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    let args = fencepost_fuzz::words(line);
    for result in [check_token(&args), check_pattern(&args), check_set(&args)] {
        if let Err(Error(text)) = result {
            assert!(text.starts_with("ERR ") && text.len() < 400, "{text}");
            fencepost_fuzz::assert_one_line(&text);
        }
    }
});
