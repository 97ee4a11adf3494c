//! The ways in: thin adapters from gRPC and HTTP to the limiter.

pub(crate) mod admin;
pub(crate) mod go;
pub(crate) mod grpc;
mod health;
pub(crate) mod http;
mod size;
mod subject;

use std::sync::Arc;

pub(crate) use health::{Health, HealthNeeds};

use crate::runtime::Worker;
use crate::server::telemetry::traces::Traces;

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
