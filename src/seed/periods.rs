//! Remembers the history of each billing period's counter, and puts it back after a loss.
//!
//! A reply tells only of the open period. So a replica reads the whole history when it first meets
//! a counter, after a period has ended, and after a late cost. In between it follows the open
//! period's count by the replies. `restore` puts that count back while the period is open.
//!
//! An ended period is raised to its remembered count, which can be repeated. But one that ended
//! around the time of the loss may have had write-backs since. Its count is added to those, once,
//! through the same kind of record as an open period's.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::{StreamExt, stream};

use super::canary::{Extent, Loss};
use super::exchange::has_plunged;
use super::memory::END_MARGIN;
use super::recent::{Entry, Recent, SHARDS};
use super::record::{Kind, Record};
use super::snapshot::Target;
use super::{Access, Exchange, Job, SWEEP_WIDTH, Seeder, retry};
use crate::algorithm::END_SLACK;
use crate::model::{
    Allowance, Anchoring, KEPT_PERIODS, Key, Millis, Op, Period, Periods, RateOp, RateReply, Reply,
    StoreError, UnixTime,
};

/// The least time between two reads of one counter, where the second follows from the first.
const READ_PAUSE: Millis = 1000;
/// A read that has not ended by then has failed, or was dropped.
const READ_TIMEOUT: Millis = 10_000;
/// An ended period is read again after this, when its holds have been settled.
const SETTLING_TIME: Millis = 15 * 60_000;
/// A period that ended at most this long before a loss was noticed may get write-backs.
const WRITE_BACK_TIME: Millis = 24 * 3_600_000;

#[derive(Default)]
pub(super) struct Histories {
    all: Recent<History>,
    /// The shard in which the next watch looks for periods that have ended.
    next_shard: AtomicUsize,
}

#[derive(Clone, Default)]
struct History {
    /// As it was last read, but with the open period's count as it was last heard.
    periods: Periods,
    read_at: UnixTime,
    counted_at: UnixTime,
    /// A reply has shown that it must be read again.
    is_stale: bool,
    /// While a job reads it, when that is given up on.
    reading_until: UnixTime,
    expiry: UnixTime,
}

impl Entry for History {
    fn expiry(&self) -> UnixTime {
        self.expiry
    }

    /// So a flood of new values pushes out no customer's history.
    fn value(&self) -> impl Ord {
        (self.periods.ended.len(), self.periods.open.period.used)
    }
}

impl History {
    /// Takes the last reply of a store call. Returns false if that does not fit what is known.
    fn follow(&mut self, exchange: &Exchange, reply: RateReply) -> bool {
        let open = &mut self.periods.open.period;
        let used = reply.verdict.used;
        let is_open = match used {
            0 => exchange.heard < open.end,
            _ => open.end.0.abs_diff(exchange.heard.0 + reply.verdict.reset) <= END_SLACK,
        };
        let is_lowered = exchange.has_reset() || exchange.may_lower();
        if !is_open || (has_plunged(open.used, used) && !is_lowered) {
            return false;
        }
        // An unused period is not stored, so its start and end were only a guess.
        let is_first_cost = open.used == 0 && used > 0;
        // With no count to compare, only a read can show that the counter is gone.
        let is_unchecked = used == 0 && exchange.heard.since(self.read_at) > READ_TIMEOUT;
        open.used = used;
        self.counted_at = exchange.sent;
        !is_first_cost && !is_unchecked
    }

    /// Whether a period has ended, or has had time to be settled, since it was read.
    fn is_due(&self, now: UnixTime) -> bool {
        let has_passed = |time: UnixTime| self.read_at < time && time <= now;
        let open = self.periods.open.period;
        let last = self.periods.ended.first();
        self.is_stale
            || (open.used > 0 && has_passed(open.end.plus(READ_PAUSE)))
            || last.is_some_and(|last| has_passed(last.end.plus(SETTLING_TIME)))
    }

    /// Returns false if a job is reading it already.
    fn begin_reading(&mut self, now: UnixTime) -> bool {
        let is_free = self.reading_until <= now;
        if is_free {
            self.reading_until = now.plus(READ_TIMEOUT);
        }
        is_free
    }

    /// Each period, newest first, with the time at which it had that count.
    fn dated(&self) -> impl Iterator<Item = (Period, UnixTime)> {
        let ended = self.periods.ended.iter();
        let open = (self.periods.open.period, self.counted_at);
        std::iter::once(open).chain(ended.map(|&period| (period, self.read_at)))
    }

