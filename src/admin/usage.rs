//! `GET /stats/{client_id}`, `GET /usage` and `POST /reset`: one subject's counters.
//!
//! Each sends a call with a cost of 0 down the usual decision path, so it sees the same rules,
//! overrides and failure policy as Envoy's calls. A subject may be named by the digests that a
//! list shows in place of its values.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use futures_util::future::try_join_all;
use http::StatusCode;
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::counters::read_counter;
use super::guard::{Caller, checked_reason};
use super::overrides::json::{ScopeEntry, example_of, refuse_short_forms, scope_of};
use super::overrides::request::no_such_limit;
use super::{Admin, in_background, uncancellable};
use crate::http_api::{
    ApiError, Body, Query, Subject, SubjectQuery, SubjectUsage, body_with_subject,
};
use crate::model::{
    Anchor, AnchorSource, Intent, Meter, Periods, RateLimit, Request, RequestedLimit, SentAnchor,
    ValueDigest,
};
use crate::overrides::LimitRef;
use crate::runtime::{Refusal, Worker};
use crate::telemetry::audit::AuditLine;

#[derive(Serialize, ToSchema)]
pub(super) struct UsageReply {
    #[serde(flatten)]
    usage: SubjectUsage,
    /// Present if calls that bring their own `limit` have counted something.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    request_limits: Vec<RequestCount>,
    /// Present, and true, if a digest hides which of several rules the subject reaches.
    #[serde(skip_serializing_if = "Option::is_none")]
    guessed: Option<bool>,
}

/// The counter of a limit that calls bring. Its size is known only during such a call.
#[derive(Serialize, ToSchema)]
struct RequestCount {
    algorithm: &'static str,
    window_seconds: u64,
    /// For a token bucket, about what had been taken at its last call.
    requests_in_window: u64,
    /// A `limit` that reaches this counter.
    #[serde(skip)]
    requested: RequestedLimit,
}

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
    responses((status = 200, description = "Where the client stands.", body = UsageReply)),
)]
pub(super) async fn stats(
    State(admin): State<Admin>,
    client_id: Result<Path<String>, PathRejection>,
    mut query: Query,
) -> Result<Json<UsageReply>, ApiError> {
    let Path(client_id) = client_id.map_err(|_| ApiError::field("client_id", "must be UTF-8"))?;
    let endpoint = query.take("endpoint")?;
    query.finish()?;
    read_usage(
        &admin,
        Subject::from_fields(None, None, Some(client_id), endpoint)?,
    )
    .await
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
    responses((status = 200, description = "Where the subject stands.", body = UsageReply)),
)]
pub(super) async fn usage(
    State(admin): State<Admin>,
    query: Query,
) -> Result<Json<UsageReply>, ApiError> {
    read_usage(&admin, query.into_subject()?).await
}

async fn read_usage(admin: &Admin, given: Subject) -> Result<Json<UsageReply>, ApiError> {
    let guesses = guesses(admin, &given).await?;
    let subject = likeliest(admin, &guesses).await;
    let (counts, periods) =
        tokio::join!(request_counts(admin, subject), read_periods(admin, subject),);
    // A top-up may end by the anchor that the subject's calls bring.
    let mut request = subject.request(Intent::DryRun, 0);
    let mut anchorings = periods.iter().map(|(_, periods)| periods.open.anchoring);
    if let Some(anchoring) = anchorings.find(|it| it.source == AnchorSource::Entry) {
        request.descriptors[0].anchor = SentAnchor::Given(Anchor::WallClock(anchoring.wall_clock));
    }
    // While the store fails, the usage is still answered by the failure policy.
    let mut usage = ask(admin, subject, &request).await?;
    usage.subject = given;
    usage.add_periods(&periods);
    Ok(Json(UsageReply {
        usage,
        request_limits: counts.unwrap_or_default(),
        guessed: (guesses.len() > 1).then_some(true),
    }))
}

/// None if the store fails.
async fn read_periods(admin: &Admin, subject: &Subject) -> Vec<(Meter, Periods)> {
    let request = subject.request(Intent::DryRun, 0);
    admin
        .context
        .worker
        .periods(request)
        .await
        .unwrap_or_default()
}

