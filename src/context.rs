//! What the handlers of every listener are given. `serve` makes one for each worker.

use std::sync::Arc;

use crate::health::Health;
use crate::runtime::Worker;
use crate::telemetry::traces::Traces;
use crate::telemetry::unmatched::UnmatchedLog;

#[derive(Clone)]
pub(crate) struct Context {
    /// The worker whose thread serves the connection.
    pub worker: Arc<Worker>,
    pub health: Arc<Health>,
    pub traces: Option<Arc<Traces>>,
    pub unmatched: Arc<UnmatchedLog>,
    pub ietf_headers: bool,
}
