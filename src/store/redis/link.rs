//! One pipelined connection. It is never reopened, and closes when its last user lets go of it.

use std::io;
use std::net::SocketAddr;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, Pipeline, RedisConnectionInfo, RedisResult, Value};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// Commands not yet written. One whose caller has left by its turn is never written.
const QUEUE: usize = 1024;

pub(super) struct Link {
    connection: MultiplexedConnection,
    /// `None` for a unix socket.
    pub peer: Option<SocketAddr>,
    /// Cancelled when the server hangs up.
    pub closed: CancellationToken,
    /// Raised by a call that saw a sign of a hung or unready server.
    pub suspect: Notify,
    /// Raised by a call that was told READONLY.
    pub demoted: Notify,
    _driver: AbortOnDropHandle<()>,
}

impl Link {
    pub(super) async fn new<S>(stream: S, peer: Option<SocketAddr>) -> io::Result<Self>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let no_greeting = RedisConnectionInfo::default().set_skip_set_lib_name();
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(QUEUE);
        let (connection, driver) =
            MultiplexedConnection::new_with_config(&no_greeting, stream, config).await.map_err(io::Error::other)?;
        let closed = CancellationToken::new();
        let on_end = closed.clone().drop_guard();
        let driver = AbortOnDropHandle::new(tokio::spawn(async move {
            driver.await;
            drop(on_end);
        }));
        Ok(Self { connection, peer, closed, suspect: Notify::new(), demoted: Notify::new(), _driver: driver })
    }

    /// An error means that the connection broke. The server's own errors are values.
    pub(super) async fn ask(&self, command: &Cmd) -> RedisResult<Value> {
        self.connection.clone().send_packed_command(command).await
    }

    /// Sends commands with no other caller's between them, and gives the reply to each.
    pub(super) async fn ask_all(&self, commands: &Pipeline) -> RedisResult<Vec<Value>> {
        self.connection.clone().send_packed_commands(commands, 0, commands.len()).await
    }

    /// Sends two commands with no other caller's between them.
    pub(super) async fn ask_pair(&self, first: &Cmd, second: &Cmd) -> RedisResult<(Value, Value)> {
        let mut pair = redis::pipe();
        pair.add_command(first.clone()).add_command(second.clone());
        let mut replies = self.ask_all(&pair).await?.into_iter();
        Ok((replies.next().unwrap_or(Value::Nil), replies.next().unwrap_or(Value::Nil)))
    }
}
