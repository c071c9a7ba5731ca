//! What `LOCK.INFO`, `LOCK.LIST` and `LOCK.TOP` show.

use crate::{Hold, KeyBuf, Limit, Millis, Owner};

#[derive(Debug)]
pub struct LockView<'a> {
    /// The strictest limit among the holders. `None` if the name is free.
    pub mode: Option<Limit>,
    pub holder_count: usize,
    pub waiter_count: usize,
    pub recovery: Millis,
    /// The ended hold whose terms keep the name closed.
    pub closure: Option<Hold<'a>>,
    pub holders: Vec<Hold<'a>>,
    pub waiters: Vec<WaiterView<'a>>,
}

/// A held name, for `LOCK.LIST`.
#[derive(Debug)]
pub struct Listed<'a> {
    pub name: &'a [u8],
    pub mode: Limit,
    pub holder_count: usize,
    pub waiter_count: usize,
    /// The oldest that has not run out: a holder's, or one whose terms keep the name closed.
    pub first: Hold<'a>,
}

#[derive(Debug)]
pub struct WaiterView<'a> {
    pub owner: Owner<'a>,
    pub state: &'static str,
    pub limit: Limit,
    pub waited: Millis,
    pub names: usize,
    /// Each link after the first is what the owner in the link before it waits for.
    pub blocked_by: Vec<Link<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link<'a> {
    pub name: &'a [u8],
    pub blocker: Blocker<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocker<'a> {
    Holder(Owner<'a>),
    Waiter(Owner<'a>),
    Closed,
    Reserved,
    Recovery,
    /// One that is in the way of its mirror.
    Key,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankBy {
    Waiters,
    Wait,
    Hold,
}

#[derive(Debug)]
pub struct Rank {
    pub key: KeyBuf,
    pub waiters: usize,
    /// The longest, running or recent.
    pub wait: Millis,
    /// The longest, running or recent.
    pub hold: Millis,
    pub owner: Option<Box<[u8]>>,
}
