//! Adds a count to a counter once, however many replicas race.
//!
//! A store call has one key, so the counter cannot hold a note of what it has been given. That
//! note is a *record*, in a register of its own. A transfer takes three calls:
//!
//! 1. Swap the record for one that includes the count, and lock it. One replica wins.
//! 2. Change the counter.
//! 3. Unlock the record. The other replicas have waited for that, so none sees the count missing.
//!
//! If the winner dies or loses its reply, the record stays locked, and nobody knows whether step 2
//! happened. The next replica then raises the counter to the least that it must have. That is
//! harmless either way, and loses at most what the counter had of its own.

use super::snapshot::Target;
use super::{Access, Seeder};
use crate::model::{
    Align, Cost, Key, LockoutOp, Millis, Op, RateOp, RegisterOp, RegisterReply, Reply, StoreError,
};

/// A record that has been locked for this long has lost its owner.
const LOCK_LIFETIME: Millis = 2000;
const LONGEST_PAUSE: Millis = 100;
/// Enough to outwait a lock.
pub(super) const MAX_ROUNDS: usize = 50;

pub(super) type Words = [u64; 3];

/// The record of a transfer that was called off.
const BLANK: Words = [0; 3];

/// A record, as it is in the store.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub words: Words,
    /// How long ago it was written.
    pub age: Millis,
}

/// The next record, and what it takes to make the counter agree with it.
pub(super) struct Step {
    pub words: Words,
    pub change: Option<Op>,
}

pub(super) struct Transfer<'a> {
    pub seeder: &'a Seeder,
    pub record: &'a Key,
    pub lifetime: Millis,
    pub target: Target<'a>,
    /// The least that the counter has once a record's transfer is done.
    pub floor: fn(Words) -> u64,
}

pub(super) struct Outcome {
    pub words: Option<Words>,
    /// Whether this replica has changed the counter.
    pub is_changed: bool,
}

