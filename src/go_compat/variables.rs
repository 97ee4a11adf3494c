//! Fills in a [`Config`] from the Go service's environment variables and defaults.
//!
//! The `Config` arrives with what the `WEIR_*` variables and weir's defaults say, and a `WEIR_*`
//! variable wins over its Go counterpart. So a setting with a default is changed through
//! `set_unless`, and an optional one only while it is `None`. The stores are in `stores`.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use regex::Regex;
use tracing::level_filters::LevelFilter;

use super::environment::Environment;
use super::stat_mapping::Mapper;
use super::stores;
use crate::config::{
    Config, CountingSettings, FileFilter, GoStatsSettings, HeaderNames, HealthSettings,
    ListenerSettings, LogFormat, LogSettings, Mogrifier, ReplySettings, RuleSettings,
    StatsdProtocol, TraceSettings, XdsSettings, values,
};
use crate::net::{Address, HostPort};
use crate::store::url::Secret;

pub(super) fn apply(env: &Environment, config: &mut Config) -> Result<(), String> {
    listeners(env, &mut config.listeners)?;
    health(env, &mut config.health)?;
    counting(env, &mut config.counting)?;
    replies(env, &mut config.replies)?;
    logs(env, &mut config.logs)?;
    stats(env, &mut config.go_stats)?;
    rules(env, &mut config.rules)?;
    stores::apply(env, config)?;
    config.traces = traces(env)?;
    config.admin.only_go_routes_without_token = true;
    Ok(())
}

fn listeners(env: &Environment, listeners: &mut ListenerSettings) -> Result<(), String> {
    let tcp = |prefix: &str, default_port: u16| -> Result<Address, String> {
        let host = env.text(&format!("{prefix}HOST")).unwrap_or_default();
        let port = env.parse(&format!("{prefix}PORT"), "a port number")?;
        Ok(listening_address(host, port.unwrap_or(default_port)))
    };
    let http = tcp("", 8080)?;
    let admin = tcp("DEBUG_", 6070)?;
    let grpc = match env.path("GRPC_UDS") {
        Some(path) => Address::Unix(path),
        None => tcp("GRPC_", 8081)?,
    };
    env.set_unless("WEIR_HTTP_ADDR", &mut listeners.http_addr, Some(http));
    env.set_unless("WEIR_ADMIN_ADDR", &mut listeners.admin_addr, Some(admin));
    env.set_unless("WEIR_GRPC_ADDR", &mut listeners.grpc_addr, Some(grpc));
    env.set_unless(
        "WEIR_MAX_CONNECTION_AGE",
        &mut listeners.max_connection_age,
        env.parse_with("GRPC_MAX_CONNECTION_AGE", values::duration)?,
    );
    if env.is_on("GRPC_SERVER_USE_TLS")? {
        grpc_tls(env, listeners)?;
    }
    Ok(())
}

/// Go takes each spelling of "any address" to mean both IPv4 and IPv6, or the one that the machine
/// has.
fn listening_address(host: &str, port: u16) -> Address {
    let can_bind = |address: Ipv6Addr| TcpListener::bind((address, 0)).is_ok();
    let host = match host.trim().trim_matches(['[', ']']) {
        "::" if can_bind(Ipv6Addr::UNSPECIFIED) => "::",
        "" | "0.0.0.0" if can_bind(Ipv4Addr::LOCALHOST.to_ipv6_mapped()) => "::",
        "" | "::" => "0.0.0.0",
        host => host,
    };
    let host = host.to_owned();
    Address::Tcp(HostPort { host, port })
}

