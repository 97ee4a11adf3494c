//! The debts that a worker has yet to pay, by key and in order.
//!
//! A key's debts go at the head of its next store call. Those of quiet keys are sent a few at a
//! time, and fewer when the store slows down, so that live calls keep their deadlines. A debt is
//! sent again if the store certainly did not apply it, or if applying it twice does no harm.
//!
//! Costs of one key and window are summed, so an outage takes memory for each key and not for each
//! call. Past a bound, the smallest costs of the shortest windows are dropped.

use std::collections::VecDeque;
use std::time::Duration;

use indexmap::IndexMap;

use super::{CounterRef, Debt, DebtKind, Ticket};
use crate::algorithm::period_at;
use crate::model::{
    Algorithm, Align, Allowance, Cost, Key, Millis, Overdraft, SteadyTime, StoreError, UnixTime,
};

const MAX_DEBTS: usize = 65_536;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// Bounds on the store calls in flight that carry debts.
const LEAST_PACE: usize = 4;
const MOST_PACE: usize = 128;
/// A store call that takes this much longer than the quickest has waited in a queue.
const QUEUEING: Duration = Duration::from_millis(2);
/// How many of a key's newest debts a new one is compared with. Several kinds can alternate.
const MERGE_DEPTH: usize = 4;

/// What has become of debts, in hits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DebtStats {
    /// Admitted by `local`, and now recorded by the store.
    pub written_back: Cost,
    /// Given up, because there were too many or their key cannot be used.
    pub dropped: Cost,
    /// Sent in a store call that got no reply.
    pub in_doubt: Cost,
}

#[cfg(test)]
#[derive(Default)]
pub(crate) struct DebtLog {
    pub added: Vec<Debt>,
    pub expired: Vec<Debt>,
}

/// A debt in the queue.
pub(super) struct Owed {
    pub debt: Debt,
    pub watcher: Option<Ticket>,
    /// Whether an earlier attempt may have been applied.
    pub was_in_doubt: bool,
    /// After this, paying it would change nothing.
    expires: UnixTime,
}

impl Owed {
    pub(super) fn new(debt: Debt, watcher: Option<Ticket>) -> Self {
        let expires = debt.at.plus(debt.lifetime());
        Self {
            debt,
            watcher,
            was_in_doubt: false,
            expires,
        }
    }

    /// Debts are dropped in this order. A lockout or a slot ranks by how long it lasts.
    fn importance(&self) -> (Millis, Cost) {
        let length = match (&self.debt.kind, self.debt.counter()) {
            (_, Some(counter)) => counter.meter.window.millis(),
            (DebtKind::FreeSlot { max_hold, .. } | DebtKind::FreeLateSlot { max_hold, .. }, _) => {
                *max_hold
            }
            _ => self.debt.lifetime(),
        };
        (length, self.debt.cost())
    }
}

#[derive(Default)]
pub(super) struct DebtQueue {
    by_key: IndexMap<Key, VecDeque<Owed>, foldhash::fast::RandomState>,
    count: usize,
    /// Keys that go first, even in a pause. Their debts have not been tried, and may be for a node
    /// that is well.
    untried: VecDeque<Key>,
    /// Where the search for the next key to send goes on.
    cursor: usize,
    /// The store calls in flight that carry debts.
    in_flight: usize,
    /// How far `in_flight` may go above [`LEAST_PACE`].
    pace: usize,
    quickest_call: Option<Duration>,
    paused_until: SteadyTime,
    pub stats: DebtStats,
    #[cfg(test)]
    pub log: DebtLog,
}

impl DebtQueue {
    pub(super) fn keys(&self) -> usize {
        self.by_key.len()
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.by_key.contains_key(key)
    }

    /// Whether a good login is waiting to clear this key.
    pub(super) fn has_reset(&self, key: &Key) -> bool {
        let clears = |owed: &Owed| {
            matches!(
                owed.debt.kind,
                DebtKind::ResetCounter(_) | DebtKind::ClearViolations { .. }
            )
        };
        self.by_key
            .get(key)
            .is_some_and(|debts| debts.iter().any(clears))
    }

    /// Whether a key has a write-back, or a debt that arose before a failure at this time.
    pub(super) fn has_late(&self, key: &Key, failed_at: UnixTime) -> bool {
        let is_late = |owed: &Owed| owed.debt.is_write_back() || owed.debt.at <= failed_at;
        let debts = self.by_key.get(key);
        debts.is_some_and(|debts| debts.iter().any(is_late))
    }

