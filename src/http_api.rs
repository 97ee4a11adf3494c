//! The HTTP listener: decisions, health and metrics.

pub(crate) mod check;
pub(crate) mod size;
pub(crate) mod subject;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::{StatusCode, header};

use crate::context::Context;
use crate::health::StoreState;
use crate::telemetry::exposition::CONTENT_TYPE;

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
    context
        .health
        .problem()
        .map_or((StatusCode::OK, "OK"), |problem| {
            (StatusCode::SERVICE_UNAVAILABLE, problem)
        })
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
    page(CONTENT_TYPE, move || (context.scrape)()).await
}

/// A long page would hold up the calls or connections of this thread.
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