fn grpc_tls(env: &Environment, listeners: &mut ListenerSettings) -> Result<(), String> {
    if env.has("GRPC_UDS") {
        return Err("GRPC_SERVER_USE_TLS needs a TCP port: weir has no TLS on GRPC_UDS".into());
    }
    let (cert, key) = env
        .key_pair("GRPC_SERVER_TLS_CERT", "GRPC_SERVER_TLS_KEY")?
        .ok_or("GRPC_SERVER_USE_TLS needs GRPC_SERVER_TLS_CERT and GRPC_SERVER_TLS_KEY")?;
    listeners.grpc_tls_cert.get_or_insert(cert);
    listeners.grpc_tls_key.get_or_insert(key);

    if let Some(ca) = env.path("GRPC_CLIENT_TLS_CACERT") {
        listeners.grpc_tls_client_ca.get_or_insert(ca);
        let names = env.text("GRPC_CLIENT_TLS_SAN");
        env.set_unless(
            "WEIR_GRPC_TLS_CLIENT_SAN",
            &mut listeners.grpc_tls_client_san,
            names.map(|names| names.split(',').map(String::from).collect()),
        );
    } else if env.has("GRPC_CLIENT_TLS_SAN") {
        return Err("GRPC_CLIENT_TLS_SAN cannot be checked without GRPC_CLIENT_TLS_CACERT".into());
    } else if env.text("GRPC_SERVER_TLS_CA_CERT").is_some() {
        // Envoy Gateway sets it, and the Go service does not read it either.
        env.warn(
            "GRPC_SERVER_TLS_CA_CERT has no effect; \
             GRPC_CLIENT_TLS_CACERT requires client certificates",
        );
    }
    Ok(())
}

fn health(env: &Environment, health: &mut HealthSettings) -> Result<(), String> {
    health.needs_rules = env.is_on("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED")?;
    let needs_store = env.is_on("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION")?;
    if !env.has("WEIR_HEALTH_NEEDS_STORE") {
        health.needs_store = needs_store;
        health.unnamed_ignores_store = true;
    }
    Ok(())
}

fn counting(env: &Environment, counting: &mut CountingSettings) -> Result<(), String> {
    env.set_unless("WEIR_CARRY_OVER", &mut counting.carry_over, Some(true));
    if let Some(prefix) = env.string("CACHE_KEY_PREFIX") {
        counting.carry_over_prefix.get_or_insert(prefix.clone());
        env.set_unless("WEIR_KEY_PREFIX", &mut counting.key_prefix, Some(prefix));
    }
    env.set_unless(
        "WEIR_SHADOW_MODE",
        &mut counting.shadow_mode,
        env.boolean("SHADOW_MODE")?,
    );
    env.set_unless(
        "WEIR_QUOTA_MODE",
        &mut counting.quota_mode,
        env.boolean("QUOTA_MODE")?,
    );
    env.set_unless(
        "WEIR_CALENDAR_MONTHS",
        &mut counting.limit_defaults.calendar_months,
        env.boolean("USE_CALENDAR_MONTH_RATE_LIMIT")?,
    );
    let stops_increment = env.boolean("STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT")?;
    if !env.has("WEIR_ALL_OR_NOTHING") && !env.has("WEIR_STOP_INCREMENT_WHEN_OVER_LIMIT") {
        counting.all_or_nothing = stops_increment.unwrap_or(false);
    }
    counting.caches_recorded_denials = has_local_cache(env)?;
    let ratio = env.parse_with("NEAR_LIMIT_RATIO", |text| match text.parse::<f64>() {
        Ok(ratio) if !ratio.is_nan() => Ok(ratio.clamp(0.0, 1.0)),
        _ => Err("expected a number"),
    })?;
    env.set_unless(
        "WEIR_NEAR_LIMIT_RATIO",
        &mut counting.near_limit_ratio,
        ratio,
    );
    counting.detailed_override_metrics = !counting.hash_values;
    Ok(())
}

fn has_local_cache(env: &Environment) -> Result<bool, String> {
    let size = env.parse::<i64>("LOCAL_CACHE_SIZE_IN_BYTES", "a number")?;
    Ok(size.is_some_and(|size| size != 0))
}

fn replies(env: &Environment, replies: &mut ReplySettings) -> Result<(), String> {
    env.set_unless(
        "WEIR_RESPONSE_METADATA",
        &mut replies.response_metadata,
        env.boolean("RESPONSE_DYNAMIC_METADATA")?,
    );
    if env.is_on("LIMIT_RESPONSE_HEADERS_ENABLED")? {
        env.set_unless(
            "WEIR_RESPONSE_HEADERS",
            &mut replies.response_headers,
            Some(true),
        );
        header_names(env, "LIMIT", &mut replies.response_header_names)?;
    }
    if env.is_on("LIMIT_REQUEST_HEADERS_ENABLED")? {
        env.set_unless(
            "WEIR_REQUEST_HEADERS",
            &mut replies.request_headers,
            Some(true),
        );
        header_names(env, "LIMIT_REQUEST", &mut replies.request_header_names)?;
    }
    env.set_unless(
        "WEIR_PER_UNIT_HEADERS",
        &mut replies.per_unit_headers,
        env.boolean("LIMIT_PER_UNIT_HEADERS_ENABLED")?,
    );
    Ok(())
}

