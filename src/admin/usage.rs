//! `GET /stats/{client_id}`, `GET /usage` and `POST /reset`: one subject's counters.
//!
//! Each sends a call with a cost of 0 down the usual decision path, so it sees the same rules,
//! overrides and failure policy as Envoy's calls.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::covered::{CoverEntry, Covered};
use super::guard::{Caller, checked_reason};
use super::{Admin, uncancellable};
use crate::http_api::subject::{
    ApiError, Body, Query, Subject, SubjectQuery, SubjectUsage, body_with_subject,
};
use crate::model::Intent;
use crate::overrides::storage::shown_entries;
use crate::telemetry::audit::AuditLine;

/// Read a client's usage
///
/// Spends nothing.
#[utoipa::path(
    get,
    path = "/stats/{client_id}",
    params(
        ("client_id" = String, Path, example = "alice"),
        ("endpoint" = String, Query, example = "/search"),
    ),
    responses((status = 200, description = "Where the client stands.", body = SubjectUsage)),
)]
pub(super) async fn stats(
    State(admin): State<Admin>,
    client_id: Result<Path<String>, PathRejection>,
    mut query: Query,
) -> Result<Json<SubjectUsage>, ApiError> {
    let Path(client_id) = client_id.map_err(|_| ApiError::field("client_id", "must be UTF-8"))?;
    let endpoint = query.take("endpoint")?;
    query.finish()?;
    ask(
        &admin,
        Subject::from_fields(None, None, Some(client_id), endpoint)?,
        Intent::DryRun,
    )
    .await
    .map(Json)
}

/// Read any subject's usage
///
/// Spends nothing.
#[utoipa::path(
    get,
    path = "/usage",
    params(
        SubjectQuery,
        ("value" = Option<Vec<String>>, Query, description = "The value of each entry, in order."),
    ),
    responses((status = 200, description = "Where the subject stands.", body = SubjectUsage)),
)]
pub(super) async fn usage(
    State(admin): State<Admin>,
    query: Query,
) -> Result<Json<SubjectUsage>, ApiError> {
    ask(&admin, query.into_subject()?, Intent::DryRun)
        .await
        .map(Json)
}

/// With a cost of 0.
async fn ask(admin: &Admin, subject: Subject, intent: Intent) -> Result<SubjectUsage, ApiError> {
    let outcome = admin
        .context
        .worker
        .decide(&subject.request(intent, 0), None)
        .await?;
    Ok(SubjectUsage::new(subject, &outcome))
}

body_with_subject! {
    /// A subject.
    #[schema(examples(json!({"client_id": "alice", "endpoint": "/search"})))]
    pub(super) struct ResetRequest {
        /// Free text of up to 1 KiB, for the log.
        reason: Option<String>,
    }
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
    responses(
        (status = 200, description = "Where the subject stands afterwards.", body = ResetReply),
    ),
)]
pub(super) async fn reset(
    State(admin): State<Admin>,
    Caller(caller): Caller,
    Body(mut body): Body<ResetRequest>,
) -> Result<Json<ResetReply>, ApiError> {
    let subject = body.take_subject()?;
    let reason = checked_reason(body.reason)?;
    let change = uncancellable(async move {
        let engine = admin.context.worker.engine();
        let Covered { domain, entries } = Covered::from(&subject);
        let entries = shown_entries(&entries, engine.behaviour().keys.hashes_values());
        let before = ask(&admin, subject.clone(), Intent::DryRun).await;
        let after = ask(&admin, subject, Intent::Reset).await;
        let limits = |usage: &Result<SubjectUsage, _>| json!(usage.as_ref().ok())["limits"].take();
        let (action, message) = if after.is_ok() {
            ("reset", "counters reset")
        } else {
            ("reset_failed", "a reset failed, perhaps midway")
        };
        let subject = json!({"domain": domain, "entries": CoverEntry::all_of(&entries)});
        let caller = caller.as_str();
        let reason = reason.as_deref();
        AuditLine {
            action,
            message,
            subject,
            before: limits(&before),
            after: limits(&after),
            caller,
            reason,
        }
        .log(engine);
        after
    });
    let usage = change.await??;
    Ok(Json(ResetReply {
        cleared: usage.tightest.limit.is_some(),
        usage,
    }))
}
