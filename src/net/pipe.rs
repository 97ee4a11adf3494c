//! One pipelined connection. It is never reopened, and closes when its last user lets go of it.
//!
//! Callers append to a buffer, and a task sends whatever has gathered by its turn in one write. Replies come back in
//! the same order. One timer serves every deadline, so a call that is answered in time never touches one.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::dial::{Dialled, Stream};

const BUFFER_BYTES: usize = 32 << 10;
const MAX_UNSENT_BYTES: usize = 32 << 20;
const BROKE: &str = "the connection broke";

/// The length of the reply that the bytes start with, if all of it is there. An error ends the connection.
pub(crate) type Framing = fn(&[u8]) -> io::Result<Option<usize>>;

/// Why there is no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unanswered {
    /// The server never saw the command, and never will.
    #[error("{0}")]
    Unsent(&'static str),
    #[error("{0}")]
    Sent(&'static str),
}

pub(crate) struct Pipe {
    outbox: Arc<Mutex<Outbox>>,
    /// `None` for a unix socket.
    pub peer: Option<SocketAddr>,
    /// Cancelled when the connection has ended, before its callers are told.
    pub closed: CancellationToken,
    _pump: AbortOnDropHandle<()>,
}

/// The commands that have not been sent.
#[derive(Default)]
struct Outbox {
    bytes: Vec<u8>,
    askers: Vec<Asker>,
    /// No deadline, of a command sent or unsent, is earlier.
    alarm: Option<Instant>,
    pump: Option<Waker>,
    closed: bool,
}

struct Asker {
    length: usize,
    replies: usize,
    deadline: Option<Instant>,
    /// `None` once it has been told that its time is up.
    reply: Option<oneshot::Sender<Result<Bytes, Unanswered>>>,
}

impl Pipe {
    pub(crate) fn new(Dialled { stream, peer }: Dialled, framing: Framing) -> Self {
        let (outbox, closed) = (Arc::<Mutex<Outbox>>::default(), CancellationToken::new());
        let (writing, inbox, sent) = Default::default();
        let pump = Pump { stream, framing, outbox: outbox.clone(), writing, inbox, sent };
        Self { outbox, peer, _pump: AbortOnDropHandle::new(tokio::spawn(pump.run(closed.clone()))), closed }
    }

    /// Sends the commands that `write` appends, with no other caller's between them, and gives their `replies`.
    pub(crate) async fn ask(
        &self,
        write: impl FnOnce(&mut Vec<u8>),
        replies: usize,
        deadline: Option<Instant>,
    ) -> Result<Bytes, Unanswered> {
        let (reply, receiver) = oneshot::channel();
        {
            let outbox = &mut *self.outbox.lock();
            let start = outbox.bytes.len();
            if outbox.closed {
                return Err(Unanswered::Unsent(BROKE));
            } else if start >= MAX_UNSENT_BYTES && deadline.is_some() {
                return Err(Unanswered::Unsent("too many commands are waiting"));
            }
            write(&mut outbox.bytes);
            outbox.askers.push(Asker { length: outbox.bytes.len() - start, replies, deadline, reply: Some(reply) });
            outbox.alarm = outbox.alarm.into_iter().chain(deadline).min();
            outbox.pump.take().into_iter().for_each(Waker::wake);
        }
        receiver.await.unwrap_or(Err(Unanswered::Sent(BROKE)))
    }
}

impl Asker {
    fn tell(&mut self, outcome: Result<Bytes, Unanswered>) {
        self.deadline = None;
        _ = self.reply.take().map(|reply| reply.send(outcome));
    }

    fn is_late(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }
}

impl Outbox {
    /// Takes out the commands whose time is up, so that they never run.
    fn withdraw(&mut self, now: Instant) {
        if !self.askers.iter().any(|asker| asker.is_late(now)) {
            return;
        }
        let (mut from, mut to) = (0, 0);
        self.askers.retain_mut(|asker| {
            if asker.is_late(now) {
                asker.tell(Err(Unanswered::Unsent("weir could not send the call within the store timeout")));
            } else {
                self.bytes.copy_within(from..from + asker.length, to);
                to += asker.length;
            }
            from += asker.length;
            asker.reply.is_some()
        });
        self.bytes.truncate(to);
    }
}

/// The task that owns the connection.
struct Pump {
    stream: Box<dyn Stream>,
    framing: Framing,
    outbox: Arc<Mutex<Outbox>>,
    writing: io::Cursor<Vec<u8>>,
    inbox: BytesMut,
    /// Everyone who is owed a reply, in order, even after their deadline.
    sent: VecDeque<Asker>,
}

impl Pump {
    async fn run(mut self, closed: CancellationToken) {
        let mut timer = pin!(sleep_until(Instant::now()));
        let end = poll_fn(|context| -> Poll<io::Result<()>> {
            _ = self.send(context)?;
            _ = self.receive(context)?;
            // Last, so that a reply that waited while this thread was busy still counts.
            self.expire(timer.as_mut(), context);
            Poll::Pending
        });
        let end = end.await;
        tracing::debug!(?end, "a connection has ended");
        closed.cancel();
        let unsent = std::mem::replace(&mut *self.outbox.lock(), Outbox { closed: true, ..Outbox::default() });
        unsent.askers.into_iter().for_each(|mut asker| asker.tell(Err(Unanswered::Unsent(BROKE))));
    }

    fn send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        loop {
            {
                let outbox = &mut *self.outbox.lock();
                outbox.pump.get_or_insert_with(|| context.waker().clone());
                if !self.writing.has_remaining() && !outbox.askers.is_empty() {
                    outbox.withdraw(Instant::now());
                    let mut written = std::mem::take(self.writing.get_mut());
                    written.clear();
                    written.shrink_to(BUFFER_BYTES);
                    self.writing = io::Cursor::new(std::mem::replace(&mut outbox.bytes, written));
                    self.sent.extend(outbox.askers.drain(..));
                }
            }
            if !self.writing.has_remaining() {
                return Pin::new(&mut self.stream).poll_flush(context);
            }
            match ready!(Pin::new(&mut self.stream).poll_write(context, self.writing.chunk()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.writing.advance(written),
            }
        }
    }

    fn receive(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        loop {
            if self.inbox.capacity() - self.inbox.len() < BUFFER_BYTES / 8 {
                self.inbox.reserve(BUFFER_BYTES);
            }
            if ready!(pin!(self.stream.read_buf(&mut self.inbox)).poll(context))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            while let Some(length) = self.next_replies()? {
                let replies = self.inbox.split_to(length).freeze();
                _ = self.sent.pop_front().map(|mut asker| asker.tell(Ok(replies)));
            }
        }
    }

    /// The length of all that the first asker waits for, once it has arrived.
    fn next_replies(&self) -> io::Result<Option<usize>> {
        if self.inbox.is_empty() {
            return Ok(None);
        }
        let mut end = 0;
        // Bytes that nobody asked for would put every later reply out of step.
        for _ in 0..self.sent.front().ok_or(io::ErrorKind::InvalidData)?.replies {
            let Some(length) = (self.framing)(&self.inbox[end..])? else { return Ok(None) };
            end += length;
        }
        Ok(Some(end))
    }

    fn expire(&mut self, mut timer: Pin<&mut Sleep>, context: &mut Context) {
        let outbox = &mut *self.outbox.lock();
        while let Some(alarm) = outbox.alarm {
            if timer.deadline() != alarm {
                timer.as_mut().reset(alarm);
            }
            if timer.as_mut().poll(context).is_pending() {
                return;
            }
            let now = Instant::now();
            outbox.withdraw(now);
            for asker in self.sent.iter_mut().filter(|asker| asker.is_late(now)) {
                asker.tell(Err(Unanswered::Sent("no answer within the store timeout")));
            }
            outbox.alarm = self.sent.iter().chain(&outbox.askers).filter_map(|asker| asker.deadline).min();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join;
    use tokio::io::{AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    /// Each reply is one byte. The connection holds `room` bytes that the server has not read.
    fn connect(room: usize) -> (Pipe, DuplexStream) {
        let (client, server) = duplex(room);
        (Pipe::new(Dialled { stream: Box::new(client), peer: None }, |bytes| Ok(bytes.first().map(|_| 1))), server)
    }

    async fn ask(pipe: &Pipe, command: &[u8], millis: u64) -> Result<Bytes, Unanswered> {
        pipe.ask(|out| out.extend(command), 1, Some(Instant::now() + Duration::from_millis(millis))).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_command_that_times_out_unsent_never_runs_and_a_late_reply_goes_to_nobody_else() {
        let (pipe, mut server) = connect(1);
        assert!(matches!(ask(&pipe, b"aa", 10).await, Err(Unanswered::Sent(_))));
        let start = Instant::now();
        let then_serve = async {
            assert!(matches!(ask(&pipe, b"bbb", 5).await, Err(Unanswered::Unsent(_))));
            assert_eq!(start.elapsed(), Duration::from_millis(5));
            let mut received = [0; 3];
            server.read_exact(&mut received).await.unwrap();
            assert_eq!(&received, b"aac");
            server.write_all(b"AC").await.unwrap();
        };
        assert_eq!(join(then_serve, ask(&pipe, b"c", 100)).await.1, Ok(Bytes::from("C")));
    }

    #[tokio::test(start_paused = true)]
    async fn a_hang_up_leaves_only_what_was_written_in_doubt() {
        let (pipe, server) = connect(1);
        let later = async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            join(ask(&pipe, b"b", 100), async { drop(server) }).await.0
        };
        let outcomes = join(ask(&pipe, b"aa", 100), later).await;
        assert_eq!(outcomes, (Err(Unanswered::Sent(BROKE)), Err(Unanswered::Unsent(BROKE))));
        assert_eq!(ask(&pipe, b"c", 100).await, Err(Unanswered::Unsent(BROKE)));
    }

    #[tokio::test]
    async fn a_reply_that_nobody_asked_for_ends_the_connection() {
        let (pipe, mut server) = connect(8);
        server.write_all(b"?").await.unwrap();
        pipe.closed.cancelled().await;
        assert_eq!(server.read(&mut [0]).await.unwrap(), 0);
    }
}
