use redis::RedisError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL or the request cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The lease ended before it was released, so the work may have overlapped another holder's.
    #[error("lock lost: {0}")]
    Lost(String),
    /// The server's answer: `DEADLOCK`, `POLICYDENIED`, `ERR` and so on.
    #[error("{code} {detail}")]
    Server { code: String, detail: String },
    /// There was no usable answer.
    #[error("{address}: {}", describe(cause))]
    Connection { address: String, cause: RedisError },
}

impl Error {
    /// Sorts an error from the node at `address` into `Server` or `Connection`.
    pub fn from_redis(address: &impl ToString, cause: RedisError) -> Self {
        let detail = cause.detail().unwrap_or_default();
        match cause.code() {
            Some("ERR") if detail.starts_with("unknown command 'LOCK.") => Self::Server {
                code: "ERR".into(),
                detail: format!(
                    "unknown command: the Fencepost module is not loaded on {}",
                    address.to_string()
                ),
            },
            Some(code) => Self::Server {
                code: code.to_owned(),
                detail: detail.to_owned(),
            },
            None => Self::Connection {
                address: address.to_string(),
                cause,
            },
        }
    }

    /// The server's error prefix, if this is its answer.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Server { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether the same command may succeed later, perhaps on another node.
    pub(crate) fn is_transient(&self) -> bool {
        const CODES: &str = "ASK BUSY CLUSTERDOWN LOADING MASTERDOWN MOVED NOREPLICAS READONLY \
                             REDIRECT TRYAGAIN UNBLOCKED UNCONFIRMED";
        match self {
            Self::Server { code, .. } => CODES.split(' ').any(|known| known == code),
            Self::Connection { cause, .. } => cause.is_io_error(),
            _ => false,
        }
    }

    pub(crate) fn is_timeout(&self) -> bool {
        matches!(self, Self::Connection { cause, .. } if cause.is_timeout())
    }
}

/// The system's words for a read timeout are "Resource temporarily unavailable".
fn describe(cause: &RedisError) -> String {
    match cause.is_timeout() {
        true => "no answer in time".into(),
        false => cause.to_string(),
    }
}
