//! What a policy costs the main thread, with no server around it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use fencepost_core::Millis;
use fencepost_core::policy::Policy;
use fencepost_host::{Backend, Case, Loaded, OnFault, Policies, Setting, Source};

/// The time of one call in the best round, since other work on the machine only ever adds to it.
fn best(calls: u32, mut work: impl FnMut(usize)) -> Duration {
    let rounds = (0..100).map(|_| {
        let start = Instant::now();
        (0..calls as usize).for_each(&mut work);
        start.elapsed() / calls
    });
    rounds.min().unwrap_or_default()
}

fn measure(label: &str, module: &[u8], rules: usize) -> anyhow::Result<()> {
    let list: Vec<_> = (0..rules)
        .map(|n| format!(r#"{{"prefix": "tenant:{n}:", "ttl_max_ms": 10000}}"#))
        .collect();
    let config = (rules > 0).then(|| format!(r#"{{"rules": [{}]}}"#, list.join(",")));
    let start = Instant::now();
    let loaded = Loaded::compile(Source {
        module: module.into(),
        config: config.unwrap_or_default().as_bytes().into(),
        on_fault: OnFault::Deny,
    })?;
    let load = start.elapsed();

    let setting = Setting {
        now: fencepost_core::Instant(0),
        default_ttl: Millis(30_000),
        max_ttl: Millis::MAX,
    };
    let names: Vec<_> = (0..4096)
        .map(|n| format!("tenant:{}:order:{n}", rand::random_range(0..rules.max(1))))
        .collect();
    let owner = b"0b0e7c1a-52f4-4f0e-9a55-3c1d6f1e8a77";
    let mut case = Case::parse(&[b"ACQUIRE", b"", owner], setting)?;
    let reset = best(10, |_| {
        drop(loaded.fresh().answer(case.question, &case.facts))
    });

    let mut policies = Policies::default();
    drop(policies.install(loaded));
    let acquire = best(names.len() as u32, |n| {
        case.facts.name = names[n].as_bytes();
        policies.begin(1);
        drop(black_box(policies.on_acquire(black_box(&case.facts))));
    });
    println!("{label:<24}{acquire:>12.0?}{reset:>12.0?}{load:>12.0?}");
    Ok(())
}

fn main() -> anyhow::Result<()> {
    if std::env::args().any(|arg| arg == Backend::Interpreter.as_str()) {
        anyhow::ensure!(Backend::Interpreter.select(), "it cannot start");
    }
    let built = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("../policies");
    println!(
        "{:<24}{:>12}{:>12}{:>12}",
        "policy", "acquire", "reset", "load"
    );
    for (label, file, rules) in [
        ("short.wat", "short.wat", 0),
        ("priority.wasm", "priority.wasm", 0),
        ("rules.wasm, 10 rules", "rules.wasm", 10),
        ("rules.wasm, 1,000 rules", "rules.wasm", 1000),
    ] {
        measure(label, &std::fs::read(built.join(file))?, rules)?;
    }
    Ok(())
}
