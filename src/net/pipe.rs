//! One pipelined connection, for any protocol whose replies come in the order of its commands.
//!
//! Callers append their commands to a buffer. A task writes all that has gathered in one go, reads
//! the replies, and hands each to the caller that is next in line. One timer serves every deadline,
//! so a call that is answered in time never sets one.
//!
//! A command counts as sent from the moment that it joins the bytes being written. One whose
//! deadline passes before that is withdrawn, and never runs. [`Unanswered`] tells the caller which
//! happened, and so whether its cost may have been counted. A caller that must know can wait on
//! past the deadline, because a server that was only frozen still runs the command and replies.
//!
//! A pipe is never reopened. It closes when it is dropped.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::dial::{Socket, Stream};

pub(crate) struct Pipe {
    /// `None` once the connection has ended.
    pipeline: Arc<Mutex<Option<Pipeline>>>,
    /// `None` for a unix socket.
    pub peer: Option<SocketAddr>,
    /// Cancelled when the connection has ended, before its callers are told.
    pub closed: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

impl Pipe {
    pub(crate) fn new(Socket { stream, peer }: Socket, framing: Framing) -> Self {
        let pipeline = Arc::new(Mutex::new(Some(Pipeline::new(stream, framing))));
        let closed = CancellationToken::new();
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(run(pipeline.clone(), closed.clone()))),
            pipeline,
            peer,
            closed,
        }
    }

    /// Sends the commands that `write` appends, with no other caller's between them, and gives
    /// their `replies`.
    pub(crate) async fn request(
        &self,
        write: impl FnOnce(&mut Vec<u8>),
        replies: usize,
        deadline: Option<Instant>,
    ) -> Result<Replies, Unanswered> {
        self.request_and_wait(write, replies, deadline, None).await
    }

    /// As `request`. But if the commands were sent and the deadline passes, this calls `on_overdue`
    /// with the cause, and waits up to [`LATE_REPLY_WAIT`] more.
    pub(crate) async fn request_and_wait(
        &self,
        write: impl FnOnce(&mut Vec<u8>),
        replies: usize,
        deadline: Option<Instant>,
        on_overdue: Option<&(dyn Fn(Unanswered) + Sync)>,
    ) -> Result<Replies, Unanswered> {
        let (reply, receiver) = oneshot::channel();
        self.pipeline
            .lock()
            .as_mut()
            .ok_or(Unanswered::Unsent(BROKEN))?
            .push(write, replies, deadline, reply)?;
        let late_reply = match receiver.await {
            Ok(Notice::Outcome(outcome)) => return outcome,
            Ok(Notice::Overdue(late_reply)) => late_reply,
            Err(_) => return Err(Unanswered::Sent(BROKEN)),
        };
        on_overdue.ok_or(OVERDUE)?(OVERDUE);
        match Box::pin(timeout(LATE_REPLY_WAIT, late_reply)).await {
            Ok(Ok(Notice::Outcome(outcome))) => outcome,
            _ => Err(OVERDUE),
        }
    }
}

/// The pipe's task: polls the pipeline until the connection ends.
async fn run(pipeline: Arc<Mutex<Option<Pipeline>>>, closed: CancellationToken) {
    let mut timer = pin!(sleep_until(Instant::now()));
    let end = poll_fn(|context| {
        match pipeline
            .lock()
            .as_mut()
            .map(|pipeline| pipeline.poll(timer.as_mut(), context))
        {
            Some(Ok(())) => Poll::Pending,
            end => Poll::Ready(end),
        }
    });
    let end = end.await;
    tracing::debug!(?end, "a connection has ended");
    closed.cancel();
    let ended = pipeline.lock().take();
    if let Some(pipeline) = ended {
        pipeline.close();
    }
}

const BUFFER_BYTES: usize = 32 << 10;
const MAX_UNSENT_BYTES: usize = 32 << 20;
/// Once this many commands have gathered, they are written without waiting for the task. The server
/// then works on the start of a burst while this thread prepares the rest.
const EAGER_WRITE_COMMANDS: usize = 32;
const BROKEN: &str = "the connection broke";
const OVERDUE: Unanswered = Unanswered::Sent("no answer within the store timeout");
/// How long after its deadline a reply is still waited for, by a caller that asks for that.
const LATE_REPLY_WAIT: Duration = Duration::from_secs(60);

/// The length of the reply that the bytes start with, if all of it is there. An error ends the
/// connection.
pub(crate) type Framing = fn(&[u8]) -> io::Result<Option<usize>>;

/// One caller's replies, as the server sent them. Those of a single counter fit without an
/// allocation.
pub(crate) type Replies = SmallVec<[u8; 56]>;

type ReplySender = oneshot::Sender<Notice>;

