//! One body type for the service's responses and the layer's. tonic's own cannot be made from text.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body, Frame, SizeHint};

use crate::library::hold::OpenHold;

/// The body of a response from a [`RateLimitService`](super::RateLimitService): the inner service's, untouched, or
/// the layer's own text.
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
