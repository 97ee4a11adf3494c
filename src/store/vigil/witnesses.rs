//! Notices that a node has come back without its data, by reading counters that it was seen to hold.
//!
//! It needs no key and no permission of its own. A node that held nothing of this worker's is never accused.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::{Action, Algorithm, Key, Operation, Verdicts};
use crate::net::Pulse;
use crate::store::Store;

const KEPT: usize = 64;
/// How many calls are looked at between two ticks of the vigil.
const SAMPLED: usize = 4;
/// A counter this near its end may be gone for that reason.
const MARGIN: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Witness {
    key: Key,
    read: Operation,
    /// Until `until`, the counter shows no less unless it is reset or refunded.
    least: u64,
    until: Instant,
}

#[derive(Default)]
pub(super) struct Witnesses {
    sampled: AtomicUsize,
    kept: Mutex<VecDeque<Witness>>,
}

impl Witnesses {
    pub(super) fn offer(&self, key: &Key, operations: &[Operation], verdicts: &Verdicts) {
        let (Some(last), Some(verdict)) = (operations.last(), verdicts.last()) else {
            return;
        };
        let sampled = self.sampled.load(Relaxed);
        // Slots and estimates come and go with their calls, so only a rate is a witness.
        if (sampled >= SAMPLED && last.action != Action::Reset) || !key.meter().algorithm.is_rate()
        {
            return;
        }
        let mut kept = self.kept.lock();
        kept.retain(|witness| witness.key != *key);
        self.sampled.store(sampled + 1, Relaxed);
        if let Some(life) = Duration::from_millis(verdict.reset)
            .checked_sub(MARGIN)
            .filter(|_| verdict.used > 0)
        {
            // The other algorithms forget hits one by one. A fixed window only loses what was paid ahead or prefetched.
            let capacity = last.allowance.capacity;
            let firm = (verdict.used.min(capacity) / 2).saturating_sub(capacity / 10);
            let least = if key.meter().algorithm == Algorithm::FixedWindow {
                firm.max(1)
            } else {
                1
            };
            let read = Operation::new(Action::DryRun, 0, last.allowance);
            kept.truncate(KEPT - 1);
            kept.push_front(Witness {
                key: key.clone(),
                read,
                least,
                until: Instant::now() + life,
            });
        }
    }

    pub(super) fn want_more(&self) {
        self.sampled.store(0, Relaxed);
    }

    /// Reads the witnesses that are on a node, and logs if most are gone. False if the node did not answer.
    pub(super) async fn hear(
        &self,
        store: &impl Store,
        pulse: &Pulse,
        is_here: impl Fn(&Key) -> bool,
    ) -> bool {
        let is_due = |witness: &&Witness| witness.until > Instant::now() && is_here(&witness.key);
        let witnesses: Vec<_> = self.kept.lock().iter().filter(is_due).cloned().collect();
        let reads = witnesses.iter().map(|witness| async {
            let verdicts = store
                .apply(&witness.key, std::slice::from_ref(&witness.read))
                .await
                .ok()?;
            Some(verdicts.first()?.used < witness.least)
        });
        let answers: Vec<_> = join_all(reads).await.into_iter().flatten().collect();
        let (checked, lost) = (answers.len(), answers.iter().filter(|&&lost| lost).count());
        if 2 * lost > checked {
            self.kept.lock().retain(|witness| !is_here(&witness.key));
            let (node, kind) = (&pulse.address, pulse.kind);
            tracing::warn!(
                node,
                checked,
                lost,
                "{kind} came back without its data; those limits start again"
            );
        }
        checked > 0 || witnesses.is_empty()
    }
}
