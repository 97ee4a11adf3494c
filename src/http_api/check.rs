//! `POST /check`: a decision for a caller that is not Envoy. It runs on the workers.

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequest, Request, State};
use axum::response::Response;
use axum::routing::post;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use crate::context::Context;
use crate::decide::ietf_headers;
use crate::http_api::subject::{ApiError, Body, Subject, SubjectUsage, body_with_subject};
use crate::model::{HoldId, Intent};
use crate::runtime::Outcome;

/// Room for a usual reply, so that it is written without growing.
const REPLY_BYTES: usize = 1024;

pub(super) fn router(context: &Context) -> Router {
    Router::new()
        .route("/check", post(check))
        .with_state(Arc::new(context.clone()))
}

body_with_subject! {
    /// A subject, and what to charge it.
    #[schema(examples(json!({"client_id": "alice", "endpoint": "/search"})))]
    struct CheckRequest {
        /// How many hits the call counts as. 0 charges nothing.
        #[schema(default = 1)]
        cost: Option<u64>,
        /// Judge the cost and record nothing.
        #[schema(default = false)]
        dry_run: Option<bool>,
        /// An id for this call. It takes a slot, or its cost is an estimate, until a call with that id as `settle`.
        hold: Option<String>,
        /// The id of a hold. Its slot is freed, and this call's cost replaces its estimate. It is always allowed.
        settle: Option<String>,
    }
}

#[derive(Serialize, ToSchema)]
struct CheckReply {
    allowed: bool,
    #[serde(flatten)]
    usage: SubjectUsage,
    /// Seconds until the same call would pass; 0 if it is allowed.
    retry_after: u64,
}

/// Ask before doing work
///
/// Charges a subject and says whether it may go ahead. This route is on the HTTP port, not the admin port.
#[utoipa::path(
    post,
    path = "/check",
    tag = "HTTP port",
    request_body = CheckRequest,
    responses(
        (status = 200, description = "Allowed. The headers are absent if no limit applies.", body = CheckReply, headers(
            ("X-RateLimit-Limit" = u64, description = "As `limit`"),
            ("X-RateLimit-Remaining" = u64, description = "As `remaining`"),
            ("X-RateLimit-Reset" = u64, description = "As `reset_after`: seconds from now"),
            ("X-RateLimit-Algorithm" = String, description = "As `algorithm`"),
            ("RateLimit-Policy" = String, description = "With `--ietf-headers`: each limit's quota and window"),
            ("RateLimit" = String, description = "With `--ietf-headers`: what each limit has left, and its reset"),
        )),
        (status = 429, description = "Denied. It has the headers of a 200 too.", body = CheckReply, headers(
            ("Retry-After" = u64, description = "As `retry_after`"),
        )),
        (status = 400, description = "The request is not valid.", body = ApiError),
        (status = 413, description = "The body is over 4 MiB.", body = ApiError),
        (status = 503, description = "There are no rules yet, or the store failed under the policy `error`.", body = ApiError),
    ),
)]
pub(crate) async fn check(
    State(context): State<Arc<Context>>,
    request: Request,
) -> Result<Response, ApiError> {
    let span = context
        .traces
        .as_ref()
        .map(|traces| traces.span("POST /check", request.headers()));
    let Body(mut body) = Body::<CheckRequest>::from_request(request, &()).await?;
    let subject = body.take_subject()?;
    let intent = match (body.dry_run == Some(true), &body.hold, &body.settle) {
        (false, None, None) => Intent::Charge,
        (true, None, None) => Intent::DryRun,
        (false, Some(id), None) => Intent::Hold(HoldId::of(id.as_bytes())),
        (false, None, Some(id)) => Intent::Settle(HoldId::of(id.as_bytes())),
        _ => {
            return Err(ApiError::new(
                StatusCode::BAD_REQUEST,
                "give only one of `dry_run`, `hold` and `settle`",
            ));
        }
    };
    let outcome = context
        .worker
        .decide(&subject.request(intent, body.cost.unwrap_or(1)), None)
        .await;
    if let Some(mut span) = span {
        let denied = outcome
            .as_ref()
            .map(|outcome| outcome.longest_denial().is_some());
        span.describe(
            subject.domain.as_bytes(),
            1,
            denied.map_err(|refusal| refusal as _),
        );
    }
    respond(subject, &outcome?, context.ietf_headers)
}

fn respond(
    subject: Subject,
    outcome: &Outcome,
    with_ietf_headers: bool,
) -> Result<Response, ApiError> {
    let retry_after = outcome
        .longest_denial()
        .map(|(_, reading)| reading.retry_after());
    let usage = SubjectUsage::new(subject, outcome);
    let reply = CheckReply {
        allowed: retry_after.is_none(),
        usage,
        retry_after: retry_after.unwrap_or(0),
    };
    let mut json = Vec::with_capacity(REPLY_BYTES);
    serde_json::to_writer(&mut json, &reply)
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;

    let mut response = Response::new(json.into());
    *response.status_mut() = if reply.allowed {
        StatusCode::OK
    } else {
        StatusCode::TOO_MANY_REQUESTS
    };
    let usage = reply.usage.telling;
    let (limit, remaining, reset_after, algorithm) = (
        usage.limit,
        usage.remaining,
        usage.reset_after,
        usage.algorithm,
    );
    let headers = [
        (
            CONTENT_TYPE,
            Some(HeaderValue::from_static("application/json")),
        ),
        (
            const { HeaderName::from_static("x-ratelimit-limit") },
            limit.map(HeaderValue::from),
        ),
        (
            const { HeaderName::from_static("x-ratelimit-remaining") },
            remaining.map(HeaderValue::from),
        ),
        (
            const { HeaderName::from_static("x-ratelimit-reset") },
            reset_after.map(HeaderValue::from),
        ),
        (
            const { HeaderName::from_static("x-ratelimit-algorithm") },
            algorithm.map(HeaderValue::from_static),
        ),
        (RETRY_AFTER, retry_after.map(HeaderValue::from)),
    ];
    response.headers_mut().extend(
        headers
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    for (name, value) in with_ietf_headers
        .then(|| ietf_headers(outcome.readings()))
        .flatten()
        .into_iter()
        .flatten()
    {
        response.headers_mut().extend(
            value
                .try_into()
                .map(|value| (HeaderName::from_static(name), value)),
        );
    }
    Ok(response)
}
