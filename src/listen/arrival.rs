//! A client's socket, which is read in turns, and notes when its bytes arrived.
//!
//! A busy worker may read a socket long after bytes have reached it, and overload control needs to
//! know how long. There are two sources for that:
//!
//! - tokio polls for I/O between tasks however many are queued. So when it wakes the task of an
//!   empty socket, that is close to the time of arrival. A wrapper around the waker records it.
//! - A socket that is not empty after a turn is asked how many bytes it holds. Any later ones
//!   arrive after that time, so a queue that is short but never empty does not seem to grow.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::task::coop::has_budget_remaining;
use tokio::time::Instant;

use super::Peer;

/// After reading about this many requests, a connection yields to the worker's other tasks. A flood
/// then waits in the kernel's buffer, where it takes none of weir's memory and delays no accepted
/// call. Fewer would make smaller batches, and more would not fit the processor's cache.
const TURN_REQUESTS: u64 = 80;
const MIN_TURN_BYTES: u64 = 4 << 10;
const MAX_TURN_BYTES: u64 = 16 << 10;
/// A socket that holds more may be full. Later bytes then wait at the sender, and are as old.
const SURELY_NOT_FULL_BYTES: u64 = 32 << 10;

pub(crate) struct TimedSocket<S> {
    inner: S,
    peer: Arc<Peer>,
    wake_timer: Arc<WakeTimer>,
    /// `wake_timer`, as a waker.
    waker: Waker,
    /// The task that waits for bytes or for its next turn. Until it is woken, nothing is read.
    waiting: Option<Waker>,
    /// This and the next count bytes from the start of the connection.
    position: u64,
    turn_start: u64,
    turn_bytes: u64,
    /// Oldest first.
    marks: VecDeque<Mark>,
}

/// The bytes from `position` on had not arrived at `time`.
struct Mark {
    position: u64,
    time: Instant,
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

impl<S: AsyncRead + AsFd + Unpin> TimedSocket<S> {
    pub(crate) fn new(inner: S, peer: &Arc<Peer>) -> Self {
        let wake_timer = Arc::new(WakeTimer::default());
        Self {
            inner,
            peer: peer.clone(),
            waker: wake_timer.clone().into(),
            wake_timer,
            waiting: None,
            position: 0,
            turn_start: 0,
            turn_bytes: MIN_TURN_BYTES,
            marks: VecDeque::new(),
        }
    }

    pub(super) fn get_ref(&self) -> &S {
        &self.inner
    }

    fn read_in_turn(
        &mut self,
        buffer: &mut ReadBuf,
        woken: Option<Instant>,
    ) -> Poll<io::Result<()>> {
        let left = self.turn_start + self.turn_bytes - self.position;
        if left == 0 {
            self.end_turn()?;
            return Poll::Pending;
        }
        let filled = buffer.filled().len();
        let mut context = Context::from_waker(&self.waker);
        let read = pin!((&mut self.inner).take(left)).poll_read(&mut context, buffer)?;
        if read.is_pending() {
            self.turn_start = self.position;
            // tokio also returns `Pending` to a task that has used up its budget.
            if has_budget_remaining() {
                self.marks.clear();
                self.peer.progress.lock().is_drained = true;
            }
            return Poll::Pending;
        }
        self.note_arrival(woken);
        self.position += (buffer.filled().len() - filled) as u64;
        Poll::Ready(Ok(()))
    }

    /// The requests of one turn all get the time of its first byte.
    fn note_arrival(&mut self, woken: Option<Instant>) {
        let now = Instant::now();
        let mut progress = self.peer.progress.lock();
        progress.read = now;
        if progress.is_drained {
            progress.is_drained = false;
            progress.arrived = woken.unwrap_or(now);
        }
        let is_passed = |mark: &mut Mark| mark.position <= self.turn_start;
        while let Some(mark) = self.marks.pop_front_if(is_passed) {
            progress.arrived = mark.time;
        }
    }

    fn end_turn(&mut self) -> io::Result<()> {
        self.turn_start = self.position;
        let request_bytes = self.position / self.peer.progress.lock().requests.max(1);
        self.turn_bytes = (TURN_REQUESTS * request_bytes).clamp(MIN_TURN_BYTES, MAX_TURN_BYTES);
        let unread = rustix::io::ioctl_fionread(&self.inner)?;
        if unread < SURELY_NOT_FULL_BYTES {
            self.marks.push_back(Mark {
                position: self.position + unread,
                time: Instant::now(),
            });
        }
        // One poll has tokio wake this task after it has run the others.
        _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&self.waker));
        Ok(())
    }
}

impl<S: AsyncRead + AsFd + Unpin> AsyncRead for TimedSocket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let task = context.waker();
        // h2 tries to read again for each request that it hands over.
        let is_waiting = this.waiting.as_ref().is_some_and(|it| it.will_wake(task));
        if is_waiting && this.wake_timer.woken.lock().is_none() {
            return Poll::Pending;
        }
        this.wake_timer.task.register(task);
        let woken = this.wake_timer.woken.lock().take();
        let read = this.read_in_turn(buffer, woken);
        this.waiting = read.is_pending().then(|| task.clone());
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for TimedSocket<S> {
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

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;
    use crate::listen::ConnectionLimit;

    const TURN_TIME: Duration = Duration::from_millis(1);

    /// How long the bytes of the 50th turn seem to have waited, in a socket that always has
    /// `backlog` turns to read.
    async fn apparent_wait(backlog: u64) -> Duration {
        let limit = ConnectionLimit::new(Arc::default()).unwrap();
        let peer = &limit.acquire().await.peer;
        let (mut client, socket) = UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        let socket = tokio::net::UnixStream::from_std(socket).unwrap();
        let mut socket = TimedSocket::new(socket, peer);
        let mut turn = [0; MIN_TURN_BYTES as usize];
        for _ in 0..backlog {
            client.write_all(&turn).unwrap();
        }
        for _ in 0..50 {
            tokio::time::advance(TURN_TIME).await;
            client.write_all(&turn).unwrap();
            socket.read_exact(&mut turn).await.unwrap();
            peer.progress.lock().requests += TURN_REQUESTS;
        }
        peer.on_request().earliest.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_short_queue_that_is_never_empty_does_not_seem_to_grow() {
        let wait = apparent_wait(2).await;
        assert!((2 * TURN_TIME..=3 * TURN_TIME).contains(&wait), "{wait:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_socket_that_may_be_full_has_waited_since_it_was_empty() {
        let wait = apparent_wait(SURELY_NOT_FULL_BYTES / MIN_TURN_BYTES).await;
        assert_eq!(wait, 49 * TURN_TIME);
    }
}
