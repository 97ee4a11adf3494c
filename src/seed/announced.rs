//! What this process knows of the shares that `notify_at` has announced.
//!
//! A call whose count is past a share looks here first, so the store hears of each share once from
//! each replica. After a loss the marks go back ahead of the counters. So a restored count is no
//! news, even to a replica that has started since.

use futures_util::StreamExt;

use super::canary::Loss;
use super::recent::Entry;
use super::{Access, SWEEP_WIDTH, Seeder, retry};
use crate::algorithm::Marks;
use crate::model::{Key, Mark, MarkOp, Op, UnixTime, Watch};

/// It is kept under the key of its counter.
#[derive(Clone)]
pub(super) struct Announced {
    marks_key: Key,
    is_long: bool,
    /// What the store has been sent, or is owed.
    sent: Marks,
    /// Those of them that it has answered.
    answered: Marks,
}

impl Entry for Announced {
    fn expiry(&self) -> UnixTime {
        UnixTime(self.sent.expires())
    }

    fn value(&self) -> impl Ord {
        self.is_long
    }
}

impl Seeder {
    /// Notes that a counter has reached a mark. If that may be news, returns the key under which
    /// the store must record it. With it comes what the store has answered so far for the period,
    /// which is announced even if the store has forgotten that since.
    pub(crate) fn note_mark(
        &self,
        watch: &Watch,
        op: MarkOp,
        now: UnixTime,
    ) -> Option<(Key, Mark)> {
        let seconds = watch.meter.window.seconds();
        let marks_key = || self.keys.marks_key(&watch.counter, seconds, watch.number);
        if !watch.remember {
            return Some((marks_key(), Mark::default()));
        }
        let mut shard = self.announced.shard_of(&watch.counter);
        if let Some(known) = shard.get_mut(&watch.counter) {
            if !known.sent.step(op, now.0).is_recorded {
                return None;
            }
            let answered = known.answered.clone().step(op, now.0).before;
            return Some((known.marks_key.clone(), answered));
        }
        let mut first = Announced {
            marks_key: marks_key(),
            is_long: watch.meter.is_long(),
            sent: Marks::default(),
            answered: Marks::default(),
        };
        first.sent.step(op, now.0);
        let key = first.marks_key.clone();
        shard.insert(&watch.counter, first, now);
        Some((key, Mark::default()))
    }

    pub(crate) fn note_answered_mark(&self, watch: &Watch, op: MarkOp, now: UnixTime) {
        let mut shard = self.announced.shard_of(&watch.counter);
        if let Some(known) = shard.get_mut(&watch.counter) {
            known.answered.step(op, now.0);
        }
    }

    pub(super) async fn restore_marks(&self, loss: &Loss, access: &dyn Access) {
        if !self.restores {
            return;
        }
        let node = access.node_of(&loss.canary);
        let all = self.announced.chosen(|known| known.is_long, access);
        let put_back = |(_, known): (Key, Announced)| {
            let is_lost = access.node_of(&known.marks_key) == node;
            async move {
                let latest = known.answered.latest();
                if let Some(record) = latest.filter(|_| is_lost && !access.is_closing()) {
                    let ops = [Op::Mark(record.restoring_op())];
                    _ = retry(access, || access.apply(&known.marks_key, &ops)).await;
                }
            }
        };
        all.for_each_concurrent(SWEEP_WIDTH, put_back).await;
    }
}