impl Transfer<'_> {
    /// `plan` is given the record, and says what to do, if anything. Without `known`, it is first
    /// given none: most records are new, so that saves a read.
    pub(super) async fn run(
        &self,
        access: &dyn Access,
        known: Option<RegisterReply>,
        plan: impl Fn(Option<Stored>) -> Option<Step>,
    ) -> Result<Outcome, StoreError> {
        let mut is_guess = known.is_none();
        let mut found = known.unwrap_or_default();
        for _ in 0..MAX_ROUNDS {
            if found.is_locked {
                found = self.outwait(access, found).await?;
                continue;
            }
            let stored = stored(found);
            let Some(step) = plan(stored) else {
                if !std::mem::take(&mut is_guess) {
                    return Ok(Outcome {
                        words: stored.map(|stored| stored.words),
                        is_changed: false,
                    });
                }
                found = read(access, self.record).await?;
                continue;
            };
            let locks = step.change.is_some();
            let claim = self.swap(access, found.version, step.words, locks).await?;
            if claim.swapped {
                if let Some(change) = step.change {
                    self.finish(access, change, claim, found.words).await?;
                }
                return Ok(Outcome {
                    words: Some(step.words),
                    is_changed: locks,
                });
            }
            is_guess = false;
            found = claim;
        }
        Err(kept_changing())
    }

    /// The record, once no transfer is under way.
    pub(super) async fn read_unlocked(
        &self,
        access: &dyn Access,
    ) -> Result<RegisterReply, StoreError> {
        let mut found = read(access, self.record).await?;
        for _ in 0..MAX_ROUNDS {
            if !found.is_locked {
                return Ok(found);
            }
            found = self.outwait(access, found).await?;
        }
        Err(kept_changing())
    }

    /// Waits a little for a lock, or finishes the transfer of an owner that is gone.
    async fn outwait(
        &self,
        access: &dyn Access,
        locked: RegisterReply,
    ) -> Result<RegisterReply, StoreError> {
        if locked.age < LOCK_LIFETIME {
            access.pause((locked.age / 2).min(LONGEST_PAUSE)).await;
            return read(access, self.record).await;
        }
        let target = Target {
            spent_at: self.target.spent_at.min(access.now().minus(locked.age)),
            ..self.target
        };
        let raise = target.raise_to((self.floor)(locked.words));
        access.apply(target.key, &[raise]).await?;
        self.swap(access, locked.version, locked.words, false).await
    }

    /// Steps 2 and 3. `before` is the record to go back to if the counter refuses the change.
    async fn finish(
        &self,
        access: &dyn Access,
        change: Op,
        claim: RegisterReply,
        before: Words,
    ) -> Result<(), StoreError> {
        let changed = self.change(access, change, claim.words).await;
        let words = match &changed {
            Ok(()) => claim.words,
            Err(StoreError::NotApplied(_) | StoreError::Key(_)) => before,
            Err(StoreError::PerhapsApplied(_)) => return changed,
        };
        let mut unlocked = self.swap(access, claim.version, words, false).await;
        if unlocked.is_err() {
            unlocked = self.swap(access, claim.version, words, false).await;
        }
        changed.and(unlocked.map(drop))
    }

    async fn change(
        &self,
        access: &dyn Access,
        change: Op,
        words: Words,
    ) -> Result<(), StoreError> {
        let target = self.target;
        let mut ops = vec![change];
        // A lockout is lowered by clearing it first.
        if change == Op::Lockout(LockoutOp::Reset) {
            ops.push(target.raise_to((self.floor)(words)));
        }
        let replies = self.seeder.change(target.key, &ops, access).await?;
        let (Some(meter), Reply::Rate(reply)) = (target.key.meter(), replies[0]) else {
            return Ok(());
        };
        // A call since the loss may have opened a `first_hit` window anew. The count would then
        // last a whole window from that call, so the window is opened again at its true start.
        let true_end = target.spent_at.plus(meter.window.millis());
        let is_late = access.now().plus(reply.verdict.reset) > true_end.plus(LOCK_LIFETIME);
        if meter.window.align() == Align::FirstHit && target.wait > 0 && is_late {
            let reopen = RateOp::Add {
                cost: Cost::new(reply.verdict.used),
                spent_at: Some(target.spent_at),
            };
            let ops = [RateOp::READ, RateOp::Reset, reopen].map(|op| target.rate(op));
            // The count is in, so a failure here must not have it added again.
            if let Ok(replies) = access.apply(target.key, &ops).await
                && let Some(found) = replies[0].verdict()
                && let Some(rest) = target.correction(reply.verdict.used as i64, found.used as i64)
            {
                _ = access.apply(target.key, &[rest]).await;
            }
        }
        Ok(())
    }

    async fn swap(
        &self,
        access: &dyn Access,
        version: u16,
        words: Words,
        is_locked: bool,
    ) -> Result<RegisterReply, StoreError> {
        let op = RegisterOp::swap(version, words, is_locked, self.lifetime);
        apply(access, self.record, op).await
    }
}

pub(super) fn kept_changing() -> StoreError {
    StoreError::NotApplied("other replicas kept changing the record of a carried count".into())
}

pub(super) fn stored(reply: RegisterReply) -> Option<Stored> {
    (reply.words != BLANK).then_some(Stored {
        words: reply.words,
        age: reply.age,
    })
}

pub(super) async fn read(access: &dyn Access, key: &Key) -> Result<RegisterReply, StoreError> {
    apply(access, key, RegisterOp::Read).await
}

pub(super) async fn apply(
    access: &dyn Access,
    key: &Key,
    op: RegisterOp,
) -> Result<RegisterReply, StoreError> {
    match access.apply(key, &[Op::Register(op)]).await?[0] {
        Reply::Register(reply) => Ok(reply),
        other => unreachable!("a register gave {other:?}"),
    }
}
