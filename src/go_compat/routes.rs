//! The Go service's HTTP routes.

mod json;

use std::sync::Arc;

use axum::Router;
use axum::response::IntoResponse;
use axum::routing::{any, get};
use http::{StatusCode, Uri};

use crate::context::Context;
use crate::go_compat::stats::Stats;
use crate::go_compat::stats::prometheus::Exporter;
use crate::http_api::page;
use crate::model::Algorithm;
use crate::rls::{Adapter, ReplySettings};
use crate::rules::{Rule, escape};
use crate::runtime::Engine;
use crate::telemetry::exposition::CONTENT_TYPE;

const TEXT: &str = "text/plain; charset=utf-8";

/// For the HTTP listener.
pub(crate) fn http_router(context: &Context, replies: &ReplySettings) -> Router {
    Router::new()
        .route("/json", any(json::answer))
        .with_state(Adapter::new(context, replies))
}

/// For the admin listener.
pub(crate) fn debug_router(context: &Context) -> Router {
    let engine = context.worker.engine().clone();
    let stats = Arc::new(Stats::new(engine.metrics().clone(), true));
    let list = move || {
        stats
            .counters()
            .iter()
            .map(|(name, value)| format!("{name}: {value}\n"))
            .collect()
    };
    Router::new()
        .route("/rlconfig", get(move || page(TEXT, move || dump(&engine))))
        .route("/stats", get(move || page(TEXT, list)))
}

/// For the listener of `--go-metrics-addr`. The path is compared as text, since the router gives `{` a meaning.
pub(crate) fn metrics_router(exporter: Exporter, path: String) -> Router {
    let exporter = Arc::new(exporter);
    Router::new().fallback(get(async move |uri: Uri| match uri.path() == path {
        true => page(CONTENT_TYPE, move || exporter.render()).await,
        false => StatusCode::NOT_FOUND.into_response(),
    }))
}

fn dump(engine: &Engine) -> String {
    engine.rules().map_or(String::new(), |rules| {
        rules.set().rules().iter().map(lines).collect()
    })
}

/// One for each limit. What the Go service lacks comes last, and only if the rule uses it.
fn lines(rule: &Rule) -> String {
    let mut name = rule.domain.to_string();
    for step in &rule.path {
        let value = step.selector.text();
        name.extend([
            ".",
            &step.key,
            if value.is_empty() { "" } else { "_" },
            value,
        ]);
    }
    let name = escape(name.as_bytes());
    let modes = format!(
        "shadow_mode: {}, quota_mode: {}",
        rule.shadow_mode, rule.quota_mode
    );
    if rule.limits.is_empty() {
        return format!("{name}: unit=UNKNOWN requests_per_unit=0, {modes}\n");
    }
    let lines = rule.limits.iter().map(|named| {
        let (limit, meter) = (named.limit, named.limit.meter);
        let additions = [
            (meter.window.multiplier() != 1)
                .then(|| format!(", unit_multiplier: {}", meter.window.multiplier())),
            (meter.algorithm != Algorithm::FixedWindow)
                .then(|| format!(", algorithm: {}", meter.algorithm.name())),
            limit.burst.map(|burst| format!(", burst: {burst}")),
        ];
        let (unit, additions) = (
            meter.window.unit().name().to_uppercase(),
            additions.into_iter().flatten(),
        );
        let count = limit.requests_per_unit;
        format!(
            "{name}: unit={unit} requests_per_unit={count}, {modes}{}\n",
            additions.collect::<String>()
        )
    });
    lines.collect()
}
