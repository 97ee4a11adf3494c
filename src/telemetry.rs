//! Metrics, logs and traces on their way out of the process. All formatting happens here, away from the calls.

pub(crate) mod audit;
pub(crate) mod exposition;
pub(crate) mod logs;
pub(crate) mod traces;