fn header_names(env: &Environment, prefix: &str, names: &mut HeaderNames) -> Result<(), String> {
    let name = |suffix: &str| env.parse_with(&format!("{prefix}_{suffix}"), values::header_name);
    env.set_unless("WEIR_LIMIT_HEADER", &mut names.limit, name("LIMIT_HEADER")?);
    env.set_unless(
        "WEIR_REMAINING_HEADER",
        &mut names.remaining,
        name("REMAINING_HEADER")?,
    );
    env.set_unless("WEIR_RESET_HEADER", &mut names.reset, name("RESET_HEADER")?);
    Ok(())
}

fn logs(env: &Environment, logs: &mut LogSettings) -> Result<(), String> {
    let levels = [
        "warn", "warning", "panic", "fatal", "error", "info", "debug", "trace",
    ];
    let level = match env.choice("LOG_LEVEL", &levels)? {
        "panic" | "fatal" | "error" => LevelFilter::ERROR,
        "info" => LevelFilter::INFO,
        "debug" => LevelFilter::DEBUG,
        "trace" => LevelFilter::TRACE,
        _ => LevelFilter::WARN,
    };
    env.set_unless("WEIR_LOG_LEVEL", &mut logs.log_level, Some(level));
    let format = env.text("LOG_FORMAT").unwrap_or_default();
    if format.eq_ignore_ascii_case("json") {
        env.set_unless(
            "WEIR_LOG_FORMAT",
            &mut logs.log_format,
            Some(LogFormat::Json),
        );
    }
    Ok(())
}

fn traces(env: &Environment) -> Result<TraceSettings, String> {
    if !env.is_on("TRACING_ENABLED")? {
        return Ok(TraceSettings::default());
    }
    let name = env.text("TRACING_SERVICE_NAME").unwrap_or("RateLimit");
    let instance = env
        .string("TRACING_SERVICE_INSTANCE_ID")
        .unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
    let mut attributes = vec![
        ("service.name", name.into()),
        ("service.instance.id", instance),
    ];
    if let Some(namespace) = env.string("TRACING_SERVICE_NAMESPACE") {
        attributes.push(("service.namespace", namespace));
    }
    let sample_ratio = env.parse("TRACING_SAMPLING_RATE", "a number")?;
    Ok(TraceSettings {
        enabled: true,
        over_grpc: env.choice("TRACING_EXPORTER_PROTOCOL", &["http", "grpc"])? == "grpc",
        attributes,
        sample_ratio: Some(sample_ratio.unwrap_or(1.0)),
    })
}

fn stats(env: &Environment, stats: &mut GoStatsSettings) -> Result<(), String> {
    if !env.is_on("DISABLE_STATS")? {
        let tags = env.pairs("EXTRA_TAGS")?;
        env.set_unless("WEIR_STATS_TAG", &mut stats.tags, Some(tags));
        let use_prometheus = env.is_on("USE_PROMETHEUS")?;
        let use_statsd = env.boolean("USE_STATSD")?.unwrap_or(!use_prometheus);
        if env.is_on("USE_DOG_STATSD")? || use_statsd {
            statsd(env, stats)?;
        }
        if use_prometheus {
            prometheus(env, stats)?;
        }
    }

    // The rest also applies to an exporter that a `WEIR_*` variable has turned on.
    stats.replaces_dots = env.is_on("SANITIZE_DESCRIPTOR_METRIC_DOTS")?;
    stats.reports_local_cache = has_local_cache(env)?;
    if stats.prometheus_addr.is_some() && stats.mapping_file.is_none() {
        stats.response_time_in_milliseconds =
            env.is_on("PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS")?;
    }
    if stats.statsd_addr.is_some() && env.is_on("USE_DOG_STATSD")? {
        for key in env.list("USE_DOG_STATSD_MOGRIFIERS") {
            stats.mogrifiers.push(mogrifier(env, key)?);
        }
    }
    Ok(())
}