/// Whether a value has the form of a digest.
pub(crate) fn has_digests(subject: &Subject) -> bool {
    let mut values = subject.entries.iter().map(|entry| &entry.value);
    values.any(|value| ValueDigest::parse(value).is_some())
}

/// The subject, once for each rule that its digests may reach. Never empty.
async fn guesses(admin: &Admin, given: &Subject) -> Result<Vec<Subject>, ApiError> {
    let mut scope = scope_of(given.clone());
    refuse_short_forms(&scope)?;
    if !has_digests(given) {
        return Ok(vec![given.clone()]);
    }
    let engine = admin.context.worker.engine().clone();
    in_background(move || {
        let active = engine.rules().ok_or(Refusal::NoRules)?;
        let rules = active.set();
        scope.normalize(rules);
        // The first search of the overrides by digests is slow, so it is made on this thread.
        engine.overrides().ids_of(&scope);
        let subject = example_of(&scope);
        let domain = rules.domain(scope.domain.as_bytes());
        let Some(domain) = domain.filter(|_| scope.hashed) else {
            return Ok(vec![subject]);
        };
        let mut guesses = Vec::new();
        for (guess, id) in (0..).zip(domain.reached_by_digests(&scope.example())) {
            // A guess must not reset a counter that other clients share.
            let is_shared = rules.rules()[id].path.iter().any(|it| it.share_threshold);
            if !is_shared {
                guesses.push(Subject {
                    by_digest: Some(guess),
                    ..subject.clone()
                });
            }
        }
        if guesses.is_empty() {
            guesses.push(subject);
        }
        Ok(guesses)
    })
    .await
}

/// The first guess that has counted something, or else the first.
async fn likeliest<'a>(admin: &Admin, guesses: &'a [Subject]) -> &'a Subject {
    for guess in guesses.iter().filter(|_| guesses.len() > 1) {
        let usage = peek(admin, guess).await;
        if usage.is_ok_and(|usage| usage.has_counted()) {
            return guess;
        }
    }
    &guesses[0]
}

async fn peek(admin: &Admin, subject: &Subject) -> Result<SubjectUsage, ApiError> {
    ask(admin, subject, &subject.request(Intent::DryRun, 0)).await
}

async fn ask(
    admin: &Admin,
    subject: &Subject,
    request: &Request,
) -> Result<SubjectUsage, ApiError> {
    let outcome = admin.context.worker.decide(request, None).await?;
    Ok(SubjectUsage::new(subject.clone(), &outcome))
}

/// What calls that bring their own `limit` have counted. Nothing records which limits one subject
/// brought, so the counter of each window that any may have brought is read.
async fn request_counts(admin: &Admin, subject: &Subject) -> Result<Vec<RequestCount>, ApiError> {
    let worker = &admin.context.worker;
    // A reset is planned with every counter that a call may reach, even under an override.
    let mut request = subject.request(Intent::Reset, 0);
    let mut keys: Vec<_> = worker
        .counters(&request)
        .into_iter()
        .map(|(key, _)| key)
        .collect();
    let mut counters = Vec::new();
    for window in worker.engine().requested_windows() {
        // A large limit may be counted by another algorithm than a small one.
        for requests_per_unit in [1, u32::MAX] {
            let requested = RequestedLimit {
                requests_per_unit,
                window,
            };
            request.descriptors[0].limit = Some(requested);
            for (key, limit) in worker.counters(&request) {
                if !keys.contains(&key) {
                    keys.push(key.clone());
                    counters.push((key, limit, requested));
                }
            }
        }
    }
    let store = admin.store().await?;
    let reads = counters.iter().map(|(key, limit, _)| {
        let stand_in = RateLimit::new(limit.meter.algorithm, 1, limit.meter.window);
        let store = &*store;
        async move { read_counter(store, key, &stand_in).await }
    });
    let verdicts = try_join_all(reads).await.map_err(|error| {
        ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("the store failed: {error}"),
        )
    })?;
    let counts = counters
        .iter()
        .zip(verdicts)
        .map(|((_, limit, requested), verdict)| RequestCount {
            algorithm: limit.meter.algorithm.name(),
            window_seconds: limit.meter.window.seconds(),
            requests_in_window: verdict.used,
            requested: *requested,
        });
    Ok(counts
        .filter(|count| count.requests_in_window > 0)
        .collect())
}

