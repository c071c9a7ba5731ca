//! Bounds a module before the compiler sees it, and opens its state to the host.
//!
//! The start function and every mutable global become exports, and the memory becomes an import.
//! The host can then run the start function once, save the configured state, and restore it after
//! a fault without running any guest code.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use wasm_encoder::{DataSection, ExportKind, ExportSection, ImportSection, RawSection};
use wasmparser::{
    DataKind, DataSectionReader, ElementItems, ExportSectionReader, ExternalKind, FunctionBody,
    Operator, Parser, Payload,
};

use crate::limits::{self, Admission};
use crate::memory::{Contents, MEMORY_EXPORT};

pub(crate) const START_EXPORT: &str = "fencepost:start";
pub(crate) const GLOBAL_EXPORT: &str = "fencepost:global:";

const EMPTY_FUNCTION_COMPLEXITY: u64 = 100;
const BRANCH_COMPLEXITY: u64 = 12;

/// Refuses a valid module that would be slow to compile or to reset. Returns the number of its
/// table elements, whose limit depends on the [`Admission`].
pub(crate) fn check(binary: &[u8]) -> Result<usize> {
    let (mut total, mut elements) = (0, 0);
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
            Payload::ElementSection(segments) => {
                at_most(segments.count(), limits::SECTION_ITEMS, "segments")?;
                for segment in segments {
                    elements += match segment?.items {
                        ElementItems::Functions(it) => it.count(),
                        ElementItems::Expressions(_, it) => it.count(),
                    } as usize;
                }
            }
            Payload::CodeSectionEntry(body) => total += complexity(&body)?,
            _ => {}
        }
    }
    at_most(elements, Admission::STORED.elements, "table elements")?;
    at_most(total, limits::COMPLEXITY, "units of complexity")?;
    Ok(elements)
}

pub(crate) fn at_most<N: PartialOrd + std::fmt::Display>(
    count: N,
    limit: N,
    what: &str,
) -> Result<()> {
    ensure!(
        count <= limit,
        "the module has {count} {what}, and the limit is {limit}"
    );
    Ok(())
}

/// Estimates the work of compiling a function, in units of about a microsecond.
fn complexity(body: &FunctionBody<'_>) -> Result<u64> {
    let mut locals = 0;
    for group in body.get_locals_reader()? {
        locals += u64::from(group?.0);
    }
    at_most(locals, limits::LOCALS, "locals in one function")?;

    let mut work = EMPTY_FUNCTION_COMPLEXITY;
    // For each open block, the number of loops around its contents.
    let mut loops = vec![0];
    let mut operators = body.get_operators_reader()?;
    while !operators.eof() {
        let opcode = operators.get_binary_reader().read_u8()?;
        let operator = operators.read()?;
        let depth = loops.last().copied().unwrap_or(0);
        match operator {
            Operator::Loop { .. } => loops.push(depth + 1),
            Operator::Block { .. } | Operator::If { .. } => loops.push(depth),
            Operator::End => drop(loops.pop()),
            _ => {}
        }
        at_most(depth, limits::LOOP_DEPTH, "loops inside one another")?;
        // Each branch ends a block, in which any local may be live.
        work += 1 + branches(opcode, &operator) * (BRANCH_COMPLEXITY + locals / 16);
    }
    at_most(
        work,
        limits::FUNCTION_COMPLEXITY,
        "units of complexity in one function",
    )?;
    Ok(work)
}

/// Roughly how many branches an operator compiles to. With signals off, each check is one.
fn branches(opcode: u8, operator: &Operator<'_>) -> u64 {
    const LOADS_AND_STORES: RangeInclusive<u8> = 0x28..=0x3e;
    const DIVISIONS: [RangeInclusive<u8>; 2] = [0x6d..=0x70, 0x7f..=0x82];
    const TRUNCATIONS: RangeInclusive<u8> = 0xa8..=0xb1;
    const BULK_OPERATIONS: u8 = 0xfc;
    match operator {
        Operator::BrTable { targets } => targets.len().into(),
        Operator::If { .. } | Operator::BrIf { .. } | Operator::Call { .. } => 1,
        Operator::Loop { .. } | Operator::CallIndirect { .. } | Operator::MemoryGrow { .. } => 6,
        Operator::TableCopy { .. } | Operator::TableInit { .. } => 30,
        _ if LOADS_AND_STORES.contains(&opcode) => 1,
        _ if DIVISIONS.iter().any(|it| it.contains(&opcode)) => 3,
        _ if TRUNCATIONS.contains(&opcode) || opcode == BULK_OPERATIONS => 8,
        _ => 0,
    }
}

/// Rewrites a valid module without imports, as the head of this file describes. Also returns the
/// memory that it must be given.
pub(crate) fn expose_state(binary: &[u8]) -> Result<(Vec<u8>, Contents)> {
    let payloads: Vec<_> = Parser::new(0).parse_all(binary).collect::<Result<_, _>>()?;
    let mut memory = Contents::default();
    let mut imports = ImportSection::new();
    for payload in &payloads {
        if let Payload::MemorySection(memories) = payload
            && let Some(own) = memories.clone().into_iter().next().transpose()?
        {
            (memory.pages, memory.max_pages) = (own.initial, own.maximum);
            imports.import("fencepost", MEMORY_EXPORT, memory.memory_type());
        }
    }

    let mut module = wasm_encoder::Module::new();
    let mut imports = Some(imports);
    for payload in &payloads {
        let Some((id, range)) = payload.as_section() else {
            continue;
        };
        // Only types may come before imports.
        if !matches!(payload, Payload::TypeSection(_) | Payload::CustomSection(_))
            && let Some(imports) = imports.take()
        {
            module.section(&imports);
        }
        match payload {
            Payload::ExportSection(own) => {
                module.section(&exports(own.clone(), &payloads)?);
            }
            Payload::DataSection(own) => {
                module.section(&move_active_data(own.clone(), &mut memory)?);
            }
            Payload::ImportSection(_)
            | Payload::MemorySection(_)
            | Payload::StartSection { .. }
            | Payload::CustomSection(_) => {}
            _ => {
                let data = &binary[range];
                module.section(&RawSection { id, data });
            }
        }
    }
    Ok((module.finish(), memory))
}

/// Left in the module, an active segment would overwrite the saved memory at each reset. An empty
/// passive one takes its index, and is to the guest what an active one is once it has been copied.
fn move_active_data(own: DataSectionReader<'_>, memory: &mut Contents) -> Result<DataSection> {
    let mut kept = DataSection::new();
    for segment in own {
        let segment = segment?;
        let DataKind::Active { offset_expr, .. } = segment.kind else {
            kept.passive(segment.data.iter().copied());
            continue;
        };
        let Operator::I32Const { value } = offset_expr.get_operators_reader().read()? else {
            bail!("the offset of a data segment is not a constant");
        };
        (memory.segments).push((value.cast_unsigned(), segment.data.into()));
        kept.passive([]);
    }
    Ok(kept)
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
