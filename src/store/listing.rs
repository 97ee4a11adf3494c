//! Walking a store's keys, a short step at a time.

use futures_util::future::BoxFuture;

use super::StoreError;

/// One step of a walk. A key that exists from the first step to the last is in at least one of them.
pub(crate) struct KeyPage {
    /// It may be empty before the end, and may name counters that have run out.
    pub keys: Vec<String>,
    /// Where the next step starts, unless this was the last.
    pub next: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ListError {
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("is not the `next` of a page, or the store's servers have changed since; start again")]
    Cursor,
    #[error("the store failed: {0}")]
    Store(#[from] StoreError),
}

/// What one step is to look at: about `count` keys from `after` on, of which it gives those that start with `prefix`.
#[derive(Clone, Copy)]
pub(crate) struct KeyWalk<'a> {
    pub prefix: &'a str,
    pub after: Option<&'a str>,
    pub count: usize,
}

pub(crate) type KeyStep<'a> = BoxFuture<'a, Result<KeyPage, ListError>>;

impl KeyWalk<'_> {
    /// For a store in several parts: which part the walk is in, and where.
    pub(super) fn position(&self) -> Result<Option<(u64, u64)>, ListError> {
        let read = |text: &str| {
            text.split_once('-')
                .and_then(|(part, at)| part.parse().ok().zip(at.parse().ok()))
        };
        self.after
            .map(|text| read(text).ok_or(ListError::Cursor))
            .transpose()
    }
}

pub(super) fn cursor((part, at): (u64, u64)) -> String {
    format!("{part}-{at}")
}