body_with_subject! {
    /// A subject.
    #[schema(examples(json!({"client_id": "alice", "endpoint": "/search"})))]
    pub(super) struct ResetRequest {
        /// Clears only the rule's limit of this name.
        limit_name: Option<String>,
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
/// Clears those of its rule, of its overrides and of any `limit` that its calls bring. Every
/// replica sees that within a second. A billing period keeps its ended periods.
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
    let guesses = guesses(&admin, &subject).await?;
    let mut requests = Vec::new();
    for guess in &guesses {
        requests.push(reset_request(
            &admin.context.worker,
            guess,
            body.limit_name.as_deref(),
        )?);
    }
    let change = uncancellable(async move {
        let engine = admin.context.worker.engine();
        let mut scope = scope_of(subject.clone());
        scope.hashed = has_digests(&subject);
        let scope = engine.as_stored(scope);
        let likeliest = likeliest(&admin, &guesses).await;
        let before = peek(&admin, likeliest).await.ok();
        let after = clear_all(&admin, &guesses, requests, likeliest).await;
        let limits = |usage: Option<&SubjectUsage>| json!(usage)["limits"].take();
        let (action, message) = if after.is_ok() {
            ("reset", "counters reset")
        } else {
            ("reset_failed", "a reset failed, perhaps midway")
        };
        let logged = json!({"domain": scope.domain, "entries": ScopeEntry::all_of(&scope)});
        let caller = caller.as_str();
        let reason = reason.as_deref();
        AuditLine {
            action,
            message,
            subject: logged,
            before: limits(before.as_ref()),
            after: limits(after.as_ref().ok().map(|reply| &reply.usage)),
            caller,
            reason,
        }
        .log(engine);
        let mut reply = after?;
        reply.usage.subject = subject;
        reply
            .usage
            .add_periods(&read_periods(&admin, likeliest).await);
        Ok::<_, ApiError>(reply)
    });
    Ok(Json(change.await??))
}

/// The call that clears a subject's counters, or those of one limit of its rule.
pub(crate) fn reset_request(
    worker: &Worker,
    subject: &Subject,
    limit_name: Option<&str>,
) -> Result<Request, ApiError> {
    let mut request = subject.request(Intent::Reset, 0);
    let Some(name) = limit_name else {
        return Ok(request);
    };
    let active = worker.engine().rules().ok_or(Refusal::NoRules)?;
    let mut scope = scope_of(subject.clone());
    scope.hashed = subject.by_digest.is_some();
    let rules = scope.rules_reached(active.set());
    let rule = rules.first().ok_or_else(|| {
        ApiError::field("limit_name", "names no limit; the subject reaches no rule")
    })?;
    let mut limits = rules.iter().flat_map(|rule| &rule.limits);
    if limits.all(|named| LimitRef::name_of(named) != name) {
        return Err(no_such_limit(rule, true));
    }
    request.descriptors[0].only_limit = Some(name.into());
    Ok(request)
}

/// Clears the counters of each guess with its request. The reply is that of `likeliest`.
async fn clear_all(
    admin: &Admin,
    guesses: &[Subject],
    requests: Vec<Request>,
    likeliest: &Subject,
) -> Result<ResetReply, ApiError> {
    let mut reply = None;
    for (guess, request) in guesses.iter().zip(requests) {
        let cleared = clear(admin, guess, request).await?;
        if guess.by_digest == likeliest.by_digest {
            reply = Some(cleared);
        }
    }
    Ok(reply.expect("the likeliest is one of the guesses"))
}

async fn clear(
    admin: &Admin,
    subject: &Subject,
    mut request: Request,
) -> Result<ResetReply, ApiError> {
    let usage = ask(admin, subject, &request).await?;
    if request.descriptors[0].only_limit.is_some() {
        // That reply describes only the one limit.
        let usage = peek(admin, subject).await?;
        return Ok(ResetReply {
            cleared: true,
            usage,
        });
    }
    let mut cleared = usage.tightest.limit.is_some();
    for count in request_counts(admin, subject).await? {
        request.descriptors[0].limit = Some(count.requested);
        ask(admin, subject, &request).await?;
        cleared = true;
    }
    Ok(ResetReply { cleared, usage })
}
