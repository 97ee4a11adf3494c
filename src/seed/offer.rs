//! Works out what one replica offers to a counter's `record`, from what it remembers.
//!
//! A count that was heard before the last good look at the canary is from before the loss. A later
//! one may be from either side. It is offered only if the counter now has less.

use super::Snapshot;
use super::canary::{Extent, Loss};
use super::memory::{END_MARGIN, Earlier, Remembered, Seen};
use super::record::{Kind, Record};
use crate::model::{Key, UnixTime};

/// What a snapshot still counts for. `None` if its window is over, or nearly so.
pub(super) fn count_now(
    key: &Key,
    remembered: &Remembered,
    seen: Seen,
    now: UnixTime,
) -> Option<u64> {
    let snapshot = seen.snapshot;
    let is_live = snapshot.used == 0 || now.plus(END_MARGIN) < snapshot.expiry(key);
    is_live.then(|| snapshot.count_at(key, remembered.allowance, now))
}

/// The snapshots of one counter that may be from before a loss, and that it may have taken.
pub(super) struct Candidates<'a> {
    key: &'a Key,
    remembered: &'a Remembered,
    loss: &'a Loss,
    earlier: Option<Earlier>,
    latest: Option<Seen>,
}

impl<'a> Candidates<'a> {
    /// `has_fallen` says that a call has found less than the latest snapshot.
    pub(super) fn of(
        key: &'a Key,
        remembered: &'a Remembered,
        loss: &'a Loss,
        has_fallen: bool,
    ) -> Self {
        let latest = remembered.latest;
        let is_needed = |earlier: &Earlier| {
            !loss.came_after(latest.heard)
                && !loss.has_spared(earlier.seen.heard)
                && (earlier.is_reset || earlier.seen.snapshot.as_of < loss.before)
        };
        let may_be_before = latest.heard < loss.before || has_fallen;
        Self {
            key,
            remembered,
            loss,
            earlier: remembered.earlier.filter(is_needed),
            latest: (may_be_before && !loss.has_spared(latest.heard)).then_some(latest),
        }
    }

    pub(super) fn newest(&self) -> Option<Snapshot> {
        let newest = self.latest.or(self.earlier.map(|it| it.seen));
        newest.map(|seen| seen.snapshot)
    }

    /// Whether all of the latest count is known to be lost, with no look at the counter.
    pub(super) fn is_all_lost(&self) -> bool {
        self.loss.extent == Extent::Everything && self.loss.came_after(self.remembered.latest.heard)
    }

    /// This replica's offer, and the newest snapshot in it. `left` is what the counter has.
    pub(super) fn offer(&self, left: u64, now: UnixTime) -> Option<(Record, Snapshot)> {
        let mut offers = Vec::new();
        if let Some(Earlier {
            seen,
            next_found,
            is_reset,
            ..
        }) = self.earlier
        {
            let used = seen.snapshot.used;
            let left = if next_found < used {
                left.min(next_found)
            } else {
                left
            };
            if self.loss.came_after(seen.heard) || is_reset || used > left {
                offers.extend(self.offer_of(seen, Kind::Certain, left, now));
            }
        }
        if let Some(latest) = self.latest {
            // This replica took the count down from the earlier one, so nothing was lost by then.
            let is_continued = self.remembered.last_lowering().is_some_and(|lowering| {
                let earlier = self.earlier.map_or(u64::MAX, |it| it.seen.snapshot.used);
                lowering.heard == latest.heard && !lowering.is_reset() && lowering.from >= earlier
            });
            let has_fallen = latest.snapshot.used > left;
            if self.loss.came_after(latest.heard) || (is_continued && has_fallen) {
                offers.extend(self.offer_of(latest, Kind::Certain, left, now));
            } else if has_fallen {
                // A count that was read after the loss would still be there.
                offers.extend(self.offer_of(latest, Kind::Likely, left, now));
            }
        }
        let merge = |(older, _): (Record, _), (newer, snapshot)| (older.merge(newer), snapshot);
        offers.into_iter().reduce(merge)
    }

    fn offer_of(
        &self,
        seen: Seen,
        kind: Kind,
        left: u64,
        now: UnixTime,
    ) -> Option<(Record, Snapshot)> {
        let count = count_now(self.key, self.remembered, seen, now)?;
        let is_lockout = self.key.meter().is_none();
        let is_gone = match self.loss.extent {
            _ if is_lockout && left < count => true,
            Extent::Everything if self.loss.came_after(seen.heard) => true,
            Extent::Everything | Extent::SomeKeys => 2 * left < count.max(1),
            Extent::Since(_) => false,
        };
        let has_lost_a_lowering =
            matches!(self.loss.extent, Extent::Since(time) if self.remembered.lowered_at() > time);
        let base = if is_gone { 0 } else { left };
        let is_lag = matches!(self.loss.extent, Extent::Since(_));
        let is_doubtful = !is_lag && !is_gone && !self.loss.came_after(seen.heard);
        let record = Record {
            kind: if is_doubtful { Kind::Doubtful } else { kind },
            may_lower: has_lost_a_lowering,
            ..Record::offer(count, base, seen.counted_at(self.key))
        };
        Some((record, seen.snapshot))
    }
}
