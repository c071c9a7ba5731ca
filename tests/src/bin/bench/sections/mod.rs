//! The measurements, in the order in which they run.

mod cluster;
mod commands;
mod contention;
mod cpu;
mod interfaces;
mod kinds;
mod memory;
mod policy;
mod python;
mod replica;
mod scale;
mod steps;

use anyhow::Result;

use crate::figure::Figure;
use crate::rig::Rig;

#[derive(Clone, Copy)]
pub struct Section {
    pub name: &'static str,
    pub title: &'static str,
    pub run: fn(Rig) -> Result<Vec<Figure>>,
}

const fn section(
    name: &'static str,
    title: &'static str,
    run: fn(Rig) -> Result<Vec<Figure>>,
) -> Section {
    Section { name, title, run }
}

pub const SECTIONS: [Section; 19] = [
    section("cpu", "Server CPU per acquire and release", cpu::run),
    section("contention", "Many clients on one name", contention::run),
    section("threads", "Many threads on one name", contention::threads),
    section("expiry", "The grant after a lease ends", contention::expiry),
    section("replica", "Confirmed grants", replica::run),
    section("kinds", "Sets, shared locks and semaphores", kinds::run),
    section("policy", "The stock policy", policy::run),
    section("servers", "The other servers", cpu::other_servers),
    section("memory", "Memory", memory::run),
    section("locks", "Ten million locks", scale::locks),
    section("waiters", "Ten thousand waiters", scale::waiters),
    section("sweep", "A million leases ending together", scale::sweep),
    section("steps", "The longest steps", steps::run),
    section("snapshot", "Loading a snapshot", scale::snapshot),
    section("cluster", "Three primaries", cluster::run),
    section("commands", "Every command", commands::run),
    section("python", "Python, and etcd and ZooKeeper", python::run),
    section("rust", "The Rust client", interfaces::rust),
    section("cli", "The command line", interfaces::command_line),
];
