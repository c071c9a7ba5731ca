//! One instance of a policy, and the saved image from which more are made.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use fencepost_abi::{CONFIGURE_EXPORT, FRAME_EXPORT, Frame, Hook, Hooks};
use wasmtime::{
    Global, Instance, Memory, Store, StoreLimits, StoreLimitsBuilder, Trap, TypedFunc, Val,
};

use crate::inspect::{GLOBAL_EXPORT, START_EXPORT};
use crate::{Code, frame, limits, text};

const WASM_PAGE: usize = 64 << 10;
/// An image is kept in pieces of the system's page size, so that untouched memory costs nothing.
const PIECE: usize = 4 << 10;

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
    memory_bytes: usize,
    /// The offset and content of each piece that differs from a new instance's.
    pieces: Vec<(usize, Box<[u8]>)>,
    globals: Vec<Val>,
}

impl Image {
    /// Runs the start function and the config. Slow.
    pub fn build(code: Code, config: &[u8]) -> Result<Self> {
        let mut guest = Guest::new(&code)?;
        let blank = guest.memory.data(&guest.store).to_vec();
        guest.start()?;
        let unused = guest.configure(config)?;

        let memory = guest.memory.data(&guest.store);
        let blank = blank
            .chunks(PIECE)
            .chain(std::iter::repeat(&[0; PIECE][..]));
        let pieces = (memory.chunks(PIECE).zip(blank).enumerate())
            .filter(|(_, (piece, blank))| piece != blank)
            .map(|(index, (piece, _))| (index * PIECE, piece.into()))
            .collect();
        Ok(Self {
            hooks: Hooks(code.hooks.0 & !unused.0),
            code,
            fuel: limits::LOAD_FUEL - guest.fuel(),
            frame: guest.frame.clone(),
            memory_bytes: memory.len(),
            pieces,
            globals: (guest.globals().iter())
                .map(|global| global.get(&mut guest.store))
                .collect(),
        })
    }

    /// Makes an instance in the saved state. It runs no guest code, so its time is bounded.
    pub fn restore(&self) -> Result<Guest> {
        let mut guest = Guest::new(&self.code)?;
        guest.frame = self.frame.clone();
        guest.grow(self.memory_bytes - guest.memory.data_size(&guest.store))?;
        let memory = guest.memory.data_mut(&mut guest.store);
        for (offset, piece) in &self.pieces {
            memory[*offset..][..PIECE].copy_from_slice(piece);
        }
        for (global, value) in guest.globals().iter().zip(&self.globals) {
            global.set(&mut guest.store, *value).map_err(describe)?;
        }
        Ok(guest)
    }
}

impl Guest {
    fn new(code: &Code) -> Result<Self> {
        let bounds = StoreLimitsBuilder::new()
            .memory_size(limits::MEMORY_BYTES)
            .table_elements(limits::TABLE_ELEMENTS)
            .build();
        let mut store = Store::new(code.module.engine(), bounds);
        store.limiter(|bounds| bounds);
        store.set_fuel(limits::LOAD_FUEL).map_err(describe)?;
        let instance = Instance::new(&mut store, &code.module, &[])
            .map_err(describe)
            .context("the module cannot be instantiated")?;
        Ok(Self {
            memory: (instance.get_memory(&mut store, "memory")).context("no memory")?,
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
        limits::check_sizes(&[], config)?;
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

    fn globals(&mut self) -> Vec<Global> {
        (self.instance.exports(&mut self.store))
            .filter(|export| export.name().starts_with(GLOBAL_EXPORT))
            .filter_map(|export| export.into_global())
            .collect()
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
