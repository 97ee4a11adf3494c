//! `step` against definitions that are too slow to ship, and against its own promises.

use std::sync::LazyLock;

use proptest::prelude::*;

use super::State;
use super::script::{SCRIPTS, Script};
use crate::model::{Action, Algorithm, Allowance, Millis, Operation, Overdraft};
use crate::store::contract::START;
use crate::store::contract::generate::{Receipts, allowance, history, meter, runner};

pub(super) static ON_A_MANUAL_CLOCK: LazyLock<Vec<Script>> = LazyLock::new(|| {
    let source = |script: &Script| {
        [include_str!("tests/manual_clock.lua"), script.source]
            .concat()
            .leak()
    };
    SCRIPTS
        .iter()
        .map(|script| Script::new(source(script)))
        .collect()
});

#[test]
fn every_reported_wait_is_exact_and_a_refusal_writes_nothing() {
    for algorithm in Algorithm::ALL {
        let outcome = runner(400).run(&history(algorithm), |history| {
            let window = history.meter.window;
            let (mut state, mut receipts) = (State::unused(algorithm), Receipts::default());
            for (now, operation) in history
                .batches
                .iter()
                .flat_map(|(now, batch)| batch.iter().map(|each| (*now, *each)))
            {
                let before = state.clone();
                let verdict = state.step(window, &receipts.fill(operation, now), now);
                receipts.keep(verdict.receipt);
                let later = |wait| {
                    state.clone().step(
                        window,
                        &Operation {
                            action: Action::DryRun,
                            ..operation
                        },
                        now + wait,
                    )
                };
                prop_assert_eq!(later(verdict.reset).used, 0);
                prop_assert!(verdict.reset == 0 || later(verdict.reset - 1).used > 0);
                if !verdict.admitted && operation.can_ever_fit() {
                    prop_assert!(
                        later(verdict.retry).admitted && !later(verdict.retry - 1).admitted
                    );
                }
                if operation.action == Action::DryRun
                    || !verdict.admitted && operation.allowance.overdraft == Overdraft::Refuse
                {
                    prop_assert_eq!(&state, &before);
                }
                let mut bytes = Vec::new();
                state.encode(&mut bytes);
                let mut decoded = State::decode(history.meter, &bytes).unwrap();
                prop_assert_eq!(
                    decoded.step(
                        window,
                        &Operation {
                            action: Action::DryRun,
                            ..operation
                        },
                        now
                    ),
                    later(0)
                );
            }
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{algorithm:?}: {failure}"));
    }
}

/// Gaps between hits, and their costs.
fn traffic() -> impl Strategy<Value = Vec<(Millis, u64)>> {
    prop::collection::vec((0..400u64, 1..4u64), 1..80)
}

#[test]
fn a_log_admits_exactly_what_fits_in_the_last_window() {
    let cases = (
        traffic(),
        1..9u64,
        prop::sample::select(vec![Overdraft::Charge, Overdraft::Refuse]),
    );
    let outcome = runner(300).run(&cases, |(traffic, limit, overdraft)| {
        let window = meter(Algorithm::SlidingLog, 1).window;
        let (mut state, mut hits, mut now) = (
            State::unused(Algorithm::SlidingLog),
            Vec::<(Millis, u64)>::new(),
            START,
        );
        for (gap, cost) in traffic {
            now += gap;
            let used: u64 = hits
                .iter()
                .filter(|(time, _)| now - time < 1000)
                .map(|(_, cost)| cost)
                .sum();
            let fits = used + cost <= limit;
            let verdict = state.step(
                window,
                &Operation::new(Action::Charge, cost, allowance(limit, overdraft)),
                now,
            );
            prop_assert_eq!(verdict.admitted, fits);
            hits.extend((fits || overdraft == Overdraft::Charge).then_some((now, cost)));
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_bucket_matches_exact_fractions() {
    let outcome = runner(300).run(
        &(traffic(), 1..30u64, 1..9u64),
        |(traffic, rate, capacity)| {
            let window = meter(Algorithm::TokenBucket, 7).window;
            let allowance = Allowance {
                rate,
                capacity,
                overdraft: Overdraft::Refuse,
            };
            let full = capacity * 7000;
            let (mut state, mut level, mut now) =
                (State::unused(Algorithm::TokenBucket), full, START);
            for (gap, cost) in traffic {
                now += gap;
                level = (level + gap * rate).min(full);
                let left = level.checked_sub(cost * 7000);
                prop_assert_eq!(
                    state
                        .step(
                            window,
                            &Operation::new(Action::Charge, cost, allowance),
                            now
                        )
                        .admitted,
                    left.is_some()
                );
                level = left.unwrap_or(level);
            }
            Ok(())
        },
    );
    outcome.unwrap();
}

/// Against a counter that saw the same admitted hits but never the one given back.
#[test]
fn a_give_back_never_leaves_more_room_than_no_charge_would_have() {
    for algorithm in Algorithm::ALL {
        let outcome = runner(500).run(
            &(traffic(), 0..20usize, 0..8usize),
            |(traffic, reserved_at, delay)| {
                let (window, allowance) =
                    (meter(algorithm, 1).window, allowance(9, Overdraft::Refuse));
                let (mut real, mut ideal, mut now) =
                    (State::unused(algorithm), State::unused(algorithm), START);
                let mut undo = None;
                for (index, (gap, cost)) in traffic.into_iter().enumerate() {
                    now += gap;
                    let operation = Operation::new(Action::Reserve, cost, allowance);
                    let verdict = real.step(window, &operation, now);
                    if verdict.admitted && index == reserved_at {
                        undo = Some(Operation {
                            action: Action::GiveBack(verdict.receipt),
                            ..operation
                        });
                    } else if verdict.admitted {
                        prop_assert!(ideal.step(window, &operation, now).admitted);
                    }
                    if let Some(undo) = undo.take_if(|_| index == reserved_at + delay) {
                        let used = real.step(window, &undo, now).used;
                        prop_assert!(
                            used >= ideal
                                .step(window, &Operation::new(Action::DryRun, 0, allowance), now)
                                .used
                        );
                    }
                }
                Ok(())
            },
        );
        outcome.unwrap_or_else(|failure| panic!("{algorithm:?}: {failure}"));
    }
}
