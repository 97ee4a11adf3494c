//! What a worker owes the store for calls that are already answered: give-backs, rebates and late costs.
//!
//! Each names its window, so it is harmless however late it lands. It is sent at most once: again only if the store
//! certainly did not record it. A key's debts go ahead of its next store call. Those of quiet keys are sent a few at
//! a time, and fewer when the store slows down, so that live calls keep their deadlines.

use std::collections::VecDeque;

use indexmap::IndexMap;

use super::Tally;
use crate::model::{
    Action, Algorithm, Align, Key, MAX_COUNT, Meter, Micros, Millis, Now, Operation, StoreError,
};

/// Past this many, the keys furthest from their limit are dropped, an eighth at a time.
const MAX_DEBTS: usize = 65_536;
const RETRY_INTERVAL: Micros = 100_000;
/// Bounds on the store calls in flight that carry debts.
const LEAST_PACE: usize = 4;
const MOST_PACE: usize = 128;
/// A store call that takes this much longer than the quickest has waited in a queue.
const QUEUEING: Micros = 2000;

#[derive(Default)]
pub(super) struct Debts {
    by_key: IndexMap<Key, Owed, foldhash::fast::RandomState>,
    count: usize,
    /// Keys that go first, even in a pause: theirs have not been tried, and may be for a node that is well.
    untried: VecDeque<Key>,
    /// Where the search for the next key to send goes on.
    cursor: usize,
    in_flight: usize,
    /// How far `in_flight` may go above [`LEAST_PACE`].
    pace: usize,
    quickest: Option<Micros>,
    paused_until: Micros,
}

/// One key's debts, oldest first.
#[derive(Default)]
pub(super) struct Owed {
    /// Each with the time by which its window is certainly over.
    debts: Vec<(Operation, Millis)>,
    /// The share of the key's limit that was used, as last seen.
    fullness: f32,
}

impl Owed {
    pub(super) fn len(&self) -> usize {
        self.debts.len()
    }

    pub(super) fn operations(&self) -> impl Iterator<Item = Operation> {
        self.debts.iter().map(|(operation, _)| *operation)
    }

    fn cost(&self) -> u64 {
        self.operations()
            .fold(0, |sum, operation| sum.saturating_add(operation.cost))
    }
}

impl Debts {
    pub(super) fn keys(&self) -> usize {
        self.by_key.len()
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.by_key.contains_key(key)
    }

    pub(super) fn frees_room(&self, key: &Key) -> bool {
        let frees = |operation: Operation| matches!(operation.action, Action::GiveBack(_));
        self.by_key
            .get(key)
            .is_some_and(|owed| owed.operations().any(frees))
    }

    pub(super) fn add(
        &mut self,
        key: &Key,
        operation: Operation,
        used: u64,
        now: Now,
        tally: &mut Tally,
    ) {
        if operation.action == Action::Refund {
            return self.refund(key, operation.cost);
        }
        let (meter, allowance) = (key.meter(), operation.allowance);
        let owed = self.by_key.entry(key.clone()).or_default();
        owed.fullness = used as f32 / allowance.capacity as f32;
        let joins = |debt: &Operation| {
            debt.allowance == allowance && can_join(meter, debt, operation.action)
        };
        // Debts of two or three kinds can alternate, as give-backs and confirmations do in a burst.
        // A sliding counter's costs last for two windows, and a bucket's until it has refilled.
        let over =
            now.unix + allowance.capacity.div_ceil(allowance.rate).max(2) * meter.window.millis();
        if let Some((debt, until)) = owed
            .debts
            .iter_mut()
            .rev()
            .take(4)
            .find(|(debt, _)| joins(debt))
        {
            (debt.cost, *until) = ((debt.cost + operation.cost).min(MAX_COUNT), over);
            return;
        }
        if owed.debts.is_empty() {
            owed.debts.reserve_exact(1);
        }
        owed.debts.push((operation, over));
        self.count += 1;
        if self.count > MAX_DEBTS {
            self.shed(tally);
        }
    }

    /// Up to `most` of a key's debts, for a store call whose result goes to [`Self::conclude`].
    pub(super) fn take(&mut self, key: &Key, most: usize, now: Now) -> Option<Box<Owed>> {
        let mut owed = self.by_key.swap_remove(key)?;
        self.count -= owed.len();
        owed.debts.retain(|&(_, over)| over > now.unix);
        if owed.len() > most {
            self.count += owed.len() - most;
            self.by_key.insert(
                key.clone(),
                Owed {
                    debts: owed.debts.split_off(most),
                    ..owed
                },
            );
        }
        self.in_flight += usize::from(owed.len() > 0);
        (owed.len() > 0).then(|| Box::new(owed))
    }

