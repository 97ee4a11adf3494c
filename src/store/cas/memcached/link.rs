//! One pipelined connection. It is never reopened, and closes when its last user lets go of it.
//!
//! Callers append to a buffer, and a task sends whatever has gathered by its turn in one write.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::protocol::{Command, Reply};
use crate::store::cas::breaker::{Fault, MAX_WAITING};

const BUFFER_BYTES: usize = 64 << 10;
const MAX_UNSENT_BYTES: usize = 32 << 20;

pub(super) struct Link {
    shared: Arc<Shared>,
    _driver: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    unsent: Notify,
    closed: CancellationToken,
}

#[derive(Default)]
struct Queue {
    unsent: Vec<u8>,
    /// One for each command that has had no reply, in order, even if its caller has left.
    callers: VecDeque<oneshot::Sender<Reply>>,
    closed: bool,
}

impl Link {
    pub(super) fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let shared = Arc::<Shared>::default();
        Self { _driver: AbortOnDropHandle::new(tokio::spawn(shared.clone().drive(stream))), shared }
    }

    pub(super) async fn ask(&self, command: Command<'_>) -> Result<Reply, Fault> {
        let broke = || Fault::Lost("the connection broke".into());
        let (caller, reply) = oneshot::channel();
        {
            let mut queue = self.shared.queue.lock();
            let full = queue.callers.len() >= 2 * MAX_WAITING || queue.unsent.len() >= MAX_UNSENT_BYTES;
            if queue.closed {
                return Err(broke());
            } else if full && !matches!(command, Command::Version) {
                return Err(Fault::Refused("too many commands are waiting".into()));
            } else if queue.unsent.is_empty() {
                self.shared.unsent.notify_one();
            }
            command.encode(&mut queue.unsent);
            queue.callers.push_back(caller);
        }
        reply.await.map_err(|_| broke())
    }

    pub(super) async fn closed(&self) {
        self.shared.closed.cancelled().await;
    }
}

impl Shared {
    async fn drive(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite) {
        let (reader, writer) = tokio::io::split(stream);
        let end = tokio::select! {
            end = self.send(writer) => end,
            end = self.receive(reader) => end,
        };
        tracing::debug!(?end, "a connection to Memcached has ended");
        self.closed.cancel();
        *self.queue.lock() = Queue { closed: true, ..Queue::default() };
    }

    async fn send(&self, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut batch = Vec::new();
        loop {
            self.unsent.notified().await;
            std::mem::swap(&mut batch, &mut self.queue.lock().unsent);
            writer.write_all(&batch).await?;
            writer.flush().await?;
            batch.clear();
            batch.shrink_to(BUFFER_BYTES);
        }
    }

    async fn receive(&self, reader: impl AsyncRead + Unpin) -> io::Result<()> {
        let (mut reader, mut line) = (BufReader::with_capacity(BUFFER_BYTES, reader), String::new());
        loop {
            let reply = Reply::read(&mut reader, &mut line).await?;
            let caller = self.queue.lock().callers.pop_front().ok_or(io::ErrorKind::InvalidData)?;
            _ = caller.send(reply);
        }
    }
}
