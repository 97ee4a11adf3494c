//! The one error of the public API. Its causes are text, so that no internal type shows through.

use std::fmt::Display;

/// Why there is no limiter, or no decision. A denial is not an error.
///
/// The message names the cause, and never holds a password or a limiter's key.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL, limit, rule or server is set up in a way that cannot work. Trying again will not help.
    Configuration,
    /// The store failed or did not answer in time. The cost may or may not have been recorded.
    Store,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(super) fn new(kind: ErrorKind, cause: impl Display) -> Self {
        Self {
            kind,
            message: cause.to_string(),
        }
    }

    pub(super) fn configuration(cause: impl Display) -> Self {
        Self::new(ErrorKind::Configuration, cause)
    }
}
