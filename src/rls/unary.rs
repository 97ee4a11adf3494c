//! The gRPC framing of one `ShouldRateLimit` call.
//!
//! Nearly every call is one HTTP/2 frame with one uncompressed message. That is decoded in place
//! and answered here, without tonic's buffers and streams. Every other call goes to tonic, which so
//! keeps all the rules of framing and compression.
//!
//! This saves 12% of a call's instructions: 38,300 against 43,300 through tonic, as callgrind
//! counts them for one descriptor on `memory://`.

use std::convert::Infallible;
use std::sync::LazyLock;

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryFutureExt, stream};
use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::server::Grpc;
use tower::BoxError;

use crate::listen::{GRPC_PREFIX_BYTES, RequestBody};
use crate::model::MAX_REQUEST_BYTES;
use crate::proto::codec::{Codec, decode};
use crate::proto::{RateLimitRequest, RateLimitResponse};

static OK_TRAILERS: LazyLock<HeaderMap> = LazyLock::new(|| {
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    trailers
});

/// What reading a body gave. `None` is its end.
type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

/// Serves a call with `method`, which is given its headers and its message.
pub(super) async fn serve<F: Future<Output = Result<RateLimitResponse, Status>> + Send>(
    headers: HeaderMap,
    mut body: RequestBody,
    method: impl Fn(&HeaderMap, RateLimitRequest) -> F + Send,
) -> http::Response<Body> {
    let mut first = body.frame().await;
    let mut second = None;
    if let Some(Ok(frame)) = &mut first
        && let Some(data) = frame.data_mut()
        && is_one_plain_message(data)
        && !body.has_grpc_encoding()
    {
        if !body.is_end_stream() {
            second = body.frame().await;
        }
        if is_end(&second, &body) {
            // Otherwise the request would count as unfinished until it is answered.
            drop(body);
            data.advance(GRPC_PREFIX_BYTES);
            let result = match decode(std::mem::take(data)) {
                Ok(message) => method(&headers, message).await,
                Err(status) => Err(status),
            };
            return match result {
                Ok(response) => encode(&response, headers),
                Err(status) => status.into_http(),
            };
        }
    }
    // Boxed, so that its large future does not enlarge that of every call.
    Box::pin(serve_with_tonic(headers, [first, second], body, method)).await
}

async fn serve_with_tonic<F: Future<Output = Result<RateLimitResponse, Status>> + Send>(
    headers: HeaderMap,
    already_read: [NextFrame; 2],
    rest: RequestBody,
    method: impl Fn(&HeaderMap, RateLimitRequest) -> F + Send,
) -> http::Response<Body> {
    let frames = stream::iter(already_read.into_iter().flatten()).chain(BodyStream::new(rest));
    let mut request = http::Request::new(StreamBody::new(frames));
    *request.headers_mut() = headers;
    let method = tower::service_fn(move |request: tonic::Request<_>| {
        let (metadata, _, message) = request.into_parts();
        method(metadata.as_ref(), message).map_ok(tonic::Response::new)
    });
    Grpc::new(Codec::default())
        .accept_compressed(CompressionEncoding::Gzip)
        // This also limits what a compressed message inflates to.
        .max_decoding_message_size(MAX_REQUEST_BYTES)
        .unary(method, request)
        .await
}

fn is_one_plain_message(data: &[u8]) -> bool {
    let Some((&[0, length @ ..], message)) = data.split_first_chunk::<GRPC_PREFIX_BYTES>() else {
        return false;
    };
    u32::from_be_bytes(length) as usize == message.len()
}

/// Some clients end the stream with an empty frame of its own.
fn is_end(next: &NextFrame, body: &RequestBody) -> bool {
    match next {
        None => true,
        Some(Ok(frame)) => frame.data_ref().is_some_and(Bytes::is_empty) && body.is_end_stream(),
        Some(Err(_)) => false,
    }
}

/// `headers` are the request's. Their allocation is reused for the reply.
fn encode(response: &RateLimitResponse, mut headers: HeaderMap) -> http::Response<Body> {
    let length = response.encoded_len();
    let mut data = Vec::with_capacity(GRPC_PREFIX_BYTES + length);
    data.put_u8(0);
    data.put_u32(length as u32);
    // Encoding fails only if the buffer is full, and a `Vec` grows.
    _ = response.encode(&mut data);
    let frames = [
        Frame::data(Bytes::from(data)),
        Frame::trailers(OK_TRAILERS.clone()),
    ];
    let body = StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>)));

    headers.clear();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut reply = http::Response::new(Body::new(body));
    *reply.headers_mut() = headers;
    reply
}
