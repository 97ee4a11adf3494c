//! The console and the API page: their files, and the routes that only they use.
//!
//! These routes change nothing, and are not part of the API: they ship with the page that reads them. Their work
//! grows with the rules or the script, so it runs off the listener's thread.

mod overview;
mod pages;
mod playground;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde::Serialize;

pub(super) use pages::pages;

use crate::runtime::Refusal;
use crate::server::api::Context;
use crate::server::api::subject::{Body, Problem, Subject, body_with_subject};
use overview::Selection;
use playground::Script;

pub(super) fn router(context: &Context) -> Router {
    Router::new()
        .route("/console/overview", get(overview))
        .route("/console/explain", post(explain))
        .route("/console/playground", post(playground))
        .with_state(context.clone())
}

async fn overview(State(context): State<Context>, selection: Result<Query<Selection>, QueryRejection>) -> Response {
    answer(move || {
        selection.map_err(|rejection| Problem::new(rejection.status(), rejection.body_text()))?.overview(&context)
    })
    .await
}

body_with_subject! {
    struct ExplainRequest {}
}

async fn explain(State(context): State<Context>, Body(mut request): Body<ExplainRequest>) -> Response {
    answer(move || {
        let subject = request.take_subject()?;
        let rules = context.worker.engine().rules().ok_or(Refusal::NoRules)?;
        Ok(rules.set().explain(subject.domain.as_bytes(), &subject.descriptor_entries()))
    })
    .await
}

async fn playground(Body(script): Body<Script>) -> Response {
    answer(move || script.replay()).await
}

async fn answer<T: Serialize>(work: impl FnOnce() -> Result<T, Problem> + Send + 'static) -> Response {
    let reply = tokio::task::spawn_blocking(|| work().map(Json).into_response());
    reply.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
