//! A policy's memory, as a module of its own that the policy imports.
//!
//! wasmtime maps a module's data copy-on-write. So once the configured memory is such data, a new
//! instance costs the same whatever its size, and a new config needs no recompile of the code.

use anyhow::{Result, anyhow};
use wasm_encoder::{ConstExpr, DataSection, ExportKind, ExportSection, MemorySection, MemoryType};
use wasmtime::{Engine, Module};

pub(crate) const MEMORY_EXPORT: &str = "memory";
pub(crate) const WASM_PAGE: usize = 64 << 10;

/// The size and contents with which a memory starts.
#[derive(Default)]
pub(crate) struct Contents {
    pub pages: u64,
    pub max_pages: Option<u64>,
    /// Each has its offset. A later one overwrites an earlier one, and the rest is zeros.
    pub segments: Vec<(u32, Box<[u8]>)>,
}

impl Contents {
    pub fn of(memory: &[u8], max_pages: Option<u64>) -> Self {
        // Zeros at either end would take up room in the mapped file.
        let start = memory.iter().position(|&byte| byte != 0).unwrap_or(0);
        let end = memory.iter().rposition(|&byte| byte != 0);
        let used = end.map(|end| (start as u32, memory[start..=end].into()));
        Self {
            pages: (memory.len() / WASM_PAGE) as u64,
            max_pages,
            segments: used.into_iter().collect(),
        }
    }

    pub fn memory_type(&self) -> MemoryType {
        MemoryType {
            minimum: self.pages,
            maximum: self.max_pages,
            memory64: false,
            shared: false,
            page_size_log2: None,
        }
    }

    /// A module that exports this memory and has nothing else. Slow.
    pub fn compile(&self, engine: &Engine) -> Result<Module> {
        let mut data = DataSection::new();
        for (offset, bytes) in &self.segments {
            let offset = ConstExpr::i32_const(offset.cast_signed());
            data.active(0, &offset, bytes.iter().copied());
        }
        let mut module = wasm_encoder::Module::new();
        module
            .section(MemorySection::new().memory(self.memory_type()))
            .section(ExportSection::new().export(MEMORY_EXPORT, ExportKind::Memory, 0))
            .section(&data);
        Module::from_binary(engine, &module.finish())
            .map_err(|error| anyhow!("the module's memory cannot be saved: {error:#}"))
    }
}
