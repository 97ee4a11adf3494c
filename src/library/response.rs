//! The responses of the tower layer: its rejections, its `X-RateLimit` headers, and the body type
//! that wraps the inner service's.
//!
//! A rejection is plain text for HTTP and a status for gRPC, and never tells a client why the store
//! failed. The body keeps a request's slot until it ends, so a streamed response counts for as long
//! as it runs.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use tonic::Code;

use super::hold::OpenHold;
use super::{Decision, Usage};

const REMAINING: &str = "x-ratelimit-remaining";

/// Makes the response to a denied HTTP request.
pub(super) type DeniedHook = Arc<dyn Fn(&Decision) -> Response<String> + Send + Sync>;

/// Why a request does not reach the inner service.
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
            // A gRPC client would read HTTP's 429 as UNAVAILABLE. This is the protocol's
            // "trailers-only" response.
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
            set_headers(response.headers_mut(), usage);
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

/// Sets the `X-RateLimit` headers, unless an inner layer has set them for a limit with no more left
/// than this one.
pub(super) fn set_headers_if_tighter(headers: &mut HeaderMap, usage: &Usage) {
    let inner = headers
        .get(REMAINING)
        .and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    if inner.is_none_or(|inner| usage.remaining < inner) {
        set_headers(headers, usage);
    }
}

fn set_headers(headers: &mut HeaderMap, usage: &Usage) {
    headers.insert("x-ratelimit-limit", usage.capacity.into());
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

/// The body of a response from a [`RateLimitService`](super::RateLimitService): the inner
/// service's, untouched, or the layer's own text.
#[derive(Debug)]
pub struct RateLimitBody<B>(Kind<B>);

#[derive(Debug)]
enum Kind<B> {
    /// With the slot that it keeps until it ends.
    Inner(B, Option<OpenHold>),
    /// Empty once it is sent.
    Text(Vec<u8>),
}

// A slot is only ever dropped, so a panic cannot leave it half changed.
impl<B: std::panic::UnwindSafe> std::panic::UnwindSafe for RateLimitBody<B> {}
impl<B: std::panic::RefUnwindSafe> std::panic::RefUnwindSafe for RateLimitBody<B> {}

impl<B> RateLimitBody<B> {
    pub(super) fn inner(body: B, slot: Option<OpenHold>) -> Self {
        Self(Kind::Inner(body, slot))
    }

    pub(super) fn text(text: String) -> Self {
        Self(Kind::Text(text.into()))
    }
}

/// Empty. Outer layers that answer by themselves, such as CORS, need it.
impl<B> Default for RateLimitBody<B> {
    fn default() -> Self {
        Self::text(String::new())
    }
}

impl<B> Body for RateLimitBody<B>
where
    B: Body + Unpin,
    B::Data: From<Vec<u8>>,
{
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        match &mut self.get_mut().0 {
            Kind::Inner(body, slot) => {
                let frame = ready!(Pin::new(&mut *body).poll_frame(context));
                slot.take_if(|_| !matches!(frame, Some(Ok(_))) || body.is_end_stream());
                Poll::Ready(frame)
            }
            Kind::Text(text) if text.is_empty() => Poll::Ready(None),
            Kind::Text(text) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(text).into())))),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Inner(body, _) => body.is_end_stream(),
            Kind::Text(text) => text.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Inner(body, _) => body.size_hint(),
            Kind::Text(text) => SizeHint::with_exact(text.len() as u64),
        }
    }
}