    /// The limit that a key's debts are on, if it is a counter.
    pub(super) fn allowance(&self, key: &Key) -> Option<Allowance> {
        let first = self.by_key.get(key)?.front()?;
        Some(first.debt.counter()?.allowance)
    }

    pub(super) fn add(&mut self, owed: Owed) {
        #[cfg(test)]
        self.log.added.push(owed.debt.clone());
        let debts = self.by_key.entry(owed.debt.key().clone()).or_default();
        if debts.capacity() == 0 {
            debts.reserve_exact(1);
        }
        self.count -= debts.len();
        append(debts, owed);
        self.count += debts.len();
        if self.count > MAX_DEBTS {
            self.shed();
        }
    }

    /// Up to `most` of a key's debts, for a store call. If there are any, its end must go to
    /// [`Self::record_call`].
    pub(super) fn take(&mut self, key: &Key, most: usize, now: UnixTime) -> Vec<Owed> {
        let mut taken = Vec::new();
        let Some(debts) = self.by_key.get_mut(key) else {
            return taken;
        };
        while taken.len() < most
            && let Some(owed) = debts.pop_front()
        {
            self.count -= 1;
            if owed.expires > now || owed.watcher.is_some() {
                taken.push(owed);
            } else {
                #[cfg(test)]
                self.log.expired.push(owed.debt);
            }
        }
        if debts.is_empty() {
            self.by_key.swap_remove(key);
        }
        self.in_flight += usize::from(!taken.is_empty());
        taken
    }

    /// A store call with debts has ended, or is overdue. Its speed sets the pace of the next.
    pub(super) fn record_call(&mut self, succeeded: bool, sent: SteadyTime, now: SteadyTime) {
        self.in_flight -= 1;
        if !succeeded {
            return self.pause(now);
        }
        let took = now.since(sent);
        let quickest = self
            .quickest_call
            .map_or(took, |quickest| quickest.min(took));
        self.quickest_call = Some(quickest);
        if took > quickest + QUEUEING {
            self.pace = self.pace * 7 / 8;
        } else {
            self.pace = (self.pace + 1).min(MOST_PACE);
        }
    }

    pub(super) fn paid(&mut self, debt: &Debt) {
        if let DebtKind::Charge { cost, .. } | DebtKind::ChargeHold { cost, .. } = debt.kind {
            self.stats.written_back = self.stats.written_back + cost;
        }
    }

    /// Takes back the debts of a store call that failed, as far as they may be sent again.
    pub(super) fn failed(
        &mut self,
        key: &Key,
        mut debts: Vec<Owed>,
        error: &StoreError,
        now: SteadyTime,
    ) {
        for owed in &mut debts {
            owed.was_in_doubt |= matches!(error, StoreError::PerhapsApplied(_));
        }
        debts.retain(|Owed { debt, .. }| match error {
            _ if !debt.is_worth_retrying() => false,
            StoreError::NotApplied(_) => true,
            StoreError::PerhapsApplied(_) => {
                self.stats.in_doubt = self.stats.in_doubt + debt.cost();
                debt.is_safe_to_repeat()
            }
            StoreError::Key(_) => {
                self.stats.dropped = self.stats.dropped + debt.cost();
                false
            }
        });
        if !debts.is_empty() {
            self.pause(now);
            self.put_first(key, debts);
        }
    }

    /// The store has failed, so quiet keys wait, and then start slowly.
    fn pause(&mut self, now: SteadyTime) {
        self.pace = 0;
        self.quickest_call = None;
        if now >= self.paused_until {
            self.paused_until = now + RETRY_INTERVAL;
        }
    }

    pub(super) fn try_soon(&mut self, key: Key) {
        if self.untried.len() < MAX_DEBTS {
            self.untried.push_back(key);
        }
    }

    /// A key whose debts should go now. Those of a busy key go with its next store call. `waiting`
    /// keys have been given out already, and are not in flight yet.
    pub(super) fn next_due(
        &mut self,
        now: SteadyTime,
        waiting: usize,
        is_busy: impl Fn(&Key) -> bool,
    ) -> Option<Key> {
        if self.in_flight + waiting >= LEAST_PACE + self.pace {
            return None;
        }
        while let Some(key) = self.untried.pop_front() {
            if self.has(&key) && !is_busy(&key) {
                return Some(key);
            }
        }
        if now < self.paused_until {
            return None;
        }
        let keys = self.by_key.len();
        for _ in 0..keys.min(MOST_PACE) {
            self.cursor = (self.cursor + 1) % keys;
            let (key, _) = self.by_key.get_index(self.cursor)?;
            if !is_busy(key) {
                return Some(key.clone());
            }
        }
        None
    }

