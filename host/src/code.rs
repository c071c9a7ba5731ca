//! Compiling a module, and checking its exports against the ABI.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fencepost_abi::{CONFIGURE_EXPORT, FRAME_EXPORT, Hook, Hooks};
use wasmparser::{Validator, WasmFeatures};
use wasmtime::{ExternType, Module, ValType};

use crate::backend::engine;
use crate::memory::{Contents, MEMORY_EXPORT};
use crate::{Admission, Backend, LoadError, inspect, limits};

/// What compilers emit by default. Reference types are left out, so that all of a guest's state is
/// numbers that can be saved.
const FEATURES: WasmFeatures = WasmFeatures::WASM1
    .union(WasmFeatures::BULK_MEMORY)
    .union(WasmFeatures::CALL_INDIRECT_OVERLONG)
    .union(WasmFeatures::MULTI_VALUE)
    .union(WasmFeatures::SATURATING_FLOAT_TO_INT)
    .union(WasmFeatures::SIGN_EXTENSION);

/// A compiled module. Cloning it is cheap.
#[derive(Clone)]
pub struct Code {
    pub(crate) bytes: Arc<[u8]>,
    pub(crate) module: Module,
    /// Before the start function and the config.
    pub(crate) memory: Arc<Contents>,
    pub(crate) hooks: Hooks,
    pub(crate) elements: usize,
}

impl Code {
    /// Slow: run it on a worker thread.
    pub fn compile(bytes: Arc<[u8]>) -> Result<Self, LoadError> {
        Admission::STORED.check_size(&bytes, &[])?;
        compile(bytes).map_err(LoadError::new)
    }

    pub fn backend(&self) -> Backend {
        Backend::of(self.module.engine())
    }

    /// Takes the one of `known` that was compiled from these bytes, or else compiles them.
    pub fn reuse_or_compile(bytes: Arc<[u8]>, known: &[Self]) -> Result<Self, LoadError> {
        match known.iter().find(|code| code.bytes == bytes) {
            Some(code) => Ok(code.clone()),
            None => Self::compile(bytes),
        }
    }
}

fn compile(bytes: Arc<[u8]>) -> Result<Code> {
    let binary = wat::parse_bytes(crate::text::without_bom(&bytes)).map_err(|error| {
        // The message goes on to draw the offending line.
        let lines = error.to_string();
        let mut lines = lines.lines().map(str::trim);
        let what = lines.next().unwrap_or_default();
        let place = lines.next().and_then(|it| it.strip_prefix("--> <anon>:"));
        let place = place.map(|it| format!(" at {it}")).unwrap_or_default();
        anyhow!("the module is not WebAssembly, binary or text: {what}{place}")
    })?;
    Validator::new_with_features(FEATURES)
        .validate_all(&binary)
        .context("the module is not valid")?;
    let elements = inspect::check(&binary)?;
    let (binary, memory) = inspect::expose_state(&binary)?;
    let module = engine()
        .and_then(|engine| Module::from_binary(engine, &binary))
        .map_err(|error| anyhow!("the module does not compile: {error:#}"))?;
    Ok(Code {
        hooks: exported_hooks(&module)?,
        bytes,
        module,
        memory: memory.into(),
        elements,
    })
}

fn exported_hooks(module: &Module) -> Result<Hooks> {
    let Some(ExternType::Memory(memory)) = module.get_export(MEMORY_EXPORT) else {
        bail!("the module does not export its memory as `memory`");
    };
    ensure!(
        memory.minimum() * memory.page_size() <= limits::MEMORY_BYTES as u64,
        "the module starts with {} pages of memory, and the limit is {} bytes",
        memory.minimum(),
        limits::MEMORY_BYTES
    );
    ensure!(
        module.get_export(FRAME_EXPORT).is_some(),
        "the module does not export {FRAME_EXPORT}"
    );

    let mut hooks = Hooks::default();
    for export in module.exports() {
        let name = export.name();
        let result = if let Some(hook) = Hook::ALL.iter().find(|it| it.export() == name) {
            hooks.0 |= hook.bit();
            ValType::I64
        } else if name == CONFIGURE_EXPORT {
            ValType::I64
        } else if name == FRAME_EXPORT {
            ValType::I32
        } else if name.starts_with("on_") {
            let known = Hooks::from_iter(Hook::ALL);
            bail!("the module exports the unknown hook {name}; the hooks are {known}");
        } else {
            continue;
        };
        let fits = export.ty().func().is_some_and(|it| {
            it.params().len() == 0
                && it.results().len() == 1
                && it.results().all(|it| it.matches(&result))
        });
        ensure!(fits, "{name} must be a function () -> {result}");
    }
    Ok(hooks)
}
