//! What RLQS asks of a worker: to record what a proxy has admitted, and to keep the tallies of proxies' demand.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::engine::ActiveRules;
use super::{Refusal, Worker, report};
use crate::decide::{Call, Reading};
use crate::metrics::Busy;
use crate::model::{Descriptor, Entry, Intent, Key, Millis, RateLimit, Request};

/// What one proxy did with the requests of one bucket since it last said so.
pub(crate) struct BucketReport {
    pub domain: Bytes,
    /// Sorted by key, each key once.
    pub entries: Vec<Entry>,
    pub allowed: u64,
    pub denied: u64,
    pub elapsed: Millis,
}

/// Where a bucket stands after a report.
pub(crate) struct BucketOutcome {
    pub rules: Arc<ActiveRules>,
    /// The ids of the rules that have exactly the bucket's keys. The first applies.
    pub matched: Vec<usize>,
    /// The limits to enforce, each with its state unless the store failed. There are none in shadow mode.
    pub limits: SmallVec<[(RateLimit, Option<Reading>); 1]>,
    /// That of the first limit. Buckets that share it share the limits.
    pub counter: Option<Key>,
}

impl Worker {
    pub(crate) async fn record_bucket(
        &self,
        report: BucketReport,
    ) -> Result<BucketOutcome, Refusal> {
        let BucketReport {
            domain,
            mut entries,
            allowed,
            denied,
            elapsed,
        } = report;
        let engine = &*self.engine;
        let rules = engine.rules().ok_or(Refusal::NoRules)?;
        let mut matched = Vec::new();
        if let Some(domain) = rules.set().domain(&domain) {
            entries = domain.normalize(&entries).into_owned();
            matched = domain.find_unordered(&entries);
        }
        matched
            .first()
            .inspect(|&&id| rules.set().rules()[id].arrange(&mut entries));
        let request = Request {
            domain,
            descriptors: vec![Descriptor::new(entries, Intent::Charge, allowed)],
        };
        let can_count = |limit: &RateLimit| self.check(limit).is_ok();
        let call =
            self.planner(&rules, &can_count)
                .plan_spent(&request, elapsed, engine.clock.now());
        let call = self.run(call).await?;

        let (part, first) = (&call.parts[0], call.checks.first());
        part.matched
            .inspect(|&id| rules.advice[id].observe_bucket(&rules.set().rules()[id]));
        let is_shadow = part.shadow || engine.behaviour().shadow_mode;
        // In shadow mode the proxy admits everything, so the counters tell which part it would have denied.
        let excesses = call
            .checks
            .iter()
            .filter(|_| is_shadow)
            .filter_map(|check| {
                let (used, cost) = (check.answer()?.verdict.used, check.operation.cost);
                let over = used.saturating_sub(check.limit.capacity()).min(cost);
                if check.limit.capacity() == 0 {
                    Some(allowed)
                } else {
                    (allowed * over).checked_div(cost)
                }
            });
        let shadowed = excesses.max().unwrap_or(0);
        if allowed + denied > 0 {
            report::count_in_series(
                engine,
                &rules,
                &request,
                &request.descriptors[0],
                part,
                |series| {
                    series.record_reported(allowed - shadowed, denied, shadowed);
                    series.by_policy.add(if call.met_policy(part) {
                        allowed + denied
                    } else {
                        0
                    });
                },
            );
        }
        if engine.behaviour().track_busiest {
            let rule = part.matched.map(|id| &rules.set().rules()[id]);
            let busy = Busy::new(&request.domain, &request.descriptors[0].entries, rule);
            self.metrics.top.add(
                Instant::now().into_std(),
                &busy,
                [allowed + denied, denied + shadowed],
                || busy.label(),
            );
        }
        let readings: SmallVec<[_; 1]> = call.readings(part).collect();
        let limits = call.checks.iter().filter(|_| !is_shadow).map(|check| {
            (
                check.limit,
                readings
                    .iter()
                    .find(|reading| reading.limit == check.limit)
                    .cloned(),
            )
        });
        Ok(BucketOutcome {
            limits: limits.collect(),
            counter: first.map(|check| check.key.clone()),
            matched,
            rules,
        })
    }

    /// Changes a counter's tallies, each named by its period. Gives their new values, where the store answered.
    pub(crate) async fn tally<const N: usize>(
        &self,
        counter: &Key,
        changes: [(u64, i64); N],
    ) -> [Option<u64>; N] {
        let changes = changes
            .map(|(period, change)| (self.engine.behaviour().keys.tally(counter, period), change));
        let call = self
            .run(Call::adding(changes, self.engine.clock.now()))
            .await
            .ok();
        std::array::from_fn(|index| {
            let verdict = call.as_ref()?.checks[index].answer()?.verdict;
            verdict.admitted.then_some(verdict.used)
        })
    }

    async fn run(&self, mut call: Call) -> Result<Box<Call>, Refusal> {
        let Some(driver) = &self.driver else {
            call.start(&mut super::InProcess(&self.stores));
            return Ok(Box::new(call));
        };
        let now = Instant::now();
        driver
            .decide(
                Box::new(call),
                now,
                now + 2 * self.engine.behaviour().store_timeout,
            )
            .await
            .ok_or(Refusal::Stopping)
    }
}
