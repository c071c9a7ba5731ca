//! Every bound on a policy, with its reason.

use crate::LoadError;

/// Three modules travel in every snapshot, and are compiled at every start.
pub const MAX_MODULE_BYTES: usize = 1 << 20;
/// Room for several thousand stock rules.
pub const MAX_CONFIG_BYTES: usize = 512 << 10;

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

/// A reset after a fault copies at most this much.
pub const MEMORY_BYTES: usize = 8 << 20;
/// Far more indirect-call targets than [`FUNCTIONS`] allows for.
pub const TABLE_ELEMENTS: usize = 10_000;
/// wasmtime does not look at the real stack, so this must fit on any thread of the server.
pub const STACK_BYTES: usize = 128 << 10;

/// For the start function and the config together, which run off the main thread.
pub const LOAD_FUEL: u64 = 500_000_000;
/// What a request starts with. An endless loop spends it in about 0.1 ms.
pub const REQUEST_FUEL: u64 = 100_000;
/// Added by each call, so that a large set or many held locks do not starve an honest policy.
pub const CALL_FUEL: u64 = 2_000;
/// Calls of one request that add fuel: two for each name of the largest set, and one for each
/// lock of the busiest owner. It caps the work of a request.
pub const FUELLED_CALLS: u32 = 6_144;
/// Charged for the host's side of each call, so that empty hooks are not free.
pub const CALL_COST: u64 = 100;
/// For `on_end`, which runs many times in a row when leases end together.
pub const END_FUEL: u64 = 10_000;
/// How long `on_end` is skipped after it faults, so that a mass expiry is not a mass reset.
pub const END_PAUSE_MICROS: u64 = 100_000;

/// Differences that a shadow keeps as examples.
pub const SHADOW_SAMPLES: usize = 16;

/// Cheap, so that a server can refuse an oversized policy before it copies it.
pub fn check_sizes(module: &[u8], config: &[u8]) -> Result<(), LoadError> {
    for (what, len, limit) in [
        ("module", module.len(), MAX_MODULE_BYTES),
        ("config", config.len(), MAX_CONFIG_BYTES),
    ] {
        if len > limit {
            let why = format!("the {what} has {len} bytes, and the limit is {limit}");
            return Err(LoadError::new(why));
        }
    }
    Ok(())
}
