//! A client for Fencepost locks: a guard that renews itself and tells you when it is lost.
//!
//! ```no_run
//! use fencepost_client::{Client, Request};
//! use std::time::Duration;
//!
//! # fn main() -> Result<(), fencepost_client::Error> {
//! let client = Client::connect("redis://127.0.0.1:6379")?;
//! let owner = client.owner("checkout");
//! let request = Request::new("order:42").wait(Duration::from_secs(5));
//! if let Some(guard) = owner.acquire(&request)? {
//!     println!("writing with fencing token {}", guard.token());
//!     guard.release()?;
//! }
//! # Ok(())
//! # }
//! ```

mod client;
mod config;
mod error;
mod lease;
mod owner;
mod request;
mod timer;
mod topology;

pub use client::Client;
pub use config::Config;
pub use error::{Error, Result};
pub use owner::{Guard, Owner};
pub use redis;
pub use request::Request;

/// Compiles the example in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/clients.md")]
struct Manual;
