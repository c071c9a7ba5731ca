//! A held name and its holders.

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};

use crate::crowd::{Crowd, Load};
use crate::policy::Terms;
use crate::{Hold, Instant, Lease, Limit, Millis, Owner, Token};

/// Nearly every lock has one holder, and a server may hold millions, so that case is one allocation.
#[derive(Debug)]
pub enum Lock {
    Single(Packed),
    Crowd(Box<Crowd>),
}

impl Lock {
    #[inline]
    pub fn new(name: &[u8], hold: Hold<'_>) -> Self {
        Self::Single(Packed::new(name, hold))
    }

    #[inline]
    pub fn name(&self) -> &[u8] {
        match self {
            Self::Single(packed) => packed.name(),
            Self::Crowd(crowd) => &crowd.name,
        }
    }

    /// The lock must have neither this owner nor this token.
    pub fn insert(&mut self, hold: Hold<'_>) {
        if let Self::Single(packed) = self {
            let mut crowd = Box::new(Crowd::new(packed.name()));
            crowd.insert(packed.hold());
            *self = Self::Crowd(crowd);
        }
        if let Self::Crowd(crowd) = self {
            crowd.insert(hold);
        }
    }

    /// Removes one of several holders.
    pub fn remove(&mut self, token: Token) {
        if let Self::Crowd(crowd) = self {
            crowd.remove(token);
        }
    }

    #[inline]
    pub fn load(&self) -> Load {
        match self {
            Self::Single(packed) => Load::one(packed.hold().lease.limit),
            Self::Crowd(crowd) => crowd.load(),
        }
    }

    #[inline]
    pub fn of(&self, owner: Owner<'_>) -> Option<Hold<'_>> {
        match self {
            Self::Single(packed) => Some(packed.hold()).filter(|hold| hold.owner == owner),
            Self::Crowd(crowd) => crowd.of(owner),
        }
    }

    #[inline]
    pub fn with_token(&self, token: Token) -> Option<Hold<'_>> {
        match self {
            Self::Single(packed) => Some(packed.hold()).filter(|hold| hold.lease.token == token),
            Self::Crowd(crowd) => crowd.with_token(token),
        }
    }

    #[inline]
    pub fn first_to_end(&self) -> Option<Hold<'_>> {
        match self {
            Self::Single(packed) => Some(packed.hold()),
            Self::Crowd(crowd) => crowd.first_to_end(),
        }
    }

    #[inline]
    pub fn first_deadline(&self) -> Instant {
        (self.first_to_end()).map_or(Instant::NEVER, |hold| hold.lease.deadline)
    }

    #[inline]
    pub fn last_deadline(&self) -> Instant {
        match self {
            Self::Single(packed) => packed.hold().lease.deadline,
            Self::Crowd(crowd) => crowd.last_deadline(),
        }
    }

    /// Oldest first.
    pub fn holds(&self) -> impl Iterator<Item = Hold<'_>> {
        let (single, crowd) = match self {
            Self::Single(packed) => (Some(packed.hold()), None),
            Self::Crowd(crowd) => (None, Some(crowd.holds())),
        };
        single.into_iter().chain(crowd.into_iter().flatten())
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Single(packed) => packed.0.len(),
                Self::Crowd(crowd) => {
                    size_of::<Crowd>() + crowd.load().count * Crowd::BYTES_PER_HOLDER
                }
            }
    }
}

/// A [`Head`], the name, the owner, and then [`Extras`] unless they are the usual ones.
#[derive(Debug)]
pub struct Packed(Box<[u8]>);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Head {
    token: U56,
    granted: U56,
    deadline: U56,
    ttl: u32,
    revision: u16,
    /// The top bit says that extras follow.
    name_len: u16,
}

/// Room for any token or time. With a UUID owner, the bytes saved often mean a smaller allocation.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct U56(u32, u16, u8);

impl U56 {
    #[inline]
    fn new(value: u64) -> Self {
        Self(value as u32, (value >> 32) as u16, (value >> 48) as u8)
    }

    #[inline]
    fn get(self) -> u64 {
        u64::from(self.0) | u64::from(self.1) << 32 | u64::from(self.2) << 48
    }
}

const HEAD: usize = size_of::<Head>();
const HAS_EXTRAS: u16 = 1 << 15;

/// The limit and the three terms.
type Extras = [u32; 4];
const USUAL_EXTRAS: Extras = [Limit::EXCLUSIVE.0, 0, 0, 0];

impl Packed {
    #[inline]
    fn new(name: &[u8], Hold { owner, lease }: Hold<'_>) -> Self {
        let extras: Extras = [
            lease.limit.0,
            lease.terms.hold_max.0,
            lease.terms.hold_min.0,
            lease.terms.expiry_delay.0,
        ];
        let (tail, flag) = match extras {
            USUAL_EXTRAS => (&[][..], 0),
            _ => (bytes_of(&extras), HAS_EXTRAS),
        };
        let head = Head {
            token: U56::new(lease.token.0),
            granted: U56::new(lease.granted.0),
            deadline: U56::new(lease.deadline.0),
            ttl: lease.ttl.0,
            revision: lease.revision,
            name_len: name.len() as u16 | flag,
        };
        let mut bytes = Vec::with_capacity(HEAD + name.len() + owner.0.len() + tail.len());
        bytes.extend_from_slice(bytes_of(&head));
        bytes.extend_from_slice(name);
        bytes.extend_from_slice(owner.0);
        bytes.extend_from_slice(tail);
        Self(bytes.into_boxed_slice())
    }

    #[inline]
    fn head(&self) -> Head {
        pod_read_unaligned(&self.0[..HEAD])
    }

    #[inline]
    fn name(&self) -> &[u8] {
        &self.0[HEAD..][..usize::from(self.head().name_len & !HAS_EXTRAS)]
    }

    #[inline(always)]
    fn hold(&self) -> Hold<'_> {
        let head = self.head();
        let rest = &self.0[HEAD + self.name().len()..];
        let (owner, [limit, hold_max, hold_min, expiry_delay]) = match head.name_len & HAS_EXTRAS {
            0 => (rest, USUAL_EXTRAS),
            _ => {
                let (owner, tail) = rest.split_at(rest.len() - size_of::<Extras>());
                (owner, pod_read_unaligned(tail))
            }
        };
        Hold {
            owner: Owner(owner),
            lease: Lease {
                token: Token(head.token.get()),
                granted: Instant(head.granted.get()),
                deadline: Instant(head.deadline.get()),
                ttl: Millis(head.ttl),
                revision: head.revision,
                limit: Limit(limit),
                terms: Terms {
                    hold_max: Millis(hold_max),
                    hold_min: Millis(hold_min),
                    expiry_delay: Millis(expiry_delay),
                },
            },
        }
    }
}
