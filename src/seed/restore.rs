//! Puts remembered counts back after the store has lost them.
//!
//! A replica *sweeps* all that it remembers of the server, and offers each count to that counter's
//! `record`. A call that finds a counter lost before then has it put back at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::StreamExt;
use futures_util::future::join_all;

use super::canary::{Extent, Loss, NOTICE_TIME};
use super::memory::{END_MARGIN, Remembered, Seen};
use super::offer::Candidates;
use super::record::{Kind, Record};
use super::snapshot::{self, Target};
use super::transfer::{self, MAX_ROUNDS, Stored, Transfer};
use super::{Access, Lowering, SWEEP_WIDTH, Seeder, Shortfall, Snapshot, retry};
use crate::model::{
    Algorithm, Key, Millis, Op, Period, PeriodOp, RateOp, RegisterReply, StoreError, UnixTime,
};

/// How long the records of one loss are kept.
pub(super) const RECORD_LIFETIME: Millis = 3_600_000;
/// How long a small shortfall waits for the note that may explain it.
pub(super) const NOTE_WAIT: Millis = 1000;
/// Two store calls that were sent this close together may have been applied in either order.
const CLOSE_IN_TIME: Millis = 500;
/// How many counters are read to see whether more than the canary is gone.
const SAMPLES: usize = 32;

/// Offers a billing period of which a loss has left `base`. Gives the count that the record then
/// has. The caller must raise the period to that, in case a transfer was cut short.
pub(super) async fn add_period(
    seeder: &Seeder,
    record: &Key,
    target: Target<'_>,
    period: Period,
    offer: Record,
    access: &dyn Access,
) -> Result<u64, StoreError> {
    let transfer = Transfer {
        floor: |_| 0,
        ..seeder.transfer(record, RECORD_LIFETIME, target)
    };
    let plan = |stored: Option<Stored>| {
        // These counts are dated by their calls' sending, so of two close ones the higher wins.
        let stored_at = stored.map(|stored| Record::of(stored.words).as_of);
        let close = stored_at.filter(|time| time.0.abs_diff(offer.as_of.0) < CLOSE_IN_TIME);
        let offer = Record {
            as_of: close.unwrap_or(offer.as_of),
            ..offer
        };
        let mut step = offer.offered_to(stored, target)?;
        // By its time alone, a cost could go into a period that was opened since with other dates.
        if let Some(Op::Rate(_, RateOp::Add { cost, .. })) = step.change {
            let used = cost.get();
            step.change = Some(Op::Period(PeriodOp::Merge(Period { used, ..period })));
        }
        Some(step)
    };
    let outcome = transfer.run(access, None, plan).await?;
    Ok(outcome.words.map_or(0, Record::floor))
}

/// What a counter has without what has been put back, where that can be told, and its record.
async fn read_left(
    transfer: &Transfer<'_>,
    loss: &Loss,
    access: &dyn Access,
) -> Result<(Snapshot, RegisterReply), StoreError> {
    let Target { key, allowance, .. } = transfer.target;
    let mut record = transfer.read_unlocked(access).await?;
    for _ in 0..MAX_ROUNDS {
        let mut found = snapshot::read(access, key, allowance).await?;
        // It is not known when a lag was first noticed, so a snapshot may include what was put
        // back. A lockout is raised, and not added to.
        if matches!(loss.extent, Extent::Since(_)) || key.meter().is_none() {
            return Ok((found, record));
        }
        let before = record;
        record = transfer.read_unlocked(access).await?;
        if record.version == before.version {
            let added = Record::of(record.words).amount();
            found.used = found.used.saturating_add_signed(-added);
            return Ok((found, record));
        }
    }
    Err(transfer::kept_changing())
}

