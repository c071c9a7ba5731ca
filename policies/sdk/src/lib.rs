//! Write a Fencepost policy in Rust.
//!
//! A policy is a type with a [`Default`] and some of these methods, which [`export!`] lists.
//! They are ordinary methods, so a unit test calls them natively.
//!
//! ```
//! use fencepost_policy::{Ending, Grant, Hooks, Refusal, Request, export};
//!
//! #[derive(Default)]
//! struct Everything;
//!
//! impl Everything {
//!     /// Runs once, at load. Returns the hooks that this config has no use for.
//!     fn configure(&mut self, _config: &str) -> Result<Hooks, Refusal> {
//!         Ok(Hooks::default())
//!     }
//!     fn on_acquire(&mut self, request: &Request) -> Result<Grant, Refusal> {
//!         Ok(Grant::ttl(request.ttl_ms()))
//!     }
//!     fn on_renew(&mut self, request: &Request) -> Result<u32, Refusal> {
//!         Ok(request.ttl_ms())
//!     }
//!     fn on_queue(&mut self, request: &Request) -> i64 {
//!         request.now_ms
//!     }
//!     fn on_nest(&mut self, _request: &Request, _held: &[u8]) -> Result<(), Refusal> {
//!         Ok(())
//!     }
//!     fn on_end(&mut self, _lease: &Request, _ending: Ending) {}
//! }
//!
//! export!(Everything: configure, on_acquire, on_renew, on_queue, on_nest, on_end);
//! # fn main() {}
//! ```

#[doc(hidden)]
pub mod glue;

pub use fencepost_abi::{Hook, Hooks, LIMIT_SHARED};

/// What a hook is told about one name of a request, or about one lease.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub name: &'a [u8],
    pub owner: &'a [u8],
    /// On a clock that starts at Unix time and never steps.
    pub now_ms: i64,
    /// The `TTL` that the client gave.
    pub requested_ttl_ms: Option<u32>,
    /// `default-ttl` for a new request; the grant's own TTL for a lease.
    pub default_ttl_ms: u32,
    pub max_ttl_ms: u32,
    /// The `WAIT` or `QUEUE` that the client gave.
    pub wait_ms: u32,
    /// Time since the grant.
    pub held_ms: u32,
    pub priority: i32,
    /// 1 for an exclusive lock, n for `LIMIT n`, or [`LIMIT_SHARED`].
    pub limit: u32,
    pub holders: u32,
    /// Requests in the name's queue, not counting this one.
    pub waiters: u32,
    /// Whether the request cannot be granted at once and will join the queue.
    pub will_wait: bool,
}

impl Request<'_> {
    /// The TTL that applies with no policy.
    #[inline]
    pub fn ttl_ms(&self) -> u32 {
        self.requested_ttl_ms.unwrap_or(self.default_ttl_ms)
    }
}

/// For tests: one try at a free, exclusive lock, on a server with default settings.
impl Default for Request<'_> {
    fn default() -> Self {
        Self {
            name: b"name",
            owner: b"owner",
            now_ms: 0,
            requested_ttl_ms: None,
            default_ttl_ms: 30_000,
            max_ttl_ms: 86_400_000,
            wait_ms: 0,
            held_ms: 0,
            priority: 0,
            limit: 1,
            holders: 0,
            waiters: 0,
            will_wait: false,
        }
    }
}

/// A yes to a new request. The server enforces its terms, whatever becomes of the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub ttl_ms: u32,
    /// No renewal reaches further than this from the grant. 0 for no limit.
    pub hold_max_ms: u32,
    /// The name stays closed until this long after the grant, even if released.
    pub hold_min_ms: u32,
    /// The name stays closed for this long after an expiry.
    pub expiry_delay_ms: u32,
}

impl Grant {
    /// A grant with no terms.
    #[inline]
    pub fn ttl(ttl_ms: u32) -> Self {
        Self {
            ttl_ms,
            hold_max_ms: 0,
            hold_min_ms: 0,
            expiry_delay_ms: 0,
        }
    }
}

/// A no, with the reason that the client reads. Any text converts to `Denied`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The client gets `POLICYDENIED`.
    Denied(String),
    /// The client gets `QUEUEFULL`.
    QueueFull(String),
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(reason: T) -> Self {
        Self::Denied(reason.into())
    }
}

/// How a lease ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Released,
    Expired,
    /// By an operator.
    Revoked,
    /// Replicas did not confirm the grant, and nobody was told of it.
    Withdrawn,
}

/// Exports the listed methods of a type as this module's policy.
///
/// A misspelt hook does not compile, and a private one left off the list is reported as dead code.
#[macro_export]
macro_rules! export {
    (@name configure) => { "fencepost_configure" };
    (@name $hook:ident) => { stringify!($hook) };
    ($policy:ty: $($hook:ident),+ $(,)?) => {
        const _: () = {
            ::std::thread_local! {
                static POLICY: ::std::cell::RefCell<$policy> = ::std::default::Default::default();
            }

            #[cfg_attr(target_family = "wasm", unsafe(no_mangle))]
            extern "C" fn fencepost_abi_1() -> usize {
                // Builds the policy at load, so that no request pays for it.
                POLICY.with(|_| $crate::glue::frame_address())
            }
            const _: extern "C" fn() -> usize = fencepost_abi_1;

            $(
                #[cfg_attr(target_family = "wasm", unsafe(export_name = $crate::export!(@name $hook)))]
                extern "C" fn $hook() -> i64 {
                    POLICY.with_borrow_mut(|policy| $crate::glue::$hook(policy, <$policy>::$hook))
                }
                const _: extern "C" fn() -> i64 = $hook;
            )+
        };
    };
}
