//! What the handlers of every listener work with.

use std::sync::Arc;

use crate::health::Health;
use crate::runtime::Worker;
use crate::telemetry::traces::Traces;

/// What a listener's handlers work with. The limiter is that of the worker which serves the connection.
#[derive(Clone)]
pub(crate) struct Context {
    pub worker: Arc<Worker>,
    pub health: Arc<Health>,
    pub traces: Option<Arc<Traces>>,
    pub ietf_headers: bool,
    /// Renders `/metrics`. With many series that takes too long for a worker's thread.
    pub scrape: Arc<dyn Fn() -> String + Send + Sync>,
}
