//! What the store loses is put back, once, and nothing else is.

use super::super::Checked;
use super::super::history::{Entry, Origin, Purpose, node_of, unix};
use super::super::scenario::{Loss, LossKind, MS, Micros};
use super::{Counter, TOO_LITTLE, TOO_MUCH, added, count_after, is_for};
use crate::algorithm::State;
use crate::counters::{Debt, DebtKind};
use crate::model::{Algorithm, Align, EarlySettle, EstimateReply, LockoutOp, Op, RateOp, Reply};

fn taken_back(entry: &Entry) -> i64 {
    match entry.op {
        Op::Rate(_, RateOp::Undo { cost, .. } | RateOp::Refund { cost }) => cost.get() as i64,
        _ => 0,
    }
}

fn is_reset(entry: &Entry) -> bool {
    entry.op.is_reset() && entry.reply.is_some() && !matches!(entry.origin, Origin::Seed(_))
}

impl Counter<'_> {
    /// What is put back makes up a count that the counter had since a replica last heard of it.
    pub(super) fn is_put_back_once(&self) -> Checked {
        let history = self.history;
        let key = self.key.as_str();
        let refill = i64::from(self.key.meter().unwrap().algorithm == Algorithm::TokenBucket);
        let mistaken = added(&self.before, Purpose::Restore);
        let left = history
            .lost
            .as_ref()
            .and_then(|lost| lost.left.get(self.key));
        let (Some(loss), Some(left), Some(last)) =
            (history.scenario.loss, left, self.before.last())
        else {
            // Only a lowering whose replica died, or lost its reply, can leave no note.
            let is_unnoted = |entry: &&Entry| {
                let lowers = entry.op.as_rate().is_some_and(|(_, op)| {
                    matches!(
                        op,
                        RateOp::Reset | RateOp::Undo { .. } | RateOp::Refund { .. }
                    )
                });
                lowers && (entry.in_doubt || !self.stays(entry.worker))
            };
            let is_excused = self.before.iter().any(is_unnoted) || self.has_broken_transfer();
            require!(
                TOO_MUCH,
                mistaken <= 0 || is_excused,
                "{key} was never lost, and got {mistaken}"
            );
            return Ok(());
        };
        if let Some(reset) = self.after.iter().rposition(|entry| is_reset(entry)) {
            let since = added(&self.after[reset..], Purpose::Restore);
            let entry = self.after[reset];
            let is_excused =
                entry.in_doubt || !self.stays(entry.worker) || self.has_broken_transfer();
            require!(
                "a reset is not undone",
                since <= 0 || is_excused,
                "{key} got {since}"
            );
            return Ok(());
        }

        let read = Op::Rate(last.op.as_rate().unwrap().0, RateOp::READ);
        let left = left.clone().step(self.key, &read, unix(loss.at));
        let left = left.verdict().unwrap().used as i64;
        let restored = left + added(&self.after, Purpose::Restore);
        let spent_since: i64 = (self.after.iter())
            .filter(|it| !is_for(it, Purpose::Restore))
            .map(|it| it.recorded as i64)
            .sum();

        // What was heard since the last look cannot be told from a count since the loss, unless it
        // is the larger.
        let mut known_at = self.last_known(|_| loss.at);
        let newest = self.counts_since(known_at.unwrap_or(0)).into_iter().min();
        let verified_at = self.last_known(|worker| self.last_look(worker, loss.at));
        let peak = self
            .counts_since(verified_at.unwrap_or(0))
            .into_iter()
            .max();
        if newest <= Some(spent_since) || newest.map(|count| 2 * count) < peak {
            known_at = verified_at;
        }
        // An evicted counter is put back by the replica that meets it, from its own memory.
        if loss.kind == LossKind::Eviction {
            known_at = known_at.min(self.oldest_memory_put_back().or(known_at));
        }
        let counts = self.counts_since(known_at.unwrap_or(0));
        let most = counts.iter().copied().max().unwrap_or(0).max(left);
        let least = counts.iter().copied().min().unwrap_or(0);
        if self.is_lag_unseen() {
            require!(
                TOO_MUCH,
                restored <= most + left + refill,
                "{key} got {restored}"
            );
            return Ok(());
        }
        let ever = self.counts_since(0).into_iter().max().unwrap_or(0);
        let lowered = self.after.iter().filter(|it| !is_for(it, Purpose::Restore));
        let lowered: i64 = lowered.map(|entry| taken_back(entry)).sum();
        // The counter is then raised to its old count, whatever has happened to it since.
        let most = if self.has_broken_transfer() {
            ever + spent_since + lowered
        } else {
            most
        };
        require!(
            TOO_MUCH,
            restored <= most + refill,
            "{key} was put back to {restored}, and had {counts:?}"
        );

        if verified_at.is_none() || loss.kind == LossKind::Eviction || self.has_broken_transfer() {
            return Ok(());
        }
        // Where a loss may have left something, a count that is found later may be that.
        let is_total = matches!(loss.kind, LossKind::Empty { .. }) && !history.scenario.may_evict;
        let is_exact = is_total && 2 * spent_since < least;
        // A late note may take back what was put back by mistake before the loss.
        let unseen = lowered + mistaken.max(0) + if is_exact { 0 } else { spent_since };
        require!(
            TOO_LITTLE,
            restored + unseen + refill >= least,
            "{key} was put back to {restored}, and had {counts:?}"
        );
        require!(
            "never in silence",
            restored == left || !history.loss_reports.is_empty(),
            "{key}"
        );
        Ok(())
    }

    /// A lockout that a replica knew outlasts a loss, and none comes back that was lifted.
    pub(super) fn lockout_is_put_back(&self) -> Checked {
        let history = self.history;
        let key = self.key.as_str();
        let peek = |state: &State| {
            let op = Op::Lockout(LockoutOp::Peek);
            match state.clone().step(self.key, &op, unix(history.ended)) {
                Reply::Lockout(reply) => reply,
                other => unreachable!("a lockout gave {other:?}"),
            }
        };
        let last = peek(&history.store[self.key]);
        let entries: Vec<_> = self.entries().collect();
        let is_lifted = |entry: &Entry| {
            let has_cleared = matches!(entry.reply, Some(Reply::Lockout(it)) if it.cleared);
            is_reset(entry) || has_cleared && !matches!(entry.origin, Origin::Seed(_))
        };

        let is_known = |entry: &Entry| !entry.in_doubt && self.stays(entry.worker);
        let lifted = entries.iter().rposition(|it| is_lifted(it) && is_known(it));
        let has_started =
            |entry: &&&&Entry| matches!(entry.reply, Some(Reply::Lockout(it)) if it.started);
        let violations = entries[lifted.unwrap_or(0)..].iter().filter(has_started);
        let most = violations.count() as u64;
        require!(
            "a reset is not undone",
            last.violations <= most || self.is_lag_unseen() || self.has_broken_transfer(),
            "{key} has {last:?}, after {most} violations"
        );

        let loss = history.scenario.loss;
        let Some(loss) = loss.filter(|it| it.kind != LossKind::Eviction) else {
            return Ok(());
        };
        let Some(verified_at) = self.last_known(|worker| self.last_look(worker, loss.at)) else {
            return Ok(());
        };
        let since = || entries.iter().filter(|it| it.at >= verified_at);
        if since().any(|it| is_lifted(it)) || self.is_lag_unseen() {
            return Ok(());
        }
        let call = since().find(|it| it.after.is_some()).unwrap();
        let known = peek(call.after.as_ref().unwrap());
        // A replica counts a wait from the sending of its call, and lets 2 s of it go.
        let delays = since().map(|it| (it.at - it.sent) / MS);
        let slack = 2000 + delays.max().unwrap();
        require!(
            TOO_LITTLE,
            last.violations >= known.violations && last.wait + slack >= known.wait,
            "{key} has {last:?}, and had {known:?}"
        );
        Ok(())
    }

    /// A settle finds the estimate of a long counter, or the hold's replica then takes that off.
    pub(super) fn estimate_is_put_back(&self) -> Checked {
        let history = self.history;
        let (Some(loss), [saved]) = (history.scenario.loss, &self.before[..]) else {
            return Ok(());
        };
        let Origin::Debt(Debt {
            kind: DebtKind::SaveEstimate { hold, estimate },
            ..
        }) = &saved.origin
        else {
            return Ok(());
        };
        let has_looked = self.last_look(saved.worker, loss.at) > 0 && self.stays(saved.worker);
        let is_remembered = hold.counter.key.is_long()
            && !estimate.cost.is_zero()
            && saved.heard.is_some_and(|heard| heard < loss.at)
            && loss.at + 3000 * MS < saved.at + hold.max_hold * MS;
        let is_lost = history.is_lost_before(self.key, usize::MAX)
            && matches!(loss.kind, LossKind::Empty { .. });
        if !(has_looked && is_remembered && is_lost && history.scenario.faults.is_none()) {
            return Ok(());
        }
        let key = self.key.as_str();
        let restored = self.after.iter().find(|it| is_for(it, Purpose::Restore));
        let Some(restored) = restored else {
            return Err(format!("{TOO_MUCH}: the estimate {key} is gone"));
        };
        if restored.reply == Some(Reply::Estimate(EstimateReply::Settled(EarlySettle::Paid))) {
            let undo = RateOp::Undo {
                cost: estimate.cost,
                receipt: estimate.receipt,
            };
            let is_undo = |it: &Entry| {
                it.key == hold.counter.key
                    && it.op == hold.counter.op(undo)
                    && is_for(it, Purpose::Restore)
            };
            let is_undone = history.journal.iter().any(is_undo);
            require!(TOO_MUCH, is_undone, "the estimate {key} stays charged");
        }
        Ok(())
    }

    /// A copy looks well if the first replica to write its canary has seen no beat that it lacks.
    /// One from before the first beat looks empty.
    fn is_lag_unseen(&self) -> bool {
        let history = self.history;
        let Some(Loss {
            at,
            kind: LossKind::Lag(lag),
        }) = history.scenario.loss
        else {
            return false;
        };
        let replica = |entry: &Entry| entry.worker / history.scenario.workers;
        let is_write = |it: &&Entry| matches!(it.reply, Some(Reply::Register(it)) if it.swapped);
        let writes = || self.canary_calls().filter(is_write);
        let first_lost = writes().find(|it| it.at >= at.saturating_sub(lag));
        let next_writer = writes().find(|it| it.at >= at).map(replica);
        let has_seen_it = |entry: &Entry| {
            first_lost.is_some_and(|lost| (lost.at..at).contains(&entry.at))
                && !entry.in_doubt
                && Some(replica(entry)) == next_writer
        };
        let looks_empty = writes().all(|it| it.at >= at.saturating_sub(lag));
        let is_hit = history.is_lost_before(self.key, usize::MAX);
        is_hit && (!self.canary_calls().any(has_seen_it) || looks_empty)
    }

    /// The reads and writes of the canary of this counter's node.
    fn canary_calls(&self) -> impl Iterator<Item = &Entry> {
        let node = |key| node_of(key, self.history.scenario.seed);
        self.history.registers.iter().filter(move |entry| {
            entry.key.as_str().contains(":canary:") && node(&entry.key) == node(self.key)
        })
    }

    /// When a worker's replica last found the canary well, a round before the loss. It had found
    /// all canaries well by then, unless another's server failed it.
    fn last_look(&self, worker: usize, lost_at: Micros) -> Micros {
        let workers = self.history.scenario.workers;
        let is_own = |it: &&Entry| it.worker / workers == worker / workers && !it.in_doubt;
        let is_well = |it: &&Entry| {
            it.at < lost_at && matches!(it.reply, Some(Reply::Register(it)) if it.version > 0)
        };
        let looks = self.canary_calls().filter(is_own).filter(is_well);
        let sent = looks.map(|it| it.sent).max();
        sent.unwrap_or(0).saturating_sub(200 * MS)
    }

    /// When the last store call was sent whose reply a lasting replica had by a time of its own.
    fn last_known(&self, time_of: impl Fn(usize) -> Micros) -> Option<Micros> {
        let is_known = |entry: &&&Entry| {
            self.stays(entry.worker)
                && entry
                    .heard
                    .is_some_and(|heard| heard < time_of(entry.worker))
        };
        let sent = self.before.iter().filter(is_known).map(|it| it.sent).max();
        sent.map(|sent| sent.saturating_sub(2 * MS))
    }

    /// Of the replicas that put something back, when the one with the oldest memory last asked.
    fn oldest_memory_put_back(&self) -> Option<Micros> {
        let workers = self.history.scenario.workers;
        let last_asked = |restoring: &&Entry| {
            let is_own = |it: &&&Entry| it.worker / workers == restoring.worker / workers;
            let heard = self.before.iter().filter(|it| it.heard.is_some());
            let sent = heard.filter(is_own).map(|it| it.sent).max();
            sent.unwrap_or(0).saturating_sub(2 * MS)
        };
        let restoring = self.after.iter().filter(|it| is_for(it, Purpose::Restore));
        restoring.map(last_asked).min()
    }

    /// The counts that the counter had from the first store call after a time until the loss.
    ///
    /// Calls that were in flight together may be taken in either order. Only the counts of an
    /// aligned window that is in use are ordered by the store's clock.
    fn counts_since(&self, time: Micros) -> Vec<i64> {
        let meter = self.key.meter().unwrap();
        let is_aligned =
            meter.algorithm == Algorithm::FixedWindow && meter.window.align() != Align::FirstHit;
        let may_be_later = |entry: &Entry| {
            let is_ordered = is_aligned && count_after(entry) > Some(0);
            entry.at >= time || (!is_ordered && entry.heard >= Some(time))
        };
        let calls = self.before.iter().filter(|it| it.after.is_some());
        let calls = calls.filter(|it| may_be_later(it));
        calls.filter_map(|entry| count_after(entry)).collect()
    }
}
