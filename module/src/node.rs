//! `core`'s node, as this module has it.

use fencepost_host::Policies;

use crate::ffi::{Blocked, Reply};

/// A reply that waits for its confirmation.
pub type HeldReply = (Blocked, Reply);

pub type Node = fencepost_core::node::Node<Policies, HeldReply>;
