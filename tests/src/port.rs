//! Loopback ports that no other test process will take, even while a server restarts.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// These and their cluster bus ports lie below the range that outgoing connections use.
const PORTS: Range<u16> = 11_000..21_000;
const CLUSTER_BUS_OFFSET: u16 = 10_000;

/// A claim on a TCP port and on its cluster bus port, until dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the claim: the kernel frees it however we exit.
    _claim: UdpSocket,
}

impl Port {
    pub fn claim() -> Self {
        (0..PORTS.len())
            .find_map(|_| Self::try_claim(rand::random_range(PORTS)))
            .expect("no free loopback port")
    }

    fn try_claim(number: u16) -> Option<Self> {
        let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        for port in [number, number + CLUSTER_BUS_OFFSET] {
            TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
        }
        Some(Self {
            number,
            _claim: claim,
        })
    }

    pub fn number(&self) -> u16 {
        self.number
    }
}
