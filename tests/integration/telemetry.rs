//! Logs, metrics and traces.

mod logs;
mod metrics;
mod traces;