/// What the pipe's task tells a caller.
enum Notice {
    Outcome(Result<Replies, Unanswered>),
    /// The deadline has passed since the commands were sent. Their outcome may still come here.
    Overdue(oneshot::Receiver<Notice>),
}

/// Why there is no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unanswered {
    /// The server never saw the command, and never will.
    #[error("{0}")]
    Unsent(&'static str),
    #[error("{0}")]
    Sent(&'static str),
}

/// Someone who waits for replies.
struct Caller {
    /// The size of its commands, in bytes.
    length: usize,
    /// How many replies it waits for.
    replies: usize,
    deadline: Option<Instant>,
    /// `None` once it has its outcome.
    reply: Option<ReplySender>,
}

impl Caller {
    fn answer(&mut self, outcome: Result<Replies, Unanswered>) {
        self.deadline = None;
        if let Some(reply) = self.reply.take() {
            _ = reply.send(Notice::Outcome(outcome));
        }
    }

    fn mark_overdue(&mut self) {
        self.deadline = None;
        let (late_sender, late_reply) = oneshot::channel();
        if let Some(reply) = self.reply.replace(late_sender) {
            _ = reply.send(Notice::Overdue(late_reply));
        }
    }

    fn is_late(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }
}

/// A connection's buffers, and who waits for which reply.
struct Pipeline {
    stream: Box<dyn Stream>,
    framing: Framing,
    /// The commands of `unsent`, one after another.
    outbox: Vec<u8>,
    unsent: Vec<Caller>,
    /// The bytes being written to the socket.
    writing: io::Cursor<Vec<u8>>,
    /// Everyone who is owed a reply, in order, even after their deadline.
    sent: VecDeque<Caller>,
    /// The bytes read that do not yet make up the next caller's replies.
    inbox: BytesMut,
    /// No caller's deadline is earlier.
    next_deadline: Option<Instant>,
    task: Waker,
    /// Whether the task has been woken already.
    woken: bool,
}

impl Pipeline {
    fn new(stream: Box<dyn Stream>, framing: Framing) -> Self {
        Self {
            stream,
            framing,
            outbox: Vec::new(),
            unsent: Vec::new(),
            writing: io::Cursor::default(),
            sent: VecDeque::new(),
            inbox: BytesMut::new(),
            next_deadline: None,
            task: Waker::noop().clone(),
            woken: true,
        }
    }

    /// Queues one caller's commands.
    fn push(
        &mut self,
        write: impl FnOnce(&mut Vec<u8>),
        replies: usize,
        deadline: Option<Instant>,
        reply: ReplySender,
    ) -> Result<(), Unanswered> {
        let start = self.outbox.len();
        if start >= MAX_UNSENT_BYTES && deadline.is_some() {
            return Err(Unanswered::Unsent("too many commands are waiting"));
        }
        write(&mut self.outbox);
        self.unsent.push(Caller {
            length: self.outbox.len() - start,
            replies,
            deadline,
            reply: Some(reply),
        });
        self.next_deadline = self.next_deadline.into_iter().chain(deadline).min();
        if self.unsent.len() == EAGER_WRITE_COMMANDS {
            // The task runs next, and meets any error again.
            _ = self.send(&mut Context::from_waker(Waker::noop()));
        }
        if !std::mem::replace(&mut self.woken, true) {
            self.task.wake_by_ref();
        }
        Ok(())
    }

    /// Does all that can be done now, and arranges to be woken for the rest. An error ends the
    /// connection.
    fn poll(&mut self, timer: Pin<&mut Sleep>, context: &mut Context) -> io::Result<()> {
        self.task.clone_from(context.waker());
        self.woken = false;
        _ = self.send(context)?;
        _ = self.receive(context)?;
        // Last, so that a reply that waited while this thread was busy still counts.
        self.time_out_callers(timer, context);
        Ok(())
    }

    /// Tells the callers whose commands were not sent. The others find their channel closed.
    fn close(self) {
        for mut caller in self.unsent {
            caller.answer(Err(Unanswered::Unsent(BROKEN)));
        }
    }

    fn send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        loop {
            if !self.writing.has_remaining() && !self.unsent.is_empty() {
                self.withdraw_late_commands(Instant::now());
                self.writing.set_position(0);
                std::mem::swap(self.writing.get_mut(), &mut self.outbox);
                self.outbox.clear();
                self.outbox.shrink_to(BUFFER_BYTES);
                self.sent.extend(self.unsent.drain(..));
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

    /// Takes out the unsent commands whose time is up, so that they never run.
    fn withdraw_late_commands(&mut self, now: Instant) {
        if self
            .next_deadline
            .is_none_or(|next_deadline| now < next_deadline)
        {
            return;
        }
        let mut from = 0;
        let mut to = 0;
        self.unsent.retain_mut(|caller| {
            if caller.is_late(now) {
                caller.answer(Err(Unanswered::Unsent(
                    "weir could not send the call within the store timeout",
                )));
            } else {
                if from != to {
                    self.outbox.copy_within(from..from + caller.length, to);
                }
                to += caller.length;
            }
            from += caller.length;
            caller.reply.is_some()
        });
        self.outbox.truncate(to);
    }

    fn receive(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        loop {
            self.inbox.reserve(BUFFER_BYTES / 2);
            if ready!(pin!(self.stream.read_buf(&mut self.inbox)).poll(context))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            while let Some(length) = self.next_replies()? {
                let replies = Replies::from_slice(&self.inbox[..length]);
                self.inbox.advance(length);
                if let Some(mut caller) = self.sent.pop_front() {
                    caller.answer(Ok(replies));
                }
            }
        }
    }

    /// The length of all that the first caller waits for, once it has arrived.
    fn next_replies(&self) -> io::Result<Option<usize>> {
        if self.inbox.is_empty() {
            return Ok(None);
        }
        let mut end = 0;
        // Bytes that nobody asked for would put every later reply out of step.
        for _ in 0..self.sent.front().ok_or(io::ErrorKind::InvalidData)?.replies {
            let Some(length) = (self.framing)(&self.inbox[end..])? else {
                return Ok(None);
            };
            end += length;
        }
        Ok(Some(end))
    }

    /// Answers the callers whose deadline has passed, and sets the timer for the next.
    fn time_out_callers(&mut self, mut timer: Pin<&mut Sleep>, context: &mut Context) {
        while let Some(next_deadline) = self.next_deadline {
            if timer.deadline() != next_deadline {
                timer.as_mut().reset(next_deadline);
            }
            if timer.as_mut().poll(context).is_pending() {
                return;
            }
            let now = Instant::now();
            self.withdraw_late_commands(now);
            for caller in self.sent.iter_mut().filter(|caller| caller.is_late(now)) {
                caller.mark_overdue();
            }
            self.next_deadline = self
                .sent
                .iter()
                .chain(&self.unsent)
                .filter_map(|caller| caller.deadline)
                .min();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    /// Each reply is one byte. The connection holds `capacity` bytes that the server has not read.
    fn connect(capacity: usize) -> (Pipe, DuplexStream) {
        let (client, server) = duplex(capacity);
        (
            Pipe::new(
                Socket {
                    stream: Box::new(client),
                    peer: None,
                },
                |bytes| Ok(bytes.first().map(|_| 1)),
            ),
            server,
        )
    }

    async fn request(pipe: &Pipe, command: &[u8], millis: u64) -> Result<Replies, Unanswered> {
        pipe.request(
            |out| out.extend(command),
            1,
            Some(Instant::now() + Duration::from_millis(millis)),
        )
        .await
    }

    #[tokio::test(start_paused = true)]
    async fn a_command_that_times_out_unsent_never_runs_and_a_late_reply_goes_to_nobody_else() {
        let (pipe, mut server) = connect(1);
        assert!(matches!(
            request(&pipe, b"aa", 10).await,
            Err(Unanswered::Sent(_))
        ));
        let start = Instant::now();
        let then_serve = async {
            assert!(matches!(
                request(&pipe, b"bbb", 5).await,
                Err(Unanswered::Unsent(_))
            ));
            assert_eq!(start.elapsed(), Duration::from_millis(5));
            let mut received = [0; 3];
            server.read_exact(&mut received).await.unwrap();
            assert_eq!(&received, b"aac");
            server.write_all(b"AC").await.unwrap();
        };
        assert_eq!(
            join(then_serve, request(&pipe, b"c", 100)).await.1,
            Ok(Replies::from_slice(b"C"))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_hang_up_leaves_only_what_was_written_in_doubt() {
        let (pipe, server) = connect(1);
        let later = async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            join(request(&pipe, b"b", 100), async { drop(server) })
                .await
                .0
        };
        let outcomes = join(request(&pipe, b"aa", 100), later).await;
        assert_eq!(
            outcomes,
            (
                Err(Unanswered::Sent(BROKEN)),
                Err(Unanswered::Unsent(BROKEN))
            )
        );
        assert_eq!(
            request(&pipe, b"c", 100).await,
            Err(Unanswered::Unsent(BROKEN))
        );
    }

    #[tokio::test]
    async fn a_reply_that_nobody_asked_for_ends_the_connection() {
        let (pipe, mut server) = connect(8);
        server.write_all(b"?").await.unwrap();
        pipe.closed.cancelled().await;
        assert_eq!(server.read(&mut [0]).await.unwrap(), 0);
    }
}
