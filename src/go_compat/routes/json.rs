//! `/json`: Envoy's request and reply in proto3's JSON form.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::request::Parts;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use tokio::time::Instant;
use tower::BoxError;

use crate::http_api::size;
use crate::http_api::subject::{ApiError, read_body};
use crate::proto::RateLimitRequest;
use crate::proto::rate_limit_response::Code;
use crate::rls::{Adapter, timeout};

/// A longer body is parsed away from the worker, whose other calls would wait.
const SHORT_BYTES: usize = 8 << 10;

/// The request's and the reply's. Built on first use, since most processes never need them.
static TYPES: LazyLock<[MessageDescriptor; 2]> = LazyLock::new(|| {
    let descriptors = include_bytes!(concat!(env!("OUT_DIR"), "/rls.descriptors"));
    let pool = DescriptorPool::decode(&descriptors[..]).expect("build.rs wrote them");
    ["Request", "Response"].map(|name| {
        pool.get_message_by_name(&format!("envoy.service.ratelimit.v3.RateLimit{name}"))
            .expect("it is in rls.proto")
    })
});

pub(super) async fn answer(State(adapter): State<Arc<Adapter>>, request: Request) -> Response {
    decide(&adapter, request)
        .await
        .unwrap_or_else(|error| (error.status, format!("{error}\n")).into_response())
}

async fn decide(adapter: &Adapter, request: Request) -> Result<Response, ApiError> {
    let (Parts { headers, .. }, body) = request.into_parts();
    let deadline = timeout::deadline(&headers, Instant::now());
    let body = read_body(body).await?;
    let parsed = match body.len() {
        ..=SHORT_BYTES => parse(&body),
        _ => {
            tokio::task::spawn_blocking(move || size::check_json(&body).and_then(|()| parse(&body)))
                .await
                .unwrap_or_else(|error| Err(error.into()))
        }
    };
    let request = parsed.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    let (reply, _) = adapter
        .answer(adapter.span(&headers), request, deadline)
        .await?;
    let status = if reply.overall_code() == Code::OverLimit {
        StatusCode::TOO_MANY_REQUESTS
    } else {
        StatusCode::OK
    };
    let mut message = DynamicMessage::new(TYPES[1].clone());
    message
        .transcode_from(&reply)
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok((status, Json(message)).into_response())
}

fn parse(body: &[u8]) -> Result<RateLimitRequest, BoxError> {
    let mut json = serde_json::Deserializer::from_slice(body);
    let message = DynamicMessage::deserialize(TYPES[0].clone(), &mut json)?;
    json.end()?;
    Ok(message.transcode_to()?)
}
