//! The `weir` program: its listeners, settings, sources of rules and exports of telemetry.

mod api;
mod app;
pub(crate) mod cli;
mod compat;
mod overrides;
mod settings;
mod source;
mod telemetry;
