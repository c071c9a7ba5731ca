//! A TTL that follows how long a rule's locks are really held.

use fencepost_policy::Ending;

/// The TTL aims at this many times a hold.
const HEADROOM: u32 = 2;
/// A short hold takes this fraction off the excess. A TTL that is too long only delays recovery
/// from a crash, while one too short loses work, so it rises at once and falls slowly.
const DECAY: u32 = 64;

/// Zero until a lease has ended.
#[derive(Default)]
pub struct Learned(u32);

impl Learned {
    #[inline(always)]
    pub fn ttl_ms(&self) -> Option<u32> {
        Some(self.0).filter(|&ttl| ttl > 0)
    }

    /// `ttl_ms` is what the rule gives at present.
    pub fn observe(&mut self, held_ms: u32, ending: Ending, ttl_ms: u32) {
        let wanted = held_ms.max(1).saturating_mul(HEADROOM);
        self.0 = match ending {
            Ending::Released if wanted < ttl_ms => ttl_ms - (ttl_ms - wanted).div_ceil(DECAY),
            // An expiry says only that the holder needed longer. It never lowers the TTL: counting
            // releases alone would hide the slow holds, and the TTL would spiral down.
            Ending::Released | Ending::Expired => wanted.max(ttl_ms),
            Ending::Revoked | Ending::Withdrawn => return,
        };
    }
}
