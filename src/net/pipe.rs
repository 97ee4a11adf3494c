//! One pipelined connection. It is never reopened, and closes when its last user lets go of it.
//!
//! Callers append to a buffer, and a task sends whatever has gathered by its turn in one write. Replies come back in
//! the same order. One timer serves every deadline, so a call that is answered in time never touches one.

mod pump;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::pump::Unanswered;
use self::pump::{BROKE, Framing, Pump, Replies};
use super::dial::Dialled;

pub(crate) struct Pipe {
    /// `None` once the connection has ended.
    pump: Arc<Mutex<Option<Pump>>>,
    /// `None` for a unix socket.
    pub peer: Option<SocketAddr>,
    /// Cancelled when the connection has ended, before its callers are told.
    pub closed: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

impl Pipe {
    pub(crate) fn new(Dialled { stream, peer }: Dialled, framing: Framing) -> Self {
        let (pump, closed) = (
            Arc::new(Mutex::new(Some(Pump::new(stream, framing)))),
            CancellationToken::new(),
        );
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(run(pump.clone(), closed.clone()))),
            pump,
            peer,
            closed,
        }
    }

    /// Sends the commands that `write` appends, with no other caller's between them, and gives their `replies`.
    pub(crate) async fn ask(
        &self,
        write: impl FnOnce(&mut Vec<u8>),
        replies: usize,
        deadline: Option<Instant>,
    ) -> Result<Replies, Unanswered> {
        let (reply, receiver) = oneshot::channel();
        self.pump
            .lock()
            .as_mut()
            .ok_or(Unanswered::Unsent(BROKE))?
            .push(write, replies, deadline, reply)?;
        receiver.await.unwrap_or(Err(Unanswered::Sent(BROKE)))
    }
}

async fn run(pump: Arc<Mutex<Option<Pump>>>, closed: CancellationToken) {
    let mut timer = pin!(sleep_until(Instant::now()));
    let end = poll_fn(|context| {
        match pump
            .lock()
            .as_mut()
            .map(|pump| pump.turn(timer.as_mut(), context))
        {
            Some(Ok(())) => Poll::Pending,
            end => Poll::Ready(end),
        }
    });
    let end = end.await;
    tracing::debug!(?end, "a connection has ended");
    closed.cancel();
    pump.lock().take().into_iter().for_each(Pump::close);
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    /// Each reply is one byte. The connection holds `room` bytes that the server has not read.
    fn connect(room: usize) -> (Pipe, DuplexStream) {
        let (client, server) = duplex(room);
        (
            Pipe::new(
                Dialled {
                    stream: Box::new(client),
                    peer: None,
                },
                |bytes| Ok(bytes.first().map(|_| 1)),
            ),
            server,
        )
    }

    async fn ask(pipe: &Pipe, command: &[u8], millis: u64) -> Result<Replies, Unanswered> {
        pipe.ask(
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
            ask(&pipe, b"aa", 10).await,
            Err(Unanswered::Sent(_))
        ));
        let start = Instant::now();
        let then_serve = async {
            assert!(matches!(
                ask(&pipe, b"bbb", 5).await,
                Err(Unanswered::Unsent(_))
            ));
            assert_eq!(start.elapsed(), Duration::from_millis(5));
            let mut received = [0; 3];
            server.read_exact(&mut received).await.unwrap();
            assert_eq!(&received, b"aac");
            server.write_all(b"AC").await.unwrap();
        };
        assert_eq!(
            join(then_serve, ask(&pipe, b"c", 100)).await.1,
            Ok(Replies::from_slice(b"C"))
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_hang_up_leaves_only_what_was_written_in_doubt() {
        let (pipe, server) = connect(1);
        let later = async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            join(ask(&pipe, b"b", 100), async { drop(server) }).await.0
        };
        let outcomes = join(ask(&pipe, b"aa", 100), later).await;
        assert_eq!(
            outcomes,
            (Err(Unanswered::Sent(BROKE)), Err(Unanswered::Unsent(BROKE)))
        );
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
