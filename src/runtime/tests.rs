//! The decision path on a paused clock, over a store that the test can delay and break.

mod batching;
mod holding;
mod outages;
mod overriding;
mod prefetching;
mod rollbacks;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Behaviour, Engine, Outcome, Standing, Worker};
use crate::decide::Reading;
use crate::model::{Descriptor, Entry, Intent, Key, Op, Request};
use crate::rules::{self, Options};
use crate::store::contract::START;
use crate::store::{Applying, Clock, MemoryStore, Store, StoreError};

/// The memory store, behaving as one across a network does. Its clock follows tokio's.
struct Remote {
    memory: MemoryStore,
    clock: Clock,
    since: Instant,
    /// The length of each call's batch.
    calls: Mutex<Vec<usize>>,
    reply_delay_ms: AtomicU64,
    broken: AtomicBool,
}

impl Store for Remote {
    fn apply<'a>(&'a self, key: &'a Key, operations: &'a [Op]) -> Applying<'a> {
        Box::pin(async move {
            if self.broken.load(Relaxed) {
                return Err(StoreError::NotApplied("broken".into()));
            }
            self.calls.lock().push(operations.len());
            self.clock
                .set(START + self.since.elapsed().as_millis() as u64);
            let replies = self.memory.apply(key, operations).await;
            match self.reply_delay_ms.load(Relaxed) {
                0 => tokio::task::yield_now().await,
                delay => sleep(Duration::from_millis(delay)).await,
            }
            replies
        })
    }
}

fn limiter_over(store: Arc<dyn Store>, rules: &str, behaviour: Behaviour) -> Arc<Worker> {
    let engine = Engine::new(
        behaviour,
        Arc::new(MemoryStore::new(100, Clock::manual(START))),
    );
    set_rules(&engine, rules);
    Worker::new(engine, store, None)
}

fn set_rules(engine: &Engine, rules: &str) {
    let text = format!("domain: test\ndescriptors:\n{rules}");
    let loaded = rules::load_text("test", &text, &Options::default());
    engine.set_rules(loaded.unwrap_or_else(|bad| panic!("{bad}")).rules);
}

fn remote_limiter(rules: &str, behaviour: Behaviour) -> (Arc<Worker>, Arc<Remote>) {
    let clock = Clock::manual(START);
    let remote = Arc::new(Remote {
        memory: MemoryStore::new(1_000_000, clock.clone()),
        clock,
        since: Instant::now(),
        calls: Mutex::default(),
        reply_delay_ms: AtomicU64::new(0),
        broken: AtomicBool::new(false),
    });
    (limiter_over(remote.clone(), rules, behaviour), remote)
}

fn worker_on(limit: &str) -> (Arc<Worker>, Arc<Remote>) {
    remote_limiter(
        &format!("- {{key: k, rate_limit: {{{limit}}}}}"),
        Behaviour::default(),
    )
}

/// The worker's own clock moves only here.
async fn pass(worker: &Worker, remote: &Remote, seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
    worker
        .engine()
        .clock
        .set(START + remote.since.elapsed().as_millis() as u64);
}

fn like_go() -> Behaviour {
    Behaviour {
        all_or_nothing: false,
        ..Behaviour::default()
    }
}

/// One descriptor for each `key=value`.
fn request(pairs: &[&str], intent: Intent, cost: u64) -> Request {
    let descriptor = |pair: &&str| {
        let (key, value) = pair.split_once('=').unwrap();
        Descriptor::new(vec![Entry::new(key, value)], intent, cost)
    };
    Request {
        domain: "test".into(),
        descriptors: pairs.iter().map(descriptor).collect(),
    }
}

async fn hit(worker: &Arc<Worker>, pairs: &[&str]) -> Outcome {
    worker
        .decide(&request(pairs, Intent::Charge, 1), None)
        .await
        .unwrap()
}

async fn used(worker: &Arc<Worker>, pair: &str) -> u64 {
    usage(
        &worker
            .decide(&request(&[pair], Intent::DryRun, 0), None)
            .await
            .unwrap(),
        0,
    )
    .verdict
    .used
}

fn usage(decision: &Outcome, index: usize) -> Reading {
    let Standing::Limited(usage) = &decision.statuses[index].standing else {
        panic!("no limit applied")
    };
    usage.clone()
}
