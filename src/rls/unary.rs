//! The gRPC framing of one `ShouldRateLimit` call.
//!
//! Nearly every call is one HTTP/2 frame with one uncompressed message. That is taken out in place
//! and answered here, without tonic's buffers and streams. Every other call goes to tonic, which so
//! keeps all the rules of framing and compression.
//!
//! A call that has arrived whole meets overload control before it gets a future, so that dropping
//! it costs little more than reading it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, BufMut, Bytes};
use futures_util::future::{BoxFuture, Either};
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use http_body::{Body as _, Frame};
use http_body_util::{BodyStream, StreamBody};
use prost::Message;
use tokio::time::Instant;
use tonic::Status;
use tonic::codec::{CompressionEncoding, DecodeBuf, Decoder};
use tonic::server::Grpc;
use tower::BoxError;

use super::{AcceptedCall, RateLimitCall};
use crate::listen::{
    GRPC_PREFIX_BYTES, RequestBody, Responder, refuse, send_response, unless_reset,
};
use crate::model::MAX_REQUEST_BYTES;
use crate::proto::codec::Codec;
use crate::proto::{RateLimitRequest, RateLimitResponse};

static OK_TRAILERS: LazyLock<HeaderMap> = LazyLock::new(|| {
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    trailers
});

/// What reading a body gave. `None` is its end.
type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

/// Reads as much of a request as shows whether it is one plain frame.
struct MessageReader {
    body: RequestBody,
    first: NextFrame,
    second: NextFrame,
}

impl MessageReader {
    /// `None` if the request has another framing.
    fn poll_plain_message(&mut self, context: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let mut body = Pin::new(&mut self.body);
        if self.first.is_none() {
            self.first = ready!(body.as_mut().poll_frame(context));
        }
        if let Some(Ok(frame)) = &mut self.first
            && let Some(data) = frame.data_mut()
            && is_one_plain_message(data)
            && !body.has_grpc_encoding()
        {
            if !body.is_end_stream() {
                self.second = ready!(body.as_mut().poll_frame(context));
            }
            if is_end(&self.second, &body) {
                data.advance(GRPC_PREFIX_BYTES);
                return Poll::Ready(Some(std::mem::take(data)));
            }
        }
        Poll::Ready(None)
    }
}

/// The rest of a call. Only that of the commonest kind is not boxed, so that no other enlarges it.
pub(super) type Serving<'a, F> = Either<F, BoxFuture<'a, ()>>;

/// A call that is dropped gives its responder back.
pub(super) fn serve<'a>(
    mut call: RateLimitCall<'a>,
    headers: HeaderMap,
    body: RequestBody,
    responder: Responder,
) -> Result<Serving<'a, impl Future<Output = ()> + Send + 'a>, Responder> {
    let mut reader = MessageReader {
        body,
        first: None,
        second: None,
    };
    let early = reader.poll_plain_message(&mut Context::from_waker(Waker::noop()));
    if let Poll::Ready(Some(message)) = early {
        return serve_message(call, headers, message, responder).map(Either::Left);
    }
    let is_other_framing = early.is_ready();
    Ok(Either::Right(Box::pin(async move {
        call.begun = Instant::now();
        if !is_other_framing
            && let Some(message) = poll_fn(|context| reader.poll_plain_message(context)).await
        {
            drop(reader);
            match serve_message(call, headers, message, responder) {
                Ok(reply) => reply.await,
                Err(responder) => refuse(responder),
            }
        } else {
            Box::pin(serve_with_tonic(call, headers, reader, responder)).await;
        }
    })))
}

fn serve_message<'a>(
    call: RateLimitCall<'a>,
    headers: HeaderMap,
    message: Bytes,
    responder: Responder,
) -> Result<impl Future<Output = ()> + Send + 'a, Responder> {
    match call.accept(message) {
        Some(call) => Ok(reply(call, headers, responder)),
        None => Err(responder),
    }
}

#[allow(
    clippy::manual_async_fn,
    reason = "an async fn would hold its arguments twice"
)]
fn reply<'a>(
    mut call: AcceptedCall<'a>,
    headers: HeaderMap,
    mut responder: Responder,
) -> impl Future<Output = ()> + Send + 'a {
    async move {
        let answer = unless_reset(&mut responder, pin!(call.answer(&headers))).await;
        // Sending fails only if the caller has left.
        match answer {
            Some(Ok(response)) => _ = send_message(&mut responder, &response, headers),
            Some(Err(status)) => _ = responder.send_response(status.into_http(), true),
            None => {}
        }
    }
}

async fn serve_with_tonic(
    call: RateLimitCall<'_>,
    headers: HeaderMap,
    reader: MessageReader,
    mut responder: Responder,
) {
    let already_read = stream::iter(reader.first.into_iter().chain(reader.second));
    let frames = already_read.chain(BodyStream::new(reader.body));
    let mut request = http::Request::new(StreamBody::new(frames));
    *request.headers_mut() = headers;
    let method = tower::service_fn(move |request: tonic::Request<Bytes>| async move {
        let (metadata, _, message) = request.into_parts();
        let mut call = call.accept(message).ok_or_else(super::overloaded)?;
        let response = call.answer(metadata.as_ref()).await?;
        Ok(tonic::Response::new(response))
    });
    let mut grpc = Grpc::new(Undecoded)
        .accept_compressed(CompressionEncoding::Gzip)
        // This also limits what a compressed message inflates to.
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let response = pin!(grpc.unary(method, request));
    if let Some(response) = unless_reset(&mut responder, response).await {
        _ = send_response(&mut responder, response).await;
    }
}

/// A codec that leaves a request's message as bytes, since overload control comes before decoding.
struct Undecoded;

impl tonic::codec::Codec for Undecoded {
    type Encode = RateLimitResponse;
    type Decode = Bytes;
    type Encoder = Codec<RateLimitResponse, RateLimitRequest>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        Codec::default()
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Decoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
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
fn send_message(
    responder: &mut Responder,
    response: &RateLimitResponse,
    mut headers: HeaderMap,
) -> Result<(), h2::Error> {
    let length = response.encoded_len();
    let mut data = Vec::with_capacity(GRPC_PREFIX_BYTES + length);
    data.put_u8(0);
    data.put_u32(length as u32);
    // Unlike `encode`, this does not measure the message again.
    response.encode_raw(&mut data);

    headers.clear();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut head = http::Response::new(());
    *head.headers_mut() = headers;
    let mut stream = responder.send_response(head, false)?;
    stream.send_data(data.into(), false)?;
    stream.send_trailers(OK_TRAILERS.clone())
}
