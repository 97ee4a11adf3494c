//! weir's counts under the Go service's stat names, worked out when a sink asks. A call does nothing for them.

mod mapper;
mod mapping_file;
pub(crate) mod prometheus;
mod settings;
pub(crate) mod statsd;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};

pub(crate) use mapper::{Mapper, StatMapping};
pub(crate) use settings::StatsSettings;

use crate::metrics::{CallCode, HistogramSnapshot, Metrics, Series};

const RESPONSE_TIME: &str = "ratelimit_server.ShouldRateLimit.response_time";

pub(crate) struct Stats {
    metrics: Arc<Metrics>,
    /// The Go service counts `over_limit_with_local_cache` only if its cache is on. The usual mapping files
    /// add that stat to `over_limit`, so it must not appear where it did not before.
    local_cache: bool,
    /// A difference of counters that are read one after the other. Prometheus would take a dip for a restart.
    service_errors: AtomicU64,
}

impl Stats {
    pub(crate) fn new(metrics: Arc<Metrics>, local_cache: bool) -> Self {
        Self {
            metrics,
            local_cache,
            service_errors: AtomicU64::new(0),
        }
    }

    /// Totals since the start, by name.
    pub(crate) fn counters(&self) -> BTreeMap<String, u64> {
        let metrics = &self.metrics;
        let calls = |code| metrics.total(|worker| worker.code(code));
        let errors = calls(CallCode::Invalid) + calls(CallCode::Unavailable);
        let store_errors = metrics.total(|worker| &worker.failed_calls);
        self.service_errors
            .fetch_max(errors.saturating_sub(store_errors), Relaxed);
        let fixed = [
            (
                "ratelimit.service.call.should_rate_limit.redis_error",
                store_errors,
            ),
            (
                "ratelimit.service.call.should_rate_limit.service_error",
                self.service_errors.load(Relaxed),
            ),
            (
                "ratelimit.service.config_load_success",
                metrics.reloads.get(),
            ),
            (
                "ratelimit.service.config_load_error",
                metrics.failed_reloads.get(),
            ),
            (
                "ratelimit.service.global_shadow_mode",
                metrics.total(|worker| &worker.shadowed_calls),
            ),
            (
                "ratelimit_server.ShouldRateLimit.total_requests",
                CallCode::ALL.map(calls).iter().sum(),
            ),
        ];
        let mut counters = BTreeMap::from(fixed.map(|(name, value)| (name.to_owned(), value)));
        for series in metrics.series().snapshot() {
            let dot = if series.rule.is_empty() { "" } else { "." };
            let path = sanitize(&format!("{}{dot}{}", series.domain, series.rule));
            for (stat, value) in self.of_series(&series) {
                let total = counters
                    .entry(format!("ratelimit.service.rate_limit.{path}.{stat}"))
                    .or_default();
                *total = total.saturating_add(value);
            }
        }
        counters
    }

    fn of_series(&self, series: &Series) -> Vec<(&'static str, u64)> {
        if series.rule.is_empty() {
            return Vec::from_iter(
                Some(("domain_not_found", series.unknown_domain.get())).filter(|&(_, n)| n > 0),
            );
        }
        let hits = &series.hits;
        let mut stats = vec![
            (
                "total_hits",
                hits.within_limit.get().saturating_add(hits.denied.get()),
            ),
            ("within_limit", hits.within_limit.get()),
            ("near_limit", hits.near_limit.get()),
            ("over_limit", hits.over_limit.get()),
            ("shadow_mode", hits.shadow_mode.get()),
        ];
        stats.extend(
            self.local_cache
                .then(|| ("over_limit_with_local_cache", hits.cached.get())),
        );
        stats.extend(
            Some(("total_negative_hits", hits.refunded.get()))
                .filter(|&(_, refunded)| refunded > 0),
        );
        stats
    }

    fn response_times(&self) -> HistogramSnapshot {
        self.metrics.histogram(|worker| &worker.calls)
    }
}

/// Keeps an IPv4 address in one part of a dotted name, and a client's text out of statsd's syntax.
fn sanitize(path: &str) -> String {
    static IPV4: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}").expect("a regex"));
    IPV4.replace_all(&plain(path, &[':', '|']), |address: &Captures| {
        address[0].replace('.', "_")
    })
    .into_owned()
}

fn plain(text: &str, reserved: &[char]) -> String {
    text.replace(
        |character: char| character.is_control() || reserved.contains(&character),
        "_",
    )
}

/// Tags as the Go service appends them to a name: `.__key=value`, in order of key.
fn tag_suffix(settings: &StatsSettings) -> String {
    let part = |text| plain(text, &['.', ':', '|']);
    let tags: BTreeMap<_, _> = settings
        .stats_tag
        .iter()
        .map(|(key, value)| (part(key), part(value)))
        .collect();
    tags.iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| format!(".__{key}={value}"))
        .collect()
}
