//! The layer's own responses and headers. They never tell a client why the store failed.

use std::time::Duration;

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use tonic::Code;

use super::{DeniedHook, Usage};
use crate::library::Decision;

const REMAINING: &str = "x-ratelimit-remaining";

pub(super) enum Rejection {
    Denied(Decision),
    StoreFailed,
    MissingHeader(HeaderName),
    NoKey,
    NoPeer,
}

impl Rejection {
    pub(super) fn response(
        &self,
        request: &Parts,
        on_denied: Option<&DeniedHook>,
    ) -> Response<String> {
        let (status, code, message) = self.meaning();
        let grpc = request
            .headers
            .get(CONTENT_TYPE)
            .filter(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        let mut response = match (grpc, self, on_denied) {
            // A gRPC client would read HTTP's 429 as UNAVAILABLE. This is the protocol's "trailers-only" response.
            (Some(kind), ..) => {
                with_type(tonic::Status::new(code, message).into_http(), kind.clone())
            }
            (None, Self::Denied(decision), Some(respond)) => respond(decision),
            (None, ..) => with_type(
                Response::new(message + "\n"),
                HeaderValue::from_static("text/plain"),
            ),
        };
        if grpc.is_none() && response.status() == StatusCode::OK {
            *response.status_mut() = status;
        }
        if let Self::Denied(decision) = self
            && let Some((usage, wait)) = decision.usage().zip(decision.retry_after())
        {
            describe(response.headers_mut(), usage);
            response.headers_mut().insert(RETRY_AFTER, seconds(wait));
            if grpc.is_some() {
                // Clients that have a retry policy wait this long in place of their own backoff.
                let millis = i32::try_from(wait.as_millis()).unwrap_or(i32::MAX);
                response
                    .headers_mut()
                    .insert("grpc-retry-pushback-ms", millis.into());
            }
        }
        response
    }

    fn meaning(&self) -> (StatusCode, Code, String) {
        match self {
            Self::Denied(_) => (
                StatusCode::TOO_MANY_REQUESTS,
                Code::ResourceExhausted,
                "rate limit exceeded".into(),
            ),
            Self::StoreFailed => (
                StatusCode::SERVICE_UNAVAILABLE,
                Code::Unavailable,
                "the rate limit cannot be checked".into(),
            ),
            Self::MissingHeader(name) => (
                StatusCode::BAD_REQUEST,
                Code::InvalidArgument,
                format!("the header {name} is required"),
            ),
            Self::NoKey => (
                StatusCode::BAD_REQUEST,
                Code::InvalidArgument,
                "the request does not identify its client".into(),
            ),
            Self::NoPeer => (
                StatusCode::INTERNAL_SERVER_ERROR,
                Code::Internal,
                "the rate limiter has no peer address".into(),
            ),
        }
    }
}

fn with_type(mut response: Response<String>, kind: HeaderValue) -> Response<String> {
    response.headers_mut().insert(CONTENT_TYPE, kind);
    response
}

/// Leaves the headers of an inner layer that has no more left than this one, as one that denied has not.
pub(super) fn describe_if_tighter(headers: &mut HeaderMap, usage: &Usage) {
    let inner = headers
        .get(REMAINING)
        .and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    if inner.is_none_or(|inner| usage.remaining < inner) {
        describe(headers, usage);
    }
}

fn describe(headers: &mut HeaderMap, usage: &Usage) {
    headers.insert("x-ratelimit-limit", usage.limit.into());
    headers.insert(REMAINING, usage.remaining.into());
    headers.insert("x-ratelimit-reset", seconds(usage.reset_after));
    headers.insert(
        "x-ratelimit-algorithm",
        HeaderValue::from_static(usage.algorithm.name()),
    );
}

/// Rounded up, so that a client that waits this long is not early.
fn seconds(wait: Duration) -> HeaderValue {
    (wait.as_secs() + u64::from(wait.subsec_nanos() > 0)).into()
}
