//! Where counters live. A store owns the clock, applies a key's operations atomically and in order, and
//! classifies its failures; what a failure means for the caller is the limiter's decision.

pub(crate) mod cas;
mod clock;
#[cfg(test)]
pub(crate) mod contract;
mod memory;
mod open;
pub(crate) mod redis;
mod settings;
pub(crate) mod url;

use std::sync::Arc;

use futures_util::future::BoxFuture;

pub(crate) use clock::Clock;
pub(crate) use memory::MemoryStore;
pub(crate) use open::{items, open};
pub(crate) use settings::StoreSettings;
pub(crate) use url::StoreUrl;

use crate::model::{Key, Operation, RateLimit, Verdict, Verdicts};

/// The most operations in one store call.
pub(crate) const MAX_BATCH: usize = 256;

pub(crate) trait Store: Send + Sync + 'static {
    /// Applies 1 to [`MAX_BATCH`] operations, at most once, and ends by the store's timeout.
    fn apply<'a>(&'a self, key: &'a Key, operations: &'a [Operation]) -> BoxFuture<'a, Result<Verdicts, StoreError>>;

    /// Answers at once, if the store is in this process. Such a store needs no batching and no cache.
    fn apply_now(&self, _key: &Key, _operation: &Operation) -> Option<Verdict> {
        None
    }

    /// Ends when the first attempt to reach the store has ended, well or not.
    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// The servers that keys are on, as last seen. It does no I/O.
    fn nodes(&self) -> Vec<NodeHealth> {
        Vec::new()
    }

    /// Why this store cannot count a limit that others can, if so.
    fn check(&self, _limit: &RateLimit) -> Result<(), String> {
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct NodeHealth {
    pub address: String,
    /// False while the node's breaker is open: calls for its keys fail at once.
    pub up: bool,
    /// Why it is down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Arc<str>>,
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

fn foreign_value() -> StoreError {
    StoreError::Key("the key holds a value that weir did not write".into())
}
