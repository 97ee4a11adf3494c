//! A guard for work in flight.

use futures_util::FutureExt;

use super::limiter::block_on;
use super::{BlockingLimiter, Decision, Error, Limiter, Usage};
use crate::model::{HoldId, Intent, MAX_COUNT};
use crate::runtime::Outcome;

/// A slot of a [concurrent](super::Limit::concurrent) limit, or an estimate that was charged to a
/// rate. It comes from [`Limiter::hold`].
///
/// Dropping it frees the slot, without waiting for the store, and leaves the estimate charged. If
/// the process ends first, the slot lapses after the limit's `max_hold`.
///
/// ```
/// # use std::time::Duration;
/// # use weir::{Limit, Store};
/// # #[tokio::main] async fn main() -> Result<(), weir::Error> {
/// let store = Store::open("memory://")?;
/// let exports = store.limiter("export", Limit::concurrent(1, Duration::from_secs(600)))?;
/// let running = exports.hold("alice", 1).await?;
/// assert!(running.is_allowed() && !exports.hold("alice", 1).await?.is_allowed());
/// drop(running);
/// assert!(exports.hold("alice", 1).await?.is_allowed());
///
/// let tokens = store.limiter("tokens", Limit::sliding_log(10_000, Duration::from_secs(3600)))?;
/// let request = tokens.hold("alice", 1000).await?;
/// assert_eq!(request.settle(240).await?.map(|usage| usage.used), Some(240));
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "dropping a hold frees its slot at once"]
pub struct Hold {
    decision: Decision,
    open: Option<OpenHold>,
}

/// Releases its hold when dropped.
pub(super) struct OpenHold {
    limiter: Limiter,
    key: Vec<u8>,
    /// `None` once there is nothing to release.
    id: Option<HoldId>,
}

impl Limiter {
    /// Takes a slot of a concurrent limit, or spends `estimate` of a rate, until the [`Hold`] is
    /// settled or dropped.
    pub async fn hold(&self, key: impl AsRef<[u8]>, estimate: u64) -> Result<Hold, Error> {
        let key = key.as_ref().to_vec();
        let (outcome, open) = OpenHold::take(self, key, estimate).await?;
        Ok(Hold {
            decision: Decision::new(&outcome),
            open,
        })
    }
}

impl BlockingLimiter {
    /// See [`Limiter::hold`].
    pub fn hold(&self, key: impl AsRef<[u8]>, estimate: u64) -> Result<Hold, Error> {
        block_on(self.0.hold(key, estimate))
    }
}

impl Hold {
    /// Whether to go ahead. A hold that is denied holds nothing.
    pub fn is_allowed(&self) -> bool {
        self.decision.is_allowed()
    }

    /// Where the key stood after the hold, and for a denial how long to wait.
    pub fn decision(&self) -> &Decision {
        &self.decision
    }

    /// Frees the slot, and replaces the estimate by `cost`, even past the limit. A denied hold
    /// charges nothing.
    ///
    /// # Errors
    ///
    /// If the store's thread has ended. A store that fails is no error: it is told when it is back.
    pub async fn settle(self, cost: u64) -> Result<Option<Usage>, Error> {
        let Some((id, open)) = self.open.and_then(|mut open| Some((open.id.take()?, open))) else {
            return Ok(self.decision.usage().cloned());
        };
        Ok(Decision::new(
            &open
                .limiter
                .outcome(&open.key, Intent::Settle(id), cost)
                .await?,
        )
        .usage()
        .cloned())
    }

    /// As [`settle`](Self::settle), for code that is not async.
    pub fn settle_blocking(self, cost: u64) -> Result<Option<Usage>, Error> {
        block_on(self.settle(cost))
    }
}

impl OpenHold {
    /// The guard is made before the store is asked, so a caller that leaves, or an answer that is
    /// lost, keeps no slot.
    pub(super) async fn take(
        limiter: &Limiter,
        key: Vec<u8>,
        estimate: u64,
    ) -> Result<(Outcome, Option<Self>), Error> {
        let id = HoldId(fastrand::u64(1..MAX_COUNT));
        let mut open = Self {
            limiter: limiter.clone(),
            key,
            id: Some(id),
        };
        let outcome = limiter
            .outcome(&open.key, Intent::Hold(id), estimate)
            .await?;
        open.id = open.id.filter(|_| !outcome.over_limit);
        Ok((outcome, open.id.is_some().then_some(open)))
    }
}

impl Drop for OpenHold {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            // The first poll hands the call to the worker, where it runs on without its caller.
            tokio::task::coop::unconstrained(self.limiter.outcome(
                &self.key,
                Intent::Release(id),
                0,
            ))
            .now_or_never();
        }
    }
}

/// Without the key, which may be a secret.
impl std::fmt::Debug for OpenHold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenHold")
            .field("limiter", &self.limiter)
            .finish_non_exhaustive()
    }
}
