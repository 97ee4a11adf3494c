//! Slots, estimates and lockouts: worked examples, and seeded histories against the Rust `step`.

use fastrand::Rng;

use super::generate::{allowance, meter};
use super::{Rig, START};
use crate::algorithm::State;
use crate::model::{Action, Algorithm, Key, Millis, Operation, Overdraft, Verdict};
use crate::servers::Redis;
use crate::store::Clock;

const MINUTE: Millis = 60_000;
const DAY: Millis = 24 * 60 * MINUTE;

/// `after_batch` gets the key and the time before which it must not expire, 0 if it must be gone.
pub(super) fn check(rig: &Rig, after_batch: impl Fn(&Key, Millis)) {
    slots(rig);
    estimates(rig);
    lockouts(rig);
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let algorithm = [
            Algorithm::Concurrent,
            Algorithm::Estimate,
            Algorithm::Lockout,
        ][seed as usize % 3];
        let (key, mut state, mut now) = (
            rig.new_key(meter(algorithm, 60)),
            State::unused(algorithm),
            START,
        );
        let (limit, mut receipt) = (rng.choice([1, 3, 8, 200]).unwrap(), 1);
        for _ in 0..25 {
            now += rng
                .choice([0, 0, 1, 999, 9000, 9000, MINUTE - 1, MINUTE, DAY - MINUTE])
                .unwrap();
            let (mut operations, mut expected) = (Vec::new(), Vec::new());
            for _ in 0..rng.choice([1, 1, 2, 5, 40]).unwrap() {
                let operation = random(rng, algorithm, receipt, limit);
                let verdict = state.step(key.meter().window, &operation, now);
                receipt = if verdict.receipt > 0 {
                    verdict.receipt
                } else {
                    receipt
                };
                operations.push(operation);
                expected.push(verdict);
            }
            assert_eq!(
                rig.apply(&key, now, &operations).to_vec(),
                expected,
                "seed {seed} at {now}: {operations:?}"
            );
            after_batch(&key, state.expires(key.meter().window));
        }
    }
}

fn random(rng: &mut Rng, algorithm: Algorithm, receipt: u64, limit: u64) -> Operation {
    let id = rng.choice([1, 2, 3, (1 << 52) - 1]).unwrap();
    let (action, cost) = match (algorithm, rng.u8(..30)) {
        (Algorithm::Estimate, ..18) => (Action::Hold(id), rng.u64(1..1 << 52)),
        (Algorithm::Estimate, _) => (Action::GiveBack(0), 1),
        (_, 0) => (Action::Reset, 0),
        (_, 1..3) => (Action::DryRun, rng.u64(..2)),
        (_, 3..6) => (Action::Charge, rng.u64(..2)),
        (Algorithm::Lockout, _) => (
            Action::Lock,
            rng.choice([1000, MINUTE, DAY - 1, DAY]).unwrap(),
        ),
        (_, 6..8) => (Action::Reserve, 1),
        (_, 8) => (
            rng.choice([Action::Refund, Action::Late(START)]).unwrap(),
            1,
        ),
        (_, 9..12) => (Action::GiveBack(receipt), 1),
        (_, 12..17) => (Action::GiveBack(id), rng.u64(1..3)),
        _ => (Action::Hold(id), 1),
    };
    Operation::new(action, cost, allowance(limit, Overdraft::Refuse))
}

fn line(rig: &Rig, algorithm: Algorithm, limit: u64) -> impl Fn(Millis, Action, u64) -> Verdict {
    let key = rig.new_key(meter(algorithm, 60));
    move |at, action, cost| {
        rig.apply(
            &key,
            START + at,
            &[Operation::new(
                action,
                cost,
                allowance(limit, Overdraft::Refuse),
            )],
        )[0]
    }
}

fn slots(rig: &Rig) {
    let apply = line(rig, Algorithm::Concurrent, 3);
    assert_eq!(
        [(0, 7), (10, 8), (20, 7)].map(|(at, id)| apply(at, Action::Hold(id), 1).used),
        [1, 2, 3]
    );
    let denial = apply(30, Action::Hold(9), 1);
    assert_eq!(
        (denial.admitted, denial.used, denial.retry),
        (false, 3, 1000)
    );
    // An id that holds nothing frees nothing, and one that holds two frees the older.
    assert_eq!(
        [9, 7].map(|id| apply(40, Action::GiveBack(id), 1).used),
        [3, 2]
    );
    assert_eq!(
        [9, 10, 20].map(|at| apply(MINUTE + at, Action::DryRun, 0).used),
        [2, 1, 0]
    );

    let apply = line(rig, Algorithm::Concurrent, 100);
    assert_eq!(
        (0..70)
            .filter(|_| apply(0, Action::Hold(7), 1).admitted)
            .count(),
        64
    );
    assert!(apply(0, Action::Hold(8), 1).admitted);
}

