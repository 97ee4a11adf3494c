//! Keeps a count that has been carried from one billing period into another off two invoices.
//!
//! The earlier counter keeps its count, since a replica may still run its limit. A record for the
//! period says how much of it has *moved*, and a list of ended periods leaves that out. One more
//! record says that any count has moved, so a list reads no others until then.

use super::Pair;
use super::record::{Record, rewrite};
use crate::algorithm::{END_SLACK, period_at};
use crate::model::{Key, MAX_WINDOW_MS, Meter, Millis, Period, StoreError, Unit, UnixTime};
use crate::seed::snapshot::Target;
use crate::seed::{Access, Seeder, transfer};

/// How long after its period's end a counter's record is kept. `None` unless it is a billing
/// period.
fn retention_of(key: &Key) -> Option<Millis> {
    let meter = key
        .meter()
        .filter(|&meter| Meter::is_billing_period(meter))?;
    Some(meter.window.retention())
}

/// Names a period by its end. A replica knows that to within moments, and most end on a minute.
fn day_of(end: UnixTime) -> u64 {
    end.plus(END_SLACK / 2).0 / (Unit::Day.seconds() * 1000)
}

impl Pair<'_> {
    /// Whether the count would go from a billing period into one that has ended. It would limit
    /// nothing there, and that period may have been invoiced, so it stays where it is.
    pub(super) fn is_too_late_to_move(&self, origin: &Key, now: UnixTime) -> bool {
        let Target {
            key,
            allowance,
            spent_at,
            ..
        } = self.target;
        let is_billed = retention_of(origin).and(retention_of(key)).is_some();
        let has_ended =
            |meter: Meter| period_at(meter.window, allowance.anchoring(), spent_at).end <= now;
        is_billed && key.meter().is_some_and(has_ended)
    }
}

impl Seeder {
    /// `origin` is the key of the pair's predecessor, which has just been followed.
    pub(super) async fn note_moved_count(
        &self,
        pair: &Pair<'_>,
        origin: &Key,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let now = access.now();
        let Some(retention) = retention_of(pair.target.key).and(retention_of(origin)) else {
            return Ok(());
        };
        let Some(carried) = self.following.known(&pair.record, now) else {
            return Ok(());
        };
        // What the origin has taken from its successor is left out of the successor's period.
        let way_back = self.keys.follow_key(pair.target.key.as_str(), origin);
        let taken = Record::of(transfer::read(access, &way_back).await?.words).amount();
        let moved = Record {
            count: carried.count.saturating_sub(taken),
            overlap: 0,
            end: carried.end.plus(retention),
        };
        let any = Record {
            count: 1,
            overlap: 0,
            end: now.plus(MAX_WINDOW_MS),
        };
        self.keep(&self.keys.moved_key(None), any, access).await?;
        let key = self.keys.moved_key(Some((origin, day_of(carried.end))));
        self.keep(&key, moved, access).await
    }

    /// Stores a record and remembers it, so that it outlives a loss of data.
    async fn keep(&self, key: &Key, record: Record, access: &dyn Access) -> Result<(), StoreError> {
        let known = self.following.known(key, access.now());
        if known.is_none_or(|known| known.count != record.count) {
            rewrite(key, |_| Some(record), access).await?;
            self.following.remember(key, record, access.now());
        }
        Ok(())
    }

    pub(crate) async fn has_moved_counts(&self, access: &dyn Access) -> Result<bool, StoreError> {
        let any = transfer::read(access, &self.keys.moved_key(None)).await?;
        Ok(transfer::stored(any).is_some())
    }

    /// Takes out of a counter's ended periods what another counter lists.
    pub(crate) async fn leave_out_moved_count(
        &self,
        key: &Key,
        periods: &mut Vec<Period>,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let retention = retention_of(key).unwrap_or_default();
        for period in periods.iter_mut() {
            let record_key = self.keys.moved_key(Some((key, day_of(period.end))));
            let moved = Record::of(transfer::read(access, &record_key).await?.words);
            if period.end.0.abs_diff(moved.end.minus(retention).0) <= END_SLACK {
                period.used = period.used.saturating_sub(moved.count);
            }
        }
        periods.retain(|period| period.used > 0);
        Ok(())
    }
}
