//! A client's socket. It notes when bytes reach it, and fails if a first byte or the rest of a head never comes.
//!
//! A busy worker reads a socket long after it hears that there is something in it. The runtime looks for such news
//! between tasks however many are queued, so the moment of the wake-up is close to when the bytes came.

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
use super::unfinished::Unfinished;

const HTTP2_PREFACE_BYTES: usize = 24;
/// After reading this much, a connection lets the worker's other tasks and sockets have their turn. A flood then
/// waits in the socket, where it takes none of weir's memory and holds up no call that has been taken.
const TURN_BYTES: usize = 16 << 10;

pub(crate) struct WatchedSocket<S> {
    inner: S,
    peer: Arc<Peer>,
    is_http2: bool,
    doorbell: Arc<Doorbell>,
    /// Rings `doorbell`.
    waker: Waker,
    read_in_turn: usize,
    is_resting: bool,
    unfinished: Option<Unfinished>,
}

/// Wakes the connection's task, and notes when.
#[derive(Default)]
struct Doorbell {
    task: AtomicWaker,
    rung: Mutex<Option<Instant>>,
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.rung.lock().get_or_insert_with(Instant::now);
        self.task.wake();
    }
}

impl<S> WatchedSocket<S> {
    pub(crate) fn new(inner: S, peer: &Arc<Peer>, is_http2: bool) -> Self {
        let doorbell = Arc::new(Doorbell::default());
        let waker = doorbell.clone().into();
        Self {
            inner,
            peer: peer.clone(),
            is_http2,
            doorbell,
            waker,
            read_in_turn: 0,
            is_resting: false,
            unfinished: None,
        }
    }

    fn note_read(&mut self, bytes: usize, rung: Option<Instant>) {
        self.read_in_turn += bytes;
        let mut progress = self.peer.progress.lock();
        if std::mem::take(&mut progress.was_empty) {
            progress.arrived = rung.unwrap_or_else(Instant::now);
        }
        // After the preface, HTTP/2's pings find a client that has stalled.
        let is_watched = |&head: &usize| !self.is_http2 || head < HTTP2_PREFACE_BYTES;
        progress.head = progress.head.map(|head| head + bytes).filter(is_watched);
    }

    fn wait(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut progress = self.peer.progress.lock();
        // A task that has had its turn is told to wait too, although there may be more to read.
        progress.was_empty |= has_budget_remaining();
        // Between requests, a connection may be idle.
        let Some(head) = progress
            .head
            .filter(|&head| head > 0 || !progress.has_asked)
        else {
            self.unfinished = None;
            return Poll::Pending;
        };
        let unfinished = self
            .unfinished
            .get_or_insert_with(|| Unfinished::new(&self.peer));
        unfinished
            .poll(head, context)
            .map(|why| Err(io::Error::other(why)))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WatchedSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let (this, filled) = (&mut *self, buffer.filled().len());
        this.doorbell.task.register(context.waker());
        let rung = this.doorbell.rung.lock().take();
        let mut ringing = Context::from_waker(&this.waker);
        if this.read_in_turn >= TURN_BYTES {
            (this.read_in_turn, this.is_resting) = (0, true);
            _ = pin!(tokio::task::yield_now()).poll(&mut ringing);
            return Poll::Pending;
        }
        this.is_resting &= rung.is_none();
        if this.is_resting {
            return Poll::Pending;
        } else if Pin::new(&mut this.inner)
            .poll_read(&mut ringing, buffer)?
            .is_pending()
        {
            this.read_in_turn = 0;
            return this.wait(context);
        }
        this.note_read(buffer.filled().len() - filled, rung);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WatchedSocket<S> {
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