fn estimates(rig: &Rig) {
    let apply = line(rig, Algorithm::Estimate, 1);
    for (at, estimate) in [(0, 100), (10, 200), (20, 300)] {
        apply(at, Action::Hold(estimate + 1), estimate);
    }
    let settled = [(); 3]
        .map(|()| apply(MINUTE, Action::GiveBack(0), 1))
        .map(|it| (it.used, it.receipt));
    assert_eq!(settled, [(200, 201), (300, 301), (0, 0)]);
}

fn lockouts(rig: &Rig) {
    let apply = line(rig, Algorithm::Lockout, 1);
    let standing = |at, action, cost| {
        Some(apply(at, action, cost))
            .map(|it| (it.admitted, it.used, it.retry))
            .unwrap()
    };
    assert_eq!(standing(0, Action::Charge, 1), (true, 0, 0));
    assert_eq!(standing(0, Action::Lock, MINUTE), (false, 1, MINUTE));
    assert_eq!(standing(MINUTE - 1, Action::Lock, MINUTE), (false, 1, 1));
    assert_eq!(standing(MINUTE, Action::Charge, 1), (true, 1, 0));
    assert_eq!(standing(DAY - 1, Action::Lock, MINUTE), (false, 2, MINUTE));
    assert_eq!(
        standing(2 * DAY - 1, Action::Lock, 2 * DAY),
        (false, 1, 2 * DAY)
    );
    assert_eq!(
        standing(5 * DAY - 2, Action::Lock, MINUTE),
        (false, 2, MINUTE)
    );
    assert_eq!(standing(5 * DAY, Action::Reset, 0), (true, 0, 0));
}

/// Plain commands count by the server's own clock, so the manual one never meets them.
#[test]
fn plain_commands_keep_estimates_as_the_script_does_and_a_server_may_refuse_them() {
    let without_getdel = Redis::start();
    without_getdel.run(&["ACL", "SETUSER", "default", "-getdel"]);
    let servers = [
        (Redis::start(), 0),
        (without_getdel, 1),
        (Redis::start_with("redis5-server", &[]), 1),
    ];
    for (redis, scripts) in servers {
        let (rig, rng) = (
            Rig::on_clock(&redis.url(), Clock::default()),
            &mut Rng::with_seed(1),
        );
        let (key, mut state) = (
            rig.new_key(meter(Algorithm::Estimate, 600)),
            State::unused(Algorithm::Estimate),
        );
        let mut costs = rng.fork();
        let mut apply = |actions: &[Action]| {
            let operation = |&action| {
                Operation::new(
                    action,
                    costs.u64(1..1 << 52),
                    allowance(1, Overdraft::Refuse),
                )
            };
            let operations: Vec<_> = actions.iter().map(operation).collect();
            assert_eq!(
                rig.apply(&key, 0, &operations),
                state.apply(key.meter().window, &operations, START)
            );
            let left = redis.query::<i64>(&["TTL", key.as_str()]);
            assert!(if state.expires(key.meter().window) == 0 {
                left == -2
            } else {
                (1..=600).contains(&left)
            });
        };
        for number in 0..300 {
            let action = |_| {
                if rng.u8(..5) < 2 {
                    Action::Hold(number)
                } else {
                    Action::GiveBack(0)
                }
            };
            apply(&(0..1 + number % 7 / 6).map(action).collect::<Vec<_>>());
        }
        apply(&[Action::GiveBack(0); 64]);

        redis.run(&["CONFIG", "RESETSTAT"]);
        [Action::Hold(1), Action::GiveBack(0)]
            .into_iter()
            .for_each(|action| apply(&[action]));
        let stats = redis.query::<String>(&["INFO", "commandstats"]);
        assert_eq!(stats.matches("cmdstat_eval").count(), scripts, "{stats}");
        assert!(rig.store.nodes().iter().all(|node| node.up));
    }
}
