//! The routes under `/config`, which set, put back, remove and list overrides.
//!
//! [`request`] turns a request into an override, [`warnings`] says how that may surprise, and
//! [`json`] is the form in which replies show one. [`sets`] replaces many at once. Every change
//! that may have reached the store is in the audit log.

pub(crate) mod dating;
pub(crate) mod json;
pub(crate) mod request;
pub(super) mod sets;
mod warnings;

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use http::StatusCode;
use serde::Serialize;
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use super::guard::{Caller, checked_reason};
use super::lists::{WordFilter, page_size, visible_entry};
use super::{Admin, in_background, uncancellable};
use crate::http_api::{ApiError, Body, Identity, Query, SubjectQuery};
use crate::overrides::storage::{ChangeError, OverrideStore, Saved, Selection};
use crate::overrides::{Cover, Effect, Override, OverrideId, ScopeId};
use crate::runtime::Engine;
use crate::telemetry::audit::AuditLine;
use json::{ListedOverride, ScopeEntry};
use request::OverrideRequest;

const DEFAULT_PAGE_SIZE: usize = 1000;

#[derive(Serialize, ToSchema)]
pub(super) struct OverrideReply {
    #[serde(flatten)]
    set: ListedOverride,
    #[serde(flatten)]
    persistence: Persistence,
    /// The override that this one took the place of, if any. `PUT /config` puts it back.
    #[serde(skip_serializing_if = "Option::is_none")]
    replaced: Option<ListedOverride>,
    /// Present, and true, if a top-up with this `reference` was added before. Nothing changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    repeated: Option<bool>,
    /// Present if the override may not do what it seems to. It is set all the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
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
    fn of(store: &OverrideStore) -> Self {
        Self {
            persistent: store.impermanence().is_none(),
            note: store.impermanence(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct OverrideList {
    /// In the order of their ids.
    overrides: Vec<ListedOverride>,
    /// How many there are in all.
    total: usize,
    /// How many pass `filter`, `blocks` and `set`. Present if any of those is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    matching: Option<usize>,
    /// The `after` of the next page, if there is one.
    next: Option<String>,
    #[serde(flatten)]
    persistence: Persistence,
    /// Why this replica may not know the latest overrides, if so.
    sync_error: Option<String>,
}

/// Documents how a query names overrides, together with [`SubjectQuery`].
#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code)]
struct ScopeQuery {
    /// Each `key` needs one `value`, `cidr` or `any`. They are paired in the query's order.
    #[param(required = false)]
    value: Vec<String>,
    /// A range of addresses, in place of a `value`.
    #[param(required = false)]
    cidr: Vec<String>,
    /// `true`, in place of a `value`.
    #[param(required = false)]
    any: Vec<bool>,
    /// One override, in place of a subject.
    id: Option<String>,
}

/// Set an override
///
/// It applies here at once, and reaches every replica within 2 s. It replaces only an override with
/// the same entries, kind and limit, that likewise does or does not expire. A block beats all else.
#[utoipa::path(
    post,
    path = "/config",
    operation_id = "set_override",
    request_body = OverrideRequest,
    responses(
        (status = 200, description = "The override.", body = OverrideReply),
        (
            status = 409,
            description = "`expected_revision` is out of date, or there are 100,000 overrides \
                already.",
            body = ApiError,
        ),
        (status = 501, description = "The store cannot hold overrides.", body = ApiError),
    ),
)]
pub(super) async fn set(
    State(admin): State<Admin>,
    caller: Caller,
    Body(body): Body<OverrideRequest>,
) -> Result<Json<OverrideReply>, ApiError> {
    let worker = admin.context.worker.clone();
    let expected = body.expected_revision;
    let (mut draft, mut warnings) = in_background(move || {
        let draft = body.into_draft(&worker)?;
        let warnings = warnings::about(&draft, &worker);
        Ok((draft, warnings))
    })
    .await?;
    let worker = &admin.context.worker;
    if draft.needs_expiry() {
        draft
            .end_with_window(worker, &*admin.store().await?)
            .await?;
    }
    let saved = save(&admin, draft.value.clone(), expected, caller).await?;
    match &saved {
        Saved::Set { .. } => warnings.extend(warnings::still_denied(&draft, &admin).await),
        Saved::Repeated(old) => warnings = Vec::from_iter(warnings::about_repeat(&draft, old)),
    }
    reply(admin, saved, warnings).await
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
        (
            status = 409,
            description = "`expected_revision` is out of date, or there are 100,000 overrides \
                already.",
            body = ApiError,
        ),
        (status = 501, description = "The store cannot hold overrides.", body = ApiError),
    ),
)]
pub(super) async fn restore(
    State(admin): State<Admin>,
    caller: Caller,
    Body(body): Body<ListedOverride>,
) -> Result<Json<OverrideReply>, ApiError> {
    let worker = &admin.context.worker;
    let expected = body.expected_revision;
    let restored = body.into_override(worker)?;
    if !restored.is_live(restored.set_at) {
        return Err(ApiError::field("expires_at", "has passed"));
    }
    let saved = save(&admin, restored, expected, caller).await?;
    reply(admin, saved, Vec::new()).await
}

