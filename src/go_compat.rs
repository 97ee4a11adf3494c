//! Everything that lets weir take the place of envoyproxy/ratelimit, "the Go service".
//!
//! - `variables` and `stores` turn its environment variables into a [`Config`], for `weir compat`.
//!   `environment` reads them as Go does.
//! - `routes` serves its HTTP routes: `/json`, `/rlconfig` and `/stats`.
//! - `stats` gives weir's counts under its stat names. `statsd` and `prometheus` export those, and
//!   `stat_mapping` turns them into metrics with labels.
//!
//! docs/migration.md lists every variable and every deliberate difference.

mod environment;
pub(crate) mod prometheus;
pub(crate) mod routes;
mod stat_mapping;
mod stats;
pub(crate) mod statsd;
mod stores;
#[cfg(test)]
mod tests;
mod variables;

use crate::config::Config;
use environment::Environment;

/// The configuration of `weir compat`, and warnings to log once logging has started.
pub(crate) fn config() -> Result<(Config, Vec<String>), String> {
    let environment = Environment::of_process();
    let mut config = Config::from_environment()?;
    variables::apply(&environment, &mut config)?;
    Ok((config, environment.warnings()))
}
