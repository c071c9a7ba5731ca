//! Bounds a module before the compiler sees it, and opens its state to the host.
//!
//! The start function and every mutable global become exports. The host can then run the start
//! function once, save the configured state, and restore it after a fault without running any
//! guest code.

use anyhow::{Result, bail, ensure};
use wasm_encoder::{ExportKind, ExportSection, RawSection};
use wasmparser::{ExportSectionReader, ExternalKind, FunctionBody, Operator, Parser, Payload};

use crate::limits;

pub(crate) const START_EXPORT: &str = "fencepost:start";
pub(crate) const GLOBAL_EXPORT: &str = "fencepost:global:";

/// Refuses a valid module that would be slow to compile or to reset.
pub(crate) fn check(binary: &[u8]) -> Result<()> {
    let mut total = 0;
    for payload in Parser::new(0).parse_all(binary) {
        match payload? {
            Payload::ImportSection(imports) => {
                if let Some(import) = imports.into_imports().next().transpose()? {
                    let (module, name) = (import.module, import.name);
                    bail!("a policy has no imports, and this one imports {module}.{name}");
                }
            }
            Payload::TypeSection(types) => {
                at_most(types.count(), limits::SECTION_ITEMS, "types")?;
                for signature in types.into_iter_err_on_gc_types() {
                    let signature = signature?;
                    let values = signature.params().len() + signature.results().len();
                    at_most(values, limits::TYPE_VALUES, "values in one signature")?;
                }
            }
            Payload::FunctionSection(it) => at_most(it.count(), limits::FUNCTIONS, "functions")?,
            Payload::GlobalSection(it) => at_most(it.count(), limits::SECTION_ITEMS, "globals")?,
            Payload::ExportSection(it) => at_most(it.count(), limits::SECTION_ITEMS, "exports")?,
            Payload::DataSection(it) => at_most(it.count(), limits::SECTION_ITEMS, "segments")?,
            Payload::ElementSection(it) => at_most(it.count(), limits::SECTION_ITEMS, "segments")?,
            Payload::CodeSectionEntry(body) => total += complexity(&body)?,
            _ => {}
        }
    }
    ensure!(
        total <= limits::COMPLEXITY,
        "the module would take too long to compile: its complexity is {total}, and the limit is \
         {}; split or shrink its largest functions",
        limits::COMPLEXITY
    );
    Ok(())
}

fn at_most<N: PartialOrd + std::fmt::Display>(count: N, limit: N, what: &str) -> Result<()> {
    ensure!(
        count <= limit,
        "the module has {count} {what}, and the limit is {limit}"
    );
    Ok(())
}

/// Estimates the work of compiling a function, in which every value may be live in every block.
fn complexity(body: &FunctionBody<'_>) -> Result<u64> {
    let mut locals = 0;
    for group in body.get_locals_reader()? {
        locals += u64::from(group?.0);
    }
    at_most(locals, limits::LOCALS, "locals in one function")?;

    let (mut operators, mut blocks) = (0, 1);
    for operator in body.get_operators_reader()? {
        operators += 1;
        blocks += match operator? {
            Operator::BrTable { targets } => u64::from(targets.len()),
            // A loop checks its fuel, which takes blocks of its own.
            Operator::Loop { .. } => 4,
            Operator::Block { .. } | Operator::If { .. } | Operator::BrIf { .. } => 1,
            Operator::Call { .. } | Operator::CallIndirect { .. } => 1,
            _ => 0,
        };
    }
    Ok(operators * 100 + blocks * (operators + locals * 50))
}

/// Rewrites a valid module without imports, as the head of this file describes.
pub(crate) fn expose_state(binary: &[u8]) -> Result<Vec<u8>> {
    let payloads: Vec<_> = Parser::new(0).parse_all(binary).collect::<Result<_, _>>()?;
    let mut module = wasm_encoder::Module::new();
    for payload in &payloads {
        match payload {
            Payload::ExportSection(own) => {
                module.section(&exports(own.clone(), &payloads)?);
            }
            Payload::StartSection { .. } | Payload::CustomSection(_) => {}
            _ => {
                if let Some((id, range)) = payload.as_section() {
                    let data = &binary[range];
                    module.section(&RawSection { id, data });
                }
            }
        }
    }
    Ok(module.finish())
}

fn exports(own: ExportSectionReader<'_>, payloads: &[Payload<'_>]) -> Result<ExportSection> {
    let mut exports = ExportSection::new();
    for export in own {
        let export = export?;
        let name = export.name;
        ensure!(
            !name.starts_with("fencepost:"),
            "the export name {name} is reserved"
        );
        let kind = match export.kind {
            ExternalKind::Func => ExportKind::Func,
            ExternalKind::Memory => ExportKind::Memory,
            ExternalKind::Global => ExportKind::Global,
            _ => ExportKind::Table,
        };
        exports.export(name, kind, export.index);
    }
    for payload in payloads {
        match payload {
            Payload::StartSection { func, .. } => {
                exports.export(START_EXPORT, ExportKind::Func, *func);
            }
            Payload::GlobalSection(globals) => {
                for (index, global) in (0..).zip(globals.clone()) {
                    if global?.ty.mutable {
                        let name = format!("{GLOBAL_EXPORT}{index}");
                        exports.export(&name, ExportKind::Global, index);
                    }
                }
            }
            _ => {}
        }
    }
    Ok(exports)
}
