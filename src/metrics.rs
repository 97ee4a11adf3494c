//! What a process counts about itself. Recording is a few relaxed atomic additions.

mod counter;
mod process;
mod series;
mod throttle;

pub(crate) use counter::{Counter, Histogram, HistogramSnapshot};
pub(crate) use process::{CallCode, DropCause, Metrics, WorkerMetrics};
pub(crate) use series::{AllSeries, Judged, Series};
pub(crate) use throttle::Throttle;
