//! Keeping the event loop awake between hand-offs that come in quick succession.
//!
//! Waking a sleeping server takes about 10 µs, during which a hot lock is idle and all its waiters
//! wait. So after a hand-off that closely followed another of its name, the loop polls for the next instead,
//! and serves other clients as usual. It must not yield the core: on a busy machine that would
//! lose a whole time slice.

use fencepost_core::{Bytes, Instant};

/// Beyond this, a wake-up is too small a part of a hold to be worth the polling.
const BRISK_US: u64 = 100;

/// Polling in vain may have taken the very core that the holder needed. So the loop then sits out
/// some hand-offs: twice as many after each miss, up to this, and a few less after each hit.
const MOST_RESTS: u32 = 255;

#[derive(Default)]
pub struct Linger {
    last_hand_off: Instant,
    last_name: Bytes,
    is_polling: bool,
    rests: u32,
    rests_left: u32,
}

impl Linger {
    pub fn handed_off(&mut self, now: Instant, name: &Bytes) {
        // Readers that are granted together are one hand-off.
        if now == self.last_hand_off {
            return;
        }
        if self.expects_hand_off(|| now) {
            self.rests = self.rests * 7 / 8;
        }
        self.is_polling = self.is_recent(now) && self.last_name == *name && self.rests_left == 0;
        self.rests_left = self.rests_left.saturating_sub(1);
        (self.last_hand_off, self.last_name) = (now, name.clone());
    }

    #[inline]
    pub fn expects_hand_off(&mut self, now: impl FnOnce() -> Instant) -> bool {
        if self.is_polling && !self.is_recent(now()) {
            self.rests = (self.rests * 2 + 1).min(MOST_RESTS);
            (self.is_polling, self.rests_left) = (false, self.rests);
        }
        self.is_polling
    }

    fn is_recent(&self, now: Instant) -> bool {
        now.micros_since(self.last_hand_off) < BRISK_US
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hands off every 50 µs, and says each time whether the loop polls on.
    fn polls(linger: &mut Linger) -> impl Iterator<Item = bool> {
        std::iter::repeat_with(|| {
            let now = Instant(linger.last_hand_off.0 + 50);
            linger.handed_off(now, &Bytes::default());
            linger.expects_hand_off(|| now)
        })
    }

    #[test]
    fn only_a_quick_succession_on_one_name_starts_polling() {
        let mut linger = Linger::default();
        for (at, name) in [
            (1000, b"a"),
            (1000, b"a"),
            (1000 + BRISK_US, b"a"),
            (1101, b"b"),
        ] {
            linger.handed_off(Instant(at), &name[..].into());
            assert!(!linger.expects_hand_off(|| Instant(at)));
        }
    }

    #[test]
    fn misses_lengthen_the_rest_and_hits_shorten_it() {
        let mut linger = Linger::default();
        let rest_after_miss = |linger: &mut Linger| {
            let late = Instant(linger.last_hand_off.0 + BRISK_US);
            assert!(!linger.expects_hand_off(|| late));
            polls(linger).position(|polls| polls).unwrap()
        };
        let rests = [(); 10].map(|()| rest_after_miss(&mut linger));
        assert_eq!(rests, [0, 1, 3, 7, 15, 31, 63, 127, 255, 255]);
        assert!(polls(&mut linger).take(40).all(|polls| polls));
        assert_eq!(rest_after_miss(&mut linger), 1);
    }
}
