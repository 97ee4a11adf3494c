//! Logs the start and the end of an outage once for the process.
//!
//! Each worker has its own connections, so each finds the same server down. A shared table counts
//! the workers that do. The first to find it down logs the start, and the last to find it well
//! again logs the end.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::Mutex;

static OUTAGES: Mutex<BTreeMap<OutageId, Ongoing>> = Mutex::new(BTreeMap::new());

/// Which node fails, and how.
type OutageId = (Failure, String);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Failure {
    Down,
    /// It answers, but does not count.
    Refusing,
}

struct Ongoing {
    since: Instant,
    workers: usize,
}

/// One worker's view of whether one node is failing.
pub(crate) struct Outage {
    /// What the log calls this sort of server.
    kind: &'static str,
    failure: Failure,
    node: String,
    is_ongoing: bool,
}

impl Outage {
    /// For a node that cannot be reached.
    pub(crate) fn of(kind: &'static str, node: String) -> Self {
        Self::new(kind, Failure::Down, node)
    }

    /// For a node that answers, but does not count.
    pub(crate) fn of_counting(kind: &'static str, node: String) -> Self {
        Self::new(kind, Failure::Refusing, node)
    }

    fn new(kind: &'static str, failure: Failure, node: String) -> Self {
        Self {
            kind,
            failure,
            node,
            is_ongoing: false,
        }
    }

    /// Notes that the node is failing. It does nothing if this worker knew that.
    pub(crate) fn begin(&mut self, cause: &str) {
        if !self.join() {
            return;
        }
        let event = match self.failure {
            Failure::Down => "is down",
            Failure::Refusing => "refuses to count",
        };
        tracing::warn!(node = self.node, cause, "{} {event}", self.kind);
    }

    /// Notes that the node is well. It does nothing if this worker knew that.
    pub(crate) fn end(&mut self) {
        let Some(lasted_ms) = self.leave() else {
            return;
        };
        let event = match self.failure {
            Failure::Down => "is back",
            Failure::Refusing => "counts again",
        };
        tracing::info!(node = self.node, lasted_ms, "{} {event}", self.kind);
    }

    fn id(&self) -> OutageId {
        (self.failure, self.node.clone())
    }

    /// Adds this worker to the outage, and returns whether it is the first.
    fn join(&mut self) -> bool {
        if self.is_ongoing {
            return false;
        }
        self.is_ongoing = true;
        let mut outages = OUTAGES.lock();
        let ongoing = outages.entry(self.id()).or_insert(Ongoing {
            since: Instant::now(),
            workers: 0,
        });
        ongoing.workers += 1;
        ongoing.workers == 1
    }

    /// Takes this worker out of the outage. If it was the last, returns how many milliseconds the
    /// outage lasted.
    fn leave(&mut self) -> Option<u64> {
        if !self.is_ongoing {
            return None;
        }
        self.is_ongoing = false;
        let mut outages = OUTAGES.lock();
        let ongoing = outages.get_mut(&self.id())?;
        ongoing.workers -= 1;
        if ongoing.workers > 0 {
            return None;
        }
        let ended = outages.remove(&self.id())?;
        Some(ended.since.elapsed().as_millis() as u64)
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        if let Some(lasted_ms) = self.leave() {
            tracing::info!(
                node = self.node,
                lasted_ms,
                "this {} is no longer used",
                self.kind
            );
        }
    }
}
