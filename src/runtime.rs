//! Runs `decide` and `counters` against a store. The library and the server both start here.
//!
//! An [`Engine`] is what a process shares: settings, rules, overrides and metrics. A [`Worker`] is
//! what one thread has to itself: its open calls, store connections, batches and caches. A worker
//! with a shared store has a `driver` task that talks to it. With `memory://`, the same steps run
//! to their end inside the call, in `in_process`.

mod data_loss;
mod driver;
mod engine;
mod events;
mod habits;
mod history;
mod in_process;
mod lag;
mod outcome;
mod quotas;
mod report;
mod seeding;
#[cfg(test)]
mod simulation;
mod stores;
#[cfg(test)]
mod tests;
mod thread;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

pub(crate) use data_loss::{RecentLoss, Restored};
pub(crate) use engine::{ActiveRules, Engine};
pub(crate) use events::{Details, EVENT_TARGET, Event};
pub(crate) use outcome::{Outcome, Refusal};
pub(crate) use quotas::{Assignment, Bucket, BucketOutcome, BucketReport, Custody};
pub(crate) use thread::WorkerThread;

pub(crate) use crate::decide::{Behaviour, Standing, Status};
pub(crate) use crate::model::Source;

use crate::decide::{Call, Check, Planner};
use crate::metrics::WorkerMetrics;
use crate::model::{Intent, Key, MAX_DESCRIPTORS, Meter, Periods, RateLimit, Request, StoreError};
use crate::store::{self, LossRisk, NodeHealth, RiskQuery, Store};
use driver::Driver;
use in_process::InProcess;
use stores::Stores;

/// The longest that a start waits for the first attempt to reach the store.
pub(crate) const STARTUP_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    engine: Arc<Engine>,
    stores: Stores,
    runner: Runner,
    metrics: Arc<WorkerMetrics>,
}

/// What takes a worker's calls to the store.
enum Runner {
    Driver(Arc<Driver>),
    InProcess(Box<InProcess>),
}

impl Worker {
    /// Store calls run on the runtime that this is called in, whoever asks for a decision.
    pub(crate) fn new(
        engine: Arc<Engine>,
        main: Arc<dyn Store>,
        per_second: Option<Arc<dyn Store>>,
    ) -> Arc<Self> {
        let stores = Stores { main, per_second };
        let metrics = engine.metrics().add_worker();
        let runner = if stores.all().all(|store| store.in_process().is_some()) {
            Runner::InProcess(Box::new(InProcess::new(engine.clone(), stores.clone())))
        } else {
            Runner::Driver(Driver::start(
                engine.clone(),
                stores.clone(),
                metrics.clone(),
            ))
        };
        Arc::new(Self {
            engine,
            stores,
            runner,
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
        self.stores.of(limit.meter.into()).check(limit)
    }

    /// Whether each store has a node that counts.
    pub(crate) fn reaches_stores(&self) -> bool {
        self.stores
            .all()
            .all(|store| store.in_process().is_some() || store.nodes().iter().any(|node| node.up))
    }

    pub(crate) fn nodes(&self) -> Vec<NodeHealth> {
        self.stores.nodes()
    }

    pub(crate) fn may_evict(&self) -> bool {
        self.stores.main.may_evict()
    }

    /// Asks the servers that hold long counters how they may lose them.
    pub(crate) async fn loss_risks(&self) -> Vec<LossRisk> {
        self.stores.main.loss_risks(RiskQuery::All).await
    }

    /// Decides a request. A failure policy answers for what the store has not by `deadline`.
    ///
    /// If the future is dropped, the call runs on without its caller, but its holds are rolled
    /// back.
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

    /// For how long in all the worker has been held up while it waited for the store.
    pub(crate) fn lag(&self) -> Duration {
        match &self.runner {
            Runner::Driver(driver) => driver.lag(),
            Runner::InProcess(_) => Duration::ZERO,
        }
    }

    /// Ends once the store has all that this worker owes it, or has been given up on. No call may
    /// follow.
    pub(crate) async fn drain(&self) {
        if let Runner::Driver(driver) = &self.runner {
            driver.close();
            driver.ended().await;
        }
    }

    /// The counters that a request would use, each with its limit. Nothing is asked or counted.
    pub(crate) fn counters(&self, request: &Request) -> Vec<(Key, RateLimit)> {
        let checks = self.checks(request).into_iter();
        checks.map(|check| (check.key, check.limit)).collect()
    }

    /// What a request would ask of each limit.
    pub(crate) fn checks(&self, request: &Request) -> Vec<Check> {
        let Some(rules) = self.engine.rules() else {
            return Vec::new();
        };
        let request = rules.set().normalize(request);
        let now = self.engine.now();
        let call = self.plan(&rules, &request, |planner| planner.plan(&request, now));
        call.checks()
            .iter()
            .map(|(check, _)| check.clone())
            .collect()
    }

    /// Reads the billing periods of a request's one descriptor, those of its limits in force first.
    pub(crate) async fn periods(
        &self,
        mut request: Request,
    ) -> Result<Vec<(Meter, Periods)>, StoreError> {
        // A reset is planned with every counter of the subject, even under a block.
        request.descriptors[0].intent = Intent::Reset;
        let mut all = Vec::new();
        let mut checks = self.checks(&request);
        checks.retain(|check| check.limit.meter.is_billing_period());
        // A shadow limit is a soft quota if it is the only one, and otherwise a trial.
        if checks.iter().any(|check| !check.shadow) {
            checks.retain(|check| !check.shadow);
        }
        for Check { key, limit, .. } in checks {
            let read = store::read_periods(&*self.stores.main, &key, limit.anchoring()).await?;
            all.push((limit.meter, read));
        }
        Ok(all)
    }

    async fn decide_by(
        &self,
        request: &Request,
        started: Instant,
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
        let request = &*rules.set().normalize(request);
        let call = self.plan(&rules, request, |planner| {
            planner.plan(request, engine.now())
        });
        habits::learn_from_request(engine, &rules, request, &call);
        let call = self.run(call, started, deadline).await?;
        report::report(engine, &self.metrics, rules, request, &call, started)
    }

    fn plan(
        &self,
        rules: &ActiveRules,
        request: &Request,
        plan: impl FnOnce(&Planner) -> Call,
    ) -> Box<Call> {
        let can_count = |limit: &RateLimit| self.check(limit).is_ok();
        let is_shared = matches!(self.runner, Runner::Driver(_));
        Box::new(
            self.engine
                .plan(rules, &request.domain, &can_count, is_shared, plan),
        )
    }

    /// Takes a planned call to where it can be answered.
    async fn run(
        &self,
        call: Box<Call>,
        started: Instant,
        deadline: Option<Instant>,
    ) -> Result<Box<Call>, Refusal> {
        match &self.runner {
            Runner::InProcess(in_process) => Ok(in_process.decide(call)),
            Runner::Driver(driver) => driver
                .decide(call, started, deadline)
                .await
                .ok_or(Refusal::Stopping),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Runner::Driver(driver) = &self.runner {
            driver.close();
        }
    }
}
