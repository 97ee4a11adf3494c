//! A client's socket, above any TLS, which fails if a request's headers stall.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Peer;
use super::unfinished::UnfinishedRequest;

const HTTP2_PREFACE_BYTES: usize = 24;

pub(crate) struct ClientSocket<S> {
    inner: S,
    peer: Arc<Peer>,
    expects: Expected,
    unfinished: Option<UnfinishedRequest>,
}

/// What must arrive without a stall.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Expected {
    Http1Heads,
    Http2Preface,
    /// After the preface, HTTP/2's pings find a client that has stalled.
    Nothing,
}

impl<S> ClientSocket<S> {
    pub(crate) fn new(inner: S, peer: &Arc<Peer>, is_http2: bool) -> Self {
        Self {
            inner,
            peer: peer.clone(),
            expects: if is_http2 {
                Expected::Http2Preface
            } else {
                Expected::Http1Heads
            },
            unfinished: None,
        }
    }

    fn on_read(&mut self, bytes: usize) {
        if let Some(head_bytes) = &mut self.peer.progress.lock().head_bytes {
            *head_bytes += bytes;
            if self.expects == Expected::Http2Preface && *head_bytes >= HTTP2_PREFACE_BYTES {
                self.expects = Expected::Nothing;
                self.unfinished = None;
            }
        }
    }

    /// Called when there is nothing to read. It is ready only with an error.
    fn poll_stalled(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let progress = self.peer.progress.lock();
        match progress.head_bytes {
            Some(bytes) if bytes > 0 || progress.requests == 0 => self
                .unfinished
                .get_or_insert_with(|| UnfinishedRequest::new(&self.peer))
                .poll(bytes, context)
                .map(|error| Err(io::Error::other(error))),
            // Between requests, a connection may be idle.
            _ => {
                self.unfinished = None;
                Poll::Pending
            }
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ClientSocket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let filled = buffer.filled().len();
        let read = Pin::new(&mut this.inner).poll_read(context, buffer);
        match read {
            _ if this.expects == Expected::Nothing => {}
            Poll::Pending => return this.poll_stalled(context),
            Poll::Ready(_) => this.on_read(buffer.filled().len() - filled),
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ClientSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
