//! One `ShouldRateLimit` on the wire. The usual call is one frame with one uncompressed message, which is decoded where
//! it lies and answered here, without tonic's buffers. tonic gets every other, and so has all the rules of framing.

use std::convert::Infallible;
use std::sync::LazyLock;

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryFutureExt, stream};
use http::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::server::Grpc;

use super::codec::{Codec, decode};
use crate::listen::{ArrivingBody, PREFIX_BYTES};
use crate::model::MAX_REQUEST_BYTES;
use crate::proto::{RateLimitRequest, RateLimitResponse};

static SUCCESS: LazyLock<HeaderMap> = LazyLock::new(|| {
    HeaderMap::from_iter([(
        HeaderName::from_static("grpc-status"),
        HeaderValue::from_static("0"),
    )])
});

/// `method` is given the call's headers and its message.
pub(super) async fn serve<F: Future<Output = Result<RateLimitResponse, Status>> + Send>(
    call: http::Request<ArrivingBody>,
    method: impl Fn(&HeaderMap, RateLimitRequest) -> F + Send,
) -> http::Response<Body> {
    let (http::request::Parts { headers, .. }, mut body) = call.into_parts();
    let mut read = [body.frame().await, None];
    if let [Some(Ok(first)), next] = &mut read
        && let Some(data) = first
            .data_mut()
            .filter(|data| is_one_plain_message(data) && !body.names_an_encoding())
    {
        // Some clients end the stream with an empty frame.
        *next = if body.is_end_stream() {
            None
        } else {
            body.frame().await
        };
        let is_empty = |frame: &Frame<Bytes>| frame.data_ref().is_some_and(Bytes::is_empty);
        if next
            .as_ref()
            .is_none_or(|frame| frame.as_ref().is_ok_and(is_empty) && body.is_end_stream())
        {
            // Or it would count as unfinished until it is answered.
            drop(body);
            data.advance(PREFIX_BYTES);
            let answer = match decode(std::mem::take(data)) {
                Ok(asked) => method(&headers, asked).await,
                Err(status) => Err(status),
            };
            return answer.map_or_else(Status::into_http, |answer| reply(headers, &answer));
        }
    }
    let by_tonic = async move {
        let frames = stream::iter(read.into_iter().flatten()).chain(BodyStream::new(body));
        let mut call = http::Request::new(StreamBody::new(frames));
        *call.headers_mut() = headers;
        let method = tower::service_fn(move |request: tonic::Request<_>| {
            let (metadata, _, asked) = request.into_parts();
            method(metadata.as_ref(), asked).map_ok(tonic::Response::new)
        });
        // The limit applies to what a compressed call inflates to.
        let grpc = Grpc::new(Codec::default()).accept_compressed(CompressionEncoding::Gzip);
        grpc.max_decoding_message_size(MAX_REQUEST_BYTES)
            .unary(method, call)
            .await
    };
    Box::pin(by_tonic).await
}

fn is_one_plain_message(data: &[u8]) -> bool {
    let Some((&[0, length @ ..], message)) = data.split_first_chunk::<PREFIX_BYTES>() else {
        return false;
    };
    u32::from_be_bytes(length) as usize == message.len()
}

/// `headers` is the call's, for the sake of its memory.
fn reply(mut headers: HeaderMap, answer: &RateLimitResponse) -> http::Response<Body> {
    let length = answer.encoded_len();
    let mut data = Vec::with_capacity(PREFIX_BYTES + length);
    data.put_u8(0);
    data.put_u32(length as u32);
    // A `Vec` never lacks room.
    _ = answer.encode(&mut data);
    headers.clear();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let frames = [
        Frame::data(Bytes::from(data)),
        Frame::trailers(SUCCESS.clone()),
    ];
    let mut reply = http::Response::new(Body::new(StreamBody::new(stream::iter(
        frames.map(Ok::<_, Infallible>),
    ))));
    *reply.headers_mut() = headers;
    reply
}
