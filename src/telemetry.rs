//! Metrics, logs and traces. Recording is a few relaxed atomic additions; all formatting happens at a scrape.

mod counter;
pub(crate) mod exposition;
pub(crate) mod logs;
mod metrics;
mod series;
mod throttle;
pub(crate) mod traces;

pub(crate) use counter::{Counter, Histogram, HistogramSnapshot};
pub(crate) use metrics::{CallCode, Metrics, WorkerMetrics};
pub(crate) use series::{AllSeries, Judged, Series};
pub(crate) use throttle::Throttle;
