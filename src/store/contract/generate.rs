//! Short ways to write operations in tests, and seeded histories of them on one counter, from the
//! everyday to the stated limits.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::START;
use crate::model::{
    Algorithm, Align, Allowance, AnchorSource, Anchoring, Cost, MAX_COUNT, MAX_LOG_LIMIT, Meter,
    Millis, Overdraft, RateLimit, RateOp, RateReply, Receipt, Unit, UnixTime, Window, Zone,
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

pub(crate) fn allowance(limit: u64) -> Allowance {
    Allowance {
        rate: limit,
        capacity: limit,
    }
}

/// A cost that is recorded only if it fits.
pub(crate) fn take(cost: u64) -> RateOp {
    RateOp::Take {
        cost: Cost::new(cost),
        overdraft: Overdraft::Refuse,
    }
}

/// A cost that is recorded even if it is denied.
pub(crate) fn charge(cost: u64) -> RateOp {
    RateOp::Take {
        cost: Cost::new(cost),
        overdraft: Overdraft::Charge,
    }
}

pub(crate) fn peek(need: u64) -> RateOp {
    RateOp::Peek {
        need: Cost::new(need),
    }
}

pub(crate) fn add(cost: u64, spent_at: Millis) -> RateOp {
    RateOp::Add {
        cost: Cost::new(cost),
        spent_at: Some(UnixTime(spent_at)),
    }
}

pub(crate) fn undo(cost: u64, receipt: Receipt) -> RateOp {
    RateOp::Undo {
        cost: Cost::new(cost),
        receipt,
    }
}

pub(crate) fn refund(cost: u64) -> RateOp {
    RateOp::Refund {
        cost: Cost::new(cost),
    }
}

#[derive(Clone, Debug)]
pub(crate) struct History {
    pub meter: Meter,
    /// Each with its time, which sometimes steps back. [`Receipts::fill`] completes its operations.
    pub batches: Vec<(Millis, Vec<(Allowance, RateOp)>)>,
}

pub(crate) fn history(algorithm: Algorithm) -> impl Strategy<Value = History> {
    let aligns = match algorithm {
        Algorithm::FixedWindow => vec![Align::Epoch, Align::FirstHit, Align::Calendar],
        Algorithm::BillingPeriod => vec![Align::Calendar],
        _ => vec![Align::Epoch],
    };
    let mut units = Unit::ALL.to_vec();
    units.retain(|&unit| algorithm.fits(unit));
    let zones = select(vec![
        "UTC",
        "America/Havana",
        "Australia/Lord_Howe",
        "Asia/Kathmandu",
    ]);
    let meters = (
        select(units),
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
    (size(), size()).prop_map(move |(rate, burst)| {
        if meter.is_billing_period() {
            // The burst serves as the random number for an anchor.
            let sources = [
                AnchorSource::Fallback,
                AnchorSource::Settings,
                AnchorSource::Entry,
            ];
            let mut random = fastrand::Rng::with_seed(rate ^ burst << 3);
            let anchoring = Anchoring {
                wall_clock: random.u32(..),
                source: sources[random.usize(..3)],
            };
            return Allowance::of_period(rate, anchoring);
        }
        let limit = RateLimit {
            burst: Some(burst),
            ..RateLimit::new(meter.algorithm, rate, meter.window)
        };
        let capacity = if limit.check().is_ok() { burst } else { rate };
        Allowance { rate, capacity }
    })
}

pub(super) fn operations(
    meter: Meter,
    allowance: Allowance,
) -> impl Strategy<Value = (Allowance, RateOp)> {
    let capacity = allowance.capacity;
    let cost = prop_oneof![
        12 => 0..3u64,
        8 => 0..=capacity / 2 + 1,
        2 => capacity..=capacity + 1,
        1 => any::<u64>(),
        1 => 0..=MAX_COUNT,
    ];
    let ago = time_step(meter.window.millis()).prop_map(i64::unsigned_abs);
    (0..50, cost, ago, 0..3u64).prop_map(move |(kind, cost, ago, nth)| {
        let op = match kind {
            49 if meter.is_billing_period() => RateOp::Meet {
                need: Cost::new(cost),
            },
            ..2 => RateOp::RaiseTo {
                count: Cost::new(cost),
                spent_at: UnixTime(ago),
            },
            2..18 => take(cost),
            18..26 => charge(cost),
            26..29 => peek(cost),
            29..33 => refund(cost),
            33..39 => undo(cost, Receipt(UnixTime(nth))),
            39..42 => add(cost, ago),
            42..44 => RateOp::AddCapped {
                cost: Cost::new(cost),
                spent_at: UnixTime(ago),
            },
            44..46 => RateOp::Add {
                cost: Cost::new(cost),
                spent_at: None,
            },
            46..49 => RateOp::Lease {
                most: Cost::new(cost),
            },
            _ => RateOp::Reset,
        };
        (allowance, op)
    })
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
pub(crate) struct Receipts(Vec<Receipt>);

impl Receipts {
    /// In a history, a receipt of n stands for the nth latest, and a time of n for n milliseconds
    /// ago.
    pub(crate) fn fill(&self, op: RateOp, now: Millis) -> RateOp {
        match op {
            RateOp::Undo {
                cost,
                receipt: Receipt(UnixTime(nth)),
            } => {
                let receipt = self.0.iter().rev().nth(nth as usize);
                undo(cost.get(), receipt.copied().unwrap_or(Receipt::EXPIRED))
            }
            RateOp::Add {
                cost,
                spent_at: Some(UnixTime(ago)),
            } => add(cost.get(), now.saturating_sub(ago)),
            RateOp::AddCapped {
                cost,
                spent_at: UnixTime(ago),
            } => RateOp::AddCapped {
                cost,
                spent_at: UnixTime(now.saturating_sub(ago)),
            },
            RateOp::RaiseTo {
                count,
                spent_at: UnixTime(ago),
            } => RateOp::RaiseTo {
                count,
                spent_at: UnixTime(now.saturating_sub(ago)),
            },
            other => other,
        }
    }

    pub(crate) fn keep(&mut self, reply: RateReply) {
        self.0.extend(reply.receipt);
    }
}
