//! What comes back for an operation: a verdict and who gave it, or the store's failure.

use std::sync::Arc;

use super::Verdict;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Answer {
    pub verdict: Verdict,
    pub source: Source,
    /// Other calls used the counter in the same store call, so some of its count may be about to be given back.
    pub crowded: bool,
}

impl Answer {
    pub(crate) fn new(verdict: Verdict, source: Source) -> Self {
        Self {
            verdict,
            source,
            crowded: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Store,
    /// The cache of denials.
    Cache,
    /// This process's memory, under the failure policy `local`.
    Local,
    /// The failure policy `allow` or `deny`: nothing was counted.
    Policy,
}

/// The text names the cause, and never holds a secret or a key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StoreError {
    /// Nothing was recorded.
    #[error("{0}")]
    NotApplied(Arc<str>),
    /// The command was sent and no answer came. It must not be sent again.
    #[error("{0}")]
    PerhapsApplied(Arc<str>),
    /// The store works, but not for this key, which may hold something that weir did not write.
    #[error("{0}")]
    Key(Arc<str>),
}
