//! Seeded histories of operations on one counter, from the everyday to the stated limits.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::START;
use crate::model::{
    Action, Algorithm, Align, Allowance, MAX_COUNT, MAX_LOG_LIMIT, Meter, Millis, Operation,
    Overdraft, RateLimit, Unit, Window, Zone,
};

pub(crate) fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(2026),
        failure_persistence: None,
        ..Config::default()
    })
}

pub(crate) fn meter(algorithm: Algorithm, seconds: u64) -> Meter {
    Meter {
        algorithm,
        window: Window::of_seconds(seconds, Align::Epoch).unwrap(),
    }
}

pub(crate) fn allowance(limit: u64, overdraft: Overdraft) -> Allowance {
    Allowance {
        rate: limit,
        capacity: limit,
        overdraft,
    }
}

#[derive(Clone, Debug)]
pub(crate) struct History {
    pub meter: Meter,
    /// Each with its time, which sometimes steps back. [`Receipts::fill`] makes its operations real.
    pub batches: Vec<(Millis, Vec<Operation>)>,
}

pub(crate) fn history(algorithm: Algorithm) -> impl Strategy<Value = History> {
    let aligns = match algorithm {
        Algorithm::FixedWindow => vec![Align::Epoch, Align::FirstHit, Align::Calendar],
        _ => vec![Align::Epoch],
    };
    let zones = select(vec![
        "UTC",
        "America/Havana",
        "Australia/Lord_Howe",
        "Asia/Kathmandu",
    ]);
    let meters = (
        select(Unit::ALL.to_vec()),
        select(vec![1, 1, 3, 10]),
        select(aligns),
        zones,
    )
        .prop_map(move |(unit, times, align, zone)| {
            let window = Window::new(unit, times, align).unwrap();
            let zoned = window
                .in_zone(Zone::named(zone).unwrap())
                .filter(|_| align == Align::Calendar);
            Meter {
                algorithm,
                window: zoned.unwrap_or(window),
            }
        });
    meters
        .prop_flat_map(|meter| (Just(meter), allowances(meter), allowances(meter)))
        .prop_flat_map(|(meter, usual, other)| {
            let operation =
                prop_oneof![6 => operations(meter, usual), 1 => operations(meter, other)];
            let batch = (
                time_step(meter.window.millis()),
                prop::collection::vec(operation, 1..5),
            );
            prop::collection::vec(batch, 1..25).prop_map(move |steps| {
                let mut now = START + 1_000_000_000_000;
                let batches = steps.into_iter().map(|(step, operations)| {
                    now = now.saturating_add_signed(step).max(START);
                    (now, operations)
                });
                History {
                    meter,
                    batches: batches.collect(),
                }
            })
        })
}

pub(super) fn allowances(meter: Meter) -> impl Strategy<Value = Allowance> {
    let most = if meter.algorithm == Algorithm::SlidingLog {
        MAX_LOG_LIMIT
    } else {
        MAX_COUNT
    };
    let size = move || prop_oneof![5 => 1..8u64, 1 => 1..=most.min(1 << 32), 1 => 1..=most, 1 => Just(most)];
    (
        size(),
        size(),
        select(vec![Overdraft::Charge, Overdraft::Refuse]),
    )
        .prop_map(move |(rate, burst, overdraft)| {
            let limit = RateLimit {
                burst: Some(burst),
                ..RateLimit::new(meter.algorithm, rate, meter.window)
            };
            Allowance {
                rate,
                capacity: if limit.check().is_ok() { burst } else { rate },
                overdraft,
            }
        })
}

pub(super) fn operations(meter: Meter, allowance: Allowance) -> impl Strategy<Value = Operation> {
    let ago = || time_step(meter.window.millis()).prop_map(|step| step.unsigned_abs());
    let particular = match meter.algorithm {
        Algorithm::FixedWindow => vec![
            Action::Prepay,
            Action::Rebate(0),
            Action::Rebate(1),
            Action::Fetch,
        ],
        _ => vec![Action::Reserve],
    };
    let capacity = allowance.capacity;
    let action = prop_oneof![
        20 => Just(Action::Charge),
        8 => Just(Action::Reserve),
        3 => Just(Action::DryRun),
        4 => Just(Action::Refund),
        5 => (0..3u64).prop_map(Action::GiveBack),
        4 => ago().prop_map(Action::Late),
        2 => ago().prop_map(Action::Overdraw),
        6 => select(particular),
        1 => Just(Action::Reset),
    ];
    let cost = prop_oneof![
        12 => 0..3u64,
        8 => 0..=capacity / 2 + 1,
        2 => capacity..=capacity + 1,
        1 => any::<u64>(),
        1 => 0..=MAX_COUNT,
    ];
    (action, cost).prop_map(move |(action, cost)| Operation::new(action, cost, allowance))
}

fn time_step(window: Millis) -> impl Strategy<Value = i64> {
    let window = window as i64;
    prop_oneof![
        4 => 0..3i64,
        8 => 0..=window / 4,
        2 => window - 1..=window + 1,
        1 => 0..=3 * window,
        1 => -window..0,
        1 => -3..0i64,
    ]
}

/// The receipts that a history has been given so far.
#[derive(Default)]
pub(crate) struct Receipts(Vec<Millis>);

impl Receipts {
    /// In a history, a receipt of n stands for the nth latest, and a time of n for n milliseconds ago.
    pub(crate) fn fill(&self, operation: Operation, now: Millis) -> Operation {
        let receipt = |nth: u64| {
            self.0
                .iter()
                .rev()
                .nth(nth as usize)
                .copied()
                .unwrap_or(START)
        };
        let action = match operation.action {
            Action::GiveBack(nth) => Action::GiveBack(receipt(nth)),
            Action::Rebate(nth) => Action::Rebate(receipt(nth)),
            Action::Late(ago) => Action::Late(now.saturating_sub(ago)),
            Action::Overdraw(ago) => Action::Overdraw(now.saturating_sub(ago)),
            other => other,
        };
        Operation {
            action,
            ..operation
        }
    }

    pub(crate) fn keep(&mut self, receipt: Millis) {
        self.0.extend(Some(receipt).filter(|&receipt| receipt > 0));
    }
}
