//! A list of hits, oldest first: one for each millisecond in which costs were recorded.
//!
//! Each hit carries the sum of the costs before it, so that any total is a subtraction and any wait is a binary
//! search. Costs of 2, 1 and 4 carry 0, 2 and 3; once the first has expired, 3 + 4 - 2 = 5 are used.

use std::collections::VecDeque;

use super::{Ledger, Moment};
use crate::model::{MAX_COUNT, Millis, Window};

/// Changing a hit changes the sums of all newer ones. So that an operation's work is bounded, it may lie under no
/// more than this many.
const REACH: usize = 128;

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
        self.hits
            .back()
            .map_or(0, |hit| hit.before.wrapping_add(hit.cost))
    }

    /// The costs of this hit and all later ones.
    fn since(&self, hit: &Hit) -> u64 {
        self.top().wrapping_sub(hit.before)
    }

    fn expired(&self, at: Moment) -> usize {
        self.hits
            .partition_point(|hit| hit.time + at.window.millis() <= at.now)
    }

    fn trim(&mut self, at: Moment) {
        self.hits.drain(..self.expired(at));
    }

    /// Adds a hit, or adds to the newest if that is no older.
    pub(super) fn push(&mut self, time: Millis, cost: u64) {
        if let Some(newest) = self.hits.back_mut().filter(|newest| newest.time >= time) {
            newest.cost += cost;
            return;
        } else if self.hits.capacity() == 0 {
            self.hits.reserve_exact(1);
        }
        self.hits.push_back(Hit {
            time,
            before: self.top(),
            cost,
        });
    }

    /// Lifts off the hits from `index` on, changes the rest, and puts them back.
    fn beneath(&mut self, index: usize, change: impl FnOnce(&mut Self)) {
        let lifted = self.hits.split_off(index);
        change(self);
        lifted.iter().for_each(|hit| self.push(hit.time, hit.cost));
    }

    /// Drops the hits before `index`, and gives the oldest of the rest the cost that makes them add up to `total`.
    fn start_at(&mut self, index: usize, total: u64) {
        self.hits.drain(..index);
        let Hit { time, cost, .. } = self.hits[0];
        let newer = self.since(&self.hits[0]) - cost;
        self.hits[0] = Hit {
            time,
            before: self.top().wrapping_sub(total),
            cost: total - newer,
        };
    }
}

impl Ledger for SlidingLog {
    fn used(&self, at: Moment) -> u64 {
        self.hits
            .get(self.expired(at))
            .map_or(0, |oldest| self.since(oldest))
    }

    fn wait(&self, at: Moment, level: u64) -> Millis {
        let last_to_go = self
            .hits
            .partition_point(|hit| self.since(hit) - hit.cost > level);
        self.hits
            .get(last_to_go)
            .map_or(0, |hit| hit.time + at.window.millis() - at.now)
    }

    fn expires(&self, window: Window) -> Millis {
        self.hits
            .back()
            .map_or(0, |newest| newest.time + window.millis())
    }

    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Millis {
        self.trim(at);
        let cost = cost.min(MAX_COUNT - self.used(at));
        if cost > 0 && ago < at.window.millis() {
            let (time, length) = (at.now - ago, self.hits.len());
            let newer = if ago == 0 {
                length
            } else {
                self.hits.partition_point(|hit| hit.time <= time)
            };
            self.beneath(newer.max(length.saturating_sub(REACH)), |log| {
                log.push(time, cost)
            });
            // While `rate + 1` hits are in the window the key is overdrawn, so older ones can merge with them.
            let surplus = self
                .hits
                .len()
                .saturating_sub(at.allowance.rate as usize + 1);
            self.start_at(surplus, self.since(&self.hits[0]));
        }
        self.hits.back().map_or(0, |newest| newest.time)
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

    /// A hit that is out of reach keeps its cost, and the oldest hits lose as much instead. The count is then right
    /// at once, and room that they would have freed comes back later, never sooner.
    fn give_back(&mut self, at: Moment, cost: u64, receipt: Millis) {
        self.trim(at);
        let Ok(index) = self.hits.binary_search_by_key(&receipt, |hit| hit.time) else {
            return;
        };
        let cost = cost.min(self.hits[index].cost);
        if self.hits.len() - (index + 1) <= REACH {
            self.beneath(index + 1, |log| log.refund(at, cost));
        } else {
            let total = self.used(at) - cost;
            self.start_at(
                self.hits
                    .partition_point(|hit| self.since(hit) - hit.cost >= total),
                total,
            );
        }
    }
}
