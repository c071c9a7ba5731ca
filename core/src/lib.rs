//! Fencepost's lock logic.

pub mod bounds;
pub mod policy;
mod types;

pub use types::*;
