//! Every bound on a policy, with its reason.

use crate::{Backend, LoadError};

/// The bounds that are looser for a stored policy, since an earlier version may have accepted it.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    /// Module and config together. Each change copies three policies to the replicas and the AOF
    /// in one step.
    pub bytes: usize,
    /// In all the element segments. A reset after a fault may set each one up again.
    pub elements: usize,
    /// For the start function and the config together, which run off the main thread.
    pub fuel: u64,
}

impl Admission {
    /// Room for the stock policy with several thousand rules.
    pub const NEW: Self = Self {
        bytes: 512 << 10,
        elements: FUNCTIONS as usize,
        fuel: 500_000_000,
    };
    /// All that version 0.1 accepts. It charges one unit of fuel for any instruction.
    pub const STORED: Self = Self {
        bytes: 1536 << 10,
        elements: TABLE_ELEMENTS,
        fuel: Self::NEW.fuel * BULK_COST as u64,
    };

    /// Cheap, so that a server can refuse an oversized policy before it copies it.
    pub fn check_size(&self, module: &[u8], config: &[u8]) -> Result<(), LoadError> {
        let (len, limit) = (module.len() + config.len(), self.bytes);
        if len > limit {
            let why = format!("the module and config have {len} bytes, and the limit is {limit}");
            return Err(LoadError::new(why));
        }
        Ok(())
    }
}

/// Each function has a fixed cost to compile, however small it is.
pub const FUNCTIONS: u32 = 2_000;
/// Types, globals, exports and segments, each. A reset after a fault sets them all up again.
pub const SECTION_ITEMS: u32 = 1_000;
/// Parameters and results of one type. Every call and branch moves that many values.
pub const TYPE_VALUES: usize = 32;
/// Locals of one function.
pub const LOCALS: u64 = 1_000;
/// Compile time grows with the cube of this.
pub const LOOP_DEPTH: u32 = 32;
/// The estimated work of compiling a module: seconds at worst, and five times the stock policy.
pub const COMPLEXITY: u64 = 1_500_000;
/// The same for one function, since the compiler's time and memory grow faster than it does.
pub const FUNCTION_COMPLEXITY: u64 = 80_000;

/// Each of three policies may hold this much, and as much again for its saved state.
pub const MEMORY_BYTES: usize = 8 << 20;
/// Far more indirect-call targets than [`FUNCTIONS`] allows for.
pub const TABLE_ELEMENTS: usize = 10_000;
/// wasmtime does not look at the real stack, so this must fit on any thread of the server.
pub const STACK_BYTES: usize = 128 << 10;

/// For one call of a hook. An endless loop spends it in well under a millisecond.
pub const HOOK_FUEL: u64 = 100_000;
/// For one call of `on_end`, which runs many times in a row when leases end together.
pub const END_FUEL: u64 = 10_000;

/// The fuel of one step of the server: a command, or a piece of background work. Together these
/// are about 3 ms, which leaves the lock logic 2 ms of the 5 that a step may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepFuel {
    /// For all the hooks of a request, which faults if it needs more. The stock policy can grant
    /// the largest set, or compare one name with as many held ones.
    pub request: u64,
    /// The part of `request` after which `on_queue` is skipped, so that a set's place cannot
    /// starve the hooks that decide whether it may wait at all.
    pub queue: u64,
    /// After this, `on_end` is skipped.
    pub end: u64,
    /// After this, the shadow is skipped.
    pub shadow: u64,
}

impl StepFuel {
    pub const fn of(backend: Backend) -> Self {
        match backend {
            Backend::Native => Self {
                request: 4_000_000,
                queue: 2_200_000,
                end: 1_000_000,
                shadow: 500_000,
            },
            Backend::Interpreter => Self {
                request: 1_300_000,
                queue: 100_000,
                end: 150_000,
                shadow: 50_000,
            },
        }
    }
}

// What follows is charged so that a unit of fuel takes about the same time whatever it buys.

/// The host's side of each call of a hook.
pub const HOOK_COST: u64 = 200;
/// Putting a shadow's difference into words.
pub const DIFFERENCE_COST: u64 = 5_000;
/// An unconditional branch, and the check of fuel that follows it in a loop.
pub const BRANCH_COST: u8 = 3;
/// A call within the guest, direct or not.
pub const CALL_COST: u8 = 20;
/// `memory.grow` and the bulk instructions, which call into wasmtime, beside their cost by size.
pub const BULK_COST: u8 = 60;

/// How long `on_end` is skipped after it faults, so that a mass expiry is not a mass reset.
pub const END_PAUSE_MICROS: u64 = 100_000;

/// Differences that a shadow keeps as examples.
pub const SHADOW_SAMPLES: usize = 16;
