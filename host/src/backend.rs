//! How policies run in this process: as machine code where the system allows it.

use once_cell::sync::OnceCell;
use wasmtime::{Config, Engine, Module, OperatorCost};

use crate::limits::{self, BRANCH_COST, BULK_COST, CALL_COST};

/// Built on first use, since Redis unloads a module whose `OnLoad` fails.
static ENGINE: OnceCell<Engine> = OnceCell::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Native,
    /// wasmtime's Pulley, which needs no executable memory.
    Interpreter,
}

impl Backend {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Interpreter => "interpreter",
        }
    }

    /// Why an operator has this backend and what it costs, unless it is the usual one.
    pub fn note(self) -> Option<&'static str> {
        (self == Self::Interpreter).then_some(
            "This host refuses executable memory, so policies are interpreted. A hook takes about \
             13 times as long, 1 to 2 microseconds for the stock policy, and a request has about \
             a third of the fuel.",
        )
    }

    /// Uses this backend from now on, to try policies as another host would run them. Returns
    /// false if it cannot run, or if the first compile has already chosen the other.
    pub fn select(self) -> bool {
        (ENGINE.get_or_try_init(|| self.start())).is_ok_and(|engine| Self::of(engine) == self)
    }

    pub(crate) fn of(engine: &Engine) -> Self {
        match engine.is_pulley() {
            true => Self::Interpreter,
            false => Self::Native,
        }
    }

    fn start(self) -> wasmtime::Result<Engine> {
        let mut config = Config::new();
        config
            .consume_fuel(true)
            .operator_cost(costs())
            // Redis replaces signal handlers at will, and a trap would then kill it.
            .signals_based_traps(false)
            .memory_reservation(limits::MEMORY_BYTES as u64)
            .memory_reservation_for_growth(0)
            .memory_guard_size(0)
            .memory_may_move(false)
            // A reset maps the saved memory and copies none of it, however it is laid out.
            .memory_init_cow(true)
            .memory_guaranteed_dense_image_size(limits::MEMORY_BYTES as u64 + 1)
            .max_wasm_stack(limits::STACK_BYTES)
            .wasm_backtrace_max_frames(None)
            .generate_address_map(false)
            // Registering unwind tables takes a lock that a forked child could inherit.
            .native_unwind_info(false);
        if self == Self::Interpreter {
            config.target("pulley64")?;
        }
        let engine = Engine::new(&config)?;
        // Seccomp and SELinux each refuse executable memory in their own way. Only trying tells.
        Module::new(&engine, r#"(module (func (export "probe")))"#)?;
        Ok(engine)
    }
}

/// The same on both backends, so that a call costs the same fuel on any node.
fn costs() -> OperatorCost {
    OperatorCost {
        Br: BRANCH_COST,
        Call: CALL_COST,
        CallIndirect: CALL_COST,
        MemoryGrow: BULK_COST,
        MemoryCopy: BULK_COST,
        MemoryFill: BULK_COST,
        MemoryInit: BULK_COST,
        TableCopy: BULK_COST,
        TableInit: BULK_COST,
        ElemDrop: BULK_COST,
        ..OperatorCost::new()
    }
}

pub(crate) fn engine() -> wasmtime::Result<&'static Engine> {
    ENGINE.get_or_try_init(|| (Backend::Native.start()).or_else(|_| Backend::Interpreter.start()))
}
