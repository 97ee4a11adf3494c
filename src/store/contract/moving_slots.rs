//! Scripts on a key whose cluster slot is being moved. Its old master refuses every command for a
//! key that it no longer has, so a script must not delete its key and then go on.

use super::Rig;
use super::generate::{allowance, meter, refund, take};
use crate::model::{
    Algorithm, Cost, Counted, Estimate, EstimateOp, EstimateReply, HoldId, Key, KeyFormat, Op,
    RateOp, Receipt, Replies, Reply, SlotOp, StateKind, StoreError,
};
use crate::servers::Cluster;
use crate::store::Clock;

const HOUR: u64 = 3_600_000;

struct Moving {
    cluster: Cluster,
    rig: Rig,
}

impl Moving {
    fn start() -> Self {
        let cluster = Cluster::start(3, 0);
        cluster.disable_failure_detection();
        let rig = Rig::on_clock(&cluster.url(), Clock::default());
        Self { cluster, rig }
    }

    fn apply(&self, key: &Key, ops: &[Op]) -> Result<Replies, StoreError> {
        self.rig.runtime.block_on(self.rig.store.apply(key, ops))
    }

    /// Applies operations while the key's slot is being moved but the key has not been, and then
    /// finishes the move.
    fn apply_midway(&self, key: &Key, ops: &[Op]) -> Result<Replies, StoreError> {
        let nodes = &self.cluster.nodes;
        let slot = nodes[0].query(&["CLUSTER", "KEYSLOT", key.as_str()]);
        let has_key = |index: &usize| nodes[*index].keys().iter().any(|it| it == key.as_str());
        let from = (0..nodes.len()).find(has_key).unwrap();
        let to = (from + 1) % nodes.len();
        self.cluster.start_moving_slot(slot, from, to);
        let outcome = self.apply(key, ops);
        self.cluster.move_slot(slot, from, to, || {});
        outcome
    }
}

#[test]
fn counters_keep_their_counts() {
    let store = Moving::start();
    let cases = [
        (vec![refund(1)], 9),
        (vec![take(1)], 11),
        (vec![refund(10), take(2)], 2),
        (vec![RateOp::Reset, take(3)], 3),
    ];
    let op = |op| Op::Rate(allowance(100), op);
    for algorithm in Algorithm::ALL {
        for (number, (ops, expected)) in cases.iter().enumerate() {
            let name = number.to_string();
            let entries = [(&b"k"[..], Counted::Value(name.as_bytes()))];
            let key = KeyFormat::default().key(meter(algorithm, 365 * 86_400), b"d", entries);
            store.apply(&key, &[op(take(10))]).unwrap();
            let ops: Vec<_> = ops.iter().copied().map(op).collect();
            let outcome = store.apply_midway(&key, &ops);
            assert!(outcome.is_ok(), "{algorithm:?} {ops:?}: {outcome:?}");
            let read = store.apply(&key, &[op(RateOp::READ)]).unwrap();
            let used = read[0].verdict().unwrap().used;
            assert_eq!(used, *expected, "{algorithm:?} {ops:?}");
        }
    }
}

#[test]
fn a_slot_is_taken_after_the_last_was_freed() {
    let store = Moving::start();
    let take = |id| {
        Op::Slots(SlotOp::Take {
            id: HoldId(id),
            limit: 1,
            lifetime: HOUR,
        })
    };
    let free = SlotOp::Free {
        id: HoldId(1),
        timed: false,
    };
    let is_admitted = |reply: &Reply| reply.verdict().unwrap().admitted;
    for emptying in [free, SlotOp::Reset] {
        let key = store.rig.new_key_of(StateKind::Slots);
        store.apply(&key, &[take(1)]).unwrap();
        let replies = store.apply_midway(&key, &[Op::Slots(emptying), take(2)]);
        assert!(is_admitted(&replies.unwrap()[1]));
        assert!(!is_admitted(&store.apply(&key, &[take(3)]).unwrap()[0]));
    }
}

#[test]
fn the_estimates_of_a_repeated_id_are_all_kept() {
    let store = Moving::start();
    let estimate = |cost| Estimate {
        cost: Cost::new(cost),
        receipt: Receipt::EXPIRED,
    };
    let save = |cost| {
        [Op::Estimate(EstimateOp::Save {
            estimate: estimate(cost),
            lifetime: HOUR,
        })]
    };
    let key = store.rig.new_key_of(StateKind::Estimates);
    store.apply(&key, &save(1)).unwrap();
    // The second needs a key of another type, so it must wait until the key has moved.
    let refused = store.apply_midway(&key, &save(2));
    let is_unchanged = matches!(refused, Err(StoreError::NotApplied(_)));
    assert!(is_unchanged, "{refused:?}");
    store.apply(&key, &save(2)).unwrap();
    store.apply_midway(&key, &save(3)).unwrap();

    let claim = [Op::Estimate(EstimateOp::Claim {
        leave: None,
        lifetime: 0,
    })];
    for cost in 1..=3 {
        let expected = Reply::Estimate(EstimateReply::Claimed(estimate(cost)));
        assert_eq!(store.apply_midway(&key, &claim).unwrap()[0], expected);
    }
}
