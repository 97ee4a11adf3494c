//! Warns when a bucket is not limited in the way that its rule suggests.
//!
//! Only a report can show that: when rules load, nothing says whether they are meant for RLQS or
//! for `ShouldRateLimit`. Each warning is counted every time, and logged once in ten minutes.

use std::time::Duration;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::MAX_BUCKETS;
use super::wire::{MAX_REPORTED, Reported};
use crate::metrics::{Metrics, Throttle};
use crate::runtime::BucketOutcome;

const LOG_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Warnings {
    /// The warnings logged lately. None quotes a request, so the rules bound their number.
    logged: Mutex<HashSet<String>>,
    clearing: Throttle,
}

impl Warnings {
    pub(super) fn check(&self, outcome: &BucketOutcome, reported: &Reported, metrics: &Metrics) {
        if !reported.can_be_answered() {
            let text = "a bucket's id is not UTF-8, so Envoy can take no share for it: its \
                requests are counted, and `no_assignment_behavior` decides them";
            self.warn(text.into(), metrics);
        }
        let mut rules = outcome
            .matched
            .iter()
            .map(|&id| &outcome.rules.set().rules()[id]);
        let Some(rule) = rules.next() else { return };
        if let Some(other) = rules.next() {
            let text = format!(
                "the rules at {} and {} have the same keys in another order; buckets get the first",
                rule.place, other.place
            );
            self.warn(text, metrics);
        }
    }

    pub(super) fn too_many_buckets(&self, metrics: &Metrics) {
        let limits = format!("{MAX_REPORTED} buckets for a stream and {MAX_BUCKETS} in all");
        self.warn(
            format!("weir keeps {limits}; the shares of further ones ignore other proxies"),
            metrics,
        );
    }

    fn warn(&self, text: String, metrics: &Metrics) {
        metrics.quota_warnings.add(1);
        let mut logged = self.logged.lock();
        if self.clearing.admits(LOG_INTERVAL) {
            logged.clear();
        }
        if !logged.contains(&text) {
            tracing::warn!("RLQS: {text}");
            logged.insert(text);
        }
    }
}