    /// The used periods that have ended by now.
    fn ended(&self, now: UnixTime) -> impl Iterator<Item = Period> {
        let periods = self.dated().map(|(period, _)| period);
        periods.filter(move |period| period.used > 0 && period.end <= now)
    }
}

/// Whether a store call has changed a period that had ended.
fn is_late(exchange: &Exchange, replies: &[Reply]) -> bool {
    exchange.ops.iter().zip(replies).any(|(op, reply)| {
        let receipt = match op {
            Op::Rate(_, RateOp::Undo { receipt, .. }) => Some(*receipt),
            _ => reply.as_rate().and_then(|reply| reply.receipt),
        };
        receipt.is_some_and(|receipt| receipt.0 <= exchange.heard)
    })
}

async fn read(access: &dyn Access, key: &Key) -> Result<Periods, StoreError> {
    let reads = Periods::reads(Anchoring::default());
    Ok(Periods::from_replies(&access.apply(key, &reads).await?))
}

impl Seeder {
    /// Follows a billing period by a store call. Gives a job if its history must be read.
    pub(crate) fn observe_periods(&self, exchange: &Exchange) -> Option<Job> {
        let key = exchange.key;
        let meter = key
            .meter()
            .filter(|it| self.restores && it.is_billing_period())?;
        let replies = exchange.result.as_ref().ok()?;
        let reply = replies.last()?.as_rate()?;
        let is_late = is_late(exchange, replies);
        let follow = |history: &mut History| {
            history.is_stale |= !history.follow(exchange, reply) || is_late;
            (history.is_stale && history.begin_reading(exchange.heard))
                .then(|| Job::ReadPeriods(key.clone()))
        };
        let mut shard = self.histories.all.shard_of(key);
        if let Some(history) = shard.get_mut(key) {
            return follow(history);
        }
        if reply.verdict.used == 0 && !is_late {
            return None;
        }
        let mut unread = History {
            expiry: exchange.heard.plus(meter.window.retention()),
            ..History::default()
        };
        let job = follow(&mut unread);
        shard.insert(key, unread, exchange.heard);
        job
    }

    /// Reads the counters of one shard whose periods have ended, though no call may come for them.
    pub(super) async fn watch_periods(&self, access: &dyn Access) {
        let shard = self.histories.next_shard.fetch_add(1, Relaxed) % SHARDS;
        let now = access.now();
        let mut due = Vec::new();
        self.histories.all.visit_shard(shard, |key, history| {
            if history.is_due(now) && history.begin_reading(now) {
                due.push(key.clone());
            }
        });
        // One that fails is still due the next time.
        let read = |key| async move { _ = self.read_periods(&key, access).await };
        stream::iter(due)
            .for_each_concurrent(SWEEP_WIDTH, read)
            .await;
    }

    /// Reads a history, and again while replies have made it stale meanwhile.
    pub(super) async fn read_periods(
        &self,
        key: &Key,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        loop {
            let Some(known) = self.update_history(key, |history| {
                history.is_stale = false;
                history.reading_until = access.now().plus(READ_TIMEOUT);
                history.clone()
            }) else {
                return Ok(());
            };
            let result = self.replace_history(key, &known, access).await;
            let goes_on = self.update_history(key, |history| {
                history.is_stale |= result.is_err();
                let goes_on = history.is_stale && result.is_ok() && !access.is_closing();
                if !goes_on {
                    history.reading_until = UnixTime::default();
                }
                goes_on
            });
            if goes_on != Some(true) {
                return result;
            }
            access.pause(READ_PAUSE).await;
        }
    }

    fn update_history<T>(&self, key: &Key, change: impl FnOnce(&mut History) -> T) -> Option<T> {
        self.histories.all.shard_of(key).get_mut(key).map(change)
    }