    pub(super) fn conclude(
        &mut self,
        key: &Key,
        owed: Owed,
        error: Option<&StoreError>,
        sent: Micros,
        now: Now,
        tally: &mut Tally,
    ) {
        if error.is_some() {
            self.pause(now.steady);
        }
        if let Some(StoreError::NotApplied(_)) = error {
            return self.put_back(key, owed);
        }
        self.in_flight -= 1;
        let Some(error) = error else {
            let late = owed
                .operations()
                .filter(|operation| matches!(operation.action, Action::Late(_)));
            tally.written_back = late.fold(tally.written_back, |sum, operation| {
                sum.saturating_add(operation.cost)
            });
            let took = now.steady - sent;
            let quickest = *self
                .quickest
                .insert(self.quickest.map_or(took, |quickest| quickest.min(took)));
            self.pace = if took > quickest + QUEUEING {
                self.pace * 7 / 8
            } else {
                (self.pace + 1).min(MOST_PACE)
            };
            return;
        };
        let lost = if let StoreError::Key(_) = error {
            &mut tally.debts_dropped
        } else {
            &mut tally.debts_in_doubt
        };
        *lost = lost.saturating_add(owed.cost());
    }

    /// For debts that were taken, and certainly not recorded.
    pub(super) fn put_back(&mut self, key: &Key, mut owed: Owed) {
        self.in_flight -= 1;
        self.count += owed.len();
        let newer = self.by_key.entry(key.clone()).or_default();
        owed.debts.append(&mut newer.debts);
        *newer = Owed {
            fullness: owed.fullness.max(newer.fullness),
            ..owed
        };
    }

    /// The store has failed, so quiet keys wait, and then start slowly.
    pub(super) fn pause(&mut self, now: Micros) {
        (self.pace, self.quickest) = (0, None);
        if now >= self.paused_until {
            self.paused_until = now + RETRY_INTERVAL;
        }
    }

    pub(super) fn try_soon(&mut self, key: Key) {
        self.untried
            .extend((self.untried.len() < MAX_DEBTS).then_some(key));
    }

    /// A key whose debts should go now. A busy key's go with its next store call.
    pub(super) fn next_due(&mut self, now: Micros, is_busy: impl Fn(&Key) -> bool) -> Option<Key> {
        if self.in_flight >= LEAST_PACE + self.pace {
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
        (0..keys.min(MOST_PACE)).find_map(|_| {
            self.cursor = (self.cursor + 1) % keys;
            self.by_key
                .get_index(self.cursor)
                .map(|(key, _)| key)
                .filter(|key| !is_busy(key))
                .cloned()
        })
    }

    pub(super) fn next_retry(&self, now: Micros) -> Option<Micros> {
        (self.keys() > 0 && now < self.paused_until).then_some(self.paused_until)
    }

    /// A refund names no window, so it is never sent late. It only comes off the costs that are still owed.
    fn refund(&mut self, key: &Key, mut cost: u64) {
        let Some(Owed { debts, .. }) = self.by_key.get_mut(key) else {
            return;
        };
        for (debt, _) in debts
            .iter_mut()
            .rev()
            .filter(|(debt, _)| matches!(debt.action, Action::Late(_)))
        {
            (debt.cost, cost) = (
                debt.cost.saturating_sub(cost),
                cost.saturating_sub(debt.cost),
            );
        }
        self.count -= debts.extract_if(.., |(debt, _)| debt.cost == 0).count();
    }

    fn shed(&mut self, tally: &mut Tally) {
        let mut fullness: Vec<f32> = self.by_key.values().map(|owed| owed.fullness).collect();
        let mut excess = fullness.len() / 8 + 1;
        let (_, &mut cut, _) = fullness.select_nth_unstable_by(excess - 1, f32::total_cmp);
        // Of the keys that are exactly at the cut, only as many go as are needed.
        excess -= fullness.iter().filter(|&&each| each < cut).count();
        self.by_key.retain(|_, owed| {
            let goes = owed.fullness < cut || owed.fullness == cut && excess > 0;
            if goes {
                excess -= usize::from(owed.fullness == cut);
                self.count -= owed.len();
                tally.debts_dropped = tally.debts_dropped.saturating_add(owed.cost());
            }
            !goes
        });
    }
}

/// Whether one debt can carry the costs of both.
fn can_join(meter: Meter, debt: &Operation, later: Action) -> bool {
    let earlier = debt.action;
    let ((Action::Late(earlier), Action::Late(later))
    | (Action::Overdraw(earlier), Action::Overdraw(later))) = (earlier, later)
    else {
        return earlier == later;
    };
    let grain = match (meter.algorithm, meter.window.align()) {
        (Algorithm::FixedWindow | Algorithm::SlidingCounter, Align::Epoch) => meter.window.millis(),
        // Every calendar window, in any time zone, starts on a quarter of an hour.
        (_, Align::Calendar) => 900_000,
        // These have no common windows, so a cost may count as this much older than it is.
        _ => meter.window.millis() / 64,
    };
    // Until a bucket has refilled a cost, a later one that is dated like it leaves the bucket just the same.
    let refill_time =
        u128::from(debt.cost) * u128::from(meter.window.millis()) / u128::from(debt.allowance.rate);
    let is_refilling = meter.algorithm == Algorithm::TokenBucket
        && u128::from(later.saturating_sub(earlier)) <= refill_time;
    is_refilling || earlier / grain == later / grain
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Counted, KeyFormat, Overdraft};
    use crate::store::contract::START;
    use crate::store::contract::generate::{allowance, meter};

