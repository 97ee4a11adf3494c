//! Counters and histograms that a worker updates without a lock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// For a gauge that several threads keep.
    pub(crate) fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    /// For a gauge that one thread keeps.
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Upper bounds in microseconds. One is Envoy's default timeout of 20 ms.
const BOUNDS: [u64; 17] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 20_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];

#[derive(Debug, Default)]
pub(crate) struct Histogram {
    /// One per bound, and one for the rest.
    buckets: [Counter; BOUNDS.len() + 1],
    nanoseconds: Counter,
}

/// In seconds.
#[derive(Clone, Debug)]
pub(crate) struct HistogramSnapshot {
    /// Each upper bound, with the observations at or below it.
    pub buckets: Vec<(f64, u64)>,
    pub count: u64,
    pub sum: f64,
}

impl Histogram {
    pub(crate) fn observe(&self, duration: Duration) {
        let nanoseconds = duration.as_nanos() as u64;
        let below = BOUNDS
            .iter()
            .take_while(|&&bound| bound * 1000 < nanoseconds);
        self.buckets[below.count()].add(1);
        self.nanoseconds.add(nanoseconds);
    }

    pub(super) fn total<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> HistogramSnapshot {
        let mut count = 0;
        let mut cumulative = |index: usize| {
            count += parts
                .clone()
                .map(|part| part.buckets[index].get())
                .sum::<u64>();
            count
        };
        let buckets = BOUNDS
            .iter()
            .enumerate()
            .map(|(index, &bound)| (bound as f64 / 1e6, cumulative(index)))
            .collect();
        let count = cumulative(BOUNDS.len());
        HistogramSnapshot {
            buckets,
            count,
            sum: parts.map(|part| part.nanoseconds.get() as f64 / 1e9).sum(),
        }
    }
}
