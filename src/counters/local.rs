//! The failure policy `local`: counting in this process while the store is slow or away.
//!
//! The workers of a process share one table. It holds a copy of the last state that the store gave
//! for each recent key. When the store fails, counting goes on from that copy, and each replica
//! admits its share of what was left. A long counter is copied only then, from the reply that
//! `seed` has kept for it.
//!
//! Slots cannot be copied, because a reply does not give their ids. So they start from none. A
//! request's settle may reach another replica, which cannot free the slot here. Such a slot is
//! freed by some other request's settle, or lapses after the time that such holds usually last.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use foldhash::fast::FixedState;

use super::debt::LocalSettle;
use super::{CounterRef, Debt, DebtKind, Ending, Hold};
use crate::algorithm::table::{Eviction, Rank, Table};
use crate::algorithm::{Lockout, State};
use crate::model::{
    Allowance, Cost, Estimate, EstimateOp, EstimateReply, HoldId, Key, LockoutOp, LockoutReply,
    Millis, Op, RateOp, RateReply, Reply, SlotOp, SlotReply, UnixTime,
};
use crate::seed::{LastReply, Seeder};

/// Half are kept for unspent counters, so the 100,000 most recent of each kind are there. Logs are
/// the largest, at about 164 bytes each, and this many of them stay under 32 MiB.
const REMEMBERED_KEYS: usize = 202_000;
/// For this long after a local admission, the store may lack costs that are being written back.
const WRITE_BACK_TIME: Millis = 2000;
/// A local slot that no settle frees lasts for twice the usual hold, and at least this long.
const LEAST_SLOT_LIFETIME: Millis = 1000;
/// How long it lasts while the usual hold is not known.
const DEFAULT_SLOT_LIFETIME: Millis = 10_000;
/// Envoy settles a denied request too. For this long after a denial, a settle is taken for that.
const DENIED_SETTLE_TIME: Millis = 250;
const DENIAL_TIMES: usize = 1024;

/// A `concurrent` limit, as `local` needs it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlotLimit {
    pub slots: u64,
    pub max_hold: Millis,
    /// How long the rule's holds have lately lasted.
    pub usual_hold: Option<Millis>,
}

impl SlotLimit {
    fn local_lifetime(self, replicas: u32) -> Millis {
        let lifetime = match self.usual_hold {
            // A sole replica gets every settle.
            _ if replicas == 1 => self.max_hold,
            Some(usual) => (2 * usual).max(LEAST_SLOT_LIFETIME),
            None => DEFAULT_SLOT_LIFETIME,
        };
        lifetime.min(self.max_hold)
    }
}

pub(crate) struct Local {
    table: Table,
    seeder: Arc<Seeder>,
    max_keys: usize,
    replicas: AtomicU32,
    /// In Unix milliseconds, as are the next.
    last_admitted: AtomicU64,
    /// When a slot was last denied here, by a hash of the key.
    slot_denials: Box<[AtomicU64]>,
}

