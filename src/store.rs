//! Where counters live. A store owns the clock, applies a key's operations atomically and in order, and
//! classifies its failures; what a failure means for the caller is the limiter's decision.

mod access;
pub(crate) mod cas;
mod clock;
#[cfg(test)]
pub(crate) mod contract;
mod listing;
mod memcached;
mod memory;
#[cfg(feature = "mongodb")]
mod mongodb;
mod open;
pub(crate) mod redis;
mod settings;
pub(crate) mod url;
mod vigil;

use futures_util::future::BoxFuture;

pub(crate) use clock::Clock;
pub(crate) use listing::{KeyPage, KeyStep, KeyWalk, ListError};
pub(crate) use memory::MemoryStore;
pub(crate) use open::{items, open};
pub(crate) use settings::StoreSettings;
pub(crate) use url::StoreUrl;

#[cfg(test)]
pub(crate) use crate::model::MAX_BATCH;
pub(crate) use crate::model::StoreError;
use crate::model::{Key, Operation, RateLimit, Verdict, Verdicts};
pub(crate) use crate::net::NodeHealth;
use crate::net::{Breaker, Unanswered};

/// The value under a name that is not one of weir's keys, if there is one.
pub(crate) type ForeignRead<'a> = BoxFuture<'a, Result<Option<Vec<u8>>, StoreError>>;

pub(crate) trait Store: Send + Sync + 'static {
    /// Applies 1 to [`MAX_BATCH`](crate::model::MAX_BATCH) operations, at most once, and ends by the store's timeout.
    fn apply<'a>(
        &'a self,
        key: &'a Key,
        operations: &'a [Operation],
    ) -> BoxFuture<'a, Result<Verdicts, StoreError>>;

    /// Such a store answers `apply_now`, and needs no batching and no cache.
    fn is_in_process(&self) -> bool {
        false
    }

    fn apply_now(&self, _key: &Key, _operation: &Operation) -> Option<Verdict> {
        None
    }

    /// One short step of a walk over the store's keys.
    fn keys<'a>(&'a self, _walk: KeyWalk<'a>) -> KeyStep<'a> {
        Box::pin(async { Err(ListError::Unsupported("this store cannot list its keys")) })
    }

    /// For carry-over. [`StoreError::Key`] means that weir may not read it, which says nothing of the store's health.
    fn read<'a>(&'a self, _name: &'a str) -> ForeignRead<'a> {
        Box::pin(async { Ok(None) })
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

fn foreign_value() -> StoreError {
    StoreError::Key("the key holds a value that weir did not write".into())
}

/// Classes a command that got no reply, and has the breaker check on its server.
fn unanswered<L: Send + Sync + 'static>(breaker: &Breaker<L>, why: Unanswered) -> StoreError {
    breaker.suspect();
    match why {
        Unanswered::Unsent(cause) => StoreError::NotApplied(breaker.says(cause)),
        Unanswered::Sent(cause) => StoreError::PerhapsApplied(breaker.says(cause)),
    }
}

/// For the failure of a read, which records nothing whatever became of it.
fn unwritten(error: StoreError) -> StoreError {
    if let StoreError::PerhapsApplied(cause) = error {
        StoreError::NotApplied(cause)
    } else {
        error
    }
}
