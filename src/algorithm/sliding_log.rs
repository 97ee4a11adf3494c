//! One hit per recorded call, oldest first. Each carries the sum of the costs before it, so that any total is
//! a subtraction and any wait is a binary search.

use std::collections::VecDeque;

use super::{Ledger, Moment};
use crate::model::{MAX_COUNT, Millis, Window};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct SlidingLog {
    pub hits: VecDeque<Hit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hit {
    /// Never earlier than the hit before, even if the clock stepped back.
    pub time: Millis,
    /// The running sum of costs before this hit. It wraps; only differences matter.
    pub before: u64,
    /// At least 1.
    pub cost: u64,
}

impl SlidingLog {
    /// The running sum after the newest hit.
    fn top(&self) -> u64 {
        self.hits.back().map_or(0, |hit| hit.before.wrapping_add(hit.cost))
    }

    /// The costs of this hit and all later ones.
    fn since(&self, hit: &Hit) -> u64 {
        self.top().wrapping_sub(hit.before)
    }

    fn expired(&self, at: Moment) -> usize {
        self.hits.partition_point(|hit| hit.time + at.window.millis() <= at.now)
    }

    fn trim(&mut self, at: Moment) {
        self.hits.drain(..self.expired(at));
    }

    pub(super) fn push(&mut self, time: Millis, cost: u64) {
        if self.hits.capacity() == 0 {
            self.hits.reserve_exact(1);
        }
        self.hits.push_back(Hit { time, before: self.top(), cost });
    }
}

impl Ledger for SlidingLog {
    fn used(&self, at: Moment) -> u64 {
        self.hits.get(self.expired(at)).map_or(0, |oldest| self.since(oldest))
    }

    fn wait(&self, at: Moment, level: u64) -> Millis {
        let last_to_go = self.hits.partition_point(|hit| self.since(hit) - hit.cost > level);
        self.hits.get(last_to_go).map_or(0, |hit| hit.time + at.window.millis() - at.now)
    }

    fn expires(&self, window: Window) -> Millis {
        self.hits.back().map_or(0, |newest| newest.time + window.millis())
    }

    fn add(&mut self, at: Moment, cost: u64) -> Millis {
        self.trim(at);
        let time = self.hits.back().map_or(at.now, |newest| newest.time.max(at.now));
        let cost = cost.min(MAX_COUNT - self.used(at));
        if cost == 0 {
            return time;
        }
        self.push(time, cost);
        // While `rate + 1` hits are in the window the key is overdrawn, whatever came before them.
        let surplus = self.hits.len().saturating_sub(at.allowance.rate as usize + 1);
        if surplus > 0 {
            let before = self.hits[0].before;
            self.hits.drain(..surplus);
            let oldest = &mut self.hits[0];
            *oldest = Hit { before, cost: oldest.before.wrapping_sub(before) + oldest.cost, ..*oldest };
        }
        time
    }

    fn refund(&mut self, at: Moment, cost: u64) {
        self.trim(at);
        let kept = self.hits.partition_point(|hit| self.since(hit) > cost);
        let left_over = cost - self.hits.get(kept).map_or(0, |hit| self.since(hit));
        self.hits.truncate(kept);
        if let Some(newest) = self.hits.back_mut() {
            newest.cost -= left_over;
        }
    }

    fn give_back(&mut self, at: Moment, mut cost: u64, receipt: Millis) {
        self.trim(at);
        let from = self.hits.partition_point(|hit| hit.time < receipt);
        if self.hits.get(from).is_none_or(|hit| hit.time != receipt) {
            return;
        }
        for hit in self.hits.drain(from..).collect::<Vec<_>>() {
            let taken = if hit.time == receipt { hit.cost.min(cost) } else { 0 };
            cost -= taken;
            if hit.cost > taken {
                self.push(hit.time, hit.cost - taken);
            }
        }
    }
}