/// Remove an override
///
/// By its `id`, or by entries, which removes the newest that was set for them.
#[utoipa::path(
    delete,
    path = "/config",
    operation_id = "remove_override",
    params(
        SubjectQuery,
        ScopeQuery,
        (
            "expected_revision" = Option<u64>,
            Query,
            description = "Remove it only if it still has this `revision`.",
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
        (status = 409, description = "`expected_revision` is out of date.", body = ApiError),
        (status = 501, description = "The store cannot hold overrides.", body = ApiError),
    ),
)]
pub(super) async fn remove(
    State(admin): State<Admin>,
    caller: Caller,
    mut query: Query,
) -> Result<Json<ListedOverride>, ApiError> {
    let reason = checked_reason(query.take("reason")?)?;
    let expected = query
        .take("expected_revision")?
        .map(|text| text.parse())
        .transpose();
    let expected =
        expected.map_err(|_| ApiError::field("expected_revision", "must be a whole number"))?;
    let engine = admin.context.worker.engine().clone();
    let named = in_background(move || Named::of(query, &engine))
        .await?
        .ok_or_else(|| {
            ApiError::field(
                "client_id",
                "is missing; name an override by its subject or its `id`",
            )
        })?;
    let engine = admin.context.worker.engine().clone();
    let removed = uncancellable(async move {
        let outcome = admin.overrides.remove(named.selection, expected).await;
        let audit = Audit {
            engine: admin.context.worker.engine(),
            caller,
            reason,
        };
        match &outcome {
            Ok(Some(old)) => audit.log("override_removed", "override removed", Some(old), None),
            Err(ChangeError::PerhapsMade(_)) => audit.log_doubt(named.newest(), None),
            _ => {}
        }
        outcome
    });
    let removed = removed.await??;
    let removed = removed.ok_or_else(|| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "there is no such override; GET /config lists those in force",
        )
    })?;
    in_background(move || Ok(Json(ListedOverride::marked(&removed, &engine)))).await
}

