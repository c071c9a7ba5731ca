//! Text from a policy or its compiler, made safe for replies, logs and terminals.

use std::fmt::Display;

/// Enough for a reason, and short enough that a quoted line of a module cannot flood a log.
const LINE_CHARS: usize = 600;

/// Why a policy was refused: one line of printable text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(String);

impl LoadError {
    pub fn new(why: impl Display) -> Self {
        Self(one_line(&format!("{why:#}")))
    }
}

/// Escapes whatever could end a line, drive a terminal or reorder text.
pub(crate) fn one_line(text: &str) -> String {
    let mut line = String::new();
    for c in text.chars().take(LINE_CHARS) {
        match c {
            '"' | '\'' | '\\' => line.push(c),
            _ => line.extend(c.escape_debug()),
        }
    }
    line
}

/// Some editors start a UTF-8 file with a byte-order mark.
pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
