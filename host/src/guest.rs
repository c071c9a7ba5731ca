//! One instance of a policy, and the saved image from which more are made.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use fencepost_abi::{CONFIGURE_EXPORT, FRAME_EXPORT, Frame, Hook, Hooks};
use wasmtime::{
    Extern, Global, Instance, Memory, Module, ModuleExport, Store, StoreLimits, StoreLimitsBuilder,
    Trap, TypedFunc, Val,
};

use crate::inspect::{GLOBAL_EXPORT, START_EXPORT, at_most};
use crate::memory::{Contents, MEMORY_EXPORT, WASM_PAGE};
use crate::{Admission, Code, frame, limits, text};

pub(crate) struct Guest {
    store: Store<StoreLimits>,
    instance: Instance,
    memory: Memory,
    /// Aligned and in bounds, and memory never shrinks.
    frame: Range<usize>,
    hooks: [Option<TypedFunc<(), i64>>; Hook::ALL.len()],
}

/// A policy's state just after its config was applied.
pub(crate) struct Image {
    pub code: Code,
    /// Those that the module exports and the config left on.
    pub hooks: Hooks,
    /// What the start function and the config took.
    pub fuel: u64,
    frame: Range<usize>,
    memory: Module,
    globals: Vec<(ModuleExport, Val)>,
}

impl Image {
    /// Runs the start function and the config. Slow.
    pub fn build(code: Code, config: &[u8], admission: Admission) -> Result<Self> {
        at_most(code.elements, admission.elements, "table elements")?;
        let engine = code.module.engine();
        let mut guest = Guest::new(&code, &code.memory.compile(engine)?)?;
        guest.store.set_fuel(admission.fuel).map_err(describe)?;
        guest.start()?;
        let unused = guest.configure(config)?;
        let memory = Contents::of(guest.memory.data(&guest.store), code.memory.max_pages);
        let memory = memory.compile(engine)?;
        let names = code.module.exports().map(|export| export.name());
        let globals = (names.filter(|name| name.starts_with(GLOBAL_EXPORT)))
            .filter_map(|name| code.module.get_export_index(name))
            .map(|export| Ok((export, guest.global(&export)?.get(&mut guest.store))))
            .collect::<Result<_>>()?;
        Ok(Self {
            hooks: Hooks(code.hooks.0 & !unused.0),
            code,
            fuel: admission.fuel - guest.fuel(),
            frame: guest.frame.clone(),
            memory,
            globals,
        })
    }

    /// Makes an instance in the saved state. It runs no guest code and copies no memory.
    pub fn restore(&self) -> Result<Guest> {
        let mut guest = Guest::new(&self.code, &self.memory)?;
        guest.frame = self.frame.clone();
        for (export, value) in &self.globals {
            let global = guest.global(export)?;
            global.set(&mut guest.store, *value).map_err(describe)?;
        }
        Ok(guest)
    }
}

impl Guest {
    fn new(code: &Code, memory: &Module) -> Result<Self> {
        let bounds = StoreLimitsBuilder::new()
            .memory_size(limits::MEMORY_BYTES)
            .table_elements(limits::TABLE_ELEMENTS)
            .build();
        let mut store = Store::new(code.module.engine(), bounds);
        store.limiter(|bounds| bounds);
        store.set_fuel(Admission::NEW.fuel).map_err(describe)?;
        let instantiate = |store: &mut Store<_>, module, imports: &[Extern]| {
            Instance::new(store, module, imports)
                .map_err(describe)
                .context("the module cannot be instantiated")
        };
        let memory = instantiate(&mut store, memory, &[])?.get_memory(&mut store, MEMORY_EXPORT);
        let memory = memory.context("no memory")?;
        let instance = instantiate(&mut store, &code.module, &[memory.into()])?;
        Ok(Self {
            memory,
            hooks: Hook::ALL.map(|hook| {
                let func = instance.get_func(&mut store, hook.export())?;
                func.typed(&store).ok()
            }),
            frame: 0..0,
            instance,
            store,
        })
    }

