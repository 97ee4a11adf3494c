//! The one task of a worker that talks to its store.
//!
//! It sends the store calls that [`OpenCalls`] hands out, and tells it their results and the time.
//! It outlives callers, so one that leaves holds up nobody, and it ends only when nothing is owed.
//!
//! The store's timeouts leave out the worker's own [`lag`](super::lag). A caller's deadline cannot.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::engine::Engine;
use super::lag::Lag;
use super::seeding::StoreAccess;
use super::stores::Stores;
use crate::counters::{Batch, CallId, Counters, Debt, DebtStats, Overdue, SeedCall, StoreCall};
use crate::decide::{Call, OpenCalls, Started};
use crate::metrics::WorkerMetrics;
use crate::model::{Key, Now, Replies, SteadyTime, StoreError};

const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(10);
/// How long a worker that is closing goes on trying to pay its debts, beyond one store timeout.
const CLOSING_GRACE: Duration = Duration::from_secs(2);

/// The way back to a call's caller.
struct Caller {
    reply: oneshot::Sender<Box<Call>>,
    deadline: SteadyTime,
}

pub(super) struct Driver {
    /// Uncontended, unless a library user shares a limiter between threads.
    shared: Mutex<Shared>,
    /// The batches that have passed the store timeout, until `counters` is told of them.
    overdue: Mutex<IndexMap<Key, (Sent, Overdue)>>,
    lag: Mutex<Lag>,
    engine: Arc<Engine>,
    stores: Stores,
    metrics: Arc<WorkerMetrics>,
    /// Where the steady clock starts.
    epoch: Instant,
    closing: CancellationToken,
    ended: CancellationToken,
}

/// What callers and the task both change.
struct Shared {
    calls: OpenCalls<Caller>,
    /// The lag that the deadlines of `calls` have been postponed for.
    postponed: Duration,
    /// The task's, while it sleeps.
    waker: Option<Waker>,
    has_ended: bool,
}

impl Shared {
    fn new(engine: &Engine, has_ended: bool) -> Self {
        Self {
            calls: OpenCalls::new(engine.new_counters()),
            postponed: Duration::ZERO,
            waker: None,
            has_ended,
        }
    }

    fn wake_task(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// When a batch was sent, and the worker's lag until then.
#[derive(Clone, Copy)]
struct Sent {
    at: SteadyTime,
    lag: Duration,
}

/// A store call that has ended.
#[allow(
    clippy::large_enum_variant,
    reason = "nearly all are batches, which a box would slow"
)]
enum Finished {
    Batch {
        batch: Batch,
        result: Result<Replies, StoreError>,
        was_overdue: bool,
    },
    Seed(Box<SeedCall>, Result<(), StoreError>),
}

/// A caller's wait for its reply.
struct Waiting<'a> {
    driver: &'a Driver,
    reply: oneshot::Receiver<Box<Call>>,
    /// The call to cancel if this is dropped. Only holds are cancelled.
    to_cancel: Option<CallId>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Some(id) = self.to_cancel else { return };
        let mut shared = self.driver.shared.lock();
        // Replies are sent under the lock, so the call is either still open or in the channel.
        shared
            .calls
            .cancel(id, self.reply.try_recv().ok(), self.driver.now());
        shared.wake_task();
    }
}

/// Fails the open calls when the task ends, for whatever reason, so that none waits for ever.
struct EndGuard<'a>(&'a Driver);

impl Drop for EndGuard<'_> {
    fn drop(&mut self) {
        *self.0.shared.lock() = Shared::new(&self.0.engine, true);
        self.0.ended.cancel();
    }
}

