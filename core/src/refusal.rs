//! Why a command failed. Each text is one line that starts with its error prefix.

use thiserror::Error;

use crate::policy::{Ending, Objection};
use crate::{Limit, Millis};

#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum Refusal {
    #[error("NOTHELD {0}")]
    NotHeld(Loss),
    #[error("DEADLOCK {0}")]
    Deadlock(String),
    #[error("LOCKMODE this owner already holds or awaits the name as {0}")]
    OtherLimit(Limit),
    #[error("LOCKMODE these names overlap others that this owner already holds or awaits")]
    Overlap,
    #[error("QUEUEFULL {0}")]
    QueueFull(String),
    #[error("POLICYDENIED {0}")]
    Denied(String),
    #[error("POLICYFAULT {0}")]
    Fault(String),
    #[error("ERR TTL is above fencepost.max-ttl, which is {} ms", .0.0)]
    TtlTooLong(Millis),
    #[error("TRYAGAIN this node no longer serves the lock")]
    Moved,
    #[error("ERR LOCK.PURGE turned this waiter away")]
    Purged,
    #[error("ERR fencepost has stopped granting after an internal error; see LOCK.DOCTOR")]
    Stopped,
    #[error("ERR the module was loaded with `uninstall`")]
    Uninstalling,
    #[error("READONLY only a primary answers this command")]
    NotPrimary,
    #[error(
        "TRYAGAIN the locks of slot {0} have yet to be handed over; if that lasts, see LOCK.DOCTOR"
    )]
    SlotAwaited(u16),
    #[error("ASK {0} {1}")]
    Ask(u16, String),
}

impl From<Objection> for Refusal {
    fn from(objection: Objection) -> Self {
        match objection {
            Objection::Denied(reason) => Self::Denied(reason),
            Objection::QueueFull(reason) => Self::QueueFull(reason),
            Objection::Fault(reason) => Self::Fault(reason),
        }
    }
}

/// Why a grant is not held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum Loss {
    #[error("the lease expired")]
    Expired,
    #[error("the grant was revoked")]
    Revoked,
    #[error("the grant was already released")]
    Released,
    #[error("the name is held by another owner")]
    OtherOwner,
    #[error("the name is under recovery, so this grant cannot be trusted")]
    Recovery,
    #[error("there is no record of this grant")]
    Unknown,
}

impl From<Ending> for Loss {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Released => Self::Released,
            Ending::Expired => Self::Expired,
            Ending::Revoked => Self::Revoked,
            Ending::Withdrawn => Self::Unknown,
        }
    }
}
