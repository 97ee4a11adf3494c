//! One call as a state machine: plan, reserve, confirm or give back, report.
//!
//! Nothing here waits, reads a clock or does I/O. A [`Call`] is told the time and each answer, and hands its
//! operations to a [`Counting`]. So a test can put those events in any order.

mod behaviour;
mod bucket;
mod call;
mod check;
mod holds;
mod ietf_headers;
mod lockouts;
mod plan;
mod settle;
mod status;

pub(crate) use behaviour::{Atomicity, Behaviour};
pub(crate) use call::{Call, Counting, Part, Target};
pub(crate) use check::Check;
pub(crate) use ietf_headers::ietf_headers;
pub(crate) use plan::Planner;
pub(crate) use status::{Reading, Standing, Status};
