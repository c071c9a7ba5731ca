//! A command's failure.

use fencepost_core::Refusal;

/// The text of an error reply, with its prefix.
#[derive(Debug, PartialEq, Eq)]
pub struct Error(pub String);

impl Error {
    #[cold]
    pub fn new(cause: impl std::fmt::Display) -> Self {
        Self(format!("ERR {cause}"))
    }
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        Self(refusal.to_string())
    }
}
