//! Starts a counter from a count that was made elsewhere.
//!
//! | The count comes from | Module |
//! | --- | --- |
//! | The Go service, or a limit as it was before an edit | `follow` |
//! | This replica's `memory`, after a `canary` shows that a server has lost data | `restore` |
//! | The same, for one counter that has gone | `eviction` |
//! | The same for the ended periods of a `billing_period` | `periods` |
//! | The same for the estimates of open holds | `estimates` |
//! | An export | [`import`] |
//!
//! Each turns a [`Snapshot`] into an operation on the counter. An import only raises a count, so it
//! can be repeated. The others add to what the counter has, so `transfer` makes sure that a count
//! is added once, however many replicas race.
//!
//! A worker's `counters` shows each reply to [`Seeder::observe`], and asks
//! [`Seeder::follow_job`] before each batch. Either may give a [`Job`], which the worker's owner
//! runs with its own [`Access`] to the store and the clock. So the simulation runs this very code.

mod announced;
mod canary;
mod copies;
mod estimates;
mod eviction;
mod exchange;
mod follow;
mod go_sightings;
mod memory;
mod offer;
mod periods;
mod recent;
mod record;
mod reread;
mod restore;
mod snapshot;
mod transfer;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::model::{Allowance, Key, KeyFormat, Millis, Op, Replies, StoreError, UnixTime};
use announced::Announced;
use canary::{Canaries, Loss};
pub(crate) use copies::LastReply;
pub(crate) use estimates::OpenHold;
use eviction::report_eviction;
pub(crate) use exchange::{Exchange, Lowering, NO_ALLOWANCE};
use follow::Following;
pub(crate) use follow::{NextOp, Preview};
use go_sightings::GoSightings;
use memory::Memory;
pub(crate) use memory::Shortfall;
use periods::Histories;
use recent::Recent;
use reread::Rereading;
pub(crate) use snapshot::Snapshot;
use snapshot::Target;

/// How long a job waits before it tries a failed step again.
const RETRY_PAUSE: Millis = 1000;
const MAX_TRIES: usize = 600;
/// How many keys a sweep works on at once. Calls queue behind these at the store.
const SWEEP_WIDTH: usize = 64;

/// The store and the clock, as a job needs them.
pub(crate) trait Access: Sync {
    fn apply<'a>(&'a self, key: &'a Key, ops: &'a [Op]) -> Pending<'a, Replies>;

    /// The count under a key of the Go service. It is 0 if there is none.
    fn read_go_count<'a>(&'a self, name: &'a str) -> Pending<'a, u64>;

    /// The addresses of the servers that hold keys.
    fn nodes(&self) -> Vec<String>;

    fn node_of(&self, key: &Key) -> Option<String>;

    /// False for a store in this process, which cannot lose data apart from it.
    fn is_shared(&self) -> bool;

    /// Whether a server may drop some of its keys and keep others.
    fn may_evict(&self) -> bool;

    fn now(&self) -> UnixTime;

    fn pause(&self, length: Millis) -> BoxFuture<'_, ()>;

    /// Whether the worker is stopping, so that nothing should be tried again.
    fn is_closing(&self) -> bool;

    /// Tells the operator of a loss, and of how many counters this replica has put back.
    fn report_loss(&self, cause: &str, restored: u64);
}

pub(crate) type Pending<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

/// Work that takes several store calls.
pub(crate) enum Job {
    /// Adds what a key's predecessors have spent since they were last read.
    Follow(Key, NextOp),
    /// Finds out why a counter has less than was remembered, and puts it back if it was lost.
    Restore(Shortfall),
    /// Puts a counter back ahead of its debts, if the store has lost it in a failure at this time.
    PrepareWriteBack(Key, UnixTime),
    /// Records that a counter was lowered on purpose, so that no replica takes that for a loss.
    Note(Key, Lowering),
    /// Reads the history of a billing period, and puts back what has been lost of it.
    ReadPeriods(Key),
    /// Reports an eviction, unless a note has explained it after all. The key is its record.
    ReportEviction(Key),
    /// Writes each server's canary.
    Beat,
    /// Reads each canary, and whatever else is looked at once a second.
    Watch,
    /// Puts back all that is remembered of a server that has lost data.
    Sweep(Arc<Loss>),
}

