//! The Go service's environment variables, turned into ordinary settings.
//!
//! Most become flags of `weir serve`, so they get the same checks. A `WEIR_*` variable beats its Go counterpart.

mod listeners;
pub(crate) mod routes;
mod sinks;
mod sources;
mod srv;
pub(crate) mod stats;
mod stores;
#[cfg(test)]
mod tests;
mod variables;

use std::fmt::Display;

use crate::config::Settings;
use crate::config::flags;
use crate::telemetry::logs;
use crate::telemetry::traces::TraceSettings;
use variables::Variables;

/// Starts logging too, since what it has to say about the variables goes there.
pub(crate) fn settings() -> Result<Settings, String> {
    let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables =
        Variables::new(std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))));
    let settings = translate(&variables)?;
    logs::init(&settings.logs);
    for remark in variables.remarks() {
        tracing::warn!("{remark}");
    }
    Ok(settings)
}

fn translate(variables: &Variables) -> Result<Settings, String> {
    let mut flags = CommandLine {
        variables,
        words: vec!["weir".into()],
    };
    listeners::add_flags(variables, &mut flags)?;
    add_decision_flags(variables, &mut flags)?;
    add_log_flags(variables, &mut flags)?;
    sinks::add_flags(variables, &mut flags)?;
    let select = sources::add_flags(variables, &mut flags)?;

    let mut settings = flags.parse()?;
    settings.select = select;
    settings.wait_for_rules = !variables.is_on("FORCE_START_WITHOUT_INITIAL_CONFIG", false)?;
    settings.health_needs_rules =
        variables.is_on("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED", false)?;
    settings.unnamed_health_ignores_store = !variables.has_flag("health-needs-store");
    settings.counting.detailed_override_metrics = !settings.counting.hash_values;
    settings.counting.carry_over |= !variables.has_flag("carry-over");
    settings.admin.only_go_routes_without_token = true;
    settings.traces = traces(variables)?;
    stores::apply(variables, &mut settings)?;
    sinks::apply(variables, &mut settings.stats)?;
    Ok(settings)
}

fn add_decision_flags(variables: &Variables, flags: &mut CommandLine) -> Result<(), String> {
    flags.set("on-store-failure", "error");
    flags.copy("key-prefix", "CACHE_KEY_PREFIX");
    flags.copy("carry-over-prefix", "CACHE_KEY_PREFIX");
    flags.switch("shadow-mode", "SHADOW_MODE")?;
    flags.switch("quota-mode", "QUOTA_MODE")?;
    flags.switch("calendar-months", "USE_CALENDAR_MONTH_RATE_LIMIT")?;
    flags.switch("response-metadata", "RESPONSE_DYNAMIC_METADATA")?;
    if !variables.has_flag("all-or-nothing") {
        flags.switch(
            "stop-increment-when-over-limit",
            "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT",
        )?;
    }
    if let Some(ratio) = variables.parse::<f64>("NEAR_LIMIT_RATIO", "a number")? {
        flags.set("near-limit-ratio", ratio.clamp(0.0, 1.0));
    }
    if flags.switch("response-headers", "LIMIT_RESPONSE_HEADERS_ENABLED")? {
        flags.copy("limit-header", "LIMIT_LIMIT_HEADER");
        flags.copy("remaining-header", "LIMIT_REMAINING_HEADER");
        flags.copy("reset-header", "LIMIT_RESET_HEADER");
    }
    Ok(())
}

fn add_log_flags(variables: &Variables, flags: &mut CommandLine) -> Result<(), String> {
    let levels = [
        "warn", "warning", "panic", "fatal", "error", "info", "debug", "trace",
    ];
    let level = match variables.choice("LOG_LEVEL", &levels)? {
        "panic" | "fatal" => "error",
        "warning" => "warn",
        level => level,
    };
    flags.set("log-level", level);
    if variables
        .text("LOG_FORMAT")
        .is_some_and(|format| format.eq_ignore_ascii_case("json"))
    {
        flags.set("log-format", "json");
    }
    Ok(())
}

fn traces(variables: &Variables) -> Result<TraceSettings, String> {
    if !variables.is_on("TRACING_ENABLED", false)? {
        return Ok(TraceSettings::default());
    }
    let instance = variables.text("TRACING_SERVICE_INSTANCE_ID");
    let mut attributes = vec![
        (
            "service.name",
            variables
                .text("TRACING_SERVICE_NAME")
                .unwrap_or("RateLimit")
                .into(),
        ),
        (
            "service.instance.id",
            instance.map_or_else(|| format!("{:032x}", fastrand::u128(..)), Into::into),
        ),
    ];
    attributes.extend(
        variables
            .text("TRACING_SERVICE_NAMESPACE")
            .map(|name| ("service.namespace", name.into())),
    );
    Ok(TraceSettings {
        enabled: true,
        over_grpc: variables.choice("TRACING_EXPORTER_PROTOCOL", &["http", "grpc"])? == "grpc",
        attributes,
        sample_ratio: Some(
            variables
                .parse("TRACING_SAMPLING_RATE", "a number")?
                .unwrap_or(1.0),
        ),
    })
}

/// A command line for `weir serve`, under construction.
struct CommandLine<'a> {
    variables: &'a Variables,
    words: Vec<String>,
}

impl CommandLine<'_> {
    fn set(&mut self, flag: &str, value: impl Display) {
        if !self.variables.has_flag(flag) {
            self.words.push(format!("--{flag}={value}"));
        }
    }

    fn copy(&mut self, flag: &str, variable: &str) {
        if let Some(value) = self.variables.text(variable) {
            self.set(flag, value);
        }
    }

    fn copy_duration(&mut self, flag: &str, variable: &str) -> Result<(), String> {
        if let Some(duration) = self.variables.duration(variable)? {
            self.set(flag, humantime::format_duration(duration));
        }
        Ok(())
    }

    /// Returns whether the variable is on.
    fn switch(&mut self, flag: &str, variable: &str) -> Result<bool, String> {
        let on = self.variables.is_on(variable, false)?;
        if on && !self.variables.has_flag(flag) {
            self.words.push(format!("--{flag}"));
        }
        Ok(on)
    }

    fn parse(self) -> Result<Settings, String> {
        flags::parse(self.words).map_err(|error| {
            // The rest is advice about a command line that the user never typed.
            let text = error.to_string();
            text.trim_start_matches("error: ")
                .split("\n\n")
                .next()
                .unwrap_or_default()
                .into()
        })
    }
}
