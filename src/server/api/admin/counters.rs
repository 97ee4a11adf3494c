//! Reads and clears a subject's counters.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde::Serialize;
use utoipa::ToSchema;

use super::Admin;
use crate::model::Intent;
use crate::server::api::subject::{Body, Problem, Query, Subject, SubjectQuery, SubjectUsage, body_with_subject};
use crate::server::overrides::shown_entries;

/// Read a client's usage
///
/// Spends nothing.
#[utoipa::path(
    get,
    path = "/stats/{client_id}",
    params(("client_id" = String, Path, example = "alice"), ("endpoint" = String, Query, example = "/search")),
    responses((status = 200, description = "Where the client stands.", body = SubjectUsage)),
)]
pub(super) async fn stats(
    State(admin): State<Admin>,
    client_id: Result<Path<String>, PathRejection>,
    mut query: Query,
) -> Result<Json<SubjectUsage>, Problem> {
    let Path(client_id) = client_id.map_err(|_| Problem::field("client_id", "must be UTF-8"))?;
    let endpoint = query.take("endpoint")?;
    query.finish()?;
    read(&admin, Subject::from_fields(None, None, Some(client_id), endpoint)?).await
}

/// Read any subject's usage
///
/// Spends nothing.
#[utoipa::path(
    get,
    path = "/usage",
    params(SubjectQuery),
    responses((status = 200, description = "Where the subject stands.", body = SubjectUsage)),
)]
pub(super) async fn usage(State(admin): State<Admin>, mut query: Query) -> Result<Json<SubjectUsage>, Problem> {
    let named = query.take_subject()?;
    query.finish()?;
    read(&admin, named.subject()?).await
}

async fn read(admin: &Admin, subject: Subject) -> Result<Json<SubjectUsage>, Problem> {
    Ok(Json(subject.decide(&admin.context.worker, Intent::DryRun, 0).await?.usage))
}

body_with_subject! {
    /// A subject.
    #[schema(examples(json!({"client_id": "alice", "endpoint": "/search"})))]
    pub(super) struct ResetRequest {}
}

#[derive(Serialize, ToSchema)]
pub(super) struct ResetReply {
    /// False if no limit applies to the subject, so that it has no counters.
    cleared: bool,
    #[serde(flatten)]
    usage: SubjectUsage,
}

/// Clear a subject's counters
///
/// Clears those of its rule and of its override. Every replica sees that within a second.
#[utoipa::path(
    post,
    path = "/reset",
    request_body = ResetRequest,
    responses((status = 200, description = "Where the subject stands afterwards.", body = ResetReply)),
)]
pub(super) async fn reset(
    State(admin): State<Admin>,
    Body(mut body): Body<ResetRequest>,
) -> Result<Json<ResetReply>, Problem> {
    let worker = &admin.context.worker;
    let after = body.take_subject()?.decide(worker, Intent::Reset, 0).await?.usage;
    let cleared = after.telling.limit.is_some();
    if cleared {
        let hashed = worker.engine().behaviour().keys.hashes_values();
        let entries = shown_entries(&after.subject.descriptor_entries(), hashed);
        tracing::info!(domain = ?after.subject.domain, ?entries, "counters reset");
    }
    Ok(Json(ResetReply { cleared, usage: after }))
}
