//! One `ShouldRateLimit` on the wire. The usual call is one frame with one uncompressed message, which is decoded where
//! it lies and answered here, for a sixth less CPU. tonic gets every other, and so has all the rules of framing.

use std::convert::Infallible;

use bytes::{BufMut, Bytes};
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::server::Grpc;

use super::codec::{Codec, decode};
use super::wire::{RateLimitRequest, RateLimitResponse};
use crate::model::MAX_REQUEST_BYTES;
use crate::server::intake::{ArrivingBody, GRPC_ENCODING, PREFIX_BYTES};

static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// `method` is given the call's headers and its message.
pub(super) async fn serve<F: Future<Output = Result<RateLimitResponse, Status>> + Send>(
    call: http::Request<ArrivingBody>,
    method: impl Fn(HeaderMap, RateLimitRequest) -> F + Send,
) -> http::Response<Body> {
    let (http::request::Parts { headers, .. }, mut body) = call.into_parts();
    let mut read = [body.frame().await, None];
    let data = read[0].as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
    if let Some(message) = data.and_then(plain_message).filter(|_| !headers.contains_key(&GRPC_ENCODING)) {
        // Some clients end the stream with an empty frame.
        read[1] = if body.is_end_stream() { None } else { body.frame().await };
        let is_empty = |frame: &Frame<Bytes>| frame.data_ref().is_some_and(Bytes::is_empty);
        if read[1].as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(is_empty) && body.is_end_stream()) {
            return match decode(message) {
                Ok(asked) => method(headers, asked).await.map_or_else(Status::into_http, |answer| reply(&answer)),
                Err(status) => status.into_http(),
            };
        }
    }
    let by_tonic = async move {
        let frames = stream::iter(read.into_iter().flatten()).chain(BodyStream::new(body));
        let mut call = http::Request::new(StreamBody::new(frames));
        *call.headers_mut() = headers;
        let method = tower::service_fn(move |request: tonic::Request<_>| {
            let (metadata, _, asked) = request.into_parts();
            let answer = method(metadata.into_headers(), asked);
            async { answer.await.map(tonic::Response::new) }
        });
        // The limit applies to what a compressed call inflates to.
        let grpc = Grpc::new(Codec::default()).accept_compressed(CompressionEncoding::Gzip);
        grpc.max_decoding_message_size(MAX_REQUEST_BYTES).unary(method, call).await
    };
    Box::pin(by_tonic).await
}

/// The message, if the data is just one and it is not compressed.
fn plain_message(data: &Bytes) -> Option<Bytes> {
    let (&[0, length @ ..], message) = data.split_first_chunk::<PREFIX_BYTES>()? else { return None };
    (u32::from_be_bytes(length) as usize == message.len()).then(|| data.slice(PREFIX_BYTES..))
}

fn reply(answer: &RateLimitResponse) -> http::Response<Body> {
    let length = answer.encoded_len();
    let mut data = Vec::with_capacity(PREFIX_BYTES + length);
    data.put_u8(0);
    data.put_u32(length as u32);
    // A `Vec` never lacks room.
    _ = answer.encode(&mut data);
    let only = |name: &HeaderName, value| {
        let mut headers = HeaderMap::with_capacity(1);
        headers.insert(name, HeaderValue::from_static(value));
        headers
    };
    let frames = [Frame::data(Bytes::from(data)), Frame::trailers(only(&GRPC_STATUS, "0"))];
    let mut reply = http::Response::new(Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>)))));
    *reply.headers_mut() = only(&CONTENT_TYPE, "application/grpc");
    reply
}