fn statsd(env: &Environment, stats: &mut GoStatsSettings) -> Result<(), String> {
    let port: u16 = env.parse("STATSD_PORT", "a port number")?.unwrap_or(8125);
    let address = env.parse_with("STATSD_HOST", |host| {
        values::host_port(&format!("{host}:{port}"))
    })?;
    stats
        .statsd_addr
        .get_or_insert(address.unwrap_or(format!("localhost:{port}")));

    let protocol = if env.is_on("USE_DOG_STATSD")? {
        StatsdProtocol::Dogstatsd
    } else if env.choice("STATSD_PROTOCOL", &["tcp", "udp"])? == "udp" {
        StatsdProtocol::Udp
    } else {
        StatsdProtocol::Tcp
    };
    env.set_unless(
        "WEIR_STATSD_PROTOCOL",
        &mut stats.statsd_protocol,
        Some(protocol),
    );
    env.set_unless(
        "WEIR_STATSD_INTERVAL",
        &mut stats.statsd_interval,
        env.parse_with("STATS_FLUSH_INTERVAL", values::interval)?,
    );
    Ok(())
}

fn prometheus(env: &Environment, stats: &mut GoStatsSettings) -> Result<(), String> {
    let address = env.parse_with("PROMETHEUS_ADDR", |text| {
        let (host, port) = text.rsplit_once(':').unwrap_or_default();
        match port.parse() {
            Ok(port) => Ok(listening_address(host, port)),
            Err(_) => Err("expected HOST:PORT or :PORT"),
        }
    })?;
    let address = address.unwrap_or_else(|| listening_address("", 9090));
    stats.prometheus_addr.get_or_insert(address);
    env.set_unless(
        "WEIR_GO_METRICS_PATH",
        &mut stats.prometheus_path,
        env.parse_with("PROMETHEUS_PATH", values::url_path)?,
    );
    // Envoy Gateway mounts this file from an optional ConfigMap, so it may be missing. The Go
    // service then starts without it.
    if let Some(path) = env.path("PROMETHEUS_MAPPER_YAML") {
        if let Err(error) = Mapper::load(&path) {
            env.warn(format!(
                "PROMETHEUS_MAPPER_YAML: {error}; using the default names"
            ));
        } else {
            stats.mapping_file.get_or_insert(path);
        }
    }
    Ok(())
}

fn mogrifier(env: &Environment, key: &str) -> Result<Mogrifier, String> {
    let variable = |suffix: &str| format!("DOG_STATSD_MOGRIFIER_{}_{suffix}", key.to_uppercase());
    let required = |suffix: &str| {
        let name = variable(suffix);
        env.string(&name).ok_or(format!("{name} is not set"))
    };
    let pattern = Regex::new(&required("PATTERN")?);
    Ok(Mogrifier {
        pattern: pattern.map_err(|error| format!("{}: {error}", variable("PATTERN")))?,
        name: required("NAME")?,
        tags: env.pairs(&variable("TAGS"))?,
    })
}

fn rules(env: &Environment, rules: &mut RuleSettings) -> Result<(), String> {
    rules.wait_for_first = !env.is_on("FORCE_START_WITHOUT_INITIAL_CONFIG")?;
    // In weir a domain may always span files, so this is only checked.
    env.boolean("MERGE_DOMAIN_CONFIG")?;
    if rules.path.is_some() || rules.xds.address.is_some() {
        return Ok(());
    }
    match env.choice("CONFIG_TYPE", &["FILE", "GRPC_XDS_SOTW"])? {
        "FILE" => rule_files(env, rules),
        _ => xds(env, &mut rules.xds),
    }
}

