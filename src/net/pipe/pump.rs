//! A connection's buffers, and who waits for which reply.
//!
//! A command counts as sent from the moment that it joins the bytes being written. Until then it can be taken back.

use std::collections::VecDeque;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, BytesMut};
use smallvec::SmallVec;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep};

use crate::net::dial::Stream;

const BUFFER_BYTES: usize = 32 << 10;
const MAX_UNSENT_BYTES: usize = 32 << 20;
/// So many commands are written without waiting for the task's turn. The server then works on the start of a burst
/// while this thread prepares the rest.
const WRITE_AT: usize = 32;
pub(super) const BROKE: &str = "the connection broke";

/// The length of the reply that the bytes start with, if all of it is there. An error ends the connection.
pub(crate) type Framing = fn(&[u8]) -> io::Result<Option<usize>>;

/// As the server sent them. Those of a lone counter fit without an allocation.
pub(crate) type Replies = SmallVec<[u8; 56]>;

type ReplySender = oneshot::Sender<Result<Replies, Unanswered>>;

/// Why there is no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unanswered {
    /// The server never saw the command, and never will.
    #[error("{0}")]
    Unsent(&'static str),
    #[error("{0}")]
    Sent(&'static str),
}

struct Asker {
    length: usize,
    replies: usize,
    deadline: Option<Instant>,
    /// `None` once it has been told that its time is up.
    reply: Option<ReplySender>,
}

impl Asker {
    fn tell(&mut self, outcome: Result<Replies, Unanswered>) {
        self.deadline = None;
        _ = self.reply.take().map(|reply| reply.send(outcome));
    }

    fn is_late(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }
}

pub(super) struct Pump {
    stream: Box<dyn Stream>,
    framing: Framing,
    /// The commands of `unsent`, one after another.
    outbox: Vec<u8>,
    unsent: Vec<Asker>,
    writing: io::Cursor<Vec<u8>>,
    /// Everyone who is owed a reply, in order, even after their deadline.
    sent: VecDeque<Asker>,
    inbox: BytesMut,
    /// No asker's deadline is earlier.
    alarm: Option<Instant>,
    task: Waker,
    /// Whether the task is due for a turn already.
    woken: bool,
}

impl Pump {
    pub(super) fn new(stream: Box<dyn Stream>, framing: Framing) -> Self {
        let (outbox, unsent, writing, sent, inbox, alarm) = Default::default();
        Self {
            stream,
            framing,
            outbox,
            unsent,
            writing,
            sent,
            inbox,
            alarm,
            task: Waker::noop().clone(),
            woken: true,
        }
    }

    pub(super) fn push(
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
        self.unsent.push(Asker {
            length: self.outbox.len() - start,
            replies,
            deadline,
            reply: Some(reply),
        });
        self.alarm = self.alarm.into_iter().chain(deadline).min();
        if self.unsent.len() == WRITE_AT {
            // The task's turn follows, and meets any error again.
            _ = self.send(&mut Context::from_waker(Waker::noop()));
        }
        if !std::mem::replace(&mut self.woken, true) {
            self.task.wake_by_ref();
        }
        Ok(())
    }

    /// Does all that can be done now, and arranges to be woken for the rest. An error ends the connection.
    pub(super) fn turn(&mut self, timer: Pin<&mut Sleep>, context: &mut Context) -> io::Result<()> {
        self.task.clone_from(context.waker());
        self.woken = false;
        _ = self.send(context)?;
        _ = self.receive(context)?;
        // Last, so that a reply that waited while this thread was busy still counts.
        self.expire(timer, context);
        Ok(())
    }

    pub(super) fn close(self) {
        self.unsent
            .into_iter()
            .for_each(|mut asker| asker.tell(Err(Unanswered::Unsent(BROKE))));
    }

    fn send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        loop {
            if !self.writing.has_remaining() && !self.unsent.is_empty() {
                self.withdraw(Instant::now());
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
    fn withdraw(&mut self, now: Instant) {
        if self.alarm.is_none_or(|alarm| now < alarm) {
            return;
        }
        let (mut from, mut to) = (0, 0);
        self.unsent.retain_mut(|asker| {
            if asker.is_late(now) {
                asker.tell(Err(Unanswered::Unsent(
                    "weir could not send the call within the store timeout",
                )));
            } else {
                if from != to {
                    self.outbox.copy_within(from..from + asker.length, to);
                }
                to += asker.length;
            }
            from += asker.length;
            asker.reply.is_some()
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
                _ = self
                    .sent
                    .pop_front()
                    .map(|mut asker| asker.tell(Ok(replies)));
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
            let Some(length) = (self.framing)(&self.inbox[end..])? else {
                return Ok(None);
            };
            end += length;
        }
        Ok(Some(end))
    }

    fn expire(&mut self, mut timer: Pin<&mut Sleep>, context: &mut Context) {
        while let Some(alarm) = self.alarm {
            if timer.deadline() != alarm {
                timer.as_mut().reset(alarm);
            }
            if timer.as_mut().poll(context).is_pending() {
                return;
            }
            let now = Instant::now();
            self.withdraw(now);
            for asker in self.sent.iter_mut().filter(|asker| asker.is_late(now)) {
                asker.tell(Err(Unanswered::Sent("no answer within the store timeout")));
            }
            self.alarm = self
                .sent
                .iter()
                .chain(&self.unsent)
                .filter_map(|asker| asker.deadline)
                .min();
        }
    }
}