/// List overrides
///
/// Those that this replica applies: all of them, a page at a time, or those that were set for some
/// entries, or the one with an `id`.
#[utoipa::path(
    get,
    path = "/config",
    operation_id = "list_overrides",
    params(
        SubjectQuery,
        ScopeQuery,
        (
            "filter" = Option<String>,
            Query,
            description = "Words that must all be in the subject, the kind, the limit's name, the \
                set, the reference or the reason.",
        ),
        (
            "blocks" = Option<bool>,
            Query,
            description = "`true` for only those that deny everything.",
        ),
        ("set" = Option<String>, Query, description = "Only those of this set."),
        (
            "page_size" = Option<u32>,
            Query,
            minimum = 1,
            maximum = 10000,
            description = "1,000 by default.",
        ),
        ("after" = Option<String>, Query, description = "The `next` of the previous page."),
    ),
    responses((status = 200, description = "The overrides.", body = OverrideList)),
)]
pub(super) async fn list(
    State(admin): State<Admin>,
    Extension(identity): Extension<Identity>,
    mut query: Query,
) -> Result<Json<OverrideList>, ApiError> {
    let size = page_size(&mut query, DEFAULT_PAGE_SIZE)?;
    let after = query
        .take("after")?
        .map(|id| id.parse::<OverrideId>())
        .transpose();
    let after = after.map_err(|()| ApiError::field("after", "must be the `next` of a page"))?;
    let words = WordFilter::new(&query.take("filter")?.unwrap_or_default())?;
    let only_blocks = take_flag(&mut query, "blocks")?;
    let set = query.take("set")?;
    in_background(move || {
        let engine = admin.context.worker.engine();
        let table = engine.overrides();
        let now = engine.clock.now();
        let is_filtered = !words.is_empty() || only_blocks || set.is_some();
        let mut found = match Named::of(query, engine)? {
            Some(named) => named.known,
            None if is_filtered => table.list(None, now).collect(),
            None => table.list(after, now).take(size + 1).collect(),
        };
        found.retain(|each| {
            (!only_blocks || each.effect.denies_everything())
                && (set.is_none() || each.set.as_deref() == set.as_deref())
                && words.matches(std::iter::once_with(|| searchable_text(each, &identity)))
        });
        let rest = &found[found.partition_point(|each| Some(each.id()) <= after)..];
        let page = rest
            .iter()
            .take(size)
            .map(|each| ListedOverride::marked(each, engine));
        Ok(Json(OverrideList {
            overrides: page.collect(),
            total: table.count(),
            matching: is_filtered.then_some(found.len()),
            next: (rest.len() > size).then(|| rest[size - 1].id().to_string()),
            persistence: Persistence::of(&admin.overrides),
            sync_error: admin.overrides.sync_error(),
        }))
    })
    .await
}

/// The words that the console shows for an override.
fn searchable_text(listed: &Override, identity: &Identity) -> String {
    let entries = listed.scope.entries.iter().map(|(key, cover)| match cover {
        Cover::Value(value) => visible_entry(key, value, identity.scope),
        Cover::Range(range) => format!("{key} in {range}"),
        Cover::Any => format!("any {key}"),
    });
    let scope = format!(
        "{}: {}",
        listed.scope.domain,
        entries.collect::<Vec<_>>().join(", ")
    );
    let mut texts = vec![&scope[..]];
    match &listed.effect {
        Effect::Block {
            everywhere: true, ..
        } => texts.push("blocked everywhere"),
        effect if effect.denies_everything() => texts.push("blocked"),
        Effect::Add(top_up) => texts.extend(["top-up", &top_up.reference]),
        Effect::Shadow => texts.push("shadow"),
        _ => {}
    }
    if listed.exempt {
        texts.push("exempt");
    }
    texts.extend(listed.effect.target().map(|target| &target.name[..]));
    texts.extend(listed.set.as_deref());
    texts.extend(listed.reason.as_deref());
    texts.join(" ")
}

pub(super) fn take_flag(query: &mut Query, name: &str) -> Result<bool, ApiError> {
    let flag = query.take(name)?.map_or(Ok(false), |text| text.parse());
    flag.map_err(|_| ApiError::field(name, "must be `true` or `false`"))
}

/// The overrides that a query names, by `id` or by entries.
struct Named {
    /// The one that a removal takes.
    selection: Selection,
    /// Those that this replica knows of, in the order of their ids.
    known: Vec<Arc<Override>>,
}

