//! A request's body, which fails if it stalls or if there is no memory to wait for it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http::Request;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tonic::Status;
use tower::BoxError;

use super::Peer;
use super::unfinished::{Unarrived, Unfinished};
use crate::model::MAX_REQUEST_BYTES;

/// About what a waiting request takes besides its headers and body, and what each header or piece of body adds.
const REQUEST_BYTES: usize = 4096;
const PIECE_BYTES: usize = 64;
/// A flag and a length come before each gRPC message.
pub(crate) const PREFIX_BYTES: usize = 5;
/// The most that one byte of gzip inflates to.
const MAX_INFLATION: usize = 1032;

pub(crate) struct ArrivingBody {
    inner: Incoming,
    peer: Arc<Peer>,
    is_grpc: bool,
    /// `None` unless the request names an encoding for its messages.
    is_gzip: Option<bool>,
    head_bytes: usize,
    /// What the reader has been given, and keeps until it has the rest.
    body_bytes: usize,
    /// `None` unless the body is a stream of messages.
    messages: Option<Messages>,
    unfinished: Option<Unfinished>,
}

/// Finds where a stream's messages end.
#[derive(Default)]
struct Messages {
    prefix: Vec<u8>,
    /// What is left of the current message.
    missing: usize,
}

impl ArrivingBody {
    pub(crate) fn wrap(request: Request<Incoming>, peer: &Arc<Peer>) -> Request<Self> {
        let target = request
            .uri()
            .path_and_query()
            .map_or(0, |target| target.as_str().len());
        let (mut head_bytes, mut is_gzip) = (REQUEST_BYTES + target, None);
        for (name, value) in request.headers() {
            head_bytes += name.as_str().len() + value.len() + PIECE_BYTES;
            is_gzip =
                is_gzip.or_else(|| (name.as_str() == "grpc-encoding").then(|| value == "gzip"));
        }
        let (is_grpc, peer) = (request.version() == http::Version::HTTP_2, peer.clone());
        request.map(|inner| Self {
            inner,
            peer,
            is_grpc,
            is_gzip,
            head_bytes,
            body_bytes: 0,
            messages: None,
            unfinished: None,
        })
    }

    pub(crate) fn names_an_encoding(&self) -> bool {
        self.is_gzip.is_some()
    }

    /// For a streaming call, which may pause between messages for as long as it likes.
    pub(crate) fn into_stream(self) -> Self {
        Self {
            messages: Some(Messages::default()),
            ..self
        }
    }

    fn wait(&mut self, context: &mut Context<'_>) -> Poll<Unarrived> {
        let unfinished = self
            .unfinished
            .get_or_insert_with(|| Unfinished::new(&self.peer));
        if self.messages.is_some() && self.body_bytes == 0 {
            return unfinished
                .hold(self.head_bytes)
                .err()
                .map_or(Poll::Pending, Poll::Ready);
        }
        // The reader inflates a message as soon as it is whole, and then waits for the end of the request.
        let inflation = if self.is_gzip == Some(true) {
            MAX_INFLATION
        } else {
            0
        };
        let inflated = self
            .body_bytes
            .saturating_mul(inflation)
            .min(MAX_REQUEST_BYTES);
        unfinished.poll(self.head_bytes + self.body_bytes + inflated, context)
    }

    fn error(&self, why: Unarrived) -> BoxError {
        match why {
            _ if !self.is_grpc => why.into(),
            Unarrived::Stalled => Status::deadline_exceeded(why.to_string()).into(),
            Unarrived::NoRoom => Status::resource_exhausted(why.to_string()).into(),
        }
    }
}

impl Body for ArrivingBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = &mut *self;
        let Poll::Ready(frame) = Pin::new(&mut this.inner).poll_frame(context)? else {
            return this.wait(context).map(|why| Some(Err(this.error(why))));
        };
        match (frame.as_ref().and_then(Frame::data_ref), &mut this.messages) {
            (Some(data), Some(messages)) => {
                this.body_bytes = messages.unfinished_after(data, this.body_bytes)
            }
            (Some(data), None) => this.body_bytes += data.len() + PIECE_BYTES,
            (None, _) => this.unfinished = None,
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl Messages {
    /// How many bytes of an unfinished message have come, if `so_far` had before `data`.
    fn unfinished_after(&mut self, mut data: &[u8], mut so_far: usize) -> usize {
        while !data.is_empty() {
            if self.prefix.len() < PREFIX_BYTES {
                self.prefix.push(data.get_u8());
                so_far += 1;
                let Ok([_, length @ ..]) = <[u8; PREFIX_BYTES]>::try_from(&self.prefix[..]) else {
                    continue;
                };
                self.missing = u32::from_be_bytes(length) as usize;
            }
            let taken = self.missing.min(data.len());
            data.advance(taken);
            (self.missing, so_far) = (self.missing - taken, so_far + taken);
            if self.missing == 0 {
                self.prefix.clear();
                so_far = 0;
            }
        }
        so_far
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_found_however_the_stream_is_cut() {
        let stream = b"\0\0\0\0\x03abc\0\0\0\0\0\0\0\0\0\x02xy";
        for size in 1..=stream.len() {
            let (mut messages, mut so_far, mut read) = (Messages::default(), 0, 0);
            for piece in stream.chunks(size) {
                (so_far, read) = (messages.unfinished_after(piece, so_far), read + piece.len());
                let last_end = [0, 8, 13, 20]
                    .into_iter()
                    .rfind(|&end| end <= read)
                    .unwrap();
                assert_eq!(so_far, read - last_end, "pieces of {size}");
            }
        }
    }
}