impl Driver {
    /// Spawns the task on the current runtime.
    pub(super) fn start(
        engine: Arc<Engine>,
        stores: Stores,
        metrics: Arc<WorkerMetrics>,
    ) -> Arc<Self> {
        let driver = Arc::new(Self {
            shared: Mutex::new(Shared::new(&engine, false)),
            overdue: Mutex::default(),
            lag: Mutex::new(Lag::new(engine.behaviour().store_timeout)),
            engine,
            stores,
            metrics,
            epoch: Instant::now(),
            closing: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        tokio::spawn(tokio::task::coop::unconstrained(driver.clone().run()));
        driver
    }

    /// `None` if the task has ended.
    pub(super) async fn decide(
        &self,
        call: Box<Call>,
        started: Instant,
        deadline: Option<Instant>,
    ) -> Option<Box<Call>> {
        let now = Now {
            steady: self.steady(started),
            unix: call.at,
        };
        let deadline = deadline.map_or(SteadyTime::NEVER, |deadline| self.steady(deadline));
        // A call may wait for the batch ahead of it, and then for its own.
        let longest = now.steady + 2 * self.engine.behaviour().store_timeout;
        let has_holds = call.has_holds();
        let mut waiting = {
            let mut shared = self.shared.lock();
            if shared.has_ended {
                return None;
            }
            let mut reply = None;
            let started = shared.calls.start(call, deadline.min(longest), now, || {
                let (sender, receiver) = oneshot::channel();
                reply = Some(receiver);
                Caller {
                    reply: sender,
                    deadline,
                }
            });
            if reply.is_some() || shared.calls.counters.has_store_call() {
                self.lag.lock().expect_turn(now.steady);
                shared.wake_task();
            }
            match started {
                Started::Decided(call) => return Some(call),
                Started::Open(id) => Waiting {
                    driver: self,
                    reply: reply?,
                    to_cancel: has_holds.then_some(id),
                },
            }
        };
        let call = (&mut waiting.reply).await.ok();
        waiting.to_cancel = None;
        call
    }

    pub(super) fn lag(&self) -> Duration {
        self.lag.lock().total
    }

    pub(super) fn give_back(&self, debt: Debt) {
        let mut shared = self.shared.lock();
        shared.calls.counters.give_back(debt, self.now());
        shared.wake_task();
    }

    /// Has the task pay what is owed, and end.
    pub(super) fn close(&self) {
        self.closing.cancel();
    }

    pub(super) async fn ended(&self) {
        self.ended.cancelled().await;
    }

    async fn run(self: Arc<Self>) {
        let _end_guard = EndGuard(&self);
        let mut in_flight = FuturesUnordered::new();
        let mut timer = pin!(sleep_until(self.epoch));
        let mut work = |context: &mut Context| {
            self.work(context, &mut in_flight, timer.as_mut(), |call| {
                self.send(call)
            })
        };
        let serving = poll_fn(|context| {
            work(context);
            Poll::<()>::Pending
        });
        self.closing.run_until_cancelled(serving).await;

        self.shared.lock().calls.counters.close();
        let idle = poll_fn(|context| {
            if work(context) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        let grace = self.engine.behaviour().store_timeout.min(CLOSING_GRACE) + CLOSING_GRACE;
        if tokio::time::timeout(grace, idle).await.is_err() {
            let keys = self.shared.lock().calls.counters.keys_in_debt();
            tracing::warn!(
                keys,
                "stopping with counts that the store has not taken, so those counters will be too \
                 low"
            );
        }
    }

    #[allow(
        clippy::manual_async_fn,
        reason = "an async fn would hold the batch twice"
    )]
    fn send(&self, call: StoreCall) -> impl Future<Output = Finished> {
        async move {
            let batch = match call {
                StoreCall::Apply(batch) => batch,
                StoreCall::Seed(call) => return Box::pin(self.seed(call)).await,
            };
            let sent = Sent {
                at: batch.sent,
                lag: self.lag(),
            };
            let is_overdue = AtomicBool::new(false);
            let on_overdue = |error: &StoreError| {
                if !is_overdue.swap(true, Relaxed) {
                    let overdue = (sent, batch.overdue(error.clone()));
                    self.overdue.lock().insert(batch.key.clone(), overdue);
                }
            };
            let store = self.stores.of(batch.key.kind());
            let mut lag = sent.lag;
            let result = loop {
                let applying = store.apply_and_wait(&batch.key, &batch.ops, &on_overdue);
                match applying.await {
                    Err(StoreError::NotApplied(_)) if self.tries_again(sent, &mut lag) => {}
                    result => break result,
                }
            };
            Finished::Batch {
                batch,
                result,
                was_overdue: is_overdue.into_inner(),
            }
        }
    }

    /// Whether a batch that the store has not applied goes out again. It does if the worker has
    /// been held up since its `lag` at the last try, which may have made that try too late.
    fn tries_again(&self, sent: Sent, lag: &mut Duration) -> bool {
        let now = self.now();
        let before = std::mem::replace(lag, self.lag.lock().measure(now.steady));
        *lag > before && self.has_time_left(sent, now)
    }

    /// Whether the worker's lag gives a batch more time.
    fn has_time_left(&self, sent: Sent, now: Now) -> bool {
        let lag = self.lag() - sent.lag;
        !lag.is_zero() && now.steady < sent.at + self.engine.behaviour().store_timeout + lag
    }

    async fn seed(&self, call: Box<SeedCall>) -> Finished {
        let access = StoreAccess {
            engine: &self.engine,
            store: &*self.stores.main,
            closing: Some(&self.closing),
        };
        let result = self.engine.seeder.run(&call.job, &access).await;
        Finished::Seed(call, result)
    }

    /// Does all that can be done now, and arranges to be woken for the rest. Returns whether the
    /// worker is idle.
    fn work<F: Future<Output = Finished>>(
        &self,
        context: &mut Context,
        in_flight: &mut FuturesUnordered<F>,
        timer: Pin<&mut Sleep>,
        send: impl Fn(StoreCall) -> F,
    ) -> bool {
        let Shared {
            calls,
            postponed,
            waker,
            ..
        } = &mut *self.shared.lock();
        let now = self.now();
        let lag = self.lag.lock().measure(now.steady);
        if lag > *postponed {
            calls.postpone(lag - *postponed, |caller| caller.deadline);
            *postponed = lag;
        }
        loop {
            // Results come before deadlines: an answer that is here counts, even if this is late.
            while let Poll::Ready(Some(finished)) = in_flight.poll_next_unpin(context) {
                self.take_result(finished, &mut calls.counters, now);
                calls.deliver_events(now);
            }
            self.take_overdue(&mut calls.counters, now);
            calls.tick(now);
            let before = in_flight.len();
            while let Some(call) = calls.next_store_call(now) {
                in_flight.push(send(call));
            }
            if in_flight.len() == before {
                break;
            }
        }
        for (caller, call) in calls.decided.drain(..) {
            // The caller may have left.
            _ = caller.reply.send(call);
        }
        for notice in calls.counters.notices.drain(..) {
            self.engine.events().raise(notice);
        }
        self.update_metrics(&mut calls.counters);
        let next_turn = if in_flight.is_empty() {
            self.lag.lock().rest();
            None
        } else {
            Some(self.lag.lock().expect_turn(now.steady))
        };
        if let Some(wake) = calls.next_wake(now).into_iter().chain(next_turn).min() {
            self.set_timer(timer, wake, now.steady, context);
        }
        waker.get_or_insert_with(|| context.waker().clone());
        calls.counters.is_idle()
    }

    fn take_result(&self, finished: Finished, counters: &mut Counters, now: Now) {
        match finished {
            Finished::Batch {
                batch,
                result,
                was_overdue,
            } => {
                if was_overdue && !self.withdraw_overdue(&batch) {
                    return counters.complete_late(batch, result, now);
                }
                self.metrics
                    .store_calls
                    .observe(now.steady.since(batch.sent));
                if let Err(error) = &result {
                    self.count_errors(error, 1);
                }
                counters.complete(batch, result, now);
            }
            Finished::Seed(call, result) => {
                if let (Err(error), true) = (&result, call.holds_up_calls()) {
                    self.count_errors(error, 1);
                }
                counters.set_may_evict(self.stores.main.may_evict());
                counters.complete_seed(*call, result, now);
            }
        }
    }

    /// Whether an overdue batch has ended before `counters` was told, who then never is.
    fn withdraw_overdue(&self, batch: &Batch) -> bool {
        let mut overdue = self.overdue.lock();
        // The entry may be that of the key's next batch.
        let is_listed = (overdue.get(&batch.key)).is_some_and(|(sent, _)| sent.at == batch.sent);
        if is_listed {
            overdue.swap_remove(&batch.key);
        }
        is_listed
    }

    fn take_overdue(&self, counters: &mut Counters, now: Now) {
        let mut all = self.overdue.lock();
        let is_due = |_: &Key, (sent, _): &mut (Sent, Overdue)| !self.has_time_left(*sent, now);
        for (_, (_, overdue)) in all.extract_if(.., is_due) {
            self.metrics
                .store_calls
                .observe(self.engine.behaviour().store_timeout);
            self.count_errors(&overdue.error, 1);
            counters.mark_overdue(overdue, now);
        }
    }

    /// A timer that is set too early costs one idle wake-up, which is less than moving it for every
    /// call.
    fn set_timer(
        &self,
        mut timer: Pin<&mut Sleep>,
        wake: SteadyTime,
        now: SteadyTime,
        context: &mut Context,
    ) {
        let instant = |time: SteadyTime| self.epoch + time.since(SteadyTime::START);
        if instant(wake) < timer.deadline() || timer.deadline() <= instant(now) {
            timer.as_mut().reset(instant(wake));
        }
        if timer.poll(context).is_ready() {
            context.waker().wake_by_ref();
        }
    }

    fn update_metrics(&self, counters: &mut Counters) {
        self.metrics
            .keys_in_debt
            .set(counters.keys_in_debt() as u64);
        let refused_asks = std::mem::take(&mut counters.refused_asks);
        if refused_asks > 0 {
            self.count_errors(&"too many calls are waiting for it", refused_asks);
        }
        let debts = counters.take_debt_stats();
        if debts == DebtStats::default() {
            return;
        }
        self.metrics.written_back.add(debts.written_back.get());
        self.metrics.debts_dropped.add(debts.dropped.get());
        self.metrics.debts_in_doubt.add(debts.in_doubt.get());
        if !debts.dropped.is_zero() && self.metrics.debt_logs.admits(ERROR_LOG_INTERVAL) {
            tracing::warn!(
                "too many costs are waiting to be written to the store, so some are dropped and \
                 its counts will be too low; bring the store back"
            );
        }
    }

    /// An outage logs its own start and end. Other failures, such as slowness, are logged here.
    fn count_errors(&self, cause: &dyn ToString, count: u64) {
        self.metrics.store_errors.add(count);
        if self.metrics.store_error_logs.admits(ERROR_LOG_INTERVAL)
            && self.stores.nodes().iter().all(|node| node.up)
        {
            tracing::warn!(
                cause = cause.to_string(),
                "the store is failing calls, so the failure policy answers them; check its load, \
                 and --store-timeout"
            );
        }
    }

    fn now(&self) -> Now {
        Now {
            steady: self.steady(Instant::now()),
            unix: self.engine.now(),
        }
    }

    fn steady(&self, instant: Instant) -> SteadyTime {
        SteadyTime::START + instant.saturating_duration_since(self.epoch)
    }
}