    pub(super) fn next_retry(&self, now: SteadyTime) -> Option<SteadyTime> {
        (self.keys() > 0 && now < self.paused_until).then_some(self.paused_until)
    }

    fn put_first(&mut self, key: &Key, debts: Vec<Owed>) {
        self.count += debts.len();
        let newer = self.by_key.entry(key.clone()).or_default();
        newer.reserve_exact(if newer.is_empty() { debts.len() } else { 0 });
        for owed in debts.into_iter().rev() {
            newer.push_front(owed);
        }
    }

    /// Brings the queue down to seven eighths of its bound.
    fn shed(&mut self) {
        self.shed_holds();
        let excess = self.count.saturating_sub(MAX_DEBTS / 8 * 7);
        if excess > 0 {
            self.shed_least_important(excess);
        }
        self.by_key.retain(|_, debts| !debts.is_empty());
    }

    /// Holds cannot be summed, so they go first. The settle of a dropped hold charges its real cost
    /// in full. An estimate of one hit is usually meant to stand, so it becomes a plain charge.
    fn shed_holds(&mut self) {
        for debts in self.by_key.values_mut() {
            self.count -= debts.len();
            for owed in std::mem::take(debts) {
                match &owed.debt.kind {
                    DebtKind::ChargeHold {
                        hold,
                        cost: Cost::ONE,
                    } => {
                        let counter = hold.counter.clone();
                        let kind = DebtKind::Charge {
                            counter,
                            cost: Cost::ONE,
                            overdraft: Overdraft::Refuse,
                        };
                        append(
                            debts,
                            Owed::new(
                                Debt {
                                    at: owed.debt.at,
                                    kind,
                                },
                                None,
                            ),
                        );
                    }
                    DebtKind::ChargeHold { cost, .. } => {
                        self.stats.dropped = self.stats.dropped + *cost;
                    }
                    _ => debts.push_back(owed),
                }
            }
            debts.shrink_to_fit();
            self.count += debts.len();
        }
    }

    /// Of equals, a key's newest go first. Its oldest settles are those whose slots the store has.
    fn shed_least_important(&mut self, excess: usize) {
        let mut ranks: Vec<_> = self
            .by_key
            .values()
            .flatten()
            .map(Owed::importance)
            .collect();
        let (_, &mut cut, _) = ranks.select_nth_unstable(excess - 1);
        let mut ties_to_drop = excess - ranks.iter().filter(|&&rank| rank < cut).count();
        for debts in self.by_key.values_mut() {
            for owed in std::mem::take(debts).into_iter().rev() {
                let rank = owed.importance();
                if rank > cut || (rank == cut && ties_to_drop == 0) {
                    debts.push_front(owed);
                    continue;
                }
                ties_to_drop -= usize::from(rank == cut);
                self.count -= 1;
                self.stats.dropped = self.stats.dropped + owed.debt.cost();
            }
            debts.shrink_to_fit();
        }
    }
}

/// Adds a debt to those of its key, as part of an earlier one if that comes to the same.
fn append(debts: &mut VecDeque<Owed>, mut new: Owed) {
    let mergeable = debts
        .iter_mut()
        .rev()
        .take(MERGE_DEPTH)
        .take_while(|old| !matches!(old.debt.kind, DebtKind::ResetCounter(_)))
        .filter(|old| old.watcher.is_none() && new.watcher.is_none());
    for old in mergeable {
        if merge(&mut old.debt, &mut new.debt) {
            // The sum may take a bucket longer to refill than either part.
            let of_sum = old.debt.at.plus(old.debt.lifetime());
            old.expires = old.expires.max(new.expires).max(of_sum);
            return;
        }
    }
    debts.push_back(new);
}

