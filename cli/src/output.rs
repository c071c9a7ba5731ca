//! Replies as JSON and as tables. Names and owners come from users, so a terminal never gets
//! them unescaped.

use redis::Value as Reply;
use serde_json::Value;
use std::fmt::Write as _;
use std::io::{self, Write as _};

/// A RESP3 reply as JSON.
pub fn to_json(reply: &Reply) -> Value {
    match reply {
        Reply::Int(number) => (*number).into(),
        Reply::Double(number) => (*number).into(),
        Reply::Boolean(flag) => (*flag).into(),
        Reply::Okay => "OK".into(),
        Reply::BulkString(bytes) => decode(bytes).into(),
        Reply::SimpleString(text) | Reply::VerbatimString { text, .. } => text.as_str().into(),
        Reply::Array(items) | Reply::Set(items) => items.iter().map(to_json).collect(),
        Reply::Map(pairs) => (pairs.iter())
            .map(|(key, value)| (plain(&to_json(key)), to_json(value)))
            .collect(),
        _ => Value::Null,
    }
}

/// Bytes as text, with `\xNN` for those that are not UTF-8.
pub fn decode(bytes: &[u8]) -> String {
    let chunk = |c: std::str::Utf8Chunk| format!("{}{}", c.valid(), c.invalid().escape_ascii());
    bytes.utf8_chunks().map(chunk).collect()
}

/// Spells out the characters that could move the cursor, or hide or reorder text.
pub fn escape(text: &str) -> String {
    spell_out(text, |c| c.escape_default().to_string())
}

/// One line of JSON, as safe on a terminal as a table is. JSON itself escapes only U+0000 to U+001F.
pub fn json_line(value: &Value) -> String {
    spell_out(&value.to_string(), |c| format!("\\u{:04x}", u32::from(c))) + "\n"
}

fn spell_out(text: &str, spelling: fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let invisible = matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}');
        if c.is_control() || invisible {
            safe += &spelling(c);
        } else {
            safe.push(c);
        }
    }
    safe
}

/// A value as it reads in a table or a sentence, not yet escaped.
pub fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".into(),
        other => other.to_string(),
    }
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Aligned columns, given as a heading and the field to show. Fields that end in `_ms` are spans.
pub fn table(columns: &[(&str, &str)], rows: &[Value]) -> String {
    let cell = |row: &Value, field: &str| match row[field].as_u64() {
        Some(ms) if field.ends_with("_ms") => span(ms),
        _ => escape(&plain(&row[field])),
    };
    let mut lines: Vec<Vec<String>> = vec![columns.iter().map(|c| c.0.to_owned()).collect()];
    lines.extend((rows.iter()).map(|row| columns.iter().map(|c| cell(row, c.1)).collect()));
    let width = |at: usize| lines.iter().map(|line| line[at].chars().count()).max();
    let widths: Vec<usize> = (0..columns.len()).filter_map(width).collect();

    let mut text = String::new();
    for line in &lines {
        for (cell, width) in line.iter().zip(&widths) {
            let _ = write!(text, "{cell:width$}  ");
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}

pub fn span(ms: u64) -> String {
    match ms {
        ..1_000 => format!("{ms}ms"),
        1_000..60_000 => format!("{}.{}s", ms / 1_000, ms % 1_000 / 100),
        60_000..3_600_000 => format!("{}m{:02}s", ms / 60_000, ms % 60_000 / 1_000),
        _ => format!("{}h{:02}m", ms / 3_600_000, ms % 3_600_000 / 60_000),
    }
}

/// Prints `value` as one line of JSON, or else what `text` makes of it.
pub fn print(json: bool, value: &Value, text: impl FnOnce(&Value) -> String) -> io::Result<()> {
    let text = if json { json_line(value) } else { text(value) };
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

/// A line on standard error. It cannot fail, since `run` has work to finish even if nobody reads.
pub fn warn(message: impl std::fmt::Display) {
    let _ = writeln!(
        io::stderr(),
        "fencepost: {}",
        escape(&format!("{message:#}"))
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_table_aligns_and_escapes() {
        let rows = [
            json!({"name": decode(b"a\x1b[2J\n\xff"), "held_ms": 61_500}),
            json!({"name": "caf\u{e9}\u{202e}", "held_ms": null}),
        ];
        assert_eq!(
            table(&[("NAME", "name"), ("HELD", "held_ms")], &rows),
            "NAME              HELD\n\
             a\\u{1b}[2J\\n\\xff  1m01s\n\
             caf\u{e9}\\u{202e}      -\n"
        );
    }
}
