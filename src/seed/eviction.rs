//! Puts back one counter that has gone while its server's canary is well.
//!
//! A reset or a refund at another replica looks just the same. So the replica that lowers a count
//! leaves a *note* in the counter's record, and a memory that is older than the note is not used.
//! A note that comes too late takes back what was put back by mistake.

use futures_util::StreamExt;

use super::canary::Loss;
use super::exchange::has_plunged;
use super::memory::Remembered;
use super::offer::count_now;
use super::recent::Entry;
use super::record::{Kind, Record};
use super::restore::{NOTE_WAIT, RECORD_LIFETIME};
use super::snapshot::Target;
use super::transfer::{self, Step, Stored};
use super::{Access, Job, Lowering, SWEEP_WIDTH, Seeder, Shortfall, retry};
use crate::model::{Algorithm, Allowance, Key, MAX_WINDOW_MS, Millis, StoreError, UnixTime};

/// How far replicas' clocks may be apart.
const CLOCK_SKEW: Millis = 250;
/// How late a note may come, and still correct a count that was put back by mistake.
const NOTE_DELAY: Millis = 10_000;
/// How long the note of a lifted lockout is kept. Few lockouts are longer.
const NOTE_OF_LOCKOUT: Millis = 31 * 24 * 3_600_000;

/// A note may be slower than the replica that sees its lowering, so an eviction is not reported
/// until that has had its time.
pub(super) async fn report_eviction(record: &Key, access: &dyn Access) -> Result<(), StoreError> {
    access.pause(NOTE_WAIT).await;
    let found = transfer::read(access, record).await?;
    if found.version == 0 || Record::of(found.words).count > 0 {
        access.report_loss("the store has evicted or deleted a counter", 1);
    }
    Ok(())
}

/// How long a memory from before a lowering can be of use.
fn note_lifetime(key: &Key, allowance: Allowance) -> Millis {
    let Some(meter) = key.meter() else {
        return NOTE_OF_LOCKOUT;
    };
    let windows = match meter.algorithm {
        Algorithm::TokenBucket => 2 * allowance.capacity.div_ceil(allowance.rate.max(1)),
        _ => 2,
    };
    windows
        .saturating_mul(meter.window.millis())
        .min(2 * MAX_WINDOW_MS)
}

/// What it takes to write a lowering into a record, unless that has something newer.
fn note_step(
    stored: Option<Stored>,
    lowering: Lowering,
    kind: Kind,
    target: Target,
    now: UnixTime,
) -> Option<Step> {
    let mut note = Record::cleared_by(lowering, kind);
    let mut change = None;
    if let Some(stored) = stored {
        let old = Record::of(stored.words);
        // A replica that saw the fall before this note may have put its older memory back.
        let is_since = now.minus(stored.age) >= lowering.sent;
        let is_stale = old.kind == Kind::Note || old.as_of < lowering.heard.plus(CLOCK_SKEW);
        let explains =
            !has_plunged(old.count, lowering.from) && has_plunged(old.count, lowering.to);
        note.as_of = note.as_of.max(old.as_of);
        if is_since && is_stale && explains {
            change = target.correction(old.amount(), 0);
            // That replica has since heard the count that it put back.
            if change.is_some() {
                note.as_of = note.as_of.max(now);
            }
        } else if old.as_of >= lowering.heard {
            return None;
        } else if stored.age < NOTE_DELAY && kind == Kind::Note {
            // The note that does explain it may still come.
            note.count = old.count;
            note.base = old.base;
        }
    }
    Some(Step {
        words: note.words(),
        change,
    })
}

