//! A rate limit service for Envoy.

mod algorithm;
mod api;
mod app;
mod cli;
mod compat;
mod limiter;
mod model;
mod overrides;
mod rules;
#[cfg(test)]
#[path = "../tests/servers/mod.rs"]
mod servers;
mod settings;
mod source;
mod store;
mod telemetry;
mod tls;

#[doc(hidden)]
pub use cli::main as run_command_line;
