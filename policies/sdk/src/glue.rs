//! What [`export!`](crate::export) calls: moves each hook's arguments and answer through the frame.

use std::cell::RefCell;

use fencepost_abi::{self as abi, Frame};

use crate::{Ending, Grant, Hooks, Refusal, Request};

thread_local! {
    // The host writes here between calls, when no borrow is live.
    static FRAME: RefCell<Frame> = const { RefCell::new(bytemuck::zeroed()) };
}

pub fn frame_address() -> usize {
    FRAME.with(|frame| frame.as_ptr().expose_provenance())
}

pub fn configure<P>(
    policy: &mut P,
    hook: impl FnOnce(&mut P, &str) -> Result<Hooks, Refusal>,
) -> i64 {
    answer(|frame| {
        let config = str::from_utf8(config(frame)).map_err(|_| "the config is not UTF-8")?;
        Ok(hook(policy, config)?.0.into())
    })
}

#[inline(always)]
pub fn on_acquire<P>(
    policy: &mut P,
    hook: impl FnOnce(&mut P, &Request<'_>) -> Result<Grant, Refusal>,
) -> i64 {
    answer(|frame| {
        let grant = hook(policy, &request(frame))?;
        frame.hold_max_ms = grant.hold_max_ms;
        frame.hold_min_ms = grant.hold_min_ms;
        frame.expiry_delay_ms = grant.expiry_delay_ms;
        Ok(grant.ttl_ms.into())
    })
}

#[inline(always)]
pub fn on_renew<P>(
    policy: &mut P,
    hook: impl FnOnce(&mut P, &Request<'_>) -> Result<u32, Refusal>,
) -> i64 {
    answer(|frame| Ok(hook(policy, &request(frame))?.into()))
}

#[inline(always)]
pub fn on_queue<P>(policy: &mut P, hook: impl FnOnce(&mut P, &Request<'_>) -> i64) -> i64 {
    answer(|frame| Ok(hook(policy, &request(frame))))
}

#[inline(always)]
pub fn on_nest<P>(
    policy: &mut P,
    hook: impl FnOnce(&mut P, &Request<'_>, &[u8]) -> Result<(), Refusal>,
) -> i64 {
    answer(|frame| {
        let held = filled(&frame.held_name, frame.held_name_len);
        hook(policy, &request(frame), held).map(|()| 0)
    })
}

#[inline(always)]
pub fn on_end<P>(policy: &mut P, hook: impl FnOnce(&mut P, &Request<'_>, Ending)) -> i64 {
    answer(|frame| {
        let ending = match frame.ending {
            abi::ENDING_RELEASED => Ending::Released,
            abi::ENDING_EXPIRED => Ending::Expired,
            abi::ENDING_REVOKED => Ending::Revoked,
            _ => Ending::Withdrawn,
        };
        hook(policy, &request(frame), ending);
        Ok(0)
    })
}

#[inline(always)]
fn answer(decide: impl FnOnce(&mut Frame) -> Result<i64, Refusal>) -> i64 {
    FRAME.with_borrow_mut(|frame| decide(frame).unwrap_or_else(|no| refuse(frame, no)))
}

#[cold]
fn refuse(frame: &mut Frame, refusal: Refusal) -> i64 {
    let reason;
    (frame.refusal, reason) = match refusal {
        Refusal::Denied(reason) => (abi::REFUSAL_DENIED, reason),
        Refusal::QueueFull(reason) => (abi::REFUSAL_QUEUE_FULL, reason),
    };
    let len = reason.floor_char_boundary(frame.reason.len());
    frame.reason[..len].copy_from_slice(&reason.as_bytes()[..len]);
    frame.reason_len = len as u32;
    -1
}

#[inline(always)]
fn filled(field: &[u8], len: u32) -> &[u8] {
    &field[..field.len().min(len as usize)]
}

#[inline(always)]
fn request(frame: &Frame) -> Request<'_> {
    Request {
        name: filled(&frame.name, frame.name_len),
        owner: filled(&frame.owner, frame.owner_len),
        now_ms: frame.now_ms,
        requested_ttl_ms: Some(frame.requested_ttl_ms).filter(|&ttl| ttl > 0),
        default_ttl_ms: frame.default_ttl_ms,
        max_ttl_ms: frame.max_ttl_ms,
        wait_ms: frame.wait_ms,
        held_ms: frame.held_ms,
        priority: frame.priority,
        limit: frame.limit,
        holders: frame.holders,
        waiters: frame.waiters,
        will_wait: frame.will_wait != 0,
    }
}

#[allow(unsafe_code)]
fn config(frame: &Frame) -> &[u8] {
    if frame.config_len == 0 {
        return &[];
    }
    let start = std::ptr::with_exposed_provenance(frame.config_addr as usize);
    // SAFETY: only the host sets these two fields. It wrote that many bytes there, in pages that
    // it added for the purpose and that no allocator knows of.
    unsafe { std::slice::from_raw_parts(start, frame.config_len as usize) }
}
