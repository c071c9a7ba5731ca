//! Keeps the C header and the manual in step with the ABI. `UPDATE_ABI=1` rewrites them.

use std::fmt::Write;
use std::path::Path;

use fencepost_abi::{CONSTANTS, FIELDS};

/// Checks the lines between a file's `BEGIN generated` and `END generated` comments.
fn assert_generated(path: &str, expected: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    let text = std::fs::read_to_string(&path).unwrap();
    let begin = text.find("BEGIN generated").unwrap();
    let begin = begin + text[begin..].find('\n').unwrap() + 1;
    let end = text.find("END generated").unwrap();
    let end = text[..end].rfind('\n').unwrap() + 1;
    if std::env::var_os("UPDATE_ABI").is_some() {
        std::fs::write(path, [&text[..begin], expected, &text[end..]].concat()).unwrap();
    } else {
        assert_eq!(&text[begin..end], expected, "run with UPDATE_ABI=1");
    }
}

#[test]
fn the_c_header_is_current() -> std::fmt::Result {
    let mut c = String::new();
    for (name, value, doc) in CONSTANTS {
        writeln!(c, "#define FENCEPOST_{name} {value}u //{doc}")?;
    }
    writeln!(c, "\nstruct fencepost_frame {{")?;
    for field in FIELDS {
        let (name, bits) = (field.name, field.size * 8);
        let member = match field.rust_type.as_bytes()[0] {
            b'i' => format!("int{bits}_t {name};"),
            b'u' => format!("uint{bits}_t {name};"),
            _ => format!("uint8_t {name}[{}];", field.size),
        };
        writeln!(c, "    {member:<26} //{}", field.doc)?;
    }
    writeln!(c, "}};")?;
    assert_generated("../c/fencepost.h", &c);
    Ok(())
}

#[test]
fn the_manual_is_current() -> std::fmt::Result {
    let mut page = String::from("\n| Offset | Field | Type | Meaning |\n|---|---|---|---|\n");
    for field in FIELDS {
        let (offset, name, kind, doc) = (field.offset, field.name, field.rust_type, field.doc);
        writeln!(page, "| {offset} | `{name}` | `{kind}` |{doc} |")?;
    }
    page += "\n| Constant | Value | Meaning |\n|---|---|---|\n";
    for (name, value, doc) in CONSTANTS {
        writeln!(page, "| `{name}` | {value} |{doc} |")?;
    }
    assert_generated("../../docs/policy-abi.md", &(page + "\n"));
    Ok(())
}
