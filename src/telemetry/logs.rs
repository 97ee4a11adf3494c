//! Logs, on standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::audit;
use crate::config::{LogFormat, LogSettings};

pub(crate) fn init(settings: &LogSettings) {
    // Libraries stay at warnings: below that they log frames and commands, which hold clients'
    // values.
    let level = settings.log_level;
    let filter = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("weir", level);
    let filter = filter.with_target(
        audit::TARGET,
        if level == LevelFilter::OFF {
            level
        } else {
            LevelFilter::INFO
        },
    );
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false);
    let layer = match settings.log_format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // A program that embeds the command line may have its own subscriber.
    _ = tracing_subscriber::registry()
        .with(layer)
        .with(filter)
        .try_init();
}
