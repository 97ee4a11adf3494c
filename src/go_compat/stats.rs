//! weir's counts under the Go service's dotted stat names, such as
//! `ratelimit.service.rate_limit.DOMAIN.KEY_VALUE.over_limit`.
//!
//! They are computed from weir's own metrics whenever an exporter asks, so a call does no extra
//! work for them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};

use crate::config::GoStatsSettings;
use crate::metrics::{CallCode, HistogramSnapshot, Metrics, Series};

/// The name of the one timer, which is in milliseconds.
pub(super) const RESPONSE_TIME: &str = "ratelimit_server.ShouldRateLimit.response_time";

pub(super) struct Stats {
    metrics: Arc<Metrics>,
    /// The Go service reports `over_limit_with_local_cache` only if its cache is on. Common mapping
    /// files add that stat to `over_limit`, so reporting it unasked would count denials twice.
    pub reports_local_cache: bool,
    replaces_dots: bool,
    /// The highest value reported so far. It is the difference of two counters that are not read at
    /// the same instant, so it could dip, and Prometheus would take that for a restart.
    service_errors: AtomicU64,
}

impl Stats {
    pub(super) fn new(metrics: Arc<Metrics>, settings: &GoStatsSettings) -> Self {
        Self {
            metrics,
            reports_local_cache: settings.reports_local_cache,
            replaces_dots: settings.replaces_dots,
            service_errors: AtomicU64::new(0),
        }
    }

    /// Totals since the start, by name.
    pub(super) fn counters(&self) -> BTreeMap<String, u64> {
        let mut counters = self.service_counters();
        for series in self.metrics.series().snapshot() {
            let path = self.path_of(&series);
            for (stat, value) in self.series_counters(&series) {
                // Two series may have the same name once it is sanitized.
                let name = format!("ratelimit.service.rate_limit.{path}.{stat}");
                let total = counters.entry(name).or_default();
                *total = total.saturating_add(value);
            }
        }
        counters
    }

    /// In seconds.
    pub(super) fn response_times(&self) -> HistogramSnapshot {
        self.metrics.histogram(|worker| &worker.calls)
    }

    /// `DOMAIN.KEY_VALUE.KEY_VALUE`
    fn path_of(&self, series: &Series) -> String {
        let mut path = series.domain.clone();
        if !series.rule.is_empty() {
            path.push('.');
        }
        for (offset, character) in series.go_rule.text.char_indices() {
            let is_inner_dot = character == '.' && !series.go_rule.separators.contains(&offset);
            path.push(if is_inner_dot && self.replaces_dots {
                '_'
            } else {
                character
            });
        }
        sanitize(&path)
    }

    fn service_counters(&self) -> BTreeMap<String, u64> {
        let metrics = &self.metrics;
        let calls = |code| metrics.total(|worker| worker.code(code));
        let errors = calls(CallCode::Invalid) + calls(CallCode::Unavailable);
        let failed_by_store = metrics.total(|worker| &worker.failed_calls);
        // Alerts on `redis_error` must fire in an outage, even though weir goes on answering.
        let store_errors = metrics.total(|worker| &worker.policy_calls);
        self.service_errors
            .fetch_max(errors.saturating_sub(failed_by_store), Relaxed);
        let service_errors = self.service_errors.load(Relaxed);
        let shadowed = metrics.total(|worker| &worker.shadowed_calls);

        let mut counters = BTreeMap::new();
        for (name, value) in [
            ("call.should_rate_limit.redis_error", store_errors),
            ("call.should_rate_limit.service_error", service_errors),
            ("config_load_success", metrics.reloads.get()),
            ("config_load_error", metrics.failed_reloads.get()),
            ("global_shadow_mode", shadowed),
        ] {
            counters.insert(format!("ratelimit.service.{name}"), value);
        }
        counters.insert(
            "ratelimit_server.ShouldRateLimit.total_requests".into(),
            CallCode::ALL.map(calls).iter().sum(),
        );
        counters
    }

    fn series_counters(&self, series: &Series) -> Vec<(&'static str, u64)> {
        // A series with no rule is that of a whole domain.
        if series.rule.is_empty() {
            return match series.unknown_domain.get() {
                0 => Vec::new(),
                calls => vec![("domain_not_found", calls)],
            };
        }
        let hits = &series.hits;
        let total_hits = hits.within_limit.get().saturating_add(hits.denied.get());
        let mut counters = vec![
            ("total_hits", total_hits),
            ("within_limit", hits.within_limit.get()),
            ("near_limit", hits.near_limit.get()),
            ("over_limit", hits.over_limit.get()),
            ("shadow_mode", hits.shadow_mode.get()),
        ];
        if self.reports_local_cache {
            counters.push(("over_limit_with_local_cache", hits.cached.get()));
        }
        if hits.refunded.get() > 0 {
            counters.push(("total_negative_hits", hits.refunded.get()));
        }
        counters
    }
}

/// Replaces what statsd would read as syntax, and the dots of an IPv4 address, with `_`.
fn sanitize(path: &str) -> String {
    static IPV4: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}").expect("a valid regex"));
    let path = replace_reserved(path, &[':', '|']);
    IPV4.replace_all(&path, |address: &Captures| address[0].replace('.', "_"))
        .into_owned()
}

/// Replaces each control character, and each of `reserved`, with `_`.
pub(super) fn replace_reserved(text: &str, reserved: &[char]) -> String {
    text.replace(|c: char| c.is_control() || reserved.contains(&c), "_")
}

/// Tags as the Go service appends them to a name: `.__key=value`, in order of key.
pub(super) fn tag_suffix(tags: &[(String, String)]) -> String {
    let clean = |text| replace_reserved(text, &['.', ':', '|']);
    let sorted: BTreeMap<_, _> = tags
        .iter()
        .map(|(key, value)| (clean(key), clean(value)))
        .collect();
    sorted
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| format!(".__{key}={value}"))
        .collect()
}
