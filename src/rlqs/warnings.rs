//! Says when a bucket is not limited as its rule reads. Only a report can show that: the rule may be meant for
//! `ShouldRateLimit`.

use std::time::Duration;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::MAX_BUCKETS;
use super::wire::{MAX_REPORTED, Reported};
use crate::metrics::{Metrics, Throttle};
use crate::runtime::BucketOutcome;

const REPEAT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Warnings {
    /// What has been logged lately. No text holds anything of a request, so they are no more than the rules.
    said: Mutex<HashSet<String>>,
    forgetting: Throttle,
}

impl Warnings {
    pub(super) fn look_at(&self, outcome: &BucketOutcome, reported: &Reported, metrics: &Metrics) {
        if !reported.can_be_answered() {
            self.say("a bucket's id is not UTF-8, so Envoy can take no share for it: its requests are counted, and `no_assignment_behavior` decides them".into(), metrics);
        }
        let mut rules = outcome
            .matched
            .iter()
            .map(|&id| &outcome.rules.set().rules()[id]);
        let Some(rule) = rules.next() else { return };
        if let Some(other) = rules.next() {
            let (place, other) = (&rule.place, &other.place);
            self.say(
                format!("the rules at {place} and {other} have the same keys in another order; buckets get the first"),
                metrics,
            );
        }
    }

    pub(super) fn no_room(&self, metrics: &Metrics) {
        let limits = format!("{MAX_REPORTED} buckets for a stream and {MAX_BUCKETS} in all");
        self.say(
            format!("weir keeps {limits}; the shares of further ones ignore other proxies"),
            metrics,
        );
    }

    fn say(&self, text: String, metrics: &Metrics) {
        metrics.quota_warnings.add(1);
        let mut said = self.said.lock();
        if self.forgetting.admits(REPEAT) {
            said.clear();
        }
        if !said.contains(&text) {
            tracing::warn!("RLQS: {text}");
            said.insert(text);
        }
    }
}
