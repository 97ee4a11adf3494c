//! `POST /check`: a decision for a caller that is not Envoy.
//!
//! The body names one subject and a cost. The reply is 200 or 429, with the subject's usage as JSON
//! and in `X-RateLimit-*` headers. It is answered on a worker, by the same path as a gRPC call.

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequest, Request, State};
use axum::response::Response;
use axum::routing::post;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use super::usage::LimitUsage;
use super::{ApiError, Body, Subject, SubjectUsage, body_with_subject};
use crate::context::Context;
use crate::decide::ietf_headers;
use crate::model::{HoldId, Intent};
use crate::runtime::Outcome;

/// Enough for a usual reply, so that its buffer need not grow.
const REPLY_BYTES: usize = 1024;

const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const ALGORITHM: HeaderName = HeaderName::from_static("x-ratelimit-algorithm");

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
        /// An id for this call. It takes a slot, or its cost is an estimate, until a call with that
        /// id as `settle`.
        hold: Option<String>,
        /// The id of a hold. Its slot is freed, and this call's cost replaces its estimate. It is
        /// always allowed.
        settle: Option<String>,
    }
}

impl CheckRequest {
    fn intent(&self) -> Result<Intent, ApiError> {
        match (self.dry_run == Some(true), &self.hold, &self.settle) {
            (false, None, None) => Ok(Intent::Charge),
            (true, None, None) => Ok(Intent::DryRun),
            (false, Some(id), None) => Ok(Intent::Hold(HoldId::of(id.as_bytes()))),
            (false, None, Some(id)) if self.cost.is_none() => {
                Ok(Intent::Release(HoldId::of(id.as_bytes())))
            }
            (false, None, Some(id)) => Ok(Intent::Settle(HoldId::of(id.as_bytes()))),
            _ => Err(ApiError::bad_request(
                "give only one of `dry_run`, `hold` and `settle`",
            )),
        }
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
/// Charges a subject and says whether it may go ahead. This route is on the HTTP port, not the
/// admin port.
#[utoipa::path(
    post,
    path = "/check",
    tag = "HTTP port",
    request_body = CheckRequest,
    responses(
        (
            status = 200,
            description = "Allowed. The headers are absent if no limit applies.",
            body = CheckReply,
            headers(
                ("X-RateLimit-Limit" = u64, description = "As `burst`, or else `limit`"),
                ("X-RateLimit-Remaining" = u64, description = "As `remaining`"),
                ("X-RateLimit-Reset" = u64, description = "As `reset_after`: seconds from now"),
                ("X-RateLimit-Algorithm" = String, description = "As `algorithm`"),
                (
                    "RateLimit-Policy" = String,
                    description = "With `--ietf-headers`: each limit's quota and window"
                ),
                (
                    "RateLimit" = String,
                    description = "With `--ietf-headers`: what each limit has left, and its reset"
                ),
            ),
        ),
        (
            status = 429,
            description = "Denied. It has the headers of a 200 too.",
            body = CheckReply,
            headers(("Retry-After" = u64, description = "As `retry_after`")),
        ),
        (status = 400, description = "The request is not valid.", body = ApiError),
        (
            status = 401,
            description = "`--http-token-file` is set, and the token is missing or wrong.",
            body = ApiError,
        ),
        (
            status = 403,
            description = "It comes from a web page, or its token has the scope `read`.",
            body = ApiError,
        ),
        (status = 413, description = "The body is over 4 MiB.", body = ApiError),
        (
            status = 503,
            description = "There are no rules yet, or the store failed under the policy `error`.",
            body = ApiError,
        ),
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
    let request = subject.request(body.intent()?, body.cost.unwrap_or(1));
    let result = context.worker.decide(&request, None).await;
    if let Some(mut span) = span {
        let over_limit = match &result {
            Ok(outcome) => Ok(outcome.longest_denial().is_some()),
            Err(refusal) => Err(refusal as _),
        };
        span.describe(subject.domain.as_bytes(), 1, over_limit);
    }
    respond(subject, &result?, context.ietf_headers)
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
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    add_usage_headers(headers, &reply.usage.tightest);
    if let Some(seconds) = retry_after {
        headers.insert(RETRY_AFTER, seconds.into());
    }
    if with_ietf_headers {
        for (name, value) in ietf_headers(outcome.readings()).into_iter().flatten() {
            if let Ok(value) = value.try_into() {
                headers.insert(name, value);
            }
        }
    }
    Ok(response)
}

fn add_usage_headers(headers: &mut HeaderMap, usage: &LimitUsage) {
    if let Some(limit) = usage.limit {
        // A token bucket can have more left than its rate. A limit of 0 has nothing.
        let capacity = usage.burst.filter(|_| limit > 0).unwrap_or(limit);
        headers.insert(LIMIT, capacity.into());
    }
    if let Some(remaining) = usage.remaining {
        headers.insert(REMAINING, remaining.into());
    }
    if let Some(seconds) = usage.reset_after {
        headers.insert(RESET, seconds.into());
    }
    if let Some(algorithm) = usage.algorithm {
        headers.insert(ALGORITHM, HeaderValue::from_static(algorithm));
    }
}
