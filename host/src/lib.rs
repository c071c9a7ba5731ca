//! Runs policies in wasmtime, behind [`fencepost_core::policy::Policy`].
//!
//! A [`Source`] is what persists. Compiling it gives [`Code`]; configuring that gives a
//! [`Loaded`] policy. Both steps are slow and belong on a worker thread. [`Policies`] holds the
//! active, shadow and previous policy, and its swaps are quick. Nothing touches wasmtime before
//! the first compile.

mod backend;
mod case;
mod code;
mod frame;
mod guest;
mod inspect;
pub mod limits;
mod loaded;
mod memory;
mod policies;
mod shadow;
mod source;
mod text;
mod trial;

pub use backend::Backend;
pub use case::{CASE_SYNTAX, Case, Setting};
pub use code::Code;
pub use fencepost_abi::{Hook, Hooks};
pub use limits::Admission;
pub use loaded::{Loaded, Stats};
pub use policies::{Lineup, NoSuchPolicy, Policies, PolicySlot, Retired};
pub use shadow::{Comparison, Difference};
pub use source::{OnFault, Source, Sources};
pub use text::LoadError;
pub use trial::{Decision, Question, Verdict};
