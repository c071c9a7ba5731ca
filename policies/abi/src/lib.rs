//! The one definition of what Fencepost and a policy exchange.
//!
//! The host and the Rust SDK use these types directly. The C header and the table in
//! `docs/policy-abi.md` are generated from [`FIELDS`] and [`CONSTANTS`].

#![no_std]

use bytemuck::{Pod, Zeroable};

/// `() -> i32`: the address of the [`Frame`]. The name carries the ABI's version.
pub const FRAME_EXPORT: &str = "fencepost_abi_1";
/// `() -> i64`, optional: reads the config. Negative refuses it; else the hooks to switch off.
pub const CONFIGURE_EXPORT: &str = "fencepost_configure";

/// A field of the [`Frame`], described for other languages.
pub struct Field {
    pub name: &'static str,
    pub rust_type: &'static str,
    pub offset: usize,
    pub size: usize,
    pub doc: &'static str,
}

macro_rules! frame {
    ($(#[doc = $doc:literal] $name:ident: $type:ty,)*) => {
        /// Where the host writes each request and the policy leaves its terms and reasons.
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub struct Frame {
            $(#[doc = $doc] pub $name: $type,)*
        }

        /// The frame's fields, in order.
        pub const FIELDS: &[Field] = &[$(Field {
            name: stringify!($name),
            rust_type: stringify!($type),
            offset: core::mem::offset_of!(Frame, $name),
            size: size_of::<$type>(),
            doc: $doc,
        },)*];
    };
}

frame! {
    /// Milliseconds on a clock that starts at Unix time and never steps.
    now_ms: i64,
    /// The `TTL` that the client gave, or 0.
    requested_ttl_ms: u32,
    /// `default-ttl` for a new request; the grant's own TTL for a lease.
    default_ttl_ms: u32,
    /// `max-ttl`. A longer answer is cut to it.
    max_ttl_ms: u32,
    /// The `WAIT` or `QUEUE` that the client gave, or 0.
    wait_ms: u32,
    /// Time since the grant, or 0 for a new request.
    held_ms: u32,
    /// The `PRIORITY` that the client gave, or 0.
    priority: i32,
    /// 1 for an exclusive lock, n for `LIMIT n`, or `LIMIT_SHARED`.
    limit: u32,
    /// Holders of the name.
    holders: u32,
    /// Requests in the name's queue, not counting this one.
    waiters: u32,
    /// 1 if the request cannot be granted at once and will join the queue.
    will_wait: u32,
    /// For `on_end`, one of the `ENDING_` values.
    ending: u32,
    /// Bytes in `name`.
    name_len: u32,
    /// Bytes in `owner`.
    owner_len: u32,
    /// For `on_nest`, bytes in `held_name`.
    held_name_len: u32,
    /// For `fencepost_configure`, the address of the config.
    config_addr: u32,
    /// For `fencepost_configure`, bytes in the config.
    config_len: u32,
    /// Set by `on_acquire`: the longest total hold, or 0.
    hold_max_ms: u32,
    /// Set by `on_acquire`: the shortest total hold, or 0.
    hold_min_ms: u32,
    /// Set by `on_acquire`: how long the name stays closed after an expiry, or 0.
    expiry_delay_ms: u32,
    /// Set with a negative result: one of the `REFUSAL_` values.
    refusal: u32,
    /// Set with a negative result: bytes in `reason`.
    reason_len: u32,
    /// Room for later fields, for which 0 will mean "not given".
    reserved: [u8; 164],
    /// The owner of the request or lease.
    owner: [u8; 256],
    /// The name of the lock.
    name: [u8; 1024],
    /// For `on_nest`, a lock that the owner already holds.
    held_name: [u8; 1024],
    /// Set with a negative result: why, in UTF-8.
    reason: [u8; 512],
    /// Room for later fields.
    spare: [u8; 1024],
}

macro_rules! constants {
    ($(#[doc = $doc:literal] $name:ident = $value:expr;)*) => {
        $(#[doc = $doc] pub const $name: u32 = $value;)*

        /// The name, value and meaning of each constant.
        pub const CONSTANTS: &[(&str, u32, &str)] = &[$((stringify!($name), $name, $doc),)*];
    };
}

constants! {
    /// The `limit` of a `SHARED` request.
    LIMIT_SHARED = u32::MAX;
    /// The holder released the lock.
    ENDING_RELEASED = 1;
    /// The lease ran out.
    ENDING_EXPIRED = 2;
    /// An operator revoked the grant.
    ENDING_REVOKED = 3;
    /// Replicas did not confirm the grant, and nobody was told of it.
    ENDING_WITHDRAWN = 4;
    /// The client gets `POLICYDENIED`.
    REFUSAL_DENIED = 0;
    /// The client gets `QUEUEFULL`.
    REFUSAL_QUEUE_FULL = 1;
    /// `on_acquire`, in the result of `fencepost_configure`.
    HOOK_ACQUIRE = 1;
    /// `on_renew`, likewise.
    HOOK_RENEW = 2;
    /// `on_queue`, likewise.
    HOOK_QUEUE = 4;
    /// `on_nest`, likewise.
    HOOK_NEST = 8;
    /// `on_end`, likewise.
    HOOK_END = 16;
}

/// A function `() -> i64` that a policy may export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Acquire,
    Renew,
    Queue,
    Nest,
    End,
}

impl Hook {
    pub const ALL: [Self; 5] = [
        Self::Acquire,
        Self::Renew,
        Self::Queue,
        Self::Nest,
        Self::End,
    ];

    pub const fn export(self) -> &'static str {
        match self {
            Self::Acquire => "on_acquire",
            Self::Renew => "on_renew",
            Self::Queue => "on_queue",
            Self::Nest => "on_nest",
            Self::End => "on_end",
        }
    }

    #[inline]
    pub const fn bit(self) -> u32 {
        match self {
            Self::Acquire => HOOK_ACQUIRE,
            Self::Renew => HOOK_RENEW,
            Self::Queue => HOOK_QUEUE,
            Self::Nest => HOOK_NEST,
            Self::End => HOOK_END,
        }
    }
}

/// A set of hooks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hooks(pub u32);

impl Hooks {
    #[inline]
    pub const fn contains(self, hook: Hook) -> bool {
        self.0 & hook.bit() != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Hook> {
        Hook::ALL.into_iter().filter(move |&it| self.contains(it))
    }
}

impl FromIterator<Hook> for Hooks {
    fn from_iter<I: IntoIterator<Item = Hook>>(hooks: I) -> Self {
        Self(hooks.into_iter().fold(0, |bits, hook| bits | hook.bit()))
    }
}

/// The exports' names, separated by spaces.
impl core::fmt::Display for Hooks {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        for (index, hook) in self.iter().enumerate() {
            let gap = if index == 0 { "" } else { " " };
            write!(f, "{gap}{}", hook.export())?;
        }
        Ok(())
    }
}

const _: () = assert!(size_of::<Frame>() == 4096);
