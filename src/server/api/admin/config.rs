//! Sets, lists and removes overrides.

mod request;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use super::Admin;
use crate::decide::overrides::SubjectId;
use crate::model::Millis;
use crate::server::api::subject::{Body, Problem, Query, Subject, SubjectQuery, TextEntry, algorithm_schema};
use crate::server::overrides::{Book, ChangeError, Record};
use request::OverrideRequest;

const DEFAULT_PAGE_SIZE: usize = 1000;
const MAX_PAGE_SIZE: usize = 10_000;

/// A limit for one subject, which beats the rule files.
#[derive(Serialize, ToSchema)]
pub(super) struct Override {
    /// A digest of the subject.
    id: String,
    #[serde(flatten)]
    subject: Subject,
    /// Whether the values are digests, as under `--hash-values`.
    values_hashed: bool,
    #[schema(schema_with = algorithm_schema)]
    algorithm: &'static str,
    limit: u64,
    burst: Option<u64>,
    window_seconds: u64,
    #[schema(format = DateTime)]
    set_at: String,
    #[schema(format = DateTime)]
    expires_at: Option<String>,
}

impl From<&Record> for Override {
    fn from(record: &Record) -> Self {
        let entries = record.entries.iter().cloned().map(|(key, value)| TextEntry { key, value });
        Self {
            id: record.id.to_string(),
            subject: Subject::new(record.domain.clone(), entries.collect()),
            values_hashed: record.hashed,
            algorithm: record.limit.meter.algorithm.name(),
            limit: record.limit.requests_per_unit,
            burst: record.limit.burst,
            window_seconds: record.limit.meter.window.seconds(),
            set_at: date(record.set_at),
            expires_at: record.expires_at.map(date),
        }
    }
}

fn date(time: Millis) -> String {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(time)).to_string()
}

#[derive(Serialize, ToSchema)]
struct Persistence {
    /// Whether overrides are in a store that other replicas read and that outlasts this process.
    persistent: bool,
    /// Why they are not.
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'static str>,
}

impl Persistence {
    fn of(book: &Book) -> Self {
        Self { persistent: book.impermanence().is_none(), note: book.impermanence() }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct OverrideReply {
    #[serde(flatten)]
    set: Override,
    #[serde(flatten)]
    persistence: Persistence,
    /// Present if the subject reaches no rule, which may be a typo.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<&'static str>,
}

/// Set an override
///
/// It replaces any that the subject has, applies here at once and reaches every replica within 2 s.
#[utoipa::path(
    post,
    path = "/config",
    operation_id = "set_override",
    request_body = OverrideRequest,
    responses(
        (status = 200, description = "The override.", body = OverrideReply),
        (status = 409, description = "There are 100,000 overrides already.", body = Problem),
        (status = 501, description = "The store cannot hold overrides.", body = Problem),
    ),
)]
pub(super) async fn set(
    State(admin): State<Admin>,
    Body(body): Body<OverrideRequest>,
) -> Result<Json<OverrideReply>, Problem> {
    let (record, has_rule) = body.record(&admin.context.worker)?;
    let warning = (!has_rule).then_some("this subject reaches no rule; check that callers send exactly these entries");
    let reply = OverrideReply { set: Override::from(&record), persistence: Persistence::of(&admin.book), warning };
    change(admin.book, record.id, Some(record)).await?;
    Ok(Json(reply))
}

/// Remove an override
///
/// Name it by its subject or by its `id`.
#[utoipa::path(
    delete,
    path = "/config",
    operation_id = "remove_override",
    params(SubjectQuery, ("id" = Option<String>, Query, description = "In place of a subject.")),
    responses(
        (status = 200, description = "The override that was removed.", body = Override),
        (status = 404, description = "There is no such override.", body = Problem),
        (status = 501, description = "The store cannot hold overrides.", body = Problem),
    ),
)]
pub(super) async fn remove(State(admin): State<Admin>, query: Query) -> Result<Json<Override>, Problem> {
    let unnamed = || Problem::field("client_id", "is missing; name an override by its subject or its `id`");
    let removed = change(admin.book, named_id(query)?.ok_or_else(unnamed)?, None).await?;
    let removed = removed.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "there is no such override"))?;
    Ok(Json(Override::from(&*removed)))
}

