//! What a process counts about itself. Recording is a few relaxed atomic additions.

mod busy;
mod counter;
mod process;
mod series;
mod throttle;
mod top;

pub(crate) use busy::{Busy, Form};
pub(crate) use counter::{Counter, Histogram, HistogramSnapshot};
pub(crate) use process::{CallCode, DropCause, Metrics, WorkerMetrics};
pub(crate) use series::{AllSeries, Judged, Series, rule_name};
pub(crate) use throttle::Throttle;
pub(crate) use top::{Activity, Top};
