//! Support for tests and benchmarks that run real servers.
//!
//! ```no_run
//! use fencepost_tests::{Server, each_flavor};
//!
//! each_flavor(|flavor| {
//!     let server = Server::start(flavor);
//!     let (mut alice, mut bob) = (server.client(), server.client());
//!     let token = alice.call("LOCK.ACQUIRE job alice").token();
//!     bob.send("LOCK.ACQUIRE job bob WAIT 60000");
//!     server.await_waiters(1);
//!     alice.call(format!("LOCK.RELEASE job alice {token}"));
//!     assert!(bob.read().token() > token);
//! });
//! ```
//!
//! A failure panics with its cause. Methods named `try_*` return it instead.

mod client;
mod clock;
mod cluster;
mod deployment;
mod disk;
pub mod faults;
mod flavor;
mod hardened;
mod holds;
mod locks;
mod port;
mod proxy;
mod reply;
mod scene;
mod sentinel;
mod server;
mod shim;
mod traffic;
mod wait;

pub use client::{Client, Request};
pub use clock::WallClock;
pub use cluster::Migration;
pub use deployment::{Deployment, Node};
pub use disk::{Disk, DiskState};
pub use flavor::{Flavor, each_flavor, module_path, repo_root, target_dir};
pub use hardened::harden;
pub use holds::Holds;
pub use locks::{LONG, each_server};
pub use port::Port;
pub use proxy::{Link, Proxy};
pub use reply::Reply;
pub use scene::Scene;
pub use sentinel::{SERVICE, Sentinels};
pub use server::{Server, ServerBuilder};
pub use traffic::Traffic;
pub use wait::{PATIENCE, eventually, wait_for};