    const NOW: Now = Now {
        steady: 0,
        unix: START,
    };

    fn key(name: usize) -> Key {
        let entries = [(&b"k"[..], Counted::Value(&name.to_le_bytes()))];
        KeyFormat::default().key(meter(Algorithm::FixedWindow, 60), b"d", entries)
    }

    fn owe(debts: &mut Debts, name: usize, action: Action, used: u64, tally: &mut Tally) {
        debts.add(
            &key(name),
            Operation::new(action, 2, allowance(100, Overdraft::Refuse)),
            used,
            NOW,
            tally,
        );
    }

    #[test]
    fn past_the_bound_the_keys_furthest_from_their_limit_are_dropped_and_counted() {
        let (mut debts, mut tally) = <(Debts, Tally)>::default();
        let used = |name: usize| if name.is_multiple_of(4) { 99 } else { 2 };
        (0..100_000).for_each(|name| {
            owe(
                &mut debts,
                name,
                Action::Late(START),
                used(name),
                &mut tally,
            )
        });
        assert!(
            debts.keys() <= MAX_DEBTS && (0..100_000).step_by(4).all(|name| debts.has(&key(name)))
        );
        assert_eq!(tally.debts_dropped, 2 * (100_000 - debts.keys() as u64));
    }

    #[test]
    fn costs_are_summed_by_window_and_a_refund_comes_off_the_newest() {
        let (mut debts, mut tally) = <(Debts, Tally)>::default();
        let late = |offset| Action::Late(START + offset);
        for action in [
            late(0),
            late(59_999),
            late(60_000),
            late(60_001),
            Action::Refund,
        ] {
            owe(&mut debts, 0, action, 0, &mut tally);
        }
        let owed = debts.take(&key(0), 10, NOW).unwrap();
        assert_eq!(
            owed.operations()
                .map(|it| (it.action, it.cost))
                .collect::<Vec<_>>(),
            [(late(0), 4), (late(60_000), 2)]
        );
    }

    #[test]
    fn a_pause_does_not_hold_up_what_has_not_been_tried() {
        let (mut debts, mut tally) = <(Debts, Tally)>::default();
        (0..1000).for_each(|name| owe(&mut debts, name, Action::Late(START), 0, &mut tally));
        debts.pause(0);
        debts.try_soon(key(500));
        assert_eq!(
            [(); 2].map(|()| debts.next_due(1, |_| false)),
            [Some(key(500)), None]
        );
    }

    /// The store takes `service` for each call, one at a time, and is `round_trip` away.
    fn write_back(keys: usize, service: Micros, round_trip: Micros) -> (Micros, Micros) {
        let (mut debts, mut tally) = <(Debts, Tally)>::default();
        (0..keys).for_each(|name| owe(&mut debts, name, Action::Late(START), 0, &mut tally));
        let (mut flights, mut now, mut free_at, mut longest) = (VecDeque::new(), NOW, 0, 0);
        loop {
            while let Some(key) = debts.next_due(now.steady, |_| false) {
                free_at = now.steady.max(free_at) + service;
                flights.push_back((
                    debts.take(&key, 10, now).unwrap(),
                    key,
                    now.steady,
                    free_at + round_trip,
                ));
            }
            let Some((owed, key, sent, done)) = flights.pop_front() else {
                return (now.steady, longest);
            };
            (now.steady, longest) = (done, longest.max(done - sent));
            debts.conclude(&key, *owed, None, sent, now, &mut tally);
        }
    }

    #[test]
    fn write_back_is_quick_on_a_distant_store_and_gentle_on_a_slow_one() {
        assert!(write_back(10_000, 10, 9000).0 < 2_000_000);
        assert!(write_back(1000, 600, 100).1 < 8000);
    }
}
