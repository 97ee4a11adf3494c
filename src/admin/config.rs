//! Sets, puts back and removes overrides.

pub(super) mod list;
mod listed;
mod request;
mod warnings;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

pub(crate) use listed::ListedOverride;

use super::covered::{CoverEntry, Covered};
use super::guard::{Caller, checked_reason};
use super::{Admin, in_background, uncancellable};
use crate::http_api::subject::{ApiError, Body, Query, SubjectQuery};
use crate::overrides::storage::{ChangeError, Record};
use crate::overrides::{Effect, SubjectId};
use crate::telemetry::audit::AuditLine;
use listed::Persistence;
use request::OverrideRequest;

#[derive(Serialize, ToSchema)]
pub(super) struct OverrideReply {
    #[serde(flatten)]
    set: ListedOverride,
    #[serde(flatten)]
    persistence: Persistence,
    /// Present if these entries had an override. `PUT /config` puts it back.
    #[serde(skip_serializing_if = "Option::is_none")]
    replaced: Option<ListedOverride>,
    /// Present if the override may not do what it seems to. It is set all the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
}

impl OverrideReply {
    fn new(
        admin: &Admin,
        set: &Record,
        replaced: Option<&Record>,
        warnings: &[String],
    ) -> Json<Self> {
        let warning = (!warnings.is_empty()).then(|| warnings.join(". Also, "));
        let persistence = Persistence::of(&admin.book);
        Json(Self {
            set: set.into(),
            persistence,
            replaced: replaced.map(Into::into),
            warning,
        })
    }
}

/// Set an override
///
/// It replaces any that has the same entries, applies here at once and reaches every replica within
/// 2 s. Of several that cover a subject, the most specific wins, entry by entry from the left: a
/// value, the longest range, any.
#[utoipa::path(
    post,
    path = "/config",
    operation_id = "set_override",
    request_body = OverrideRequest,
    responses(
        (status = 200, description = "The override.", body = OverrideReply),
        (status = 409, description = "There are 100,000 overrides already.", body = ApiError),
        (status = 501, description = "The store cannot hold overrides.", body = ApiError),
    ),
)]
pub(super) async fn set(
    State(admin): State<Admin>,
    caller: Caller,
    Body(mut body): Body<OverrideRequest>,
) -> Result<Json<OverrideReply>, ApiError> {
    let worker = admin.context.worker.clone();
    let (covered, record, mut warnings) = in_background(move || {
        let mut covered = body.take_covered()?;
        let active = worker.engine().rules();
        let rules = active
            .as_ref()
            .map_or_else(Vec::new, |active| covered.resolve(active.set()));
        let record = body.record(&covered, &rules, &worker)?;
        let warnings = warnings::before(
            &covered,
            &record,
            &rules,
            worker.engine().behaviour().shadow_mode,
        );
        Ok((covered, record, warnings))
    })
    .await?;
    let old = change(
        &admin,
        record.id,
        Some(record.clone()),
        caller,
        record.reason.clone(),
    )
    .await?;
    warnings.extend(
        old.as_ref()
            .and_then(|old| warnings::about_replaced(&record.effect, &old.effect)),
    );
    warnings.extend(warnings::still_spent(&covered, &record, &admin).await);
    Ok(OverrideReply::new(
        &admin,
        &record,
        old.as_deref(),
        &warnings,
    ))
}

/// Put an override back
///
/// Undoes a change. It takes an override as any reply has shown it, and keeps its expiry. That
/// works under `--hash-values` too, where the values are no longer known.
#[utoipa::path(
    put,
    path = "/config",
    operation_id = "restore_override",
    request_body = ListedOverride,
    responses(
        (status = 200, description = "The override.", body = OverrideReply),
        (status = 409, description = "There are 100,000 overrides already.", body = ApiError),
        (status = 501, description = "The store cannot hold overrides.", body = ApiError),
    ),
)]
pub(super) async fn restore(
    State(admin): State<Admin>,
    caller: Caller,
    Body(body): Body<ListedOverride>,
) -> Result<Json<OverrideReply>, ApiError> {
    let worker = &admin.context.worker;
    let record = body.record(worker.engine().behaviour().keys.hashes_values())?;
    if let Effect::Replace(limit) = &record.effect {
        worker
            .check(limit)
            .map_err(|reason| ApiError::field("limit", format!("cannot be applied: {reason}")))?;
    }
    let old = change(
        &admin,
        record.id,
        Some(record.clone()),
        caller,
        record.reason.clone(),
    )
    .await?;
    Ok(OverrideReply::new(&admin, &record, old.as_deref(), &[]))
}

