//! The one decision path: match rules, ask the store, apply the failure policy, give back, report.
//!
//! An [`Engine`] is what a process shares. Each worker has a [`Limiter`] over it, with store connections,
//! batches and a cache of denials of its own.

mod call;
mod decision;
mod denials;
mod engine;
mod lanes;
mod plan;
mod report;
#[cfg(test)]
mod tests;
mod thread;
mod unmatched;

use std::sync::Arc;

use tokio::time::Instant;

pub(crate) use decision::{Outcome, Reading, Refusal, Source, Standing, Status};
pub(crate) use engine::{ActiveRules, Atomicity, Behaviour, Engine};

pub(crate) use thread::WorkerThread;

use crate::metrics::WorkerMetrics;
use crate::model::{MAX_DESCRIPTORS, Meter, RateLimit, Request};
use crate::store::{NodeHealth, Store};
use lanes::Lanes;

/// The longest that a start waits for the first attempt to reach the store.
pub(crate) const STARTUP_WAIT: std::time::Duration = std::time::Duration::from_secs(1);

pub(crate) struct Worker {
    engine: Arc<Engine>,
    lanes: Arc<Lanes>,
    /// For one-second windows, if they have a store of their own.
    per_second: Option<Arc<Lanes>>,
    metrics: Arc<WorkerMetrics>,
}

impl Worker {
    /// Store calls run on the runtime that this is called in, whoever asks for a decision.
    pub(crate) fn new(engine: Arc<Engine>, store: Arc<dyn Store>, per_second: Option<Arc<dyn Store>>) -> Arc<Self> {
        let metrics = engine.metrics().add_worker();
        let lanes = |store| Lanes::new(store, metrics.clone());
        Arc::new(Self { engine, lanes: lanes(store), per_second: per_second.map(lanes), metrics })
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Ends when the first attempt to reach the store has.
    pub(crate) async fn started(&self) {
        for store in self.stores() {
            store.started().await;
        }
    }

    /// Why the store cannot count a limit, if so.
    pub(crate) fn check(&self, limit: &RateLimit) -> Result<(), String> {
        self.lanes_for(limit.meter).store().check(limit)
    }

    pub(crate) fn nodes(&self) -> Vec<NodeHealth> {
        self.stores().flat_map(|store| store.nodes()).collect()
    }

    /// What the store has not answered by `deadline` is answered by failure policy. Dropping the future takes
    /// nothing back: store calls and give-backs run on.
    pub(crate) async fn decide(
        self: &Arc<Self>,
        request: &Request,
        deadline: Option<Instant>,
    ) -> Result<Outcome, Refusal> {
        let started = Instant::now();
        let result = self.decide_by(request, started, deadline).await;
        self.metrics.record_call(report::code(&result), started.elapsed());
        result
    }

    async fn decide_by(
        self: &Arc<Self>,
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
        let rules = self.engine.rules().ok_or(Refusal::NoRules)?;
        let mut call = plan::plan(self, &rules, request);
        call.submit(self, now);

        // A call may wait for the batch ahead of it, and then for its own.
        let longest = now + 2 * self.engine.behaviour().store_timeout;
        let deadline = deadline.map_or(longest, |deadline| deadline.min(longest));
        if call.may_give_back() && call.is_waiting() {
            let worker = self.clone();
            let settled = tokio::spawn(async move {
                call.settle(&worker, deadline).await;
                call
            });
            call = settled.await.map_err(|_| Refusal::Stopping)?;
        } else {
            call.settle(self, deadline).await;
        }
        report::report(&self.engine, &self.metrics, rules, request, call)
    }

    fn lanes_for(&self, meter: Meter) -> &Arc<Lanes> {
        self.per_second.as_ref().filter(|_| meter.window.seconds() == 1).unwrap_or(&self.lanes)
    }

    fn stores(&self) -> impl Iterator<Item = &Arc<dyn Store>> {
        std::iter::once(&self.lanes).chain(&self.per_second).map(|lanes| lanes.store())
    }
}
