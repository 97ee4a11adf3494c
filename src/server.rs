//! The `weir` program: its listeners, settings, sources of rules and exports of telemetry.
//!
//! Each part declares its own flags, and `settings` gathers them. Only `app`, `cli` and `compat` read that.

mod api;
mod app;
pub(crate) mod cli;
mod compat;
mod flags;
mod go_stats;
mod intake;
mod overrides;
mod settings;
mod source;
mod telemetry;