impl Named {
    /// Takes the rest of a query. `None` if that is empty.
    fn of(mut query: Query, engine: &Engine) -> Result<Option<Self>, ApiError> {
        let id = query.take("id")?;
        let scope = json::take_scope(&mut query)?;
        query.finish()?;
        let scope_ids = match (id, scope) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => return Err(ApiError::field("id", "does not go with a subject")),
            (Some(text), None) => {
                if let Ok(id) = text.parse() {
                    let known = Vec::from_iter(engine.overrides().get(id, engine.clock.now()));
                    return Ok(Some(Self {
                        selection: Selection::Id(id),
                        known,
                    }));
                }
                vec![json::scope_id(&text)?]
            }
            // An override may have been set before its values had their present spelling.
            (None, Some(mut scope)) => {
                let as_typed = scope.id();
                if let Some(rules) = engine.rules() {
                    scope.normalize(rules.set());
                }
                let mut ids = engine.overrides().ids_of(&scope);
                ids.push(as_typed);
                ids
            }
        };
        Ok(Some(Self::of_scope(&scope_ids, engine)))
    }

    /// `ids` are a scope's as it was typed and as it is spelled today.
    fn of_scope(ids: &[ScopeId], engine: &Engine) -> Self {
        let now = engine.clock.now();
        let mut known: Vec<_> = ids
            .iter()
            .flat_map(|&id| engine.overrides().of_scope(id, now))
            .collect();
        known.sort_by_cached_key(|each| each.id());
        known.dedup();
        let newest = known.iter().max_by_key(|each| each.revision);
        let selection = Selection::NewestOf(newest.map_or(ids[0], |newest| newest.scope_id));
        Self { selection, known }
    }

    fn newest(&self) -> Option<&Override> {
        self.known
            .iter()
            .max_by_key(|each| each.recency())
            .map(|newest| &**newest)
    }
}

async fn save(
    admin: &Admin,
    mut new: Override,
    expected: Option<u64>,
    caller: Caller,
) -> Result<Saved, ApiError> {
    let admin = admin.clone();
    new.set_by = Some(caller.0.as_str().into());
    let saved = uncancellable(async move {
        let engine = admin.context.worker.engine();
        let known = engine.overrides().get(new.id(), new.set_at);
        let outcome = admin.overrides.set(new.clone(), expected).await;
        let audit = Audit {
            engine,
            caller,
            reason: new.reason.as_deref().map(String::from),
        };
        match &outcome {
            Ok(Saved::Set { new, replaced }) => {
                audit.log(
                    "override_set",
                    "override set",
                    replaced.as_deref(),
                    Some(new),
                );
            }
            Err(ChangeError::PerhapsMade(_)) => audit.log_doubt(known.as_deref(), Some(&new)),
            _ => {}
        }
        outcome
    });
    Ok(saved.await??)
}

async fn reply(
    admin: Admin,
    saved: Saved,
    warnings: Vec<String>,
) -> Result<Json<OverrideReply>, ApiError> {
    let (set, replaced, repeated) = match saved {
        Saved::Set { new, replaced } => (new, replaced, None),
        Saved::Repeated(old) => (old, None, Some(true)),
    };
    in_background(move || {
        Ok(Json(OverrideReply {
            set: ListedOverride::marked(&set, admin.context.worker.engine()),
            persistence: Persistence::of(&admin.overrides),
            replaced: replaced.as_deref().map(ListedOverride::new),
            repeated,
            warning: (!warnings.is_empty()).then(|| warnings.join(". Also, ")),
        }))
    })
    .await
}

/// Who made a change and why, for its line in the audit log.
struct Audit<'a> {
    engine: &'a Engine,
    caller: Caller,
    reason: Option<String>,
}

impl Audit<'_> {
    fn log(
        &self,
        action: &'static str,
        message: &'static str,
        before: Option<&Override>,
        after: Option<&Override>,
    ) {
        let subject = after.or(before).map(|changed| {
            json!({"domain": changed.scope.domain, "entries": ScopeEntry::all_of(&changed.scope)})
        });
        let line = AuditLine {
            action,
            message,
            subject: subject.unwrap_or_default(),
            before: json!(before.map(ListedOverride::new)),
            after: json!(after.map(ListedOverride::new)),
            caller: &self.caller.0,
            reason: self.reason.as_deref(),
        };
        line.log(self.engine);
    }

    /// For a change that the store may or may not have made.
    fn log_doubt(&self, before: Option<&Override>, after: Option<&Override>) {
        self.log(
            "override_perhaps_changed",
            "override perhaps changed",
            before,
            after,
        );
    }
}

impl From<ChangeError> for ApiError {
    fn from(error: ChangeError) -> Self {
        let status = match error {
            ChangeError::Unsupported(_) => StatusCode::NOT_IMPLEMENTED,
            ChangeError::Full | ChangeError::Conflict { .. } => StatusCode::CONFLICT,
            ChangeError::OutOfDate(_) | ChangeError::NotMade(_) | ChangeError::PerhapsMade(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, error)
    }
}
