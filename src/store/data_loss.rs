//! Logs a warning when a node comes back without its data, as after a restart with no persistence.
//!
//! It remembers a small sample of the counters that calls have seen. On each new connection the
//! health check reads them again, and warns if most are gone. It needs no key and no permission of
//! its own, and says nothing of a node that held none of this worker's counters.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::{Algorithm, Key, Op, RateOp, Replies, Reply};
use crate::net::NodeStatus;
use crate::store::Store;

const MAX_SAMPLES: usize = 64;
/// How many calls are sampled between two rounds of the health check.
const SAMPLES_PER_TICK: usize = 4;
/// A counter this near its end may be gone for that reason.
const MARGIN: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Sample {
    key: Key,
    read: Op,
    /// Until `until`, the counter shows no less unless it is reset or refunded.
    least: u64,
    until: Instant,
}

#[derive(Default)]
pub(super) struct DataLossCheck {
    sampled: AtomicUsize,
    kept: Mutex<VecDeque<Sample>>,
}

impl DataLossCheck {
    pub(super) fn observe(&self, key: &Key, ops: &[Op], replies: &Replies) {
        // Slots and estimates come and go with their calls, so only rates are sampled.
        let (Some(&Op::Rate(allowance, op)), Some(Reply::Rate(reply))) =
            (ops.last(), replies.last())
        else {
            return;
        };
        let verdict = reply.verdict;
        let sampled = self.sampled.load(Relaxed);
        if sampled >= SAMPLES_PER_TICK && op != RateOp::Reset {
            return;
        }
        let mut kept = self.kept.lock();
        kept.retain(|sample| sample.key != *key);
        self.sampled.store(sampled + 1, Relaxed);
        if let Some(life) = Duration::from_millis(verdict.reset)
            .checked_sub(MARGIN)
            .filter(|_| verdict.used > 0)
        {
            // The other algorithms forget hits one by one. A fixed window only loses what is
            // rolled back.
            let capacity = allowance.capacity;
            let certain = (verdict.used.min(capacity) / 2).saturating_sub(capacity / 10);
            let least = if key
                .meter()
                .is_some_and(|meter| meter.algorithm == Algorithm::FixedWindow)
            {
                certain.max(1)
            } else {
                1
            };
            let read = Op::Rate(allowance, RateOp::READ);
            kept.truncate(MAX_SAMPLES - 1);
            kept.push_front(Sample {
                key: key.clone(),
                read,
                least,
                until: Instant::now() + life,
            });
        }
    }

    pub(super) fn allow_more_samples(&self) {
        self.sampled.store(0, Relaxed);
    }

    /// Reads the sampled counters that are on a node, and logs if most are gone. Returns false if
    /// the node did not answer.
    pub(super) async fn verify(
        &self,
        store: &impl Store,
        status: &NodeStatus,
        is_here: impl Fn(&Key) -> bool,
    ) -> bool {
        let is_due = |sample: &&Sample| sample.until > Instant::now() && is_here(&sample.key);
        let samples: Vec<_> = self.kept.lock().iter().filter(is_due).cloned().collect();
        let reads = samples.iter().map(|sample| async {
            let replies = store
                .apply(&sample.key, std::slice::from_ref(&sample.read))
                .await
                .ok()?;
            Some(replies.first()?.verdict()?.used < sample.least)
        });
        let answers: Vec<_> = join_all(reads).await.into_iter().flatten().collect();
        let checked = answers.len();
        let lost = answers.iter().filter(|&&lost| lost).count();
        if 2 * lost > checked {
            self.kept.lock().retain(|sample| !is_here(&sample.key));
            let node = &status.address;
            let kind = status.kind;
            tracing::warn!(
                node,
                checked,
                lost,
                "{kind} came back without its data; those limits start again"
            );
        }
        checked > 0 || samples.is_empty()
    }
}
