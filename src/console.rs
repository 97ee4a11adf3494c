//! The console and the API page: their files, and the routes that only they use.
//!
//! These routes change nothing, and are not part of the API: they ship with the page that reads them. Their work
//! grows with the rules or the script, so it runs off the listener's thread.

mod overview;
mod pages;
mod playground;
mod recent;
mod subject;

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Serialize;

pub(crate) use pages::pages;

use crate::admin::{Admin, in_background};
use crate::http_api::subject::{ApiError, Body};
use overview::Selection;
use playground::Script;
use recent::RecentCounts;
use subject::{Chosen, LookUp};

type Parsed<T> = Result<Query<T>, QueryRejection>;

pub(crate) fn router(admin: &Admin) -> Router {
    let recent = Arc::new(RecentCounts::default());
    Router::new()
        .route(
            "/console/overview",
            get(move |admin, selection| overview(admin, selection, recent)),
        )
        .route("/console/rule", get(rule))
        .route("/console/subject", post(subject))
        .route("/console/playground", post(playground))
        .with_state(admin.clone())
}

async fn overview(
    State(admin): State<Admin>,
    selection: Parsed<Selection>,
    recent: Arc<RecentCounts>,
) -> Response {
    answer(move || read(selection)?.overview(&admin.context, &recent)).await
}

async fn rule(State(admin): State<Admin>, chosen: Parsed<Chosen>) -> Response {
    answer(move || read(chosen)?.subject(&admin)).await
}

async fn subject(State(admin): State<Admin>, Body(look_up): Body<LookUp>) -> Response {
    answer(move || look_up.answer(&admin)).await
}

async fn playground(Body(script): Body<Script>) -> Response {
    answer(move || script.replay()).await
}

fn read<T>(asked: Parsed<T>) -> Result<T, ApiError> {
    asked
        .map(|query| query.0)
        .map_err(|rejection| ApiError::new(rejection.status(), rejection.body_text()))
}

async fn answer<T: Serialize>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Response {
    in_background(|| Ok(Json(work()?).into_response()))
        .await
        .into_response()
}
