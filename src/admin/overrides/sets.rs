//! `PUT /config/sets/{name}`: makes a named set of overrides equal to a list.
//!
//! This is how a billing system syncs its customers' plans. The whole list is checked before
//! anything is stored. Overrides outside the set, such as an operator's block, are never touched.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::json::{ListedOverride, check_name};
use super::request::{Draft, OverrideRequest};
use super::{Persistence, take_flag, warnings};
use crate::admin::guard::{Caller, checked_reason};
use crate::admin::{Admin, in_background, uncancellable};
use crate::http_api::{ApiError, Query};
use crate::http_api::{parse_body, read_body_up_to};
use crate::overrides::Override;
use crate::overrides::storage::{ChangeError, Difference, MAX_OVERRIDES};
use crate::runtime::Worker;
use crate::telemetry::audit::AuditLine;

/// 300 bytes for each of the most overrides. A connection may hold little more than this.
const MAX_BODY_BYTES: usize = 30 << 20;
const MAX_WARNINGS: usize = 100;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
#[schema(examples(json!({"overrides": [
    {"client_id": "alice", "endpoint": "/search", "scale": 2, "expires_in_seconds": 3600}
]})))]
struct SetRequest<'a> {
    /// All that the set is to hold. An empty list removes the set.
    #[serde(borrow)]
    #[schema(value_type = Vec<OverrideRequest>)]
    overrides: Vec<&'a RawValue>,
    /// Free text of up to 1 KiB, for the log.
    reason: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(in crate::admin) struct SetReply {
    /// How many overrides were added, or in a dry run would be.
    added: usize,
    changed: usize,
    removed: usize,
    unchanged: usize,
    /// Present in a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    difference: Option<ListedDifference>,
    /// The first 100 about the items, each after the item's place in the list.
    warnings: Vec<String>,
    #[serde(flatten)]
    persistence: Persistence,
}

#[derive(Serialize, ToSchema)]
struct ListedDifference {
    added: Vec<ListedOverride>,
    changed: Vec<ListedChange>,
    removed: Vec<ListedOverride>,
}

#[derive(Serialize, ToSchema)]
struct ListedChange {
    before: ListedOverride,
    after: ListedOverride,
}

/// A request whose items have all been checked.
struct Members {
    overrides: Vec<Override>,
    warnings: Vec<String>,
    reason: Option<String>,
}

/// Replace a set of overrides
///
/// Makes the set equal to the list, and leaves all other overrides alone. One bad item refuses the
/// whole list. No subject is without its override in between. The body is at most 30 MiB.
#[utoipa::path(
    put,
    path = "/config/sets/{name}",
    operation_id = "replace_set",
    params(
        ("name" = String, Path, example = "trial"),
        (
            "dry_run" = Option<bool>,
            Query,
            description = "`true` changes nothing, and lists the difference.",
        ),
    ),
    request_body = SetRequest,
    responses(
        (status = 200, description = "What changed.", body = SetReply),
        (
            status = 409,
            description = "There would be more than 100,000 overrides.",
            body = ApiError,
        ),
        (status = 413, description = "The body is over 30 MiB.", body = ApiError),
        (status = 501, description = "The store cannot hold overrides.", body = ApiError),
    ),
)]
pub(in crate::admin) async fn replace(
    State(admin): State<Admin>,
    caller: Caller,
    name: Result<Path<String>, PathRejection>,
    mut query: Query,
    request: Request,
) -> Result<Json<SetReply>, ApiError> {
    let Path(name) = name.map_err(|_| ApiError::field("name", "must be UTF-8"))?;
    check_name("name", Some(&name))?;
    let dry_run = take_flag(&mut query, "dry_run")?;
    query.finish()?;
    let body = read_body_up_to(request.into_body(), MAX_BODY_BYTES).await?;
    let members = in_background({
        let worker = admin.context.worker.clone();
        let name = name.clone();
        let set_by = caller.0.clone();
        move || Members::read(&body, &name, &set_by, &worker)
    });
    let Members {
        overrides,
        warnings,
        reason,
    } = members.await?;

    let persistence = Persistence::of(&admin.overrides);
    let difference = uncancellable(async move {
        let outcome = admin.overrides.replace_set(&name, overrides, dry_run).await;
        let (action, message, after) = match &outcome {
            Ok(difference) if !dry_run => (
                "set_replaced",
                "set of overrides replaced",
                counts(difference),
            ),
            Err(ChangeError::PerhapsMade(_)) => (
                "set_perhaps_changed",
                "set of overrides perhaps changed in part",
                json!(null),
            ),
            _ => return outcome,
        };
        let line = AuditLine {
            action,
            message,
            subject: json!({"set": name}),
            before: json!(null),
            after,
            caller: &caller.0,
            reason: reason.as_deref(),
        };
        line.log(admin.context.worker.engine());
        outcome
    });
    let difference = difference.await??;
    in_background(move || {
        Ok(Json(SetReply {
            added: difference.added.len(),
            changed: difference.changed.len(),
            removed: difference.removed.len(),
            unchanged: difference.unchanged,
            difference: dry_run.then(|| ListedDifference::of(&difference)),
            warnings,
            persistence,
        }))
    })
    .await
}

