//! The HTTP listener, and the parts of its JSON API that the admin listener shares.
//!
//! It serves `POST /check`, a decision for callers that are not Envoy, beside the health checks and
//! `/metrics`. Its connections run on the workers. A *subject* is who is counted: a domain and the
//! entries of one descriptor.

pub(crate) mod check;
mod error;
mod query;
pub(crate) mod subject;
mod usage;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::{StatusCode, header};

pub(crate) use error::{ApiError, Body, read_body};
pub(crate) use query::{Query, SubjectQuery};
pub(crate) use subject::{Subject, TextEntry, body_with_subject};
pub(crate) use usage::{SubjectUsage, algorithm_schema};

use crate::context::Context;
use crate::health::StoreState;
use crate::telemetry::exposition;

pub(crate) fn router(context: &Context) -> Router {
    observing_router(context).merge(check::router(context))
}

/// The routes that change nothing, which are all that `--metrics-addr` serves.
pub(crate) fn observing_router(context: &Context) -> Router {
    Router::new()
        .route("/healthcheck", get(healthcheck))
        .route("/health", get(store_health))
        .route("/metrics", get(metrics))
        .with_state(context.clone())
}

async fn healthcheck(State(context): State<Context>) -> (StatusCode, &'static str) {
    match context.health.problem() {
        None => (StatusCode::OK, "OK"),
        Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem),
    }
}

async fn store_health(State(context): State<Context>) -> Response {
    let store = context.health.store();
    let code = if store.status == StoreState::Down {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        StatusCode::OK
    };
    (code, Json(store)).into_response()
}

async fn metrics(State(context): State<Context>) -> Response {
    let render = move || exposition::render(context.worker.engine(), &context.health.store().nodes);
    page(exposition::CONTENT_TYPE, render).await
}

/// Renders a page on another thread. A long one would hold up this thread's calls and connections.
pub(crate) async fn page(
    content_type: &'static str,
    render: impl FnOnce() -> String + Send + 'static,
) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    match tokio::task::spawn_blocking(render).await {
        Ok(text) => (headers, text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
