//! The async glue, where the library and the server both start: a worker drives `decide` and `counters` against a
//! store.
//!
//! An [`Engine`] is what a process shares. Each [`Worker`] has its own store connections, batches and caches.

mod advice;
mod bucket;
mod core;
mod driver;
mod engine;
mod in_process;
mod outcome;
mod report;
#[cfg(test)]
mod simulation;
mod stores;
#[cfg(test)]
mod tests;
mod thread;
mod unmatched;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

pub(crate) use bucket::{BucketOutcome, BucketReport};
pub(crate) use engine::{ActiveRules, Engine};
pub(crate) use outcome::{Outcome, Refusal};
pub(crate) use thread::WorkerThread;

pub(crate) use crate::decide::{Atomicity, Behaviour, Standing, Status};
pub(crate) use crate::model::Source;

use crate::decide::Planner;
use crate::metrics::WorkerMetrics;
use crate::model::{Key, MAX_DESCRIPTORS, RateLimit, Request};
use crate::store::{NodeHealth, Store};
use driver::Driver;
use in_process::InProcess;
use stores::Stores;

/// The longest that a start waits for the first attempt to reach the store.
pub(crate) const STARTUP_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    engine: Arc<Engine>,
    stores: Stores,
    /// A store in this process needs none.
    driver: Option<Arc<Driver>>,
    metrics: Arc<WorkerMetrics>,
}

impl Worker {
    /// Store calls run on the runtime that this is called in, whoever asks for a decision.
    pub(crate) fn new(
        engine: Arc<Engine>,
        main: Arc<dyn Store>,
        per_second: Option<Arc<dyn Store>>,
    ) -> Arc<Self> {
        let (stores, metrics) = (Stores { main, per_second }, engine.metrics().add_worker());
        let remote = stores.all().any(|store| !store.is_in_process());
        let driver = remote.then(|| Driver::start(engine.clone(), stores.clone(), metrics.clone()));
        Arc::new(Self {
            engine,
            stores,
            driver,
            metrics,
        })
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Ends when the first attempt to reach the store has.
    pub(crate) async fn started(&self) {
        for store in self.stores.all() {
            store.started().await;
        }
    }

    /// Why the store cannot count a limit, if so.
    pub(crate) fn check(&self, limit: &RateLimit) -> Result<(), String> {
        self.stores.of(limit.meter).check(limit)
    }

    pub(crate) fn nodes(&self) -> Vec<NodeHealth> {
        self.stores.nodes()
    }

    /// What the store has not answered by `deadline` is answered by failure policy. Dropping the future takes
    /// nothing back: the call runs on without its caller.
    pub(crate) async fn decide(
        &self,
        request: &Request,
        deadline: Option<Instant>,
    ) -> Result<Outcome, Refusal> {
        let started = Instant::now();
        let result = self.decide_by(request, started, deadline).await;
        self.metrics
            .record_call(report::code(&result), started.elapsed());
        result
    }

    /// Ends once the store has all that this worker owes it, or has been given up on. No call may follow.
    pub(crate) async fn drain(&self) {
        if let Some(driver) = &self.driver {
            driver.close();
            driver.ended().await;
        }
    }

    /// The counters that a request would use, each with its limit. Nothing is asked or counted.
    pub(crate) fn counters(&self, request: &Request) -> Vec<(Key, RateLimit)> {
        let Some(rules) = self.engine.rules() else {
            return Vec::new();
        };
        let can_count = |limit: &RateLimit| self.check(limit).is_ok();
        let call = self
            .planner(&rules, &can_count)
            .plan(&rules.set().normalize(request), self.engine.clock.now());
        call.checks
            .into_iter()
            .filter(|check| check.is_limit())
            .map(|check| (check.key, check.limit))
            .collect()
    }

    fn planner<'a>(
        &'a self,
        rules: &'a ActiveRules,
        can_count: &'a (dyn Fn(&RateLimit) -> bool + Sync),
    ) -> Planner<'a> {
        Planner {
            behaviour: self.engine.behaviour(),
            rules: rules.set(),
            overrides: self.engine.overrides(),
            can_count,
        }
    }

    async fn decide_by(
        &self,
        request: &Request,
        now: Instant,
        deadline: Option<Instant>,
    ) -> Result<Outcome, Refusal> {
        if request.domain.is_empty() {
            return Err(Refusal::EmptyDomain);
        } else if request.descriptors.is_empty() {
            return Err(Refusal::NoDescriptors);
        } else if request.descriptors.len() > MAX_DESCRIPTORS {
            return Err(Refusal::TooManyDescriptors);
        }
        let engine = &*self.engine;
        let rules = engine.rules().ok_or(Refusal::NoRules)?;
        let normal = rules.set().normalize(request);
        let request = &*normal;
        let can_count = |limit: &RateLimit| self.check(limit).is_ok();
        let planner = self.planner(&rules, &can_count);
        let Some(driver) = &self.driver else {
            let mut call = planner.plan(request, engine.clock.now());
            call.start(&mut InProcess(&self.stores));
            return report::report(engine, &self.metrics, rules, request, &call, now);
        };
        // A call may wait for the batch ahead of it, and then for its own.
        let longest = now + 2 * engine.behaviour().store_timeout;
        let deadline = deadline.map_or(longest, |deadline| deadline.min(longest));
        let call = Box::new(planner.plan(request, engine.clock.now()));
        let call = driver
            .decide(call, now, deadline)
            .await
            .ok_or(Refusal::Stopping)?;
        report::report(engine, &self.metrics, rules, request, &call, now)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.driver.iter().for_each(|driver| driver.close());
    }
}
