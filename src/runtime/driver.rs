//! The one task of a worker that talks to its store: it sends the core's batches, and tells it the results and the
//! time. It outlives callers, so one that leaves strands nobody, and it ends only when nothing is owed.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::core::Core;
use super::engine::Engine;
use super::stores::Stores;
use crate::counters::{Batch, Tally};
use crate::decide::Call;
use crate::metrics::WorkerMetrics;
use crate::model::{Micros, Now, StoreError, Verdicts};

const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(10);
/// How long a worker that is closing goes on trying to settle its debts, beyond one store timeout.
const CLOSING_GRACE: Duration = Duration::from_secs(2);

pub(super) struct Driver {
    /// Uncontended, unless a library user shares a limiter between threads.
    desk: Mutex<Desk>,
    engine: Arc<Engine>,
    stores: Stores,
    metrics: Arc<WorkerMetrics>,
    /// Where the steady clock starts.
    epoch: Instant,
    closing: CancellationToken,
    ended: CancellationToken,
}

struct Desk {
    core: Core<oneshot::Sender<Box<Call>>>,
    /// The task's, while it sleeps.
    waker: Option<Waker>,
    has_ended: bool,
}

/// Fails the open calls when the task ends, for whatever reason, so that none waits for ever.
struct Ending<'a>(&'a Driver);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        *self.0.desk.lock() = Desk {
            core: Core::new(self.0.engine.local.clone()),
            waker: None,
            has_ended: true,
        };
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
        let desk = Mutex::new(Desk {
            core: Core::new(engine.local.clone()),
            waker: None,
            has_ended: false,
        });
        let (closing, ended) = Default::default();
        let driver = Arc::new(Self {
            desk,
            engine,
            stores,
            metrics,
            epoch: Instant::now(),
            closing,
            ended,
        });
        tokio::spawn(tokio::task::coop::unconstrained(driver.clone().run()));
        driver
    }

    /// `None` if the task has ended.
    pub(super) async fn decide(
        &self,
        call: Box<Call>,
        started: Instant,
        deadline: Instant,
    ) -> Option<Box<Call>> {
        let mut decided = None;
        let at_once = {
            let Desk {
                core,
                waker,
                has_ended: false,
            } = &mut *self.desk.lock()
            else {
                return None;
            };
            let now = Now {
                steady: self.steady(started),
                unix: call.at,
            };
            let at_once = core.start(call, self.steady(deadline), now, |_| {
                let (caller, receiver) = oneshot::channel();
                decided = Some(receiver);
                caller
            });
            waker
                .take_if(|_| at_once.is_none() || core.counters.has_batch())
                .into_iter()
                .for_each(Waker::wake);
            at_once
        };
        match decided {
            Some(decided) => decided.await.ok(),
            None => at_once,
        }
    }

    /// Has the task settle what is owed, and end.
    pub(super) fn close(&self) {
        self.closing.cancel();
    }

    pub(super) async fn ended(&self) {
        self.ended.cancelled().await;
    }

    async fn run(self: Arc<Self>) {
        let _ending = Ending(&self);
        let (mut flights, mut timer) = (FuturesUnordered::new(), pin!(sleep_until(self.epoch)));
        let mut turn = |context: &mut Context| {
            self.turn(context, &mut flights, timer.as_mut(), |batch| {
                self.send(batch)
            })
        };
        let serving = poll_fn(|context| {
            turn(context);
            Poll::<()>::Pending
        });
        self.closing.run_until_cancelled(serving).await;

        self.desk.lock().core.counters.close();
        let settled = poll_fn(|context| {
            if turn(context) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        let patience = self.engine.behaviour().store_timeout.min(CLOSING_GRACE) + CLOSING_GRACE;
        if tokio::time::timeout(patience, settled).await.is_err() {
            let keys = self.desk.lock().core.counters.keys_in_debt();
            tracing::warn!(keys, "stopping with counts that the store has not taken");
        }
    }

    #[allow(
        clippy::manual_async_fn,
        reason = "an async fn would hold the batch twice, and this future is boxed"
    )]
    fn send(&self, batch: Batch) -> impl Future<Output = (Batch, Result<Verdicts, StoreError>)> {
        async move {
            let result = self.stores.send(&batch).await;
            (batch, result)
        }
    }

    /// Does all that can be done now, and arranges to be woken for the rest. Returns whether the worker is idle.
    fn turn<F: Future<Output = (Batch, Result<Verdicts, StoreError>)>>(
        &self,
        context: &mut Context,
        flights: &mut FuturesUnordered<F>,
        mut timer: Pin<&mut Sleep>,
        send: impl Fn(Batch) -> F,
    ) -> bool {
        let Desk { core, waker, .. } = &mut *self.desk.lock();
        let now = Now {
            steady: self.steady(Instant::now()),
            unix: self.engine.clock.now(),
        };
        loop {
            // Results come before deadlines: an answer that is here counts, even if this task is late.
            while let Poll::Ready(Some((batch, result))) = flights.poll_next_unpin(context) {
                self.metrics
                    .store_calls
                    .observe(Duration::from_micros(now.steady - batch.sent));
                result
                    .as_ref()
                    .err()
                    .into_iter()
                    .for_each(|error| self.note(error, 1));
                core.complete(batch, &result, now);
            }
            core.tick(now);
            let before = flights.len();
            flights.extend(std::iter::from_fn(|| core.next_batch(now)).map(&send));
            if flights.len() == before {
                break;
            }
        }
        core.decided
            .drain(..)
            .for_each(|(caller, call)| _ = caller.send(call));
        self.count(std::mem::take(&mut core.counters.tally));
        self.metrics
            .keys_in_debt
            .set(core.counters.keys_in_debt() as u64);

        // A timer that is set too early only costs one turn, which is less than moving it for every call.
        if let Some(wake) = core
            .next_wake(now)
            .map(|wake| self.epoch + Duration::from_micros(wake))
        {
            if wake < timer.deadline()
                || timer.deadline() <= self.epoch + Duration::from_micros(now.steady)
            {
                timer.as_mut().reset(wake);
            }
            if timer.poll(context).is_ready() {
                context.waker().wake_by_ref();
            }
        }
        waker.get_or_insert_with(|| context.waker().clone());
        core.counters.is_idle()
    }

    fn count(&self, tally: Tally) {
        if tally == Tally::default() {
            return;
        }
        self.metrics.written_back.add(tally.written_back);
        self.metrics.debts_dropped.add(tally.debts_dropped);
        self.metrics.debts_in_doubt.add(tally.debts_in_doubt);
        if tally.debts_dropped > 0 && self.metrics.debt_logs.admits(ERROR_LOG_INTERVAL) {
            tracing::warn!(
                "some of what is owed to the store is dropped, so its counts will be too low"
            );
        }
        if tally.crowded_out > 0 {
            self.note(&"too many calls are waiting for it", tally.crowded_out);
        }
    }

    /// An outage logs its own start and end. Other failures, such as slowness, have neither.
    fn note(&self, cause: &dyn ToString, count: u64) {
        self.metrics.store_errors.add(count);
        if self.metrics.store_error_logs.admits(ERROR_LOG_INTERVAL)
            && self.stores.nodes().iter().all(|node| node.up)
        {
            tracing::warn!(cause = cause.to_string(), "the store is failing calls");
        }
    }

    fn steady(&self, instant: Instant) -> Micros {
        instant.saturating_duration_since(self.epoch).as_micros() as Micros
    }
}