/// Remove an override
///
/// Name it by its entries or by its `id`.
#[utoipa::path(
    delete,
    path = "/config",
    operation_id = "remove_override",
    params(
        ("id" = Option<String>, Query, description = "In place of a subject."),
        SubjectQuery,
        (
            "value" = Option<Vec<String>>,
            Query,
            description = "The value of each entry, in order. `cidr=RANGE` or `any=true` may take \
                the place of one.",
        ),
        ("reason" = Option<String>, Query, description = "Free text, for the log."),
    ),
    responses(
        (
            status = 200,
            description = "The override that was removed. `PUT /config` puts it back.",
            body = ListedOverride,
        ),
        (status = 404, description = "There is no such override.", body = ApiError),
        (status = 501, description = "The store cannot hold overrides.", body = ApiError),
    ),
)]
pub(super) async fn remove(
    State(admin): State<Admin>,
    caller: Caller,
    mut query: Query,
) -> Result<Json<ListedOverride>, ApiError> {
    let reason = checked_reason(query.take("reason")?)?;
    let reader = admin.clone();
    let id = in_background(move || named_id(query, &reader)).await?;
    let id = id.ok_or_else(|| {
        ApiError::field(
            "client_id",
            "is missing; name an override by its subject or its `id`",
        )
    })?;
    let removed = change(&admin, id, None, caller, reason).await?;
    let removed =
        removed.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "there is no such override"))?;
    Ok(Json(ListedOverride::from(&*removed)))
}

/// Gives the override that was there.
async fn change(
    admin: &Admin,
    id: SubjectId,
    new: Option<Record>,
    Caller(caller): Caller,
    reason: Option<String>,
) -> Result<Option<Arc<Record>>, ApiError> {
    let Admin { context, book, .. } = admin.clone();
    let outcome = uncancellable(async move {
        let known = book.get(id);
        let outcome = book.change(id, new.clone()).await;
        let (action, message, old) = match (&outcome, &new) {
            (Ok(old), Some(_)) => ("override_set", "override set", old),
            (Ok(old @ Some(_)), None) => ("override_removed", "override removed", old),
            (Err(ChangeError::PerhapsMade(_)), _) => (
                "override_perhaps_changed",
                "override perhaps changed",
                &known,
            ),
            _ => return outcome,
        };
        let subject = new.as_ref().or(old.as_deref()).map_or_else(
            || json!({"id": id.to_string()}),
            |record| json!({"domain": record.domain, "entries": CoverEntry::all_of(&record.entries)}),
        );
        let [before, after] =
            [old.as_deref(), new.as_ref()].map(|record| json!(record.map(ListedOverride::from)));
        let change = AuditLine {
            action,
            message,
            subject,
            before,
            after,
            caller: &caller,
            reason: reason.as_deref(),
        };
        change.log(context.worker.engine());
        outcome
    });
    outcome.await?.map_err(|error| {
        let status = match error {
            ChangeError::Unsupported(_) => StatusCode::NOT_IMPLEMENTED,
            ChangeError::Full => StatusCode::CONFLICT,
            ChangeError::NotMade(_) | ChangeError::PerhapsMade(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        ApiError::new(status, error)
    })
}

/// The override that the rest of a query names, if it names one. One that was set before its values
/// had their present spelling is named as it is listed, or by any spelling if its values are not
/// hashed.
fn named_id(mut query: Query, admin: &Admin) -> Result<Option<SubjectId>, ApiError> {
    let id = take_id(&mut query, "id")?;
    let covered = Covered::take_from(&mut query)?;
    query.finish()?;
    let Some(mut covered) = covered else {
        return Ok(id);
    };
    if id.is_some() {
        return Err(ApiError::field("id", "does not go with a subject"));
    }
    if let Some(rules) = admin
        .context
        .worker
        .engine()
        .rules()
        .filter(|_| admin.book.get(covered.id()).is_none())
    {
        covered.resolve(rules.set());
    }
    let stored = admin
        .context
        .worker
        .engine()
        .overrides()
        .of_subject(covered.id());
    Ok(Some(stored.map_or(covered.id(), |stored| stored.id)))
}

fn take_id(query: &mut Query, name: &str) -> Result<Option<SubjectId>, ApiError> {
    query
        .take(name)?
        .map(|id| {
            id.parse()
                .map_err(|complaint| ApiError::field(name, complaint))
        })
        .transpose()
}
