//! Fencepost's lock logic.
//!
//! Nothing here knows Redis, wasm or a clock: time is an argument, and effects go to the caller's
//! [`Outside`]. [`Engine`] is the lock, and [`node::Node`] says when it may be used.

#![forbid(unsafe_code)]

pub mod bounds;
mod endings;
mod engine;
mod holders;
mod holdings;
pub mod insight;
mod lease;
pub mod node;
mod outside;
mod pattern;
pub mod policy;
pub mod record;
pub mod recovery;
mod refusal;
pub mod slots;
mod table;
mod tokens;
mod types;
mod waiting;

pub use engine::{Acquired, Engine, Next, Patience, Request, Revocation, Settings};
pub use lease::{Hold, Lease, Revision};
pub use outside::{Admission, Answer, Caller, Change, Grant, Outside};
pub use pattern::Pattern;
pub use refusal::{Loss, Refusal};
pub use table::{Cursor, HashedKey, Position};
pub use types::*;
pub use waiting::WaiterId;
