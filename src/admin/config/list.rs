//! Lists overrides.

use axum::extract::State;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::listed::{ListedOverride, Persistence};
use super::{named_id, take_id};
use crate::admin::lists::{WordFilter, page_size};
use crate::admin::{Admin, in_background};
use crate::http_api::subject::{ApiError, Query, SubjectQuery};
use crate::http_api::{Identity, Scope};
use crate::model::ShownValue;
use crate::overrides::Cover;
use crate::overrides::storage::Record;

const DEFAULT_PAGE_SIZE: usize = 1000;

#[derive(Serialize, ToSchema)]
pub(in crate::admin) struct OverrideList {
    /// In the order of their ids.
    overrides: Vec<ListedOverride>,
    /// How many there are in all.
    total: usize,
    /// How many pass `filter` and `blocks`. Present if either is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    matching: Option<usize>,
    /// The `after` of the next page, if there is one.
    next: Option<String>,
    #[serde(flatten)]
    persistence: Persistence,
    /// Why this replica may not know the latest overrides, if so.
    sync_error: Option<String>,
}

/// List overrides
///
/// Those that this replica applies: all of them, a page at a time, or the one with these entries or
/// this `id`.
#[utoipa::path(
    get,
    path = "/config",
    operation_id = "list_overrides",
    params(
        ("id" = Option<String>, Query, description = "In place of a subject."),
        SubjectQuery,
        ("value" = Option<Vec<String>>, Query, description = "The value of each entry, in order. `cidr=RANGE` or `any=true` may take the place of one."),
        ("filter" = Option<String>, Query, description = "Words that must all be in the subject or the reason."),
        ("blocks" = Option<bool>, Query, description = "`true` for only those that deny everything."),
        ("page_size" = Option<u32>, Query, minimum = 1, maximum = 10000, description = "1,000 by default."),
        ("after" = Option<String>, Query, description = "The `next` of the previous page."),
    ),
    responses((status = 200, description = "The overrides.", body = OverrideList)),
)]
pub(in crate::admin) async fn list(
    State(admin): State<Admin>,
    Extension(identity): Extension<Identity>,
    mut query: Query,
) -> Result<Json<OverrideList>, ApiError> {
    let size = page_size(&mut query, DEFAULT_PAGE_SIZE)?;
    let after = take_id(&mut query, "after")?;
    let words = WordFilter::new(&query.take("filter")?.unwrap_or_default())?;
    let blocks = query.take("blocks")?.map_or(Ok(false), |text| text.parse());
    let blocks = blocks.map_err(|_| ApiError::field("blocks", "must be `true` or `false`"))?;
    in_background(move || {
        let book = &admin.book;
        let (records, matching) = match named_id(query, &admin)? {
            Some(id) => (Vec::from_iter(book.get(id)), None),
            None if words.is_empty() && !blocks => {
                (book.list(after).take(size + 1).collect(), None)
            }
            None => {
                let passes = |record: &Record| {
                    (!blocks || record.blocks()) && words.matches([text_of(record, identity.scope)])
                };
                let all: Vec<_> = book.list(None).filter(|record| passes(record)).collect();
                let page = all
                    .iter()
                    .filter(|record| Some(record.id) > after)
                    .take(size + 1);
                (page.cloned().collect(), Some(all.len()))
            }
        };
        Ok(Json(OverrideList {
            overrides: records
                .iter()
                .take(size)
                .map(|record| ListedOverride::from(&**record))
                .collect(),
            total: book.count(),
            matching,
            next: (records.len() > size).then(|| records[size - 1].id.to_string()),
            persistence: Persistence::of(book),
            sync_error: book.sync_error(),
        }))
    })
    .await
}

/// As the console writes it. A `read` token searches only what it is shown, or it could find a
/// secret value one character at a time.
fn text_of(record: &Record, scope: Scope) -> String {
    let entries = record.entries.iter().map(|(key, cover)| match cover {
        Cover::Value(value) if scope == Scope::Read => format!(
            "{key}={}",
            ShownValue::new(key.as_bytes(), value.as_bytes())
        ),
        Cover::Value(value) => format!("{key}={value}"),
        Cover::Range(range) => format!("{key} in {range}"),
        Cover::Any => format!("any {key}"),
    });
    let entries = entries.collect::<Vec<_>>().join(", ");
    let reason = record.reason.as_deref().unwrap_or_default();
    format!("{}: {entries} {reason}", record.domain)
}