fn counts(difference: &Difference) -> serde_json::Value {
    json!({
        "added": difference.added.len(),
        "changed": difference.changed.len(),
        "removed": difference.removed.len(),
        "unchanged": difference.unchanged,
    })
}

impl Members {
    fn read(body: &[u8], name: &str, set_by: &str, worker: &Worker) -> Result<Self, ApiError> {
        let request: SetRequest = parse_body(body)?;
        if request.overrides.len() > MAX_OVERRIDES {
            return Err(ApiError::field(
                "overrides",
                format!("has at most {MAX_OVERRIDES} items"),
            ));
        }
        let mut members = Self {
            overrides: Vec::with_capacity(request.overrides.len()),
            warnings: Vec::new(),
            reason: checked_reason(request.reason)?,
        };
        let mut indexes = HashMap::default();
        for (index, item) in request.overrides.into_iter().enumerate() {
            let place = format!("overrides[{index}]");
            let mut draft = read_item(item, worker).map_err(|error| error.within(&place))?;
            draft.value.set = Some(name.into());
            draft.value.set_by = Some(set_by.into());
            if let Some(first) = indexes.insert(draft.value.id(), index) {
                let complaint =
                    format!("has the same entries, kind and limit as `overrides[{first}]`");
                return Err(ApiError::field(place, complaint));
            }
            if members.warnings.len() < MAX_WARNINGS {
                let warnings = warnings::about(&draft, worker).into_iter();
                members
                    .warnings
                    .extend(warnings.map(|warning| format!("{place}: {warning}")));
            }
            members.overrides.push(draft.value);
        }
        members.warnings.truncate(MAX_WARNINGS);
        Ok(members)
    }
}

fn read_item(item: &RawValue, worker: &Worker) -> Result<Draft, ApiError> {
    let request: OverrideRequest = parse_body(item.get().as_bytes())?;
    if request.expected_revision.is_some() {
        return Err(ApiError::field("expected_revision", "does not go in a set"));
    }
    let draft = request.into_draft(worker)?;
    if draft.needs_expiry() {
        // Ending with the window, it would be added again by the next window's sync.
        return Err(ApiError::field(
            "expires_at",
            "is missing; a top-up in a set needs an expiry",
        ));
    }
    Ok(draft)
}

impl ListedDifference {
    fn of(difference: &Difference) -> Self {
        let list = |all: &[Arc<Override>]| all.iter().map(|it| ListedOverride::new(it)).collect();
        let changes = difference
            .changed
            .iter()
            .map(|(before, after)| ListedChange {
                before: ListedOverride::new(before),
                after: ListedOverride::new(after),
            });
        Self {
            added: list(&difference.added),
            changed: changes.collect(),
            removed: list(&difference.removed),
        }
    }
}