impl Seeder {
    pub(super) fn transfer<'a>(
        &'a self,
        record: &'a Key,
        lifetime: Millis,
        target: Target<'a>,
    ) -> Transfer<'a> {
        Transfer {
            seeder: self,
            record,
            lifetime,
            target,
            floor: Record::floor,
        }
    }

    pub(super) async fn restore(
        &self,
        shortfall: &Shortfall,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let Shortfall {
            key, remembered, ..
        } = shortfall;
        if shortfall.is_small() {
            let due = shortfall.heard.plus(NOTE_WAIT);
            access.pause(due.since(access.now()).min(NOTE_WAIT)).await;
        }
        let loss = self.last_loss(key, access.now(), access).await?;
        let latest = remembered.latest;
        let is_hit =
            |loss: &Loss| latest.snapshot.as_of < loss.before && !loss.has_spared(latest.heard);
        // A bucket may have had a higher rate for a while, unseen by this replica.
        let is_bucket = key
            .meter()
            .is_some_and(|it| it.algorithm == Algorithm::TokenBucket);
        match loss.filter(|loss| is_hit(loss)) {
            // The fall came first, and the sweep has a newer count.
            Some(loss) if loss.came_after(shortfall.heard) => {}
            Some(loss) => {
                let found = Some(shortfall.found);
                if self.put_back(key, remembered, found, &loss, access).await? {
                    access.report_loss(&loss.cause, 1);
                }
            }
            None if is_bucket && !access.may_evict() => {}
            None => self.put_back_evicted(shortfall, access).await?,
        }
        match shortfall.lowering {
            Some(lowering) => self.note(key, lowering, access).await,
            None => Ok(()),
        }
    }

    /// A refund would find nothing to take from, and a cost would look like a part of what is left.
    pub(super) async fn prepare_write_back(
        &self,
        key: &Key,
        failed_at: UnixTime,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let loss = self.last_loss(key, failed_at, access).await?;
        let Some(loss) = loss.filter(|_| self.restores) else {
            return Ok(());
        };
        match self.remembered(key) {
            Some(remembered) if remembered.latest.heard < loss.before => {
                if self.put_back(key, &remembered, None, &loss, access).await? {
                    access.report_loss(&loss.cause, 1);
                }
            }
            Some(_) => {}
            // Another replica may remember it.
            None => {
                let wait = loss.before.plus(NOTICE_TIME).since(access.now());
                if wait > 0 {
                    access.pause(wait.min(NOTICE_TIME)).await;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn sweep(&self, loss: &Loss, access: &dyn Access) {
        self.restore_follow_records(loss, access).await;
        self.restore_marks(loss, access).await;
        self.restore_notes(loss, access).await;
        let restored = AtomicU64::new(0);
        let mut remembers_any = false;
        let entries = self.memory.on_node(access.node_of(&loss.canary), access);
        let put_back = |(key, remembered): (Key, Remembered)| {
            remembers_any = true;
            let restored = &restored;
            async move {
                if access.is_closing() {
                    return;
                }
                let is_near_loss = |lowering: &Lowering| !loss.came_after(lowering.heard);
                if let Some(lowering) = remembered.last_lowering().filter(is_near_loss) {
                    _ = retry(access, || self.explain(&key, lowering, loss, access)).await;
                }
                let attempt = || self.put_back(&key, &remembered, None, loss, access);
                if retry(access, attempt).await == Ok(true) {
                    restored.fetch_add(1, Relaxed);
                }
            }
        };
        entries.for_each_concurrent(SWEEP_WIDTH, put_back).await;
        self.restore_histories(loss, access).await;
        self.restore_estimates(loss, access).await;
        self.canaries.end_sweep();
        let restored = restored.into_inner();
        access.report_loss(&loss.cause, restored);
        // Calls or other replicas may have put them all back first.
        if remembers_any {
            tracing::warn!(
                cause = loss.cause,
                restored_counters = restored,
                "the counters that this replica remembers are back in the store"
            );
        }
    }

    /// Whether a server whose canary is gone has lost everything. If it has, a count that is found
    /// there is known to be new. That is not so behind a proxy with several servers, for example.
    pub(super) async fn extent_of(&self, loss: &Loss, access: &dyn Access) -> Extent {
        // The records that other replicas made for this loss may have expired.
        let is_old = access.now().since(loss.before) > RECORD_LIFETIME / 2;
        if is_old || access.may_evict() {
            return Extent::SomeKeys;
        }
        let mut entries = self.memory.on_node(access.node_of(&loss.canary), access);
        let mut samples = Vec::new();
        while samples.len() < SAMPLES
            && let Some((key, each)) = entries.next().await
        {
            if each.latest.heard < loss.before && each.latest.snapshot.used > 0 {
                samples.push((key, each));
            }
        }
        let checks: Vec<_> = (samples.iter())
            .map(|(key, each)| self.has_survived(key, each, loss, access))
            .collect();
        let survivors = join_all(checks).await;
        // One may have been spent again since.
        match survivors.into_iter().filter(|&it| it).count() {
            0 => Extent::Everything,
            1 if samples.len() > 2 => Extent::Everything,
            _ => Extent::SomeKeys,
        }
    }

    async fn has_survived(
        &self,
        key: &Key,
        remembered: &Remembered,
        loss: &Loss,
        access: &dyn Access,
    ) -> bool {
        let found = snapshot::read(access, key, remembered.allowance).await;
        if !found.is_ok_and(|found| 2 * found.used >= remembered.latest.snapshot.used) {
            return false;
        }
        // Unless another replica has put it back.
        let record = transfer::read(access, &self.keys.restore_key(key, loss.id)).await;
        record.is_ok_and(|record| Record::of(record.words).amount() == 0)
    }

    /// Offers what is remembered from before a loss. `found` is the count that a call has met
    /// since. Returns whether this replica changed the counter.
    async fn put_back(
        &self,
        key: &Key,
        remembered: &Remembered,
        found: Option<u64>,
        loss: &Loss,
        access: &dyn Access,
    ) -> Result<bool, StoreError> {
        let candidates = Candidates::of(key, remembered, loss, found.is_some());
        let Some(newest) = candidates.newest() else {
            return Ok(false);
        };
        let record_key = self.keys.restore_key(key, loss.id);
        let transfer_of = |snapshot| {
            let target = Target::of_snapshot(key, remembered.allowance, snapshot, access.now());
            self.transfer(&record_key, RECORD_LIFETIME, target)
        };
        let mut left = found.unwrap_or(u64::MAX);
        let mut known = None;
        if !candidates.is_all_lost() {
            let (counter, record) = read_left(&transfer_of(newest), loss, access).await?;
            // A later violation can lengthen a lockout without being counted.
            let is_cut_short =
                key.meter().is_none() && counter.end().plus(END_MARGIN) < newest.end();
            left = if is_cut_short {
                0
            } else {
                left.min(counter.used)
            };
            known = Some(record);
        }

        let Some((offer, newest)) = candidates.offer(left, access.now()) else {
            return Ok(false);
        };
        let transfer = transfer_of(newest);
        let plan = |stored| offer.offered_to(stored, transfer.target);
        let outcome = transfer.run(access, known, plan).await?;
        let record = outcome.words.map(Record::of);
        if let Some(record) = record.filter(|record| record.kind != Kind::Lowering) {
            // Another replica may have put it back a while ago, and it may have been lowered since.
            let back_at = match outcome.is_changed {
                true => access.now(),
                false => loss.before,
            };
            self.refresh_after_loss(key, newest, record.count, back_at);
        }
        Ok(outcome.is_changed)
    }

    /// Tells the other replicas that a fall at about the time of a loss was this replica's doing.
    pub(super) async fn explain(
        &self,
        key: &Key,
        lowering: Lowering,
        loss: &Loss,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        // A reset outranks every count before it, and a correction is in the record already.
        if lowering.is_reset() || lowering.is_correction {
            return Ok(());
        }
        let target = Target::of_lowering(key, lowering, access.now());
        let plan = |stored: Option<Stored>| {
            // What was put back before the lowering cannot have been put back because of it.
            let is_earlier = |stored: Stored| {
                let written_at = access.now().minus(stored.age);
                Record::of(stored.words).amount() != 0 && written_at < lowering.sent
            };
            match stored.is_some_and(is_earlier) {
                true => None,
                false => Record::of_lowering(lowering).offered_to(stored, target),
            }
        };
        let record_key = self.keys.restore_key(key, loss.id);
        let transfer = self.transfer(&record_key, RECORD_LIFETIME, target);
        transfer.run(access, None, plan).await.map(drop)
    }

    /// Dates a count that has been put back, so that it is not taken for one from before this loss
    /// again. The counter had at least that much at `back_at`.
    pub(super) fn refresh_after_loss(
        &self,
        key: &Key,
        old: Snapshot,
        count: u64,
        back_at: UnixTime,
    ) {
        let snapshot = Snapshot {
            used: count,
            reset: old.end().since(back_at),
            as_of: back_at,
        };
        let seen = Seen {
            snapshot,
            heard: back_at,
        };
        self.refresh(key, seen);
    }
}
