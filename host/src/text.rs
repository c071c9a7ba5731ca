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
    const PLAIN: [char; 3] = ['"', '\'', '\\'];
    let text: String = text.chars().take(LINE_CHARS).collect();
    let mut line = String::new();
    // Run by run, since a character escaped alone loses its accents and vowel signs.
    for run in text.split_inclusive(PLAIN) {
        let (body, end) = run.split_at(run.trim_end_matches(PLAIN).len());
        line.extend(body.escape_debug());
        line.push_str(end);
    }
    line
}

/// Some editors start a UTF-8 file with a byte-order mark.
pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

#[cfg(test)]
mod tests {
    use super::one_line;

    #[test]
    fn keeps_any_script_and_escapes_controls() {
        let text = "rule \"cafe\u{301}:\": it's ปิดชั่วคราว, बंद है \\";
        assert_eq!(one_line(text), text);
        assert_eq!(one_line("a\r\n\x1b\u{202e}"), r"a\r\n\u{1b}\u{202e}");
    }
}