/// What the workers of one process share.
pub(crate) struct Seeder {
    keys: KeyFormat,
    /// Whether lost counters are put back. A loss is reported either way.
    restores: bool,
    memory: Memory,
    rereading: Rereading,
    histories: Histories,
    canaries: Canaries,
    following: Following,
    go_sightings: GoSightings,
    /// The jobs that other jobs have left, and that no worker has taken.
    left_jobs: Mutex<Vec<Job>>,
    announced: Recent<Announced>,
    /// By the key of the estimate.
    holds: Recent<OpenHold>,
}

impl Seeder {
    pub(crate) fn new(keys: KeyFormat, restores: bool) -> Self {
        Self {
            keys,
            restores,
            memory: Memory::default(),
            rereading: Rereading::default(),
            histories: Histories::default(),
            canaries: Canaries::default(),
            following: Following::default(),
            go_sightings: GoSightings::default(),
            left_jobs: Mutex::default(),
            announced: Recent::default(),
            holds: Recent::default(),
        }
    }

    /// A job that another has left behind, if there is one.
    pub(crate) fn take_job(&self) -> Option<Job> {
        self.left_jobs.lock().pop()
    }

    fn leave_job(&self, job: Job) {
        self.left_jobs.lock().push(job);
    }

    /// Changes a counter or a lockout, and remembers that as a worker's own calls are.
    async fn change(
        &self,
        key: &Key,
        ops: &[Op],
        access: &dyn Access,
    ) -> Result<Replies, StoreError> {
        let sent = access.now();
        let result = access.apply(key, ops).await;
        let exchange = Exchange {
            key,
            ops,
            result: &result,
            sent,
            heard: access.now(),
            is_correction: true,
        };
        if access.is_shared() {
            let jobs = [
                self.observe_periods(&exchange),
                self.observe(&exchange, access.may_evict()),
            ];
            self.left_jobs.lock().extend(jobs.into_iter().flatten());
        }
        result
    }

    pub(crate) async fn run(&self, job: &Job, access: &dyn Access) -> Result<(), StoreError> {
        match job {
            Job::Follow(key, next) => self.follow(key, *next, access).await,
            Job::Restore(shortfall) => retry(access, || self.restore(shortfall, access)).await,
            Job::PrepareWriteBack(key, failed_at) => {
                self.prepare_write_back(key, *failed_at, access).await
            }
            Job::Note(key, lowering) => retry(access, || self.note(key, *lowering, access)).await,
            Job::ReadPeriods(key) => self.read_periods(key, access).await,
            Job::ReportEviction(record) => retry(access, || report_eviction(record, access)).await,
            Job::Beat => {
                self.beat(access).await;
                Ok(())
            }
            Job::Watch => {
                self.watch_canaries(access).await;
                self.watch_periods(access).await;
                self.reread_idle_counters(access).await;
                self.review_go_service(access).await
            }
            Job::Sweep(loss) => {
                self.sweep(loss, access).await;
                Ok(())
            }
        }
    }
}

/// The operation that brings a counter or a lockout up to a snapshot. It lowers nothing, and can be
/// repeated. `None` if nothing of the snapshot counts any longer.
pub(crate) fn import(
    key: &Key,
    allowance: Allowance,
    snapshot: Snapshot,
    now: UnixTime,
) -> Option<Op> {
    let target = Target::of_snapshot(key, allowance, snapshot, now);
    let count = snapshot.count_at(key, allowance, now);
    (count > 0).then(|| target.raise_to(count))
}

/// Tries something until it works, for ten minutes at most.
async fn retry<T, F>(access: &dyn Access, attempt: impl Fn() -> F) -> Result<T, StoreError>
where
    F: Future<Output = Result<T, StoreError>>,
{
    for _ in 1..MAX_TRIES {
        match attempt().await {
            Err(StoreError::NotApplied(_) | StoreError::PerhapsApplied(_))
                if !access.is_closing() => {}
            result => return result,
        }
        access.pause(RETRY_PAUSE).await;
    }
    attempt().await
}
