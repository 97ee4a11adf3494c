//! A client's socket, which notes when bytes reach it, and fails if a request's headers stall.
//!
//! A busy worker may read a socket long after bytes have reached it, and overload control needs to
//! know how long. tokio polls for I/O between tasks however many are queued, so the time at which
//! it wakes the connection's task is close to the time of arrival. A wrapper around the task's
//! waker records it.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop::has_budget_remaining;
use tokio::time::Instant;

use super::Peer;
use super::unfinished::UnfinishedRequest;

const HTTP2_PREFACE_BYTES: usize = 24;
/// After reading this much, a connection yields to the worker's other tasks. A flood then waits in
/// the kernel's buffer, where it takes none of weir's memory and delays no accepted call.
const YIELD_BYTES: usize = 16 << 10;

pub(crate) struct ClientSocket<S> {
    inner: S,
    peer: Arc<Peer>,
    is_http2: bool,
    wake_timer: Arc<WakeTimer>,
    /// `wake_timer`, as a waker.
    waker: Waker,
    read_since_yield: usize,
    /// Set from a yield until the wake-up that ends it. Nothing is read meanwhile.
    is_yielding: bool,
    unfinished: Option<UnfinishedRequest>,
}

/// Wakes the connection's task, and records the first time that it did so.
#[derive(Default)]
struct WakeTimer {
    task: AtomicWaker,
    woken: Mutex<Option<Instant>>,
}

impl Wake for WakeTimer {
    fn wake(self: Arc<Self>) {
        self.woken.lock().get_or_insert_with(Instant::now);
        self.task.wake();
    }
}

impl<S> ClientSocket<S> {
    pub(crate) fn new(inner: S, peer: &Arc<Peer>, is_http2: bool) -> Self {
        let wake_timer = Arc::new(WakeTimer::default());
        Self {
            inner,
            peer: peer.clone(),
            is_http2,
            waker: wake_timer.clone().into(),
            wake_timer,
            read_since_yield: 0,
            is_yielding: false,
            unfinished: None,
        }
    }

    fn on_read(&mut self, bytes: usize, woken: Option<Instant>) {
        self.read_since_yield += bytes;
        let mut progress = self.peer.progress.lock();
        if progress.is_drained {
            progress.is_drained = false;
            progress.arrived = woken.unwrap_or_else(Instant::now);
        }
        if let Some(head_bytes) = &mut progress.head_bytes {
            *head_bytes += bytes;
            // After the preface, HTTP/2's pings find a client that has stalled.
            if self.is_http2 && *head_bytes >= HTTP2_PREFACE_BYTES {
                progress.head_bytes = None;
            }
        }
    }

    /// Called when there is nothing to read. It is ready only with an error.
    fn poll_stalled(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut progress = self.peer.progress.lock();
        // tokio also returns `Pending` to a task that has used up its budget, with bytes unread.
        if has_budget_remaining() {
            progress.is_drained = true;
        }
        match progress.head_bytes {
            Some(bytes) if bytes > 0 || !progress.has_sent_request => self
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
        this.wake_timer.task.register(context.waker());
        let woken = this.wake_timer.woken.lock().take();
        let mut timed_context = Context::from_waker(&this.waker);

        if this.read_since_yield >= YIELD_BYTES {
            this.read_since_yield = 0;
            this.is_yielding = true;
            // One poll has tokio wake this task after it has run the others.
            _ = pin!(tokio::task::yield_now()).poll(&mut timed_context);
            return Poll::Pending;
        }
        if this.is_yielding && woken.is_none() {
            return Poll::Pending;
        }
        this.is_yielding = false;

        let filled = buffer.filled().len();
        let read = Pin::new(&mut this.inner).poll_read(&mut timed_context, buffer)?;
        if read.is_pending() {
            this.read_since_yield = 0;
            return this.poll_stalled(context);
        }
        this.on_read(buffer.filled().len() - filled, woken);
        Poll::Ready(Ok(()))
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