impl Seeder {
    pub(super) async fn put_back_evicted(
        &self,
        shortfall: &Shortfall,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let Shortfall {
            key, remembered, ..
        } = shortfall;
        let now = access.now();
        let snapshot = remembered.latest.snapshot;
        let Some(count) = count_now(key, remembered, remembered.latest, now) else {
            return Ok(());
        };
        let base = match shortfall.is_new_count {
            true => 0,
            false => shortfall.found,
        };
        let record_key = self.note_key(key);
        let target = Target::of_snapshot(key, remembered.allowance, snapshot, now);
        let plan = |stored: Option<Stored>| {
            let mut new = Record::offer(count, base, snapshot.as_of);
            let mut added = 0;
            if let Some(stored) = stored {
                let old = Record::of(stored.words);
                let is_note = old.kind == Kind::Note && old.as_of != remembered.lowered_at();
                let skew = if is_note { CLOCK_SKEW } else { 0 };
                if old.as_of.plus(skew) >= new.as_of {
                    return None;
                }
                // Another replica has put back an older count for the same eviction.
                let written_at = access.now().minus(stored.age);
                let is_in_found =
                    written_at > remembered.latest.heard && shortfall.found as i64 >= old.amount();
                let is_since = written_at >= shortfall.heard.minus(1);
                if old.kind == Kind::Certain && (is_since || is_in_found) {
                    added = old.amount();
                    new.base = new.base.min(old.base);
                }
            }
            Some(Step {
                words: new.words(),
                change: target.correction(added, new.amount()),
            })
        };
        let transfer = self.transfer(&record_key, remembered.expiry().since(now), target);
        let is_changed = transfer.run(access, None, plan).await?.is_changed;
        if is_changed {
            self.refresh_after_loss(key, snapshot, count, access.now());
            self.leave_job(Job::ReportEviction(record_key));
        }
        Ok(())
    }

    /// Writes again the notes that a server has lost. Their counters may be on another, where a
    /// replica with an older memory would take a reset for an eviction.
    pub(super) async fn restore_notes(&self, loss: &Loss, access: &dyn Access) {
        let node = access.node_of(&loss.canary);
        let has_note = |each: &Remembered| each.noted_lowering().is_some();
        let write_again = |(key, remembered): (Key, Remembered)| {
            let is_lost = access.node_of(&self.note_key(&key)) == node;
            let is_needed = is_lost && access.node_of(&key) != node && !access.is_closing();
            async move {
                if let Some(lowering) = remembered.noted_lowering().filter(|_| is_needed) {
                    _ = retry(access, || self.write_note(&key, lowering, access)).await;
                }
            }
        };
        let noted = self.memory.chosen(has_note, access);
        noted.for_each_concurrent(SWEEP_WIDTH, write_again).await;
    }

    /// The record of a counter's notes and evictions.
    fn note_key(&self, key: &Key) -> Key {
        self.keys.restore_key(key, [0; 2])
    }

    async fn write_note(
        &self,
        key: &Key,
        lowering: Lowering,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        let target = Target::of_lowering(key, lowering, access.now());
        let record_key = self.note_key(key);
        let lifetime = note_lifetime(key, lowering.allowance);
        let plan = |stored| note_step(stored, lowering, Kind::Note, target, access.now());
        let transfer = self.transfer(&record_key, lifetime, target);
        transfer.run(access, None, plan).await.map(drop)
    }

    pub(super) async fn note(
        &self,
        key: &Key,
        lowering: Lowering,
        access: &dyn Access,
    ) -> Result<(), StoreError> {
        // One note may stand for several lowerings, on both sides of a loss.
        if let Some(last) = self.last_lowering(key)
            && let Some(loss) = self.canaries.recent_loss(key, last.heard, access)
        {
            self.explain(key, last, &loss, access).await?;
        }
        if !lowering.looks_like_eviction {
            return Ok(());
        }
        self.write_note(key, lowering, access).await?;
        if !lowering.is_urgent() {
            return Ok(());
        }
        // This look at the canary also shows that the lowering came before any later loss.
        let loss = self.last_loss(key, lowering.heard, access).await?;
        if loss.as_ref().is_none_or(|loss| loss.before < lowering.sent) {
            self.keep_as_earlier(key, lowering.heard);
        }
        let is_recent = |loss: &Loss| lowering.heard.since(loss.before) < RECORD_LIFETIME;
        if let Some(loss) = loss.filter(|loss| lowering.is_reset() && is_recent(loss)) {
            let record_key = self.keys.restore_key(key, loss.id);
            let target = Target::of_lowering(key, lowering, access.now());
            let plan = |stored| note_step(stored, lowering, Kind::Certain, target, access.now());
            let transfer = self.transfer(&record_key, RECORD_LIFETIME, target);
            transfer.run(access, None, plan).await?;
        }
        Ok(())
    }
}
