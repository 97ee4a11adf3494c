//! The sliding log: a list of hits, oldest first, one for each millisecond with a recorded cost.
//!
//! Each hit carries the sum of the costs before it, so that any total is a subtraction and any wait
//! is a binary search. Costs of 2, 1 and 4 carry 0, 2 and 3. Once the first has expired,
//! 3 + 4 - 2 = 5 are used. A receipt is the time of a cost's hit.

use std::collections::VecDeque;

use super::ledger::{Ledger, Moment};
use crate::model::{MAX_COUNT, Millis, Verdict, Window};

/// Changing a hit changes the sums of all newer ones. To bound an operation's work, it changes no
/// hit that has more than this many after it.
const REACH: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlidingLog {
    pub(super) hits: VecDeque<Hit>,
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

    /// Adds a hit, or adds to the newest if that is no older. Returns the time of that hit.
    pub(super) fn push(&mut self, time: Millis, cost: u64) -> Millis {
        if let Some(newest) = self.hits.back_mut().filter(|newest| newest.time >= time) {
            newest.cost += cost;
            return newest.time;
        }
        if self.hits.capacity() == 0 {
            self.hits.reserve_exact(1);
        }
        self.hits.push_back(Hit {
            time,
            before: self.top(),
            cost,
        });
        time
    }

    /// Lifts off the hits from `index` on, changes the rest, and puts them back.
    fn beneath<T>(&mut self, index: usize, change: impl FnOnce(&mut Self) -> T) -> T {
        let lifted = self.hits.split_off(index);
        let result = change(self);
        for hit in lifted {
            self.push(hit.time, hit.cost);
        }
        result
    }

    /// Drops the hits before `index`. The oldest of the rest gets the cost that makes them add up
    /// to `total`.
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

    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Option<Millis> {
        self.trim(at);
        let cost = cost.min(MAX_COUNT - self.used(at));
        if cost == 0 || ago >= at.window.millis() {
            return None;
        }
        let time = at.now - ago;
        let length = self.hits.len();
        let place = match ago {
            0 => length,
            _ => self.hits.partition_point(|hit| hit.time <= time),
        };
        let place = place.max(length.saturating_sub(REACH));
        let receipt = self.beneath(place, |log| log.push(time, cost));
        // While `rate + 1` hits are in the window the key is overdrawn, so older ones can be merged
        // into them.
        let surplus = self
            .hits
            .len()
            .saturating_sub(at.allowance.rate as usize + 1);
        self.start_at(surplus, self.since(&self.hits[0]));
        Some(receipt)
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

    /// A hit beyond [`REACH`] keeps its cost, and the oldest hits lose as much instead. The count
    /// is then right at once, and what they would have freed comes back later, never sooner.
    fn undo(&mut self, at: Moment, cost: u64, receipt: Millis) {
        self.trim(at);
        let is_live = receipt + at.window.millis() > at.now;
        // The hit may have been merged into a newer one.
        let own = self.hits.partition_point(|hit| hit.time < receipt);
        let Some(own) = self.hits.get(own).filter(|_| is_live && cost > 0) else {
            return;
        };
        let cost = cost.min(self.since(own));
        let newer = self.since(own) - cost;
        let index = self
            .hits
            .partition_point(|hit| self.since(hit) - hit.cost > newer);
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

    fn copy(&mut self, at: Moment, verdict: Verdict) {
        if verdict.used == 0 {
            *self = Self::default();
            return;
        }
        self.hits.clear();
        let newest = (at.now + verdict.reset).saturating_sub(at.window.millis());
        self.push(newest, verdict.used);
    }
}
