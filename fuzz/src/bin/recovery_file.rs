//! The recovery file. Random bytes would fail its first check, so the input edits a valid one.

#![no_main]

use std::sync::LazyLock;

use fencepost_core::policy::NoPolicy;
use fencepost_core::recovery::Evidence;
use fencepost_core::{Millis, Role, Settings, Token};
use fencepost_fuzz::assert_carries_on;
use fencepost_fuzz::support::{BOOT, START, acquire, clocks, engine};
use libfuzzer_sys::arbitrary::{self, Arbitrary};

const NAMES: [&str; 3] = ["a", "b", "c"];
const TTL_MS: u32 = 60_000;
const HEADER_WORDS: usize = 8;
const VALUE_BITS: u32 = 44;

#[derive(Arbitrary, Debug)]
struct Input {
    has_rebooted: bool,
    edits: Vec<(Place, Edit)>,
}

#[derive(Arbitrary, Debug)]
enum Place {
    /// One of the few words that say something.
    Used(u8),
    Any(u32),
}

#[derive(Arbitrary, Debug)]
enum Edit {
    Flip(u64),
    Fill {
        byte: u8,
        words: u16,
    },
    Truncate,
    /// Another value, with a check that passes.
    Seal(u64),
}

/// The file of a server that held `NAMES` when it crashed.
struct Original {
    words: Vec<u64>,
    used: Vec<usize>,
    last_token: Token,
}

static ORIGINAL: LazyLock<Original> = LazyLock::new(|| {
    let mut engine = engine(NoPolicy);
    engine.tick(clocks(START));
    let tokens = NAMES.map(|name| acquire(&mut engine, START, name, TTL_MS).unwrap());
    let bytes = engine.ledger().bytes();
    let words = bytes.as_chunks().0.iter();
    let words: Vec<_> = words.copied().map(u64::from_le_bytes).collect();
    let mut indexed = words.iter().enumerate();
    assert!(
        indexed.all(|(index, &word)| is_sealed(index, word)),
        "the format has changed"
    );
    let used = (0..words.len()).filter(|&index| index < HEADER_WORDS || value(words[index]) != 0);
    Original {
        used: used.collect(),
        words,
        last_token: tokens[NAMES.len() - 1],
    }
});

fn value(word: u64) -> u64 {
    word % (1 << VALUE_BITS)
}

/// The file's check, which `core` has no reason to offer to others.
fn seal(index: usize, word: u64) -> u64 {
    let salted = value(word) ^ ((index as u64 + 1) << VALUE_BITS);
    let product = u128::from(salted) * 0x9E37_79B9_7F4A_7C15;
    let check = (product as u64 ^ (product >> 64) as u64) >> (VALUE_BITS + 2);
    (1 << 63) | (check << VALUE_BITS) | value(word)
}

fn is_sealed(index: usize, word: u64) -> bool {
    word == seal(index, word)
}

fn edited(edits: &[(Place, Edit)]) -> Vec<u64> {
    let mut words = ORIGINAL.words.clone();
    for (place, edit) in edits {
        let index = match *place {
            Place::Used(nth) => ORIGINAL.used[usize::from(nth) % ORIGINAL.used.len()],
            Place::Any(index) => index as usize % ORIGINAL.words.len(),
        };
        let Some(rest @ [_, ..]) = words.get_mut(index..) else {
            continue;
        };
        match *edit {
            Edit::Flip(bits) => rest[0] ^= bits,
            Edit::Fill { byte, words } => {
                let count = rest.len().min(words.into());
                rest[..count].fill(u64::from_le_bytes([byte; 8]));
            }
            Edit::Truncate => words.truncate(index),
            Edit::Seal(value) => rest[0] = seal(index, value),
        }
    }
    words
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let words = edited(&input.edits);
    let bytes: Vec<_> = words.iter().map(|word| word.to_le_bytes()).collect();
    let boot = if input.has_rebooted { b"another" } else { BOOT };
    let max_ttl = Settings::DEFAULT.max_ttl;
    let evidence = Evidence::read(bytes.as_flattened(), boot, clocks(START), max_ttl);
    let mut node = fencepost_fuzz::node();
    node.start(clocks(START), Some(&evidence), Role::Primary, None);

    // A forged word is believed. Any other damage must err on the safe side.
    let mut pairs = words.iter().zip(&ORIGINAL.words).enumerate();
    if !pairs.any(|(index, (&word, &original))| word != original && is_sealed(index, word)) {
        assert!(evidence.token_floor >= ORIGINAL.last_token);
        for name in NAMES {
            assert_eq!(
                acquire(&mut node.engine, START + Millis(TTL_MS - 1), name, 1),
                None
            );
        }
    }
    assert_carries_on(&mut node, NAMES[0], evidence.token_floor);
});
