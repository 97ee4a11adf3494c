//! Warnings about a rule that its traffic shows to be set up wrongly. Each is given once for each load of the rules.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::decide::{Reading, Status};
use crate::model::{Algorithm, Descriptor, Intent, Source};
use crate::rules::{NamedLimit, Rule, shown};

const CHECKED_FOR_FREE: u8 = 1;
const WARNED_OF_BUDGET: u8 = 2;
const WARNED_OF_SLOTS: u8 = 4;
const WARNED_OF_RLQS: u8 = 8;

/// What has been seen of one rule.
#[derive(Default)]
pub(super) struct Advice(AtomicU8);

impl Advice {
    pub(super) fn observe(&self, rule: &Rule, descriptor: &Descriptor, status: &Status) {
        if descriptor.intent != Intent::Charge {
            return;
        } else if descriptor.cost == 0 {
            self.first(CHECKED_FOR_FREE);
            return;
        }
        for reading in status.readings() {
            if reading.limit.meter.algorithm == Algorithm::Concurrent && self.first(WARNED_OF_SLOTS)
            {
                tracing::warn!(
                    rule = name(rule), place = %rule.place,
                    "a call to a `concurrent` limit has no `weir.hold` entry, so its slot is not freed until `max_hold`"
                );
            } else if dropped_its_cost(reading)
                && self.has(CHECKED_FOR_FREE)
                && self.first(WARNED_OF_BUDGET)
            {
                tracing::warn!(
                    rule = name(rule), place = %rule.place,
                    "this budget is checked at a cost of 0, but a cost that does not fit is not recorded, so the \
                     check may never fail; set `overdraft: charge`, or send the cost with `weir.settle`"
                );
            }
        }
    }

    /// A proxy has reported the use of a bucket, over RLQS.
    pub(super) fn observe_bucket(&self, rule: &Rule) {
        let needs_calls =
            |named: &NamedLimit| named.lockout.is_some() || !named.limit.meter.algorithm.is_rate();
        if rule.limits.iter().any(needs_calls) && self.first(WARNED_OF_RLQS) {
            tracing::warn!(
                rule = name(rule), place = %rule.place,
                "`concurrent` and `lockout` are not enforced over RLQS; use the rate limit filter for this rule"
            );
        }
    }

    fn has(&self, flag: u8) -> bool {
        self.0.load(Relaxed) & flag != 0
    }

    /// Sets a flag, and says whether it was new. It reads first, so that workers do not fight over the line.
    fn first(&self, flag: u8) -> bool {
        !self.has(flag) && self.0.fetch_or(flag, Relaxed) & flag == 0
    }
}

fn name(rule: &Rule) -> String {
    shown(
        rule.path
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(", "),
    )
}

/// The limit denied a cost and still has room, so it did not record it.
fn dropped_its_cost(reading: &Reading) -> bool {
    let counted = reading.source != Source::Policy && !reading.locked_out;
    !reading.verdict.admitted && counted && reading.verdict.used < reading.limit.capacity()
}