/// weir notices changes in the same way under both values of `RUNTIME_WATCH_ROOT`, but the values
/// select different files.
fn rule_files(env: &Environment, rules: &mut RuleSettings) -> Result<(), String> {
    let root = env
        .text("RUNTIME_ROOT")
        .unwrap_or("/srv/runtime_data/current");
    let subdirectory = env.text("RUNTIME_SUBDIRECTORY");
    let application = env.text("RUNTIME_APPDIRECTORY").unwrap_or("config");
    let skip_hidden = env.is_on("RUNTIME_IGNOREDOTFILES")?;
    let watch_root = env.boolean("RUNTIME_WATCH_ROOT")?.unwrap_or(true);

    // Go appends an absolute part like any other, where `push` would replace the path.
    let mut folder = PathBuf::from(root);
    if let Some(subdirectory) = subdirectory {
        folder.push(subdirectory.trim_start_matches('/'));
    }
    let mut prefix = String::new();
    if watch_root {
        prefix = format!("{application}.");
    } else {
        folder.push(application.trim_start_matches('/'));
    }
    rules.path = Some(folder);

    if watch_root && subdirectory.is_none() {
        env.warn("no rules will load: set RUNTIME_SUBDIRECTORY, or RUNTIME_WATCH_ROOT=false");
        rules.filter = FileFilter::Custom(Arc::new(|_| false));
        return Ok(());
    }
    rules.filter = FileFilter::Custom(Arc::new(move |path: &Path| {
        let is_hidden = path
            .iter()
            .any(|part| part.as_encoded_bytes().starts_with(b"."));
        let dotted = path.to_string_lossy().replace('/', ".");
        dotted.starts_with(&prefix) && !(skip_hidden && is_hidden)
    }));
    Ok(())
}

fn xds(env: &Environment, xds: &mut XdsSettings) -> Result<(), String> {
    let target = env
        .text("CONFIG_GRPC_XDS_SERVER_URL")
        .unwrap_or("localhost:18000");
    let address = target
        .trim()
        .trim_start_matches("dns:///")
        .trim_start_matches("passthrough:///")
        .parse()
        .map_err(|cause| format!("CONFIG_GRPC_XDS_SERVER_URL is {target:?}; {cause}"))?;
    xds.address = Some(address);
    env.set_unless(
        "WEIR_XDS_NODE_ID",
        &mut xds.node_id,
        env.string("CONFIG_GRPC_XDS_NODE_ID"),
    );

    // The Go service skips an item that has no `=`.
    let metadata = env
        .list("CONFIG_GRPC_XDS_NODE_METADATA")
        .filter_map(|item| values::key_value(item).ok())
        .collect();
    env.set_unless(
        "WEIR_XDS_NODE_METADATA",
        &mut xds.node_metadata,
        Some(metadata),
    );
    let headers = env
        .pairs("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS")?
        .iter()
        .map(|(name, value)| Secret(format!("{name}:{value}")))
        .collect();
    env.set_unless("WEIR_XDS_HEADER", &mut xds.headers, Some(headers));

    env.set_unless(
        "WEIR_XDS_BACKOFF",
        &mut xds.backoff,
        env.parse_with("XDS_CLIENT_BACKOFF_INITIAL_INTERVAL", values::interval)?,
    );
    env.set_unless(
        "WEIR_XDS_MAX_BACKOFF",
        &mut xds.max_backoff,
        env.parse_with("XDS_CLIENT_BACKOFF_MAX_INTERVAL", values::interval)?,
    );
    // 0 asks for the default.
    let max_bytes = env.parse("XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES", "a number of bytes")?;
    let max_bytes = max_bytes.filter(|&bytes| bytes != 0);
    env.set_unless("WEIR_XDS_MAX_BYTES", &mut xds.max_message_bytes, max_bytes);

    if env.is_on("CONFIG_GRPC_XDS_SERVER_USE_TLS")? {
        xds_tls(env, xds)?;
    }
    Ok(())
}

fn xds_tls(env: &Environment, xds: &mut XdsSettings) -> Result<(), String> {
    env.set_unless("WEIR_XDS_TLS", &mut xds.tls, Some(true));
    if let Some(ca) = env.path("CONFIG_GRPC_XDS_SERVER_TLS_CACERT") {
        xds.tls_ca.get_or_insert(ca);
    }
    if let Some(name) = env.string("CONFIG_GRPC_XDS_SERVER_TLS_SAN") {
        xds.tls_name.get_or_insert(name);
    }
    let key_pair = env.key_pair(
        "CONFIG_GRPC_XDS_CLIENT_TLS_CERT",
        "CONFIG_GRPC_XDS_CLIENT_TLS_KEY",
    )?;
    if let Some((cert, key)) = key_pair {
        xds.tls_cert.get_or_insert(cert);
        xds.tls_key.get_or_insert(key);
    }
    Ok(())
}
