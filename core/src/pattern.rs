//! Glob patterns over names, as Redis's `SCAN` reads them: `*`, `?`, `[a-z]`, `[^a]` and `\`.

use std::ops::RangeInclusive;

#[derive(Clone, Debug)]
enum Part {
    AnyRun,
    /// One byte, of those that are marked.
    OneOf(Box<[bool; 256]>),
}

#[derive(Clone, Debug)]
pub struct Pattern(Vec<Part>);

impl Pattern {
    /// Any bytes are a pattern.
    pub fn new(mut text: &[u8]) -> Self {
        let mut parts = Vec::new();
        loop {
            let mut bytes = Box::new([false; 256]);
            text = match text {
                [] => return Self(parts),
                [b'*', rest @ ..] => {
                    parts.push(Part::AnyRun);
                    text = rest;
                    continue;
                }
                [b'?', rest @ ..] => mark(&mut bytes, 0..=u8::MAX, rest),
                [b'[', b'^', rest @ ..] => {
                    let rest = read_class(&mut bytes, rest);
                    *bytes = bytes.map(|is_marked| !is_marked);
                    rest
                }
                [b'[', rest @ ..] => read_class(&mut bytes, rest),
                [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                    mark(&mut bytes, *byte..=*byte, rest)
                }
            };
            parts.push(Part::OneOf(bytes));
        }
    }

    /// It adds its comparisons to `steps`: at worst the name's length times the pattern's.
    pub fn matches(&self, name: &[u8], steps: &mut usize) -> bool {
        let (mut part, mut at) = (0, 0);
        // Only the last `*` need ever take more, since it can take whatever an earlier one could.
        let mut after_run = None;
        while at < name.len() {
            *steps += 1;
            (part, at) = match (self.0.get(part), &mut after_run) {
                (Some(Part::AnyRun), _) if part + 1 == self.0.len() => return true,
                (Some(Part::AnyRun), _) => *after_run.insert((part + 1, at)),
                (Some(Part::OneOf(bytes)), _) if bytes[usize::from(name[at])] => (part + 1, at + 1),
                (_, Some((next_part, run_end))) => {
                    *run_end += 1;
                    (*next_part, *run_end)
                }
                (_, None) => return false,
            };
        }
        (self.0[part..].iter()).all(|part| matches!(part, Part::AnyRun))
    }
}

fn mark<'a>(bytes: &mut [bool; 256], range: RangeInclusive<u8>, rest: &'a [u8]) -> &'a [u8] {
    range.for_each(|byte| bytes[usize::from(byte)] = true);
    rest
}

/// Gives what follows the class. One that is never closed takes the rest.
fn read_class<'a>(bytes: &mut [bool; 256], mut text: &'a [u8]) -> &'a [u8] {
    loop {
        text = match text {
            [] => return text,
            [b'\\', byte, rest @ ..] => mark(bytes, *byte..=*byte, rest),
            [b']', rest @ ..] => return rest,
            [one, b'-', other, rest @ ..] => mark(bytes, *one.min(other)..=*one.max(other), rest),
            [byte, rest @ ..] => mark(bytes, *byte..=*byte, rest),
        };
    }
}
