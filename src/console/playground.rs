//! `POST /console/playground`: replays one list of requests through each algorithm.
//!
//! Each algorithm gets a counter of its own, on a manual clock. The page keeps the list, so
//! nothing here outlives a request or touches the service's counters or metrics.

use std::cell::RefCell;

use serde::{Deserialize, Serialize};

use crate::algorithm::Counter;
use crate::http_api::ApiError;
use crate::model::{Algorithm, Align, Allowance, Cost, Meter, Millis, Overdraft, RateOp, UnixTime};
use crate::model::{MAX_WINDOW_MS, Verdict, Window};

const MAX_LIMIT: u32 = 1000;
const MAX_EVENTS: usize = 1000;
const MAX_REQUESTS: u64 = 20_000;
/// The timeline starts this many windows long.
const MIN_SHOWN_WINDOWS: u64 = 3;
/// Past this many, it scrolls.
const MAX_SHOWN_WINDOWS: u64 = 5;
const SAMPLES_PER_WINDOW: u64 = 120;

/// Times count from the start of a window.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Script {
    limit: u32,
    window_seconds: u64,
    events: Vec<Event>,
    now_ms: Millis,
}

/// Requests that arrive together.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct Event {
    at_ms: Millis,
    count: u32,
}

#[derive(Serialize)]
pub(super) struct Replay {
    from_ms: Millis,
    until_ms: Millis,
    lanes: Vec<Lane>,
}

#[derive(Serialize)]
struct Lane {
    algorithm: &'static str,
    /// For each event, how many of its requests were admitted.
    admitted: Vec<u32>,
    /// The most admitted within any stretch of one window's length.
    peak: u32,
    /// Times on the timeline with what remains then. Past `now_ms`, what would remain with no more
    /// requests.
    curve: Vec<(Millis, u64)>,
    remaining: u64,
    /// Until one more request would pass.
    retry_ms: Millis,
    /// Until the whole limit is back.
    reset_ms: Millis,
}

impl Script {
    pub(super) fn replay(&self) -> Result<Replay, ApiError> {
        let window = self.window()?;
        let length = window.millis();
        // At least half a window of what lies ahead is in view.
        let last = (self.now_ms + length / 2)
            .div_ceil(length)
            .max(MIN_SHOWN_WINDOWS);
        let first = last.saturating_sub(MAX_SHOWN_WINDOWS);
        let samples: Vec<Millis> = (first * SAMPLES_PER_WINDOW..=last * SAMPLES_PER_WINDOW)
            .map(|index| index * length / SAMPLES_PER_WINDOW)
            .collect();
        let lanes =
            Algorithm::ALL.map(|algorithm| self.lane(Meter { algorithm, window }, &samples));
        Ok(Replay {
            from_ms: first * length,
            until_ms: last * length,
            lanes: lanes.into(),
        })
    }

    /// The window, if the whole script is within bounds.
    fn window(&self) -> Result<Window, ApiError> {
        let requests: u64 = self.events.iter().map(|event| u64::from(event.count)).sum();
        if !(1..=MAX_LIMIT).contains(&self.limit) {
            Err(ApiError::field(
                "limit",
                format!("must be from 1 to {MAX_LIMIT}"),
            ))
        } else if self.events.len() > MAX_EVENTS || requests > MAX_REQUESTS {
            let complaint = format!(
                "holds at most {MAX_REQUESTS} requests at {MAX_EVENTS} moments, \
                 so these were not sent"
            );
            Err(ApiError::field("events", complaint))
        } else if self.now_ms > MAX_WINDOW_MS {
            Err(ApiError::field("now_ms", "is at most 10 years"))
        } else if !self
            .events
            .iter()
            .map(|event| event.at_ms)
            .chain([self.now_ms])
            .is_sorted()
        {
            Err(ApiError::field(
                "events",
                "must be in order of time, and none later than `now_ms`",
            ))
        } else {
            let window = Window::of_seconds(self.window_seconds, Align::Epoch);
            window.ok_or_else(|| {
                ApiError::field("window_seconds", "must be from 1 second to 10 years")
            })
        }
    }

    fn lane(&self, meter: Meter, samples: &[Millis]) -> Lane {
        let ask = private_counter(meter, self.limit);
        let left = |verdict: Verdict| u64::from(self.limit).saturating_sub(verdict.used);
        let point = |at| (at, left(ask(RateOp::READ, at)));
        let from = samples.first().copied().unwrap_or(0);
        let mut samples = samples.iter().copied().peekable();
        let mut curve = Vec::new();
        let mut advance = |curve: &mut Vec<_>, to: Millis| {
            curve.extend(std::iter::from_fn(|| samples.next_if(|&at| at <= to)).map(point));
        };

        let mut admitted = Vec::new();
        for &Event { at_ms, count } in &self.events {
            advance(&mut curve, at_ms);
            // What comes back at the very moment that it is spent would be drawn as a spike.
            curve.pop_if(|(at, _)| *at == at_ms && at_ms > from);
            admitted.push(
                (0..count)
                    .map(|_| u32::from(ask(HIT, at_ms).admitted))
                    .sum(),
            );
            curve.extend((at_ms >= from).then(|| point(at_ms)));
        }
        advance(&mut curve, self.now_ms);
        let now = ask(RateOp::READ, self.now_ms);
        curve.push((self.now_ms, left(now)));
        advance(&mut curve, Millis::MAX);

        Lane {
            algorithm: meter.algorithm.name(),
            peak: self.peak(&admitted, meter.window.millis()),
            admitted,
            curve,
            remaining: left(now),
            retry_ms: now.retry,
            reset_ms: now.reset,
        }
    }

    fn peak(&self, admitted: &[u32], length: Millis) -> u32 {
        let mut oldest = 0;
        let mut within = 0;
        let mut peak = 0;
        for (event, count) in self.events.iter().zip(admitted) {
            within += count;
            while self.events[oldest].at_ms + length <= event.at_ms {
                within -= admitted[oldest];
                oldest += 1;
            }
            peak = peak.max(within);
        }
        peak
    }
}

const HIT: RateOp = RateOp::Take {
    cost: Cost::ONE,
    overdraft: Overdraft::Refuse,
};

/// Applies operations to a counter of its own, each at a given time.
fn private_counter(meter: Meter, limit: u32) -> impl Fn(RateOp, Millis) -> Verdict {
    let counter = RefCell::new(Counter::unused(meter.algorithm));
    let allowance = Allowance {
        rate: limit.into(),
        capacity: limit.into(),
    };
    move |op, at| {
        // Two windows in, so that the window before the first also lies after the epoch.
        let now = UnixTime(2 * meter.window.millis() + at);
        counter
            .borrow_mut()
            .step(meter.window, allowance, op, now)
            .verdict
    }
}
