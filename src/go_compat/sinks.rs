//! The variables that say where stats go.

use super::listeners::{join, listening_address};
use super::{CommandLine, Variables};
use crate::go_compat::stats::{Mapper, StatMapping, StatsSettings};

pub(super) fn add_flags(variables: &Variables, flags: &mut CommandLine) -> Result<(), String> {
    if variables.is_on("DISABLE_STATS", false)? {
        return Ok(());
    }
    for (key, value) in variables.pairs("EXTRA_TAGS")? {
        flags.set("stats-tag", format!("{key}={value}"));
    }
    let (dog, prometheus) = (
        variables.is_on("USE_DOG_STATSD", false)?,
        variables.is_on("USE_PROMETHEUS", false)?,
    );
    if variables.is_on("USE_STATSD", !prometheus)? || dog {
        let port = variables
            .parse("STATSD_PORT", "a port number")?
            .unwrap_or(8125);
        flags.set(
            "statsd-addr",
            join(variables.text("STATSD_HOST").unwrap_or("localhost"), port),
        );
        let protocol = if dog {
            "dogstatsd"
        } else {
            variables.choice("STATSD_PROTOCOL", &["tcp", "udp"])?
        };
        flags.set("statsd-protocol", protocol);
        flags.copy_duration("statsd-interval", "STATS_FLUSH_INTERVAL")?;
    }
    if prometheus {
        add_prometheus_flags(variables, flags)?;
    }
    Ok(())
}

fn add_prometheus_flags(variables: &Variables, flags: &mut CommandLine) -> Result<(), String> {
    let text = variables.text("PROMETHEUS_ADDR").unwrap_or(":9090").trim();
    let address = text
        .rsplit_once(':')
        .and_then(|(host, port)| Some(listening_address(host, port.parse().ok()?)));
    flags.set(
        "go-metrics-addr",
        address.ok_or(format!(
            "PROMETHEUS_ADDR is {text:?}; expected HOST:PORT or :PORT"
        ))?,
    );
    flags.copy("go-metrics-path", "PROMETHEUS_PATH");
    // Envoy Gateway mounts this file from an optional ConfigMap, and the Go service starts without it.
    match variables
        .text("PROMETHEUS_MAPPER_YAML")
        .map(|path| Mapper::load(path.as_ref()))
    {
        Some(Ok(_)) => flags.copy("go-metrics-mapping", "PROMETHEUS_MAPPER_YAML"),
        Some(Err(error)) => variables.remark(format!(
            "PROMETHEUS_MAPPER_YAML: {error}; using the default names"
        )),
        None => {}
    }
    Ok(())
}

/// What has no flag.
pub(super) fn apply(variables: &Variables, stats: &mut StatsSettings) -> Result<(), String> {
    stats.local_cache = variables
        .parse::<i64>("LOCAL_CACHE_SIZE_IN_BYTES", "a number")?
        .is_some_and(|size| size != 0);
    if stats.go_metrics_addr.is_some() && stats.go_metrics_mapping.is_none() {
        stats.milliseconds = variables.is_on("PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS", false)?;
    }
    if stats.statsd_addr.is_some() && variables.is_on("USE_DOG_STATSD", false)? {
        let each = variables
            .list("USE_DOG_STATSD_MOGRIFIERS")
            .map(|key| mogrifier(variables, key));
        stats.mogrifiers = Mapper::new(each.collect::<Result<_, _>>()?);
    }
    Ok(())
}

fn mogrifier(variables: &Variables, key: &str) -> Result<StatMapping, String> {
    let name = |suffix: &str| format!("DOG_STATSD_MOGRIFIER_{}_{suffix}", key.to_uppercase());
    let needed = |suffix: &str| {
        variables
            .text(&name(suffix))
            .ok_or(format!("{} is not set", name(suffix)))
    };
    StatMapping::mogrifier(
        needed("PATTERN")?,
        needed("NAME")?,
        &variables.pairs(&name("TAGS"))?,
    )
    .map_err(|error| format!("{}: {error}", name("PATTERN")))
}