    /// Takes the store's history for the true one, once anything that it has lost is back.
    async fn replace_history(
        &self,
        key: &Key,
        known: &History,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let mut sent = access.now();
        let mut found = read(access, key).await?;
        let open = known.periods.open.period;
        let has_changed =
            found.open.period.end != open.end || has_plunged(open.used, found.open.period.used);
        let has_lost_open = open.used > 0 && sent < open.end && has_changed;
        let is_kept = |period: Period| found.ended.contains(&period);
        if has_lost_open || !known.ended(sent).all(is_kept) {
            let loss = self.last_loss(key, access.now(), access).await?;
            let loss = loss.filter(|loss| known.read_at < loss.before);
            // A rollback can empty one period. Only an eviction takes more.
            let missing = known.ended(sent).count().min(KEPT_PERIODS);
            let missing = missing.saturating_sub(found.ended.len());
            let is_evicted = missing > usize::from(!access.may_evict());
            if loss.is_none() && is_evicted {
                access.report_loss("the store has evicted or deleted a counter", 0);
            }
            if loss.is_some() || is_evicted {
                self.put_back_periods(key, known, loss.as_deref(), access)
                    .await?;
                sent = access.now();
                found = read(access, key).await?;
            }
        }
        let retention = key.meter().map_or(0, |meter| meter.window.retention());
        self.update_history(key, |history| {
            // A reply that came during the read may be the newer of the two.
            let open = history.periods.open.period;
            if history.counted_at > sent && open.end == found.open.period.end {
                found.open.period.used = open.used;
            }
            let newest = match found.ended.first() {
                Some(ended) if found.open.period.used == 0 => ended.end,
                _ => found.open.period.end,
            };
            history.expiry = newest.plus(retention);
            history.periods = found;
            history.read_at = sent;
            history.counted_at = history.counted_at.max(sent);
        });
        Ok(())
    }

    /// Puts back each history on the server of a loss. The open periods' counts are back already.
    pub(super) async fn restore_histories(&self, loss: &Loss, access: &dyn Access) {
        let all = self
            .histories
            .all
            .on_node(access.node_of(&loss.canary), access);
        let put_back = |(key, known): (Key, History)| async move {
            if known.read_at < loss.before && !access.is_closing() {
                let attempt = || self.put_back_periods(&key, &known, Some(loss), access);
                _ = retry(access, attempt).await;
                self.update_history(&key, |history| history.is_stale = true);
            }
        };
        all.for_each_concurrent(SWEEP_WIDTH, put_back).await;
    }

    async fn put_back_periods(
        &self,
        key: &Key,
        known: &History,
        loss: Option<&Loss>,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let now = access.now();
        let mut periods = Vec::new();
        for (period, as_of) in known.dated() {
            // Every replica must choose alike, or one would add what another has raised. They
            // may differ on whether some keys have survived, so that must not decide it.
            let adds_for = loss.filter(|loss| {
                let noticed = UnixTime(loss.id[0]);
                !matches!(loss.extent, Extent::Since(_))
                    && period.end.plus(WRITE_BACK_TIME) > noticed
            });
            // `restore` has the count of an open period, until just before its end.
            let used = match adds_for {
                Some(loss) if period.end <= now.plus(2 * END_MARGIN) && as_of < loss.before => {
                    self.add_ended(key, period, as_of, loss, access).await?
                }
                None if period.end <= now => period.used,
                _ => 0,
            };
            if period.used > 0 || used > 0 {
                periods.push(Period { used, ..period });
            }
        }
        let last_met = known.periods.open;
        let ops = Periods::restoring(periods, last_met.limit, last_met.anchoring);
        if !ops.is_empty() {
            access.apply(key, &ops).await?;
        }
        Ok(())
    }

    /// Adds what a period had before a loss, unless a replica has added a newer count. Gives the
    /// count that stands.
    async fn add_ended(
        &self,
        key: &Key,
        period: Period,
        as_of: UnixTime,
        loss: &Loss,
        access: &dyn Access,
    ) -> Result<u64, StoreError> {
        let [birth, _] = loss.id;
        // If it was open when the loss was noticed, `restore` may have put it back as such.
        let record = match period.end.0 > birth {
            true => self.keys.restore_key(key, loss.id),
            false => self.keys.restore_key(key, [birth, period.end.0]),
        };
        let target = Target {
            key,
            allowance: Allowance::of_period(1, Anchoring::default()),
            spent_at: period.end.minus(1),
            wait: 0,
        };
        let mut offer = Record::offer(period.used, 0, as_of);
        if loss.extent == Extent::SomeKeys || !loss.came_after(as_of) {
            let found = read(access, key).await?;
            let mut all = found.ended.iter().chain([&found.open.period]);
            let left = all.find(|it| it.end == period.end).map_or(0, |it| it.used);
            // A small count is what has been written back since. A large one has survived, has been
            // put back, or was read after the loss.
            if 2 * left >= period.used {
                offer.base = left;
                if !loss.came_after(as_of) {
                    offer.kind = Kind::Doubtful;
                }
            }
        }
        super::restore::add_period(self, &record, target, period, offer, access).await
    }
}
