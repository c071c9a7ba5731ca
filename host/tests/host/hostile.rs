//! Policies that are broken or mean harm.

use fencepost_core::policy::{Ending, Objection, Policy};
use fencepost_host::limits;

use crate::abi::{offset, set};
use crate::*;

const SPIN: &str = "(loop br 0) i64.const 1";

fn compile(module: impl AsRef<[u8]>) -> Result<Loaded, LoadError> {
    Loaded::compile(source(module, ""))
}

#[test]
fn a_bad_module_is_refused_with_the_reason() {
    let frame_at = |address: &str| wat("").replace("i32.const 0", address);
    let start = |body: &str| wat(&format!("(func $s {body}) (start $s)"));
    let configure = |body: &str| wat(&hook("fencepost_configure", body));
    for (module, why) in [
        (String::new(), "not WebAssembly"),
        ("(module\n  (oops\x1b".to_owned(), "at 2:"),
        ("\0asm\x01\0\0\0\x01\x7f".to_owned(), "not valid"),
        (" ".repeat(limits::Admission::NEW.bytes + 1), "the limit is"),
        ("(module)".to_owned(), "does not export its memory"),
        (wat("").replace("abi_1", "abi_2"), "export fencepost_abi_1"),
        (r#"(module (import "a\n" "b" (func)))"#.to_owned(), r"a\n.b"),
        (wat(&hook("on_aquire", "i64.const 1")), "hook on_aquire"),
        (wat(r#"(func (export "on_end"))"#), "() -> i64"),
        (wat(r#"(func (export "fencepost:start"))"#), "reserved"),
        (wat("(memory 1)"), "not valid"),
        (wat("").replace(") 1)", ") 129)"), "129 pages"),
        (wat("(table 1000000 funcref)"), "cannot be instantiated"),
        (wat(r#"(data (i32.const 65536) "x")"#), "out of bounds"),
        (frame_at("i32.const 61448"), "outside the module's memory"),
        (frame_at("i32.const -8"), "outside the module's memory"),
        (frame_at("i32.const 4"), "not a multiple of 8"),
        (frame_at("(loop br 0) i32.const 0"), "ran out of fuel"),
        (
            start("(loop br 0)"),
            "start function failed: it ran out of fuel",
        ),
        (start("call $s"), "ran out of stack"),
        (configure(SPIN), "configure failed: it ran out of fuel"),
        (configure("i64.const 32"), "not a set of hooks"),
        (configure("i64.const -1"), "refused its config"),
    ] {
        assert_refused(compile(module), why);
    }
}

#[test]
fn a_module_built_to_compile_slowly_never_reaches_the_compiler() {
    let function = |body: String| format!("(func (param i32) {body})");
    for (items, why) in [
        ("(func)".repeat(5_000), "functions"),
        (function("(local i64)".repeat(5_000)), "locals"),
        (function("(param i64)".repeat(500)), "signature"),
        (
            function("loop ".repeat(9_000) + &"end ".repeat(9_000)),
            "inside one another",
        ),
        (
            function("local.get 0 br_if 0 ".repeat(20_000)),
            "complexity in one function",
        ),
        (
            function("local.get 0 i32.load drop ".repeat(19_000)),
            "complexity in one function",
        ),
        (
            function(format!("local.get 0 {} drop", "memory.grow ".repeat(300))).repeat(100),
            "complexity, and",
        ),
        (
            format!("(elem func {})", "0 ".repeat(20_000)),
            "table elements",
        ),
        ("(global i32 (i32.const 0))".repeat(5_000), "globals"),
    ] {
        assert_refused(compile(wat(&items)), why);
    }
}

#[test]
fn each_hook_survives_each_kind_of_fault() {
    for (body, why) in [
        (SPIN, "it ran out of fuel"),
        ("call 1", "it ran out of"),
        ("unreachable", "unreachable"),
        ("(i64.load (i32.const 65532))", "out of bounds"),
        ("(i64.div_s (i64.const 1) (i64.const 0))", "divide by zero"),
        (
            "(loop (drop (memory.grow (i32.const 1))) br 0) i64.const 1",
            "fuel",
        ),
        (
            "(drop (memory.grow (i32.const 127)))
             (memory.fill (i32.const 0) (i32.const 1) (i32.const 8000000)) i64.const 1",
            "fuel",
        ),
    ] {
        for (name, words) in [
            ("on_acquire", "ACQUIRE a o"),
            ("on_renew", "RENEW a o"),
            ("on_queue", "QUEUE a o"),
            ("on_nest", "NEST a o HOLDING b"),
            ("on_end", "END a o"),
        ] {
            let mut policy = load(&hook(name, body));
            let answer = ask(&mut policy, words);
            let fault = format!("POLICYFAULT {name} failed");
            assert!(
                answer.starts_with(&fault) && answer.contains(why),
                "{answer}"
            );
            assert!(policy.stats().fuel <= limits::HOOK_FUEL);
        }
    }
}

#[test]
fn memory_stops_growing_at_the_cap() {
    let body = "(loop (br_if 0 (i32.ge_s (memory.grow (i32.const 1)) (i32.const 0))))
                (i64.extend_i32_u (memory.size))";
    let pages = limits::MEMORY_BYTES >> 16;
    let answer = ask(&mut load(&hook("on_queue", body)), "QUEUE a o");
    assert_eq!(answer, format!("place {pages}"));
}

#[test]
fn wild_results_are_bounded_or_are_faults() {
    let answer = |name, result: i64, words| {
        let terms = set("hold_min_ms", -1) + &set("expiry_delay_ms", -1) + &set("refusal", 77);
        let mut policy = load(&hook(name, &format!("{terms} i64.const {result}")));
        ask(&mut policy, words)
    };
    let longest = "grant ttl_ms=86400000 hold_min_ms=86400000 expiry_delay_ms=86400000";
    assert_eq!(answer("on_acquire", i64::MAX, "ACQUIRE a o"), longest);
    assert_eq!(answer("on_acquire", 1 << 32, "ACQUIRE a o"), longest);
    assert!(answer("on_acquire", i64::MIN, "ACQUIRE a o").starts_with("POLICYDENIED"));
    assert!(answer("on_acquire", 0, "ACQUIRE a o").ends_with("a TTL of 0"));
    assert!(answer("on_renew", 0, "RENEW a o").starts_with("POLICYFAULT"));
    assert!(answer("on_nest", 1, "NEST a o HOLDING b").starts_with("POLICYFAULT"));
}

#[test]
fn a_reason_is_one_printable_line() {
    let data = r#"(data (i32.const 9000) "né\r\n+OK\1b[2J\00\ff\u{202e}\u{85}")"#;
    let deny = |len| {
        let body = format!(
            "(memory.copy (i32.const {}) (i32.const 9000) (i32.const 512)) {} i64.const -1",
            offset("reason"),
            set("reason_len", len)
        );
        ask(
            &mut load(&(hook("on_acquire", &body) + data)),
            "ACQUIRE a o",
        )
    };
    assert_eq!(
        deny(19),
        "POLICYDENIED né\\r\\n+OK\\u{1b}[2J\\0\u{fffd}\\u{202e}\\u{85}"
    );
    assert!(!deny(-1).contains(char::is_control));
}

#[test]
fn a_set_faults_once_and_builtin_forgives_it() {
    let module = wat(&(hook("on_acquire", SPIN) + &hook("on_nest", SPIN)));
    let lenient = Source {
        on_fault: OnFault::Builtin,
        ..source(module, "")
    };
    let mut policy = Loaded::compile(lenient).unwrap();
    let facts = facts("ACQUIRE a o TTL 5");
    policy.begin(1024);
    for _ in 0..1024 {
        assert_eq!(policy.on_acquire(&facts).unwrap().ttl, Millis(5));
        assert_eq!(policy.on_nest(&facts, b"b"), Ok(()));
    }
    assert_eq!((policy.stats().calls, policy.stats().faults), (1, 1));
}

#[test]
fn a_faulting_on_end_rests_and_fails_no_request() {
    let mut policy = load(&(hook("on_end", SPIN) + &hook("on_acquire", "i64.const 5")));
    let mut facts = facts("END a o");
    policy.begin(1);
    let faults = (0..1000).filter(|_| policy.on_end(&facts, Ending::Expired).is_err());
    assert_eq!(faults.count(), 1);
    assert_eq!(policy.on_acquire(&facts).unwrap().ttl, Millis(5));
    facts.now = facts.now + Millis(100);
    let later = policy.on_end(&facts, Ending::Expired);
    assert!(matches!(later, Err(Objection::Fault(_))));
}
