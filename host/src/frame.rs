//! Translates between the lock's types and the frame. Whatever a guest wrote is untrusted.

use fencepost_abi::{self as abi, Frame};
use fencepost_core::Millis;
use fencepost_core::policy::{Ending, Facts, Objection, Terms};

use crate::text::one_line;

/// Writes a request, and clears the last answer.
#[inline(always)]
pub(crate) fn write(frame: &mut Frame, facts: &Facts<'_>) {
    frame.now_ms = (facts.now.0 / 1000) as i64;
    frame.requested_ttl_ms = facts.requested_ttl.map_or(0, |ttl| ttl.0);
    frame.default_ttl_ms = facts.default_ttl.0;
    frame.max_ttl_ms = facts.max_ttl.0;
    frame.wait_ms = facts.wait.0;
    frame.held_ms = facts.held.0;
    frame.priority = facts.priority;
    frame.limit = facts.limit.most();
    frame.holders = facts.holders;
    frame.waiters = facts.waiters;
    frame.will_wait = facts.will_wait.into();
    frame.ending = 0;
    frame.held_name_len = 0;
    frame.hold_max_ms = 0;
    frame.hold_min_ms = 0;
    frame.expiry_delay_ms = 0;
    frame.refusal = abi::REFUSAL_DENIED;
    frame.reason_len = 0;
    frame.name_len = copy(&mut frame.name, facts.name);
    frame.owner_len = copy(&mut frame.owner, facts.owner.0);
}

#[inline(always)]
pub(crate) fn copy(field: &mut [u8], bytes: &[u8]) -> u32 {
    let len = bytes.len().min(field.len());
    field[..len].copy_from_slice(&bytes[..len]);
    len as u32
}

pub(crate) fn ending(ending: Ending) -> u32 {
    match ending {
        Ending::Released => abi::ENDING_RELEASED,
        Ending::Expired => abi::ENDING_EXPIRED,
        Ending::Revoked => abi::ENDING_REVOKED,
        Ending::Withdrawn => abi::ENDING_WITHDRAWN,
    }
}

#[inline(always)]
pub(crate) fn terms(frame: &Frame, max_ttl: Millis) -> Terms {
    Terms {
        hold_max: Millis(frame.hold_max_ms),
        hold_min: Millis(frame.hold_min_ms).min(max_ttl),
        expiry_delay: Millis(frame.expiry_delay_ms).min(max_ttl),
    }
}

pub(crate) fn reason(frame: &Frame) -> String {
    match frame.reason.len().min(frame.reason_len as usize) {
        0 => "the policy gave no reason".to_owned(),
        len => one_line(&String::from_utf8_lossy(&frame.reason[..len])),
    }
}

pub(crate) fn refusal(frame: &Frame) -> Objection {
    match frame.refusal {
        abi::REFUSAL_QUEUE_FULL => Objection::QueueFull(reason(frame)),
        _ => Objection::Denied(reason(frame)),
    }
}
