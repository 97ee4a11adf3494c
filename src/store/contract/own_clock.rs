//! The scripts agree with the Rust `step` on Redis's own clock too, where keys really expire, in
//! batches up to the largest. And however long a batch or a log, a script runs few commands.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::strategy::ValueTree;

use super::generate::{Receipts, allowances, meter, operations, runner};
use super::scripts::Caller;
use crate::algorithm::Counter;
use crate::model::{Algorithm, Allowance, Meter, Op, RateReply, UnixTime};
use crate::servers::Redis;
use crate::store::MAX_BATCH;

struct Twin {
    key: String,
    meter: Meter,
    allowance: Allowance,
    counter: Counter,
    receipts: Receipts,
}

fn check(mut caller: Caller) {
    let mut runner = runner(1);
    let meters = Algorithm::ALL
        .repeat(6)
        .into_iter()
        .map(|algorithm| meter(algorithm, 1));
    let mut twins: Vec<_> = (meters.enumerate())
        .map(|(index, meter)| Twin {
            key: index.to_string(),
            meter,
            allowance: allowances(meter).new_tree(&mut runner).unwrap().current(),
            counter: Counter::unused(meter.algorithm),
            receipts: Receipts::default(),
        })
        .collect();
    let started = Instant::now();
    let mut sizes = [1, MAX_BATCH, 1, 3, 1, 1, 20].into_iter().cycle();
    let mut rounds = 0;
    while rounds < 7 || started.elapsed() < Duration::from_millis(2200) {
        rounds += 1;
        for twin in &mut twins {
            let batch = prop::collection::vec(
                operations(twin.meter, twin.allowance),
                sizes.next().unwrap(),
            );
            let now = crate::store::Clock::default().now();
            let batch = batch.new_tree(&mut runner).unwrap().current();
            let batch: Vec<_> = batch
                .into_iter()
                .map(|(allowance, op)| Op::Rate(allowance, twin.receipts.fill(op, now)))
                .collect();
            let called = caller.call(&twin.key, twin.meter, &batch);

            // A log reads hits to find its ends, to lift off those within reach, and to search for
            // each operation.
            let most = if twin.meter.algorithm == Algorithm::SlidingLog {
                40 + 128 + 20 * batch.len()
            } else {
                8
            };
            assert!(
                called.commands <= most,
                "{} commands for {batch:?}",
                called.commands
            );

            // Redis reports a fixed window's end as a time to live, some microseconds before it
            // reports the time.
            let end = twin.counter.expires(twin.meter.window);
            let now = called.now().unwrap_or_else(|| end - called.time_left());
            if twin.meter.algorithm == Algorithm::FixedWindow
                && called.end().is_some_and(|found| found != end)
            {
                assert!(
                    called.end() > Some(end),
                    "{}: the window ends early",
                    twin.key
                );
                twin.key.push('+');
                twin.counter = Counter::unused(Algorithm::FixedWindow);
                continue;
            }
            for (op, mut reply) in batch
                .iter()
                .zip(called.replies.iter().map(|it| it.as_rate().unwrap()))
            {
                let (allowance, op) = op.as_rate().unwrap();
                let expected: RateReply =
                    twin.counter
                        .step(twin.meter.window, allowance, op, UnixTime(now));
                if called.now().is_none() {
                    // A lean path reads no clock, so its receipt is as late as its reply.
                    reply.receipt = reply.receipt.and(expected.receipt);
                }
                assert_eq!(reply, expected, "{:?} at {now}: {batch:?}", twin.meter);
                twin.receipts.keep(expected);
            }
        }
    }
}

#[test]
fn on_redis5() {
    check(Caller::new(Redis::start_with("redis5-server", &[])));
}

#[test]
fn on_redis_7_with_the_documented_acl() {
    check(Caller::new(Redis::start()).with_acl(""));
}

#[test]
fn on_redis8() {
    check(Caller::new(Redis::start_with("redis8-server", &[])));
}