/// Moves as much of `new` into `old` as it can. Returns whether that was all of it.
fn merge(old: &mut Debt, new: &mut Debt) -> bool {
    use DebtKind::{Charge, Refund, Rollback};
    let times = [old.at, new.at];
    match (&mut old.kind, &mut new.kind) {
        (
            Charge { overdraft: one, .. },
            Charge {
                overdraft: other, ..
            },
        ) if one != other => false,
        (
            Charge {
                counter, cost: sum, ..
            },
            Charge { cost, .. },
        )
        | (Refund { counter, cost: sum }, Refund { cost, .. })
            if count_alike(counter, *sum, times) =>
        {
            *sum = *sum + *cost;
            true
        }
        (
            Rollback {
                cost: sum,
                receipt: one,
                ..
            },
            Rollback {
                cost,
                receipt: other,
                ..
            },
        ) if one == other => {
            *sum = *sum + *cost;
            true
        }
        (Charge { counter, cost, .. }, Refund { .. })
            if counter.meter.is_billing_period() && !count_alike(counter, *cost, times) =>
        {
            false
        }
        (Charge { cost: charged, .. }, Refund { cost: refunded, .. }) => {
            let cancelled = (*charged).min(*refunded);
            *charged = *charged - cancelled;
            *refunded = *refunded - cancelled;
            refunded.is_zero()
        }
        _ => false,
    }
}

