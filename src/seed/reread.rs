//! Reads remembered counters again while their clients call other replicas, or none.
//!
//! Otherwise a replica would never hear of a reset or a refund that another has made. Once that one
//! was replaced, a loss of data would bring the old count back.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;

use super::recent::SHARDS;
use super::snapshot::read_op;
use super::{Access, Seeder};
use crate::model::Millis;

/// Each worker asks for a round once a second, and one is enough for all.
const LEAST_GAP: Millis = 900;
const READS_PER_ROUND: usize = 32;
/// A counter that was heard of this lately is left alone.
const IDLE_TIME: Millis = 5000;
/// A round looks at no further shard after this many entries.
const ENTRIES_PER_ROUND: usize = 2000;

#[derive(Default)]
pub(super) struct Rereading {
    /// In Unix milliseconds.
    last_round: AtomicU64,
    next_shard: AtomicUsize,
}

impl Seeder {
    /// One round: those that have been idle longest, of a few shards.
    pub(super) async fn reread_idle_counters(&self, access: &dyn Access) {
        let now = access.now();
        let last_round = &self.rereading.last_round;
        if last_round.load(Relaxed).abs_diff(now.0) < LEAST_GAP {
            return;
        }
        last_round.store(now.0, Relaxed);

        let mut idle = Vec::new();
        let mut entries = 0;
        for _ in 0..SHARDS {
            let shard = self.rereading.next_shard.fetch_add(1, Relaxed) % SHARDS;
            self.memory.visit_shard(shard, |key, each| {
                entries += 1;
                let is_idle = now.since(each.latest.heard) > IDLE_TIME;
                if is_idle && each.sixteenths_used() > 0 && now < each.latest.snapshot.expiry(key) {
                    idle.push((each.latest.heard, key.clone(), each.allowance));
                }
            });
            if entries >= ENTRIES_PER_ROUND {
                break;
            }
        }
        idle.sort_by_key(|&(heard, ..)| heard);
        idle.truncate(READS_PER_ROUND);
        // One that fails is still idle in a later round.
        let read = |(_, key, allowance)| async move {
            _ = self.change(&key, &[read_op(&key, allowance)], access).await;
        };
        join_all(idle.into_iter().map(read)).await;
    }
}