    /// Runs the start function, and finds the frame.
    fn start(&mut self) -> Result<()> {
        self.call_export::<()>(START_EXPORT)
            .context("the start function failed")?;
        let address = (self.call_export::<u32>(FRAME_EXPORT))
            .with_context(|| format!("{FRAME_EXPORT} failed"))?
            .unwrap_or_default() as usize;
        let (size, align) = (size_of::<Frame>(), align_of::<Frame>());
        ensure!(
            address.is_multiple_of(align),
            "the frame's address {address} is not a multiple of {align}"
        );
        ensure!(
            address + size <= self.memory.data_size(&self.store),
            "the frame of {size} bytes at address {address} lies outside the module's memory"
        );
        self.frame = address..address + size;
        *self.frame() = bytemuck::Zeroable::zeroed();
        Ok(())
    }

    /// Hands over the config in new pages, so that a guest needs no allocator. Returns the hooks
    /// that it switches off.
    fn configure(&mut self, config: &[u8]) -> Result<Hooks> {
        let config = text::without_bom(config);
        str::from_utf8(config).context("the config must be saved as UTF-8")?;
        let address = self.memory.data_size(&self.store);
        self.grow(config.len())
            .context("the module's memory cannot grow to hold the config")?;
        self.memory.write(&mut self.store, address, config)?;
        self.frame().config_addr = address as u32;
        self.frame().config_len = config.len() as u32;

        let result = (self.call_export::<i64>(CONFIGURE_EXPORT))
            .with_context(|| format!("{CONFIGURE_EXPORT} failed"))?;
        let Some(result) = result else {
            ensure!(
                config.is_empty(),
                "this policy takes no config: it does not export {CONFIGURE_EXPORT}"
            );
            return Ok(Hooks::default());
        };
        ensure!(
            result >= 0,
            "the policy refused its config: {}",
            frame::reason(self.frame())
        );
        ensure!(
            result <= Hooks::from_iter(Hook::ALL).0.into(),
            "{CONFIGURE_EXPORT} returned {result}, which is not a set of hooks"
        );
        Ok(Hooks(result as u32))
    }

    fn call_export<R: wasmtime::WasmResults>(&mut self, name: &str) -> Result<Option<R>> {
        let func = self.instance.get_func(&mut self.store, name);
        func.map(|func| func.typed(&self.store)?.call(&mut self.store, ()))
            .transpose()
            .map_err(describe)
    }

    fn grow(&mut self, bytes: usize) -> Result<u64> {
        let pages = bytes.div_ceil(WASM_PAGE) as u64;
        self.memory.grow(&mut self.store, pages).map_err(describe)
    }

    fn global(&mut self, export: &ModuleExport) -> Result<Global> {
        let export = self.instance.get_module_export(&mut self.store, export);
        export.and_then(Extern::into_global).context("no global")
    }

    #[inline(always)]
    pub fn frame(&mut self) -> &mut Frame {
        bytemuck::from_bytes_mut(&mut self.memory.data_mut(&mut self.store)[self.frame.clone()])
    }

    #[inline(always)]
    pub fn fuel(&self) -> u64 {
        self.store.get_fuel().unwrap_or(0)
    }

    #[inline(always)]
    pub fn call(&mut self, hook: Hook, fuel: u64) -> wasmtime::Result<i64> {
        let Some(func) = &self.hooks[hook as usize] else {
            wasmtime::bail!("not exported");
        };
        self.store.set_fuel(fuel)?;
        func.call(&mut self.store, ())
    }
}

/// Puts wasmtime's errors in an operator's words.
pub(crate) fn describe(error: wasmtime::Error) -> anyhow::Error {
    match error.downcast_ref::<Trap>() {
        Some(Trap::OutOfFuel) => anyhow!("it ran out of fuel"),
        Some(Trap::StackOverflow) => anyhow!("it ran out of stack"),
        Some(trap) => anyhow!("{trap}"),
        None => anyhow!("{error:#}"),
    }
}
