//! Checks the algorithms against definitions that are too slow to ship, and against their own
//! promises. `store/contract.rs` holds the Lua twins equal to them.

use std::sync::LazyLock;

use proptest::prelude::*;

use super::script::{SCRIPTS, Script};
use super::{Counter, State};
use crate::model::{
    Algorithm, Allowance, AnchorSource, Cost, Millis, Overdraft, Period, RateOp, UnixTime,
};
use crate::store::contract::START;
use crate::store::contract::generate::{Receipts, allowance, history, meter, runner, take, undo};

/// The scripts, for a server whose time is the last argument.
pub(super) static ON_A_MANUAL_CLOCK: LazyLock<Vec<Script>> = LazyLock::new(|| {
    let source = |script: &Script| {
        [include_str!("manual_clock.lua"), script.source]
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
    for algorithm in Algorithm::NAMED {
        let outcome = runner(400).run(&history(algorithm), |history| {
            let window = history.meter.window;
            let mut counter = Counter::unused(algorithm);
            let mut receipts = Receipts::default();
            let ops = history
                .batches
                .iter()
                .flat_map(|(now, ops)| ops.iter().map(|op| (*now, *op)));
            for (now, (allowance, op)) in ops {
                let before = counter.clone();
                let reply = counter.step(window, allowance, receipts.fill(op, now), UnixTime(now));
                receipts.keep(reply);

                let verdict = reply.verdict;
                let need = op.need().unwrap_or(Cost::ONE);
                let peek = |mut counter: Counter, wait| {
                    counter
                        .step(
                            window,
                            allowance,
                            RateOp::Peek { need },
                            UnixTime(now + wait),
                        )
                        .verdict
                };
                let later = |wait| peek(counter.clone(), wait);
                prop_assert_eq!(later(verdict.reset).used, 0);
                prop_assert!(verdict.reset == 0 || later(verdict.reset - 1).used > 0);
                if !verdict.admitted && need.get() <= allowance.capacity {
                    prop_assert!(
                        later(verdict.retry).admitted && !later(verdict.retry - 1).admitted
                    );
                }
                let refuses = matches!(
                    op,
                    RateOp::Take {
                        overdraft: Overdraft::Refuse,
                        ..
                    }
                );
                let is_refused = refuses && !verdict.admitted;
                match (&counter, &before) {
                    // It notes the limit and the anchor that it met, which may date its period.
                    (Counter::BillingPeriod(after), Counter::BillingPeriod(before))
                        if is_refused =>
                    {
                        let is_fixed = before.anchoring.source != AnchorSource::Fallback
                            && before.periods.iter().all(|period| period.used > 0);
                        prop_assert!(after.periods == before.periods || !is_fixed);
                        let counts = |it: &[Period]| Vec::from_iter(it.iter().map(|it| it.used));
                        prop_assert_eq!(counts(&after.periods), counts(&before.periods));
                    }
                    _ if is_refused || matches!(op, RateOp::Peek { .. }) => {
                        prop_assert_eq!(&counter, &before);
                    }
                    _ => {}
                }

                let mut bytes = Vec::new();
                State::Counter(counter.clone()).encode(&mut bytes);
                let Some(State::Counter(decoded)) = State::decode(history.meter.into(), &bytes)
                else {
                    panic!("{counter:?} cannot be decoded")
                };
                prop_assert_eq!(peek(decoded, 0), later(0));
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
    let overdrafts = prop::sample::select(vec![Overdraft::Charge, Overdraft::Refuse]);
    let outcome = runner(300).run(
        &(traffic(), 1..9u64, overdrafts),
        |(traffic, limit, overdraft)| {
            let window = meter(Algorithm::SlidingLog, 1).window;
            let mut counter = Counter::unused(Algorithm::SlidingLog);
            let mut hits = Vec::<(Millis, u64)>::new();
            let mut now = START;
            for (gap, cost) in traffic {
                now += gap;
                let live = hits.iter().filter(|(time, _)| now - time < 1000);
                let fits = live.map(|(_, cost)| cost).sum::<u64>() + cost <= limit;
                let op = RateOp::Take {
                    cost: Cost::new(cost),
                    overdraft,
                };
                let reply = counter.step(window, allowance(limit), op, UnixTime(now));
                prop_assert_eq!(reply.verdict.admitted, fits);
                if fits || overdraft == Overdraft::Charge {
                    hits.push((now, cost));
                }
            }
            Ok(())
        },
    );
    outcome.unwrap();
}

#[test]
fn a_bucket_matches_exact_fractions() {
    let outcome = runner(300).run(
        &(traffic(), 1..30u64, 1..9u64),
        |(traffic, rate, capacity)| {
            let window = meter(Algorithm::TokenBucket, 7).window;
            let allowance = Allowance { rate, capacity };
            let mut counter = Counter::unused(Algorithm::TokenBucket);
            let full = capacity * 7000;
            let mut level = full;
            let mut now = START;
            for (gap, cost) in traffic {
                now += gap;
                level = (level + gap * rate).min(full);
                let left = level.checked_sub(cost * 7000);
                let reply = counter.step(window, allowance, take(cost), UnixTime(now));
                prop_assert_eq!(reply.verdict.admitted, left.is_some());
                level = left.unwrap_or(level);
            }
            Ok(())
        },
    );
    outcome.unwrap();
}

/// Against a counter that saw the same admitted hits, but never the one that is rolled back.
#[test]
fn a_rollback_never_leaves_more_than_no_charge_would_have() {
    for algorithm in Algorithm::ALL {
        let cases = (traffic(), 0..20usize, 0..8usize);
        let outcome = runner(500).run(&cases, |(traffic, rolled_back, delay)| {
            let window = meter(algorithm, 1).window;
            let mut real = Counter::unused(algorithm);
            let mut ideal = Counter::unused(algorithm);
            let mut now = START;
            let mut rollback = None;
            for (index, (gap, cost)) in traffic.into_iter().enumerate() {
                now += gap;
                let step = |counter: &mut Counter, op| {
                    counter.step(window, allowance(9), op, UnixTime(now))
                };
                match step(&mut real, take(cost)).receipt {
                    Some(receipt) if index == rolled_back => rollback = Some(undo(cost, receipt)),
                    Some(_) => prop_assert!(step(&mut ideal, take(cost)).verdict.admitted),
                    None => {}
                }
                if let Some(rollback) = rollback.take_if(|_| index == rolled_back + delay) {
                    let used = step(&mut real, rollback).verdict.used;
                    prop_assert!(used >= step(&mut ideal, RateOp::READ).verdict.used);
                }
            }
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{algorithm:?}: {failure}"));
    }
}