/// In a task of its own, so that a caller who hangs up does not leave a change half made or unlogged.
async fn change(book: Arc<Book>, id: SubjectId, new: Option<Record>) -> Result<Option<Arc<Record>>, Problem> {
    let change = tokio::spawn(async move {
        let outcome = book.change(id, new.clone()).await;
        match (&outcome, &new) {
            (Ok(_), Some(new)) => log(new, "override set"),
            (Ok(Some(old)), None) => log(old, "override removed"),
            (Err(error @ ChangeError::PerhapsMade(_)), _) => tracing::warn!(%id, %error, "override perhaps changed"),
            _ => {}
        }
        outcome
    });
    change.await.map_err(|error| Problem::new(StatusCode::SERVICE_UNAVAILABLE, error))?.map_err(|error| {
        let status = match error {
            ChangeError::Unsupported(_) => StatusCode::NOT_IMPLEMENTED,
            ChangeError::Full => StatusCode::CONFLICT,
            ChangeError::NotMade(_) | ChangeError::PerhapsMade(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Problem::new(status, error)
    })
}

fn log(record: &Record, message: &str) {
    let Override { id, algorithm, limit, burst, window_seconds, expires_at, .. } = record.into();
    let Record { domain, entries, .. } = record;
    tracing::info!(id, ?domain, ?entries, algorithm, limit, burst, window_seconds, expires_at, "{message}");
}

#[derive(Serialize, ToSchema)]
pub(super) struct OverrideList {
    /// In the order of their ids.
    overrides: Vec<Override>,
    /// How many there are in all.
    total: usize,
    /// The `after` of the next page, if there is one.
    next: Option<String>,
    #[serde(flatten)]
    persistence: Persistence,
    /// Why this replica may not know the latest overrides, if so.
    sync_error: Option<String>,
}

/// List overrides
///
/// Those that this replica applies: all of them, a page at a time, or that of one subject or `id`.
#[utoipa::path(
    get,
    path = "/config",
    operation_id = "list_overrides",
    params(
        SubjectQuery,
        ("id" = Option<String>, Query, description = "In place of a subject."),
        ("page_size" = Option<u32>, Query, minimum = 1, maximum = 10000, description = "1,000 by default."),
        ("after" = Option<String>, Query, description = "The `next` of the previous page."),
    ),
    responses((status = 200, description = "The overrides.", body = OverrideList)),
)]
pub(super) async fn list(State(admin): State<Admin>, mut query: Query) -> Result<Json<OverrideList>, Problem> {
    let size = query.take("page_size")?.map_or(Some(DEFAULT_PAGE_SIZE), |size| size.parse().ok());
    let size = size.filter(|size| (1..=MAX_PAGE_SIZE).contains(size));
    let size = size.ok_or_else(|| Problem::field("page_size", format!("must be from 1 to {MAX_PAGE_SIZE}")))?;
    let (book, after) = (&admin.book, take_id(&mut query, "after")?);
    let records: Vec<_> = match named_id(query)? {
        Some(id) => book.get(id).into_iter().collect(),
        None => book.list(after).take(size + 1).collect(),
    };
    Ok(Json(OverrideList {
        overrides: records.iter().take(size).map(|record| Override::from(&**record)).collect(),
        total: book.count(),
        next: (records.len() > size).then(|| records[size - 1].id.to_string()),
        persistence: Persistence::of(book),
        sync_error: book.sync_error(),
    }))
}

/// The override that the rest of a query names, if it names one.
fn named_id(mut query: Query) -> Result<Option<SubjectId>, Problem> {
    let (id, named) = (take_id(&mut query, "id")?, query.take_subject()?);
    query.finish()?;
    if named.is_empty() {
        return Ok(id);
    } else if id.is_some() {
        return Err(Problem::field("id", "does not go with a subject"));
    }
    let subject = named.subject()?;
    Ok(Some(SubjectId::of(subject.domain.as_bytes(), &subject.descriptor_entries())))
}

fn take_id(query: &mut Query, name: &str) -> Result<Option<SubjectId>, Problem> {
    query.take(name)?.map(|id| id.parse().map_err(|complaint| Problem::field(name, complaint))).transpose()
}
