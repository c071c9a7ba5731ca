//! A lock with one holder, as a run of bytes: a [`Head`], the name, the owner, and then whatever
//! the lease has that a new, exclusive one lacks.

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};

use crate::policy::Terms;
use crate::{Hold, Instant, Lease, Limit, Millis, Owner, Revision, Token};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Head {
    size: u16,
    /// A byte of the name's hash, which spares nearly every comparison of names that would fail.
    tag: u8,
    /// Its top bits are [`FLAGS`].
    name_len: u16,
    token: U56,
    granted: U56,
    ttl: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Renewal {
    deadline: U56,
    revision: u16,
}

/// The limit and the three terms.
type Extras = [u32; 4];
const USUAL_EXTRAS: Extras = [Limit::EXCLUSIVE.most(), 0, 0, 0];

const HEAD: usize = size_of::<Head>();
const IS_MIRRORED: u16 = 1 << 13;
const HAS_RENEWAL: u16 = 1 << 14;
const HAS_EXTRAS: u16 = 1 << 15;
const FLAGS: u16 = IS_MIRRORED | HAS_RENEWAL | HAS_EXTRAS;

/// Room for any token or time.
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

#[derive(Clone, Copy, Debug)]
pub struct Packed<'a> {
    head: &'a [u8; HEAD],
    body: &'a [u8],
}

impl<'a> Packed<'a> {
    /// Adds a lock to the end of `bytes`, which grows by no more than it must.
    #[inline(always)]
    pub fn append(bytes: &mut Vec<u8>, tag: u8, name: &[u8], Hold { owner, lease }: Hold<'_>) {
        let renewal = Renewal {
            deadline: U56::new(lease.deadline.0),
            revision: lease.revision.stored(),
        };
        let extras: Extras = [
            lease.limit.most(),
            lease.terms.hold_max.0,
            lease.terms.hold_min.0,
            lease.terms.expiry_delay.0,
        ];
        let is_renewed =
            lease.revision != Revision::FIRST || lease.deadline != lease.granted + lease.ttl;
        let (renewal, renewal_flag) = match is_renewed {
            true => (bytes_of(&renewal), HAS_RENEWAL),
            false => (&[][..], 0),
        };
        let (extras, extras_flag) = match extras {
            USUAL_EXTRAS => (&[][..], 0),
            _ => (bytes_of(&extras), HAS_EXTRAS),
        };
        let mirror_flag = u16::from(lease.is_mirrored) * IS_MIRRORED;
        let size = HEAD + name.len() + owner.0.len() + renewal.len() + extras.len();
        let head = Head {
            size: size as u16,
            tag,
            name_len: name.len() as u16 | mirror_flag | renewal_flag | extras_flag,
            token: U56::new(lease.token.0),
            granted: U56::new(lease.granted.0),
            ttl: lease.ttl.0,
        };
        bytes.reserve_exact(size);
        bytes.extend_from_slice(bytes_of(&head));
        bytes.extend_from_slice(name);
        bytes.extend_from_slice(owner.0);
        if renewal_flag | extras_flag != 0 {
            bytes.extend_from_slice(renewal);
            bytes.extend_from_slice(extras);
        }
    }

    /// Takes the first lock off a run of them.
    #[inline(always)]
    pub fn split_off(bytes: &mut &'a [u8]) -> Option<Self> {
        let (head, rest) = bytes.split_first_chunk()?;
        let size = usize::from(pod_read_unaligned::<Head>(head).size);
        let body;
        (body, *bytes) = rest.split_at(size - HEAD);
        Some(Self { head, body })
    }

    pub fn copy_to(self, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(self.head);
        bytes.extend_from_slice(self.body);
    }

    #[inline(always)]
    fn head(self) -> Head {
        pod_read_unaligned(self.head)
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        HEAD + self.body.len()
    }

    #[inline(always)]
    pub fn tag(self) -> u8 {
        self.head().tag
    }

    #[inline(always)]
    pub fn is(self, tag: u8, name: &[u8]) -> bool {
        self.tag() == tag && self.name() == name
    }

    #[inline(always)]
    pub fn name(self) -> &'a [u8] {
        &self.body[..usize::from(self.head().name_len & !FLAGS)]
    }

    #[inline(always)]
    pub fn hold(self) -> Hold<'a> {
        let (head, mut rest) = (self.head(), &self.body[self.name().len()..]);
        let [limit, hold_max, hold_min, expiry_delay] = match head.name_len & HAS_EXTRAS {
            0 => USUAL_EXTRAS,
            _ => take_last(&mut rest),
        };
        let (granted, ttl) = (Instant(head.granted.get()), Millis(head.ttl));
        let (deadline, revision) = match head.name_len & HAS_RENEWAL {
            0 => (granted + ttl, 0),
            _ => {
                let Renewal { deadline, revision } = take_last(&mut rest);
                (Instant(deadline.get()), revision)
            }
        };
        Hold {
            owner: Owner(rest),
            lease: Lease {
                token: Token(head.token.get()),
                granted,
                deadline,
                ttl,
                revision: Revision::from_stored(revision),
                limit: Limit::from(limit),
                terms: Terms {
                    hold_max: Millis(hold_max),
                    hold_min: Millis(hold_min),
                    expiry_delay: Millis(expiry_delay),
                },
                is_mirrored: head.name_len & IS_MIRRORED != 0,
            },
        }
    }
}

#[inline(always)]
fn take_last<T: Pod>(bytes: &mut &[u8]) -> T {
    let last;
    (*bytes, last) = bytes.split_at(bytes.len() - size_of::<T>());
    pod_read_unaligned(last)
}