/// Whether a later cost may be dated like an earlier one of `earlier_cost`.
fn count_alike(counter: &CounterRef, earlier_cost: Cost, [earlier, later]: [UnixTime; 2]) -> bool {
    let window = counter.meter.window;
    if counter.meter.is_billing_period() {
        // After a change of the anchor, the open period ends elsewhere. Then a cost may count as
        // this much older than it is.
        const GRAIN: Millis = 900_000;
        let period = period_at(window, counter.allowance.anchoring(), earlier);
        return (period.start..period.end).contains(&later) && later.since(earlier) < GRAIN;
    }
    let grain = match (counter.meter.algorithm, window.align()) {
        (Algorithm::FixedWindow | Algorithm::SlidingCounter, Align::Epoch) => window.millis(),
        // Every calendar window, in any time zone, starts on a quarter of an hour.
        (_, Align::Calendar) => 900_000,
        // These have no common windows, so a cost may count as this much older than it is.
        _ => window.millis() / 64,
    };
    // Until a bucket has refilled a cost, a later one leaves it the same whichever date it has.
    let refill_time = u128::from(earlier_cost.get()) * u128::from(window.millis())
        / u128::from(counter.allowance.rate);
    let is_refilling = counter.meter.algorithm == Algorithm::TokenBucket
        && u128::from(later.since(earlier)) <= refill_time;
    is_refilling || earlier.0 / grain == later.0 / grain
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::counters::{Hold, OnSuccess};
    use crate::model::{Counted, HoldId, KeyFormat, Op, RateOp};
    use crate::store::contract::START;
    use crate::store::contract::generate::{allowance, meter};

    const NOW: UnixTime = UnixTime(START);

    fn counter(name: usize, seconds: u64) -> CounterRef {
        let meter = meter(Algorithm::FixedWindow, seconds);
        let entries = [(&b"k"[..], Counted::Value(&name.to_le_bytes()))];
        let key = KeyFormat::default().key(meter, b"d", entries);
        CounterRef {
            key,
            meter,
            allowance: allowance(100),
            remember: true,
            watch: None,
        }
    }

    fn owe(queue: &mut DebtQueue, after: Millis, kind: DebtKind) {
        queue.add(Owed::new(
            Debt {
                at: NOW.plus(after),
                kind,
            },
            None,
        ));
    }

    fn charge(counter: CounterRef, cost: u64) -> DebtKind {
        DebtKind::Charge {
            counter,
            cost: Cost::new(cost),
            overdraft: Overdraft::Charge,
        }
    }

    fn ops(queue: &mut DebtQueue, key: &Key) -> Vec<RateOp> {
        let taken = queue.take(key, MAX_DEBTS, NOW);
        let ops = taken.iter().map(|owed| owed.debt.op(NOW));
        ops.filter_map(|op: Op| op.as_rate())
            .map(|(_, op)| op)
            .collect()
    }

    fn add(cost: u64, after: Millis) -> RateOp {
        RateOp::Add {
            cost: Cost::new(cost),
            spent_at: Some(NOW.plus(after)),
        }
    }

    #[test]
    fn past_the_bound_the_smallest_costs_of_the_shortest_windows_are_dropped_and_counted() {
        let mut queue = DebtQueue::default();
        let seconds = |name: usize| if name.is_multiple_of(8) { 3600 } else { 60 };
        let cost = |name: usize| if name % 8 == 1 { 99 } else { 2 };
        for name in 0..100_000 {
            owe(
                &mut queue,
                0,
                charge(counter(name, seconds(name)), cost(name)),
            );
        }
        assert!(queue.keys() <= MAX_DEBTS);
        for name in (0..100_000).filter(|name| name % 8 < 2) {
            assert!(queue.has(&counter(name, seconds(name)).key), "{name}");
        }
        assert_eq!(
            queue.stats.dropped.get(),
            2 * (100_000 - queue.keys() as u64)
        );
    }

    #[test]
    fn past_the_bound_estimates_of_one_hit_are_summed_and_larger_ones_left_to_their_settles() {
        let mut queue = DebtQueue::default();
        let counter = counter(0, 60);
        let hold = Arc::new(Hold {
            estimate_key: KeyFormat::default().estimate_key(&counter.key, HoldId(1)),
            counter: counter.clone(),
            max_hold: 1000,
            on_success: OnSuccess::Nothing,
            settled_locally: Default::default(),
        });
        for number in 0..=MAX_DEBTS {
            let cost = Cost::new(if number < 10 { 500 } else { 1 });
            owe(
                &mut queue,
                0,
                DebtKind::ChargeHold {
                    hold: hold.clone(),
                    cost,
                },
            );
        }
        assert_eq!(
            ops(&mut queue, &counter.key),
            [add(MAX_DEBTS as u64 - 9, 0)]
        );
        assert_eq!(queue.stats.dropped.get(), 5000);
    }

    #[test]
    fn costs_are_summed_by_window_and_a_refund_comes_off_the_newest() {
        let mut queue = DebtQueue::default();
        for after in [0, 59_999, 60_000, 60_001] {
            owe(&mut queue, after, charge(counter(0, 60), 2));
        }
        let refund = DebtKind::Refund {
            counter: counter(0, 60),
            cost: Cost::new(2),
        };
        owe(&mut queue, 60_002, refund);
        assert_eq!(
            ops(&mut queue, &counter(0, 60).key),
            [add(4, 0), add(2, 60_000)]
        );
    }

    #[test]
    fn a_cost_is_not_summed_with_one_from_before_a_reset() {
        let mut queue = DebtQueue::default();
        owe(&mut queue, 0, charge(counter(0, 60), 2));
        owe(&mut queue, 1, DebtKind::ResetCounter(counter(0, 60)));
        owe(&mut queue, 2, charge(counter(0, 60), 3));
        assert_eq!(
            ops(&mut queue, &counter(0, 60).key),
            [add(2, 0), RateOp::Reset, add(3, 2)]
        );
    }

    #[test]
    fn a_pause_does_not_hold_up_what_has_not_been_tried() {
        let mut queue = DebtQueue::default();
        for name in 0..1000 {
            owe(&mut queue, 0, charge(counter(name, 60), 2));
        }
        queue.pause(SteadyTime::START);
        queue.try_soon(counter(500, 60).key);
        let due = [(); 2].map(|()| queue.next_due(SteadyTime::START, 0, |_| false));
        assert_eq!(due, [Some(counter(500, 60).key), None]);
    }

    /// Writes back to a store that takes `service` for each call, one at a time, and is
    /// `round_trip` away. Returns the time for all, and that of the slowest call.
    fn write_back(keys: usize, service: Duration, round_trip: Duration) -> (Duration, Duration) {
        let mut queue = DebtQueue::default();
        for name in 0..keys {
            owe(&mut queue, 0, charge(counter(name, 60), 2));
        }
        let mut in_flight = VecDeque::new();
        let mut now = SteadyTime::START;
        let mut store_is_free_at = now;
        let mut slowest = Duration::ZERO;
        loop {
            while let Some(key) = queue.next_due(now, 0, |_| false) {
                queue.take(&key, 10, NOW);
                store_is_free_at = now.max(store_is_free_at) + service;
                in_flight.push_back((now, store_is_free_at + round_trip));
            }
            let Some((sent, done)) = in_flight.pop_front() else {
                return (now.since(SteadyTime::START), slowest);
            };
            now = done;
            slowest = slowest.max(done.since(sent));
            queue.record_call(true, sent, now);
        }
    }

    #[test]
    fn write_back_is_quick_on_a_distant_store_and_gentle_on_a_slow_one() {
        let micros = Duration::from_micros;
        assert!(write_back(10_000, micros(10), micros(9000)).0 < Duration::from_secs(2));
        assert!(write_back(1000, micros(600), micros(100)).1 < micros(8000));
    }
}
