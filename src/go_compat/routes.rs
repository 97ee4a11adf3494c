//! The Go service's HTTP routes.
//!
//! - `/json` takes Envoy's request in proto3's JSON form, and decides it as the gRPC method does.
//! - `/rlconfig` lists the rules, and `/stats` the counters.
//! - The Prometheus page has a listener of its own.

use std::sync::{Arc, LazyLock};

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use http::{StatusCode, Uri};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use tokio::time::Instant;
use tower::BoxError;

use super::prometheus::Exporter;
use super::stats::Stats;
use crate::config::{GoStatsSettings, ReplySettings};
use crate::context::Context;
use crate::http_api::page;
use crate::http_api::{ApiError, read_body};
use crate::model::Algorithm;
use crate::proto::RateLimitRequest;
use crate::proto::rate_limit_response::Code;
use crate::proto::size;
use crate::rls::{Handler, timeout};
use crate::rules::{Rule, escape};
use crate::runtime::Engine;
use crate::telemetry::exposition::CONTENT_TYPE;

const TEXT: &str = "text/plain; charset=utf-8";
/// A longer body is parsed on another thread, so that the worker's other calls do not wait.
const MAX_INLINE_BYTES: usize = 8 << 10;

// These are built on first use, since most processes never need them.
static REQUEST_TYPE: LazyLock<MessageDescriptor> = LazyLock::new(|| rls_type("RateLimitRequest"));
static REPLY_TYPE: LazyLock<MessageDescriptor> = LazyLock::new(|| rls_type("RateLimitResponse"));

/// For the HTTP listener.
pub(crate) fn http_router(context: &Context, replies: &ReplySettings) -> Router {
    Router::new()
        .route("/json", any(json))
        .with_state(Handler::new(context, replies))
}

/// For the admin listener.
pub(crate) fn debug_router(context: &Context, settings: &GoStatsSettings) -> Router {
    let engine = context.worker.engine().clone();
    let mut stats = Stats::new(engine.metrics().clone(), settings);
    // No mapping file sums this page, so it can show every counter.
    stats.reports_local_cache = true;
    let stats = Arc::new(stats);
    Router::new()
        .route(
            "/rlconfig",
            get(move || page(TEXT, move || list_rules(&engine))),
        )
        .route(
            "/stats",
            get(move || page(TEXT, move || list_stats(&stats))),
        )
}

/// For the listener of `--go-metrics-addr`.
pub(crate) fn metrics_router(exporter: Exporter, path: String) -> Router {
    let exporter = Arc::new(exporter);
    // The path is compared as text, because in a route `{` would start a parameter.
    Router::new().fallback(get(async move |uri: Uri| {
        if uri.path() != path {
            return StatusCode::NOT_FOUND.into_response();
        }
        page(CONTENT_TYPE, move || exporter.render()).await
    }))
}

async fn json(State(handler): State<Arc<Handler>>, request: Request) -> Response {
    match decide(&handler, request).await {
        Ok(response) => response,
        Err(error) => (error.status, format!("{error}\n")).into_response(),
    }
}

async fn decide(handler: &Handler, request: Request) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let deadline = timeout::deadline(&head.headers, Instant::now());
    let body = read_body(body).await?;
    let parsed = if body.len() <= MAX_INLINE_BYTES {
        parse_request(&body)
    } else {
        let parsing = tokio::task::spawn_blocking(move || {
            size::check_json(&body)?;
            parse_request(&body)
        });
        parsing.await.unwrap_or_else(|error| Err(error.into()))
    };
    let request = parsed.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;

    let caller = handler.caller(&head.headers);
    let (reply, _) = handler.answer(caller, request, deadline).await?;
    let status = match reply.overall_code() {
        Code::OverLimit => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::OK,
    };
    let mut message = DynamicMessage::new(REPLY_TYPE.clone());
    message
        .transcode_from(&reply)
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok((status, Json(message)).into_response())
}

fn parse_request(body: &[u8]) -> Result<RateLimitRequest, BoxError> {
    let mut json = serde_json::Deserializer::from_slice(body);
    let message = DynamicMessage::deserialize(REQUEST_TYPE.clone(), &mut json)?;
    json.end()?;
    Ok(message.transcode_to()?)
}

fn rls_type(name: &str) -> MessageDescriptor {
    let descriptors = include_bytes!(concat!(env!("OUT_DIR"), "/rls.descriptors"));
    let pool = DescriptorPool::decode(&descriptors[..]).expect("build.rs wrote them");
    pool.get_message_by_name(&format!("envoy.service.ratelimit.v3.{name}"))
        .expect("it is in rls.proto")
}

fn list_stats(stats: &Stats) -> String {
    let counters = stats.counters();
    counters
        .iter()
        .map(|(name, value)| format!("{name}: {value}\n"))
        .collect()
}

fn list_rules(engine: &Engine) -> String {
    match engine.rules() {
        Some(rules) => rules.set().rules().iter().map(rule_lines).collect(),
        None => String::new(),
    }
}

/// One line for each limit. What the Go service lacks comes last, and only if the rule uses it.
fn rule_lines(rule: &Rule) -> String {
    let mut name = rule.domain.to_string();
    for step in &rule.path {
        let value = step.selector.text();
        let separator = if value.is_empty() { "" } else { "_" };
        name += &format!(".{}{separator}{value}", step.key);
    }
    let name = escape(name.as_bytes());
    let modes = format!(
        "shadow_mode: {}, quota_mode: {}",
        rule.shadow_mode, rule.quota_mode
    );
    if rule.limits.is_empty() {
        return format!("{name}: unit=UNKNOWN requests_per_unit=0, {modes}\n");
    }
    let mut text = String::new();
    for limit in rule.limits.iter().map(|named| &named.limit) {
        let window = limit.meter.window;
        let unit = window.unit().name().to_uppercase();
        let count = limit.requests_per_unit;
        text += &format!("{name}: unit={unit} requests_per_unit={count}, {modes}");
        if window.multiplier() != 1 {
            text += &format!(", unit_multiplier: {}", window.multiplier());
        }
        if limit.meter.algorithm != Algorithm::FixedWindow {
            text += &format!(", algorithm: {}", limit.meter.algorithm.name());
        }
        if let Some(burst) = limit.burst {
            text += &format!(", burst: {burst}");
        }
        text.push('\n');
    }
    text
}