impl Local {
    pub(crate) fn new(max_keys: usize, replicas: u32, seeder: Arc<Seeder>) -> Self {
        Self {
            seeder,
            table: Table::new(max_keys.min(REMEMBERED_KEYS)),
            max_keys,
            replicas: replicas.into(),
            last_admitted: AtomicU64::new(0),
            slot_denials: (0..DENIAL_TIMES).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    pub(crate) fn replicas(&self) -> u32 {
        self.replicas.load(Relaxed)
    }

    pub(crate) fn set_replicas(&self, replicas: u32) {
        self.replicas.store(replicas, Relaxed);
    }

    pub(crate) fn table(&self) -> &Table {
        &self.table
    }

    /// Copies the state that the store has reported.
    pub(super) fn remember(&self, key: &Key, op: &Op, reply: &Reply, now: UnixTime) {
        let store_is_behind = now.0 < self.last_admitted.load(Relaxed) + WRITE_BACK_TIME;
        if let (Op::Rate(allowance, _), Reply::Rate(told), false) = (op, reply, store_is_behind) {
            let reply = LastReply::new(*allowance, told.verdict, now);
            if self.seeder.keep_last_reply(key, reply) {
                return;
            }
        }
        let max_keys = self.max_keys.min(REMEMBERED_KEYS);
        let eviction = Eviction {
            max_keys,
            unspent_share: 2,
            is_copy: true,
        };
        self.update(key, eviction, now, |state| {
            match (state, *op, *reply, key.meter()) {
                (
                    State::Counter(counter),
                    Op::Rate(allowance, _),
                    Reply::Rate(told),
                    Some(meter),
                ) => {
                    if store_is_behind {
                        let own = counter
                            .step(meter.window, allowance, RateOp::READ, now)
                            .verdict;
                        if own.used > told.verdict.used {
                            return ((), Rank::of(own, allowance.capacity));
                        }
                    }
                    counter.copy(meter.window, allowance, told.verdict, now);
                }
                (State::Lockout(lockout), _, Reply::Lockout(told), _) => {
                    *lockout = Lockout::copy_of(told, now);
                }
                _ => {}
            }
            ((), Rank::after(op, reply))
        });
    }

    /// Applies a debt to the copy of its key, since the store may fail before it has the debt.
    /// Write-backs and lockouts began here, so the copy has those already.
    pub(super) fn anticipate(&self, debt: &Debt, now: UnixTime) {
        let (counter, op) = match &debt.kind {
            // The store's receipt means nothing to the copy.
            DebtKind::Rollback { counter, cost, .. } => (counter, RateOp::Refund { cost: *cost }),
            DebtKind::Bill { counter, cost } => (
                counter,
                RateOp::Add {
                    cost: *cost,
                    spent_at: Some(debt.at),
                },
            ),
            DebtKind::ResetCounter(counter) => (counter, RateOp::Reset),
            DebtKind::ClearViolations { key, .. } => {
                self.step(key, debt.op(now), now);
                return;
            }
            _ => return,
        };
        if counter.remember {
            self.step(&counter.key, counter.op(op), now);
        }
    }

    /// The same for the correction of a hold, which follows from the store's `reply` to `paid`.
    /// Whatever part of it [`Self::settle`] has made already is left out.
    pub(super) fn anticipate_follow_ups(
        &self,
        paid: &Debt,
        reply: Reply,
        follow_ups: &[Debt],
        now: UnixTime,
    ) {
        let is_news = match (&paid.kind, reply) {
            (DebtKind::Settle { hold, .. }, Reply::Estimate(reply)) => {
                let done = hold.settled_locally.get();
                if let (Some(LocalSettle::Billed), EstimateReply::Claimed(estimate)) = (done, reply)
                {
                    for rollback in hold.correction(Ending::Cancelled, Some(estimate), now) {
                        self.anticipate(&rollback, now);
                    }
                }
                done.is_none()
            }
            // If the estimate is still here, its settle went to another replica.
            (DebtKind::SaveEstimate { hold, .. }, Reply::Estimate(EstimateReply::Settled(_))) => {
                self.claim_estimate(hold, now).is_some()
            }
            _ => false,
        };
        if is_news {
            for debt in follow_ups {
                self.anticipate(debt, now);
            }
        }
    }

    /// Applies an operation to this replica's share of a rate. Each cost counts once for every
    /// replica, as if all were as busy as this one. With 10 left and 3 replicas, hits take 3, 3, 3
    /// and the last 1: a third, rounded up.
    pub(crate) fn rate(&self, counter: &CounterRef, op: RateOp, now: UnixTime) -> RateReply {
        let replicas = u64::from(self.replicas());
        let scale = |cost: Cost| cost.times(replicas);
        let scaled = match op {
            RateOp::Take { cost, overdraft } => RateOp::Take {
                cost: scale(cost),
                overdraft,
            },
            RateOp::Meet { need } => RateOp::Meet { need: scale(need) },
            RateOp::Peek { need } => RateOp::Peek { need: scale(need) },
            RateOp::Add { cost, spent_at } => RateOp::Add {
                cost: scale(cost),
                spent_at,
            },
            RateOp::Undo { cost, receipt } => RateOp::Undo {
                cost: scale(cost),
                receipt,
            },
            RateOp::Refund { cost } => RateOp::Refund { cost: scale(cost) },
            other => other,
        };
        let rounding = if op.need() == Some(Cost::ZERO) {
            0
        } else {
            replicas - 1
        };
        let capacity = counter.allowance.capacity;
        let allowance = Allowance {
            capacity: capacity + rounding,
            ..counter.allowance
        };
        // After an edit, a counter starts from its predecessor here too.
        let uncarried = (self.seeder).uncarried_count(&counter.key, counter.allowance, now);
        let reply = self.update(&counter.key, self.eviction(), now, |state| {
            if uncarried > 0 && state.expires(&counter.key).is_none_or(|end| end <= now) {
                let carry = RateOp::RaiseTo {
                    count: Cost::new(uncarried),
                    spent_at: now,
                };
                state.step(&counter.key, &Op::Rate(allowance, carry), now);
            }
            let reply = state.step(&counter.key, &Op::Rate(allowance, scaled), now);
            let reply = reply.as_rate().unwrap_or_default();
            (reply, Rank::of(reply.verdict, capacity))
        });
        if reply.receipt.is_some() {
            self.last_admitted.store(now.0, Relaxed);
        }
        reply
    }

    /// Keeps the estimate of a hold that was admitted here, for a settle that comes here too.
    pub(crate) fn save_estimate(&self, hold: &Hold, estimate: Estimate, now: UnixTime) {
        let save = EstimateOp::Save {
            estimate,
            lifetime: hold.max_hold,
        };
        self.step(&hold.estimate_key, Op::Estimate(save), now);
    }

    /// Ends a hold on the local count. Returns whether it was admitted here.
    pub(crate) fn settle(&self, hold: &Hold, ending: Ending, now: UnixTime) -> bool {
        let estimate = self.claim_estimate(hold, now);
        let correction = hold.correction(ending, estimate, now);
        if estimate.is_some() {
            _ = hold.settled_locally.set(LocalSettle::Corrected);
        } else if !correction.is_empty() {
            _ = hold.settled_locally.set(LocalSettle::Billed);
        }
        for debt in correction {
            match debt.op(now) {
                Op::Rate(_, op) => _ = self.rate(&hold.counter, op, now),
                other => _ = self.step(debt.key(), other, now),
            }
        }
        estimate.is_some()
    }

    fn claim_estimate(&self, hold: &Hold, now: UnixTime) -> Option<Estimate> {
        let claim = EstimateOp::Claim {
            leave: None,
            lifetime: 0,
        };
        match self.step(&hold.estimate_key, Op::Estimate(claim), now) {
            Reply::Estimate(EstimateReply::Claimed(estimate)) => Some(estimate),
            _ => None,
        }
    }

    pub(crate) fn lockout(&self, key: &Key, op: LockoutOp, now: UnixTime) -> LockoutReply {
        match self.step(key, Op::Lockout(op), now) {
            Reply::Lockout(reply) => reply,
            other => unreachable!("a lockout gave {other:?}"),
        }
    }

    /// Changes the sum of the demand of this replica's own proxies, and returns it.
    pub(crate) fn add_demand(&self, key: &Key, change: i64, now: UnixTime) -> u64 {
        match self.step(key, Op::AddDemand(change), now) {
            Reply::Demand(sum) => sum,
            other => unreachable!("demand gave {other:?}"),
        }
    }

    /// Applies an operation to this replica's share of the slots.
    pub(crate) fn slots(
        &self,
        key: &Key,
        limit: SlotLimit,
        op: SlotOp,
        now: UnixTime,
    ) -> SlotReply {
        let share = limit.slots.div_ceil(self.replicas().into());
        let op = match op {
            SlotOp::Take { id, .. } => SlotOp::Take {
                id,
                limit: share,
                lifetime: limit.local_lifetime(self.replicas()),
            },
            SlotOp::Peek { .. } => SlotOp::Peek { limit: share },
            other => other,
        };
        let reply = match self.step(key, Op::Slots(op), now) {
            Reply::Slots(reply) => reply,
            other => unreachable!("slots gave {other:?}"),
        };
        if !reply.admitted && matches!(op, SlotOp::Take { .. }) {
            self.slot_denial(key).store(now.0, Relaxed);
        }
        reply
    }

    /// Frees the slot of a hold, if it was admitted here.
    pub(crate) fn free_slot(
        &self,
        key: &Key,
        limit: SlotLimit,
        id: HoldId,
        now: UnixTime,
    ) -> SlotReply {
        self.slots(key, limit, SlotOp::Free { id, timed: false }, now)
    }

    /// A settle has come for this subject, but it has no slot here. Other replicas get the settles
    /// of this one's slots in turn, so the oldest is freed, if it is old enough to have ended. So
    /// are any that are older than holds last.
    pub(crate) fn free_for_other_replica(&self, key: &Key, limit: SlotLimit, now: UnixTime) {
        let follows_denial = now.0 < self.slot_denial(key).load(Relaxed) + DENIED_SETTLE_TIME;
        if follows_denial || self.replicas() == 1 {
            return;
        }
        // When a slot of this age lapses.
        let of_age = |age: Millis| now.plus(limit.local_lifetime(self.replicas())).minus(age);
        self.update(key, self.eviction(), now, |state| {
            if let State::Slots(slots) = state {
                slots.drop_lapsed(now);
                let is_full = slots.taken() >= limit.slots.div_ceil(self.replicas().into());
                match limit.usual_hold {
                    Some(usual) => {
                        slots.free_oldest(of_age(usual / 2));
                        slots.drop_lapsed(of_age(2 * usual + 1));
                    }
                    // Other replicas may be full too, and this the settle of one of their denials.
                    None if is_full => slots.free_oldest(of_age(LEAST_SLOT_LIFETIME)),
                    None => slots.free_oldest(of_age(0)),
                }
            }
            ((), Rank::Unspent)
        });
    }

    fn slot_denial(&self, key: &Key) -> &AtomicU64 {
        &self.slot_denials[FixedState::default().hash_one(key) as usize % DENIAL_TIMES]
    }

    fn step(&self, key: &Key, op: Op, now: UnixTime) -> Reply {
        self.update(key, self.eviction(), now, |state| {
            let reply = state.step(key, &op, now);
            (reply, Rank::after(&op, &reply))
        })
    }

    /// Changes a state, once it has caught up with the store's last reply.
    fn update<T>(
        &self,
        key: &Key,
        eviction: Eviction,
        now: UnixTime,
        change: impl FnOnce(&mut State) -> (T, Rank),
    ) -> T {
        self.table.update(key, eviction, now, |state| {
            if let (State::Counter(counter), Some(meter)) = (&mut *state, key.meter())
                && let Some(reply) = self.seeder.take_last_reply(key)
            {
                counter.copy(meter.window, reply.allowance, reply.verdict(), reply.heard);
            }
            change(state)
        })
    }

    fn eviction(&self) -> Eviction {
        Eviction {
            max_keys: self.max_keys,
            unspent_share: 2,
            is_copy: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Algorithm, Counted, KeyFormat, Overdraft, Verdict};
    use crate::store::contract::START;
    use crate::store::contract::generate::{allowance, meter};

    const NOW: UnixTime = UnixTime(START);

    fn key(algorithm: Algorithm, name: usize) -> Key {
        let entries = [(&b"k"[..], Counted::Value(&name.to_le_bytes()))];
        KeyFormat::default().key(meter(algorithm, 60), b"d", entries)
    }

    fn counter(algorithm: Algorithm, name: usize) -> CounterRef {
        let key = key(algorithm, name);
        CounterRef {
            key,
            meter: meter(algorithm, 60),
            allowance: allowance(100),
            remember: true,
            watch: None,
        }
    }

    fn tell(local: &Local, counter: &CounterRef, used: u64) {
        let verdict = Verdict {
            admitted: true,
            used,
            reset: 60_000,
            retry: 0,
        };
        let reply = Reply::Rate(RateReply {
            verdict,
            receipt: None,
        });
        local.remember(&counter.key, &counter.op(RateOp::READ), &reply, NOW);
    }

    fn passing(local: &Local, counter: &CounterRef, calls: usize, after: Millis) -> usize {
        let hit = RateOp::Take {
            cost: Cost::ONE,
            overdraft: Overdraft::Refuse,
        };
        (0..calls)
            .filter(|_| local.rate(counter, hit, NOW.plus(after)).verdict.admitted)
            .count()
    }

    fn new_local(max_keys: usize, replicas: u32) -> Local {
        let seeder = Seeder::new(KeyFormat::default(), true);
        Local::new(max_keys, replicas, Arc::new(seeder))
    }

    #[test]
    fn a_replica_admits_its_share_of_what_was_left_and_of_each_later_window() {
        let cases = [(1, 10, 100), (2, 5, 50), (3, 4, 34), (200, 1, 1)];
        for algorithm in Algorithm::ALL {
            for (replicas, of_the_rest, of_a_window) in cases {
                let local = new_local(10, replicas);
                let counter = counter(algorithm, 0);
                tell(&local, &counter, 90);
                assert_eq!(
                    passing(&local, &counter, 50, 0),
                    of_the_rest,
                    "{algorithm:?}"
                );
                assert_eq!(
                    passing(&local, &counter, 200, 600_000),
                    of_a_window,
                    "{algorithm:?}"
                );
            }
        }
    }

    #[test]
    fn a_bucket_refills_at_its_share_of_the_rate() {
        let local = new_local(10, 4);
        let counter = counter(Algorithm::TokenBucket, 0);
        tell(&local, &counter, 100);
        let admitted: usize = (1..=600)
            .map(|tick| passing(&local, &counter, 1, 100 * tick))
            .sum();
        assert_eq!(admitted, 25);
    }

    #[test]
    fn a_reply_that_lacks_what_was_admitted_here_frees_nothing() {
        let local = new_local(10, 1);
        let counter = counter(Algorithm::FixedWindow, 0);
        tell(&local, &counter, 90);
        assert_eq!(passing(&local, &counter, 10, 0), 10);
        tell(&local, &counter, 91);
        assert_eq!(passing(&local, &counter, 10, 0), 0);
    }

    #[test]
    fn a_flood_of_new_values_leaves_the_spent_and_the_most_recent_keys() {
        let local = new_local(1_000_000, 1);
        let counter = |name| counter(Algorithm::FixedWindow, name);
        tell(&local, &counter(0), 100);
        for name in 1..=230_000 {
            tell(&local, &counter(name), 99);
        }
        assert_eq!(
            (local.table.keys(), local.table.evictions()),
            (REMEMBERED_KEYS, 0)
        );
        assert_eq!(
            [0, 1, 130_000].map(|name| passing(&local, &counter(name), 5, 0)),
            [0, 5, 1]
        );
    }

    /// One replica of three, with a share of two slots.
    struct Replica {
        local: Local,
        key: Key,
        limit: SlotLimit,
    }

    impl Replica {
        fn new(usual_hold: Option<Millis>) -> Self {
            let limit = SlotLimit {
                slots: 5,
                max_hold: 600_000,
                usual_hold,
            };
            Self {
                local: new_local(10, 3),
                key: key(Algorithm::Concurrent, 0),
                limit,
            }
        }

        fn holds(&self, after: Millis) -> bool {
            let take = SlotOp::Take {
                id: HoldId(after + 1),
                limit: 5,
                lifetime: 600_000,
            };
            self.local
                .slots(&self.key, self.limit, take, NOW.plus(after))
                .admitted
        }

        fn hears_of_a_settle(&self, after: Millis) {
            self.local
                .free_for_other_replica(&self.key, self.limit, NOW.plus(after));
        }
    }

    #[test]
    fn a_slot_that_is_settled_elsewhere_lapses_after_twice_the_usual_hold() {
        for (usual_hold, lifetime) in [(Some(3000), 6000), (Some(5), 1000), (None, 10_000)] {
            let replica = Replica::new(usual_hold);
            let admitted = [0, 0, 0, lifetime - 1, lifetime].map(|after| replica.holds(after));
            assert_eq!(admitted, [true, true, false, false, true], "{usual_hold:?}");
        }
    }

    #[test]
    fn another_replicas_settle_frees_the_oldest_slot_and_those_older_than_usual() {
        let cases = [
            (Some(110), 50, 0),
            (Some(100), 50, 1),
            (Some(10), 50, 2),
            (None, 999, 0),
            (None, 1000, 1),
        ];
        for (usual_hold, after, freed) in cases {
            let replica = Replica::new(usual_hold);
            assert!(replica.holds(0) && replica.holds(1));
            replica.hears_of_a_settle(after);
            assert_eq!(
                (0..5).filter(|_| replica.holds(after)).count(),
                freed,
                "{usual_hold:?}"
            );
        }
    }

    #[test]
    fn one_request_at_a_time_is_admitted_before_any_hold_has_been_measured() {
        let replica = Replica::new(None);
        for after in 0..100 {
            assert!(replica.holds(after));
            replica.hears_of_a_settle(after);
        }
    }

    #[test]
    fn the_settles_of_denied_requests_free_nothing() {
        let replica = Replica::new(Some(5000));
        assert!(replica.holds(0) && replica.holds(1));
        for after in (10..9000).step_by(100) {
            assert!(!replica.holds(after));
            replica.hears_of_a_settle(after + 5);
        }
    }
}
