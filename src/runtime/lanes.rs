//! One worker's way to a store. A key has at most one store call in flight; operations that arrive meanwhile
//! queue in its lane and go out together, in order, as the next call. No timer: a lone call never waits.
//!
//! A lane is driven by a task of its own, so a caller that leaves strands nobody, and its cost still counts.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Source;
use super::denials::Denials;
use crate::metrics::WorkerMetrics;
use crate::model::{Key, Operation, Verdict, Verdicts};
use crate::store::{MAX_BATCH, Store, StoreError};

/// Past these, an operation that would have to queue fails at once.
const MAX_QUEUED_PER_KEY: usize = 16_384;
const MAX_QUEUED: usize = 65_536;
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Answer {
    pub verdict: Verdict,
    pub source: Source,
}

type Reply = Result<Answer, StoreError>;

pub(super) enum Submitted {
    Done(Reply),
    Pending(Pending),
}

pub(super) struct Pending(oneshot::Receiver<Reply>);

impl Pending {
    pub(super) async fn answer(&mut self) -> Reply {
        (&mut self.0).await.unwrap_or_else(|_| Err(StoreError::PerhapsApplied("its worker has stopped".into())))
    }

    pub(super) fn try_answer(&mut self) -> Option<Reply> {
        self.0.try_recv().ok()
    }
}

pub(super) struct Lanes {
    store: Arc<dyn Store>,
    /// Uncontended, unless a library user shares a limiter between threads.
    table: Mutex<Table>,
    runtime: Handle,
    metrics: Arc<WorkerMetrics>,
}

#[derive(Default)]
struct Table {
    /// The keys that have a task. A key that waits for the store has no cached denial.
    lanes: HashMap<Key, SmallVec<[Queued; 1]>>,
    queued: usize,
    denials: Denials,
    sweeping: bool,
}

struct Queued {
    operation: Operation,
    reply: oneshot::Sender<Reply>,
}

#[derive(Default)]
struct Batch {
    /// Any arrears, and then one operation for each of `replies`.
    operations: SmallVec<[Operation; 1]>,
    replies: SmallVec<[oneshot::Sender<Reply>; 1]>,
}

impl Lanes {
    pub(super) fn new(store: Arc<dyn Store>, metrics: Arc<WorkerMetrics>) -> Arc<Self> {
        Arc::new(Self { store, table: Mutex::default(), runtime: Handle::current(), metrics })
    }

    pub(super) fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    pub(super) fn submit(self: &Arc<Self>, key: &Key, operation: Operation, now: Instant) -> Submitted {
        if let Some(verdict) = self.store.apply_now(key, &operation) {
            return Submitted::Done(Ok(Answer { verdict, source: Source::Store }));
        }
        let table = &mut *self.table.lock();
        let queue = match table.lanes.get_mut(key) {
            Some(queue) if queue.len() >= MAX_QUEUED_PER_KEY || table.queued >= MAX_QUEUED => {
                let error = StoreError::NotApplied("too many calls are waiting for it".into());
                self.note(&error);
                return Submitted::Done(Err(error));
            }
            Some(queue) => queue,
            None => match table.denials.answer(key, &operation, now) {
                Some(verdict) => return Submitted::Done(Ok(Answer { verdict, source: Source::Cache })),
                None => self.open(&mut table.lanes, key.clone(), Batch::default()),
            },
        };
        let (reply, answer) = oneshot::channel();
        queue.push(Queued { operation, reply });
        table.queued += 1;
        Submitted::Pending(Pending(answer))
    }

    /// Whether the cache would answer the operation.
    pub(super) fn knows_denied(&self, key: &Key, operation: &Operation, now: Instant) -> bool {
        self.table.lock().denials.covers(key, operation, now)
    }

    fn open<'a>(
        self: &Arc<Self>,
        lanes: &'a mut HashMap<Key, SmallVec<[Queued; 1]>>,
        key: Key,
        batch: Batch,
    ) -> &'a mut SmallVec<[Queued; 1]> {
        self.runtime.spawn(self.clone().drive(key.clone(), batch));
        lanes.entry(key).or_default()
    }

    async fn drive(self: Arc<Self>, key: Key, mut batch: Batch) {
        let mut sent = Instant::now();
        while self.table.lock().next_batch(&key, &mut batch, sent) {
            let result = self.store.apply(&key, &batch.operations).await;
            let received = Instant::now();
            self.metrics.store_calls.observe(received - sent);
            match result {
                Ok(verdicts) => self.deliver(&key, &mut batch, &verdicts, sent, received),
                Err(error) => {
                    self.note(&error);
                    batch.replies.drain(..).for_each(|reply| _ = reply.send(Err(error.clone())));
                }
            }
            batch.operations.clear();
            sent = received;
        }
    }

    /// An outage logs its own start and end. Other failures, such as `OOM` or slowness, have neither.
    fn note(&self, error: &StoreError) {
        self.metrics.store_errors.add(1);
        if self.metrics.store_error_logs.admits(ERROR_LOG_INTERVAL) && self.store.nodes().iter().all(|node| node.up) {
            tracing::warn!(cause = error.to_string(), "the store is failing calls");
        }
    }

    fn deliver(self: &Arc<Self>, key: &Key, batch: &mut Batch, verdicts: &Verdicts, sent: Instant, received: Instant) {
        let arrears = batch.operations.len() - batch.replies.len();
        for (reply, &verdict) in batch.replies.drain(..).zip(verdicts.iter().skip(arrears)) {
            _ = reply.send(Ok(Answer { verdict, source: Source::Store }));
        }
        if let (Some(operation), Some(verdict)) = (batch.operations.last(), verdicts.last())
            && !verdict.admitted
        {
            let mut table = self.table.lock();
            table.denials.learn(key, operation, verdict, sent, received);
            if !std::mem::replace(&mut table.sweeping, true) {
                self.runtime.spawn(self.clone().sweep());
            }
        }
    }

    /// Drops lapsed denials, and sends the arrears of keys that went quiet. It ends when the cache is empty.
    async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let Table { lanes, denials, sweeping, .. } = &mut *self.table.lock();
            for (key, arrears) in denials.sweep(Instant::now(), |key| lanes.contains_key(key)) {
                self.open(lanes, key, Batch { operations: [arrears].into(), ..Batch::default() });
            }
            if denials.is_empty() {
                *sweeping = false;
                return;
            }
        }
    }
}

impl Table {
    /// Answers from the cache what it can, and fills `batch` with what follows. If that is nothing, it closes
    /// the lane and returns false.
    fn next_batch(&mut self, key: &Key, batch: &mut Batch, now: Instant) -> bool {
        let hashbrown::hash_map::EntryRef::Occupied(mut lane) = self.lanes.entry_ref(key) else { return false };
        let queue = lane.get_mut();
        let mut cached = SmallVec::<[Verdict; 1]>::new();
        cached.extend(queue.iter().map_while(|queued| self.denials.answer(key, &queued.operation, now)));
        self.queued -= cached.len();
        for (queued, verdict) in queue.drain(..cached.len()).zip(cached) {
            _ = queued.reply.send(Ok(Answer { verdict, source: Source::Cache }));
        }
        if queue.is_empty() && batch.operations.is_empty() {
            lane.remove();
            return false;
        }
        batch.operations.extend(self.denials.forget(key));
        let count = queue.len().min(MAX_BATCH - batch.operations.len());
        self.queued -= count;
        for Queued { operation, reply } in queue.drain(..count) {
            batch.operations.push(operation);
            batch.replies.push(reply);
        }
        true
    }
}
