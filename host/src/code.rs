//! Compiling a module, and checking its exports against the ABI.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fencepost_abi::{CONFIGURE_EXPORT, FRAME_EXPORT, Hook, Hooks};
use once_cell::sync::OnceCell;
use wasmparser::{Validator, WasmFeatures};
use wasmtime::{Config, Engine, ExternType, Module, ValType};

use crate::{LoadError, inspect, limits};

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
    pub(crate) hooks: Hooks,
}

impl Code {
    /// Slow: run it on a worker thread.
    pub fn compile(bytes: Arc<[u8]>) -> Result<Self, LoadError> {
        let module = compile(&bytes).map_err(LoadError::new)?;
        let hooks = exported_hooks(&module).map_err(LoadError::new)?;
        Ok(Self {
            bytes,
            module,
            hooks,
        })
    }

    /// Takes the one of `known` that was compiled from these bytes, or else compiles them.
    pub fn reuse_or_compile(bytes: Arc<[u8]>, known: &[Self]) -> Result<Self, LoadError> {
        match known.iter().find(|code| code.bytes == bytes) {
            Some(code) => Ok(code.clone()),
            None => Self::compile(bytes),
        }
    }
}

/// Built on first use, since Redis unloads a module whose `OnLoad` fails.
fn engine() -> wasmtime::Result<&'static Engine> {
    static ENGINE: OnceCell<Engine> = OnceCell::new();
    ENGINE.get_or_try_init(|| {
        Engine::new(
            Config::new()
                .consume_fuel(true)
                // Redis replaces signal handlers at will, and a trap would then kill it.
                .signals_based_traps(false)
                .memory_reservation(limits::MEMORY_BYTES as u64)
                .memory_reservation_for_growth(0)
                .memory_guard_size(0)
                .memory_may_move(false)
                .memory_init_cow(false)
                .max_wasm_stack(limits::STACK_BYTES)
                .wasm_backtrace_max_frames(None)
                .generate_address_map(false)
                // Registering unwind tables takes a lock that a forked child could inherit.
                .native_unwind_info(false),
        )
    })
}

fn compile(bytes: &[u8]) -> Result<Module> {
    limits::check_sizes(bytes, &[])?;
    let binary = wat::parse_bytes(crate::text::without_bom(bytes)).map_err(|error| {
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
    inspect::check(&binary)?;
    let binary = inspect::expose_state(&binary)?;
    engine()
        .and_then(|engine| Module::from_binary(engine, &binary))
        .map_err(|error| anyhow!("the module does not compile: {error:#}"))
}

fn exported_hooks(module: &Module) -> Result<Hooks> {
    let Some(ExternType::Memory(memory)) = module.get_export("memory") else {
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
