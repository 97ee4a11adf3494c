//! The life of a client's connection, from its accept to its close.
//!
//! Each listener has a task on the main thread, which hands every new connection to the worker that
//! has fewest. The connection stays there, so a call never changes threads. At shutdown, or at its
//! maximum age, it may finish the calls that it has.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::Service;

use super::StartError;
use crate::config::ListenerSettings;
use crate::listen::{
    Accepted, ClientSocket, ConnectionLimit, Http2Connection, Listener, Peer, Permit, RequestBody,
    TimedSocket,
};
use crate::metrics::Metrics;
use crate::rls::GrpcService;

/// Longer than the idle timeouts of common clients and proxies, so that they close first.
const HTTP_IDLE_TIMEOUT: Duration = Duration::from_secs(3900);
/// How long a connection may take to close once it has been asked to.
const CLOSING_GRACE: Duration = Duration::from_secs(60);
/// At exit, how long connections get beyond the time of their longest call.
const EXIT_GRACE: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The HTTP/2 settings of the gRPC listener.
pub(super) struct GrpcOptions {
    keepalive: Duration,
    max_age: Duration,
}

impl GrpcOptions {
    pub(super) fn new(settings: &ListenerSettings) -> Self {
        Self {
            keepalive: settings.keepalive,
            max_age: settings.max_connection_age,
        }
    }

    async fn too_old(&self) {
        if self.max_age.is_zero() {
            std::future::pending::<()>().await;
        }
        // Connections that were opened together should not all close together.
        sleep(self.max_age.mul_f64(0.9 + fastrand::f64() / 5.0)).await;
    }
}

pub(super) enum Protocol {
    Grpc(Arc<GrpcService>, GrpcOptions),
    Http(Router),
    /// As `Http`, and each request over TCP is told its caller's address.
    Admin(Router),
}

/// A thread that serves a listener's connections, and what it serves there.
pub(super) struct Destination {
    runtime: Handle,
    protocol: Arc<Protocol>,
}

impl Destination {
    pub(super) fn new(runtime: Handle, protocol: Protocol) -> Self {
        Self {
            runtime,
            protocol: Arc::new(protocol),
        }
    }

    /// HTTP on the calling thread, away from the workers.
    pub(super) fn here(routes: Router) -> Self {
        Self::new(Handle::current(), Protocol::Admin(routes))
    }

    /// Each connection holds one reference to the protocol.
    fn connections(&self) -> usize {
        Arc::strong_count(&self.protocol) - 1
    }
}

/// The connections of all listeners.
#[derive(Clone)]
pub(super) struct Connections {
    limit: Arc<ConnectionLimit>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Connections {
    pub(super) fn new(metrics: &Arc<Metrics>) -> Result<Self, StartError> {
        Ok(Self {
            limit: ConnectionLimit::new(metrics.clone())?,
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Starts the task that accepts this listener's connections.
    pub(super) fn accept(&self, listener: Listener, destinations: Vec<Destination>) {
        self.tasks
            .spawn(self.clone().accept_until_closed(listener, destinations));
    }

    async fn accept_until_closed(self, listener: Listener, destinations: Vec<Destination>) {
        let mut is_failing = false;
        while let Some(accepted) = self.closing.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok(stream) => {
                    is_failing = false;
                    self.hand_over(stream, &destinations).await;
                }
                Err(_) if is_failing => sleep(ACCEPT_RETRY).await,
                Err(error) => {
                    is_failing = true;
                    let address = listener.address();
                    tracing::warn!(%error, %address, "cannot accept connections");
                }
            }
        }
    }

    async fn hand_over(&self, stream: Accepted, destinations: &[Destination]) {
        let Some(destination) = destinations.iter().min_by_key(|each| each.connections()) else {
            return;
        };
        let permit = self.limit.acquire().await;
        let protocol = destination.protocol.clone();
        let connection = run(stream, permit, protocol, self.closing.child_token());
        self.tasks.spawn_on(connection, &destination.runtime);
    }

    /// Stops accepting, asks clients to leave, and waits for their calls to end.
    pub(super) async fn close(self, longest_call: Duration) {
        self.closing.cancel();
        self.tasks.close();
        let grace = longest_call.min(CLOSING_GRACE) + EXIT_GRACE;
        _ = timeout(grace, self.tasks.wait()).await;
    }
}

async fn run(
    stream: Accepted,
    permit: Permit,
    protocol: Arc<Protocol>,
    closing: CancellationToken,
) {
    let connection = ClientConnection {
        peer: &permit.peer,
        protocol: &protocol,
        closing: &closing,
    };
    tokio::select! {
        biased;
        result = connection.open(stream) => if let Err(error) = result {
            tracing::debug!(%error, "a connection ended with an error");
        },
        () = permit.peer.evicted() => {}
    }
}

struct ClientConnection<'a> {
    peer: &'a Arc<Peer>,
    protocol: &'a Protocol,
    closing: &'a CancellationToken,
}

impl ClientConnection<'_> {
    async fn open(&self, stream: Accepted) -> Result<(), StartError> {
        match stream {
            Accepted::Unix(stream) => {
                let stream = TimedSocket::new(UnixStream::from_std(stream)?, self.peer);
                self.serve(stream, None).await?;
            }
            Accepted::Tcp(stream) => {
                let (stream, caller) = self.register(stream)?;
                self.serve(stream, caller).await?;
            }
            Accepted::Tls(stream, tls) => {
                let (stream, caller) = self.register(stream)?;
                self.serve(tls.accept(stream).await?, caller).await?;
            }
        }
        Ok(())
    }

    /// Puts a socket on this thread's runtime. Also gives its peer's address, if routes need that.
    fn register(
        &self,
        stream: std::net::TcpStream,
    ) -> io::Result<(TimedSocket<TcpStream>, Option<SocketAddr>)> {
        stream.set_nodelay(true)?;
        let caller = match self.protocol {
            Protocol::Admin(_) => Some(stream.peer_addr()?),
            Protocol::Grpc(..) | Protocol::Http(_) => None,
        };
        let stream = TcpStream::from_std(stream)?;
        Ok((TimedSocket::new(stream, self.peer), caller))
    }

    async fn serve<S>(&self, stream: S, caller: Option<SocketAddr>) -> Result<(), StartError>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let Self {
            peer,
            protocol,
            closing,
        } = *self;
        let socket = ClientSocket::new(stream, peer, matches!(protocol, Protocol::Grpc(..)));
        match protocol {
            Protocol::Grpc(grpc, options) => {
                let serve_call = |request, responder| grpc.call(request, responder, peer);
                let mut connection = Http2Connection::open(socket, serve_call).await?;
                let silent = connection.until_silent(options.keepalive);
                let end = closing.run_until_cancelled(options.too_old());
                let serving = serve_until(end, Pin::new(&mut connection), |mut connection| {
                    connection.shut_down()
                });
                tokio::select! {
                    biased;
                    result = serving => Ok(result?),
                    () = silent => Err("the client does not answer pings".into()),
                }
            }
            Protocol::Http(routes) | Protocol::Admin(routes) => {
                let service = service_fn(|request| {
                    peer.on_request();
                    let mut request = RequestBody::wrap(request, peer);
                    if let Some(caller) = caller {
                        request.extensions_mut().insert(ConnectInfo(caller));
                    }
                    // A router is always ready.
                    routes.clone().call(request).inspect(|_| peer.on_response())
                });
                let mut builder = http1::Builder::new();
                builder
                    .timer(TokioTimer::new())
                    .header_read_timeout(HTTP_IDLE_TIMEOUT)
                    .writev(false);
                let connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
                let shut_down = http1::Connection::graceful_shutdown;
                Ok(serve_until(closing.cancelled(), connection, shut_down).await?)
            }
        }
    }
}

/// Drives a connection; after `end`, it may only finish the calls that it has.
async fn serve_until<E, C: Future<Output = Result<(), E>>>(
    end: impl Future,
    mut connection: Pin<&mut C>,
    shut_down: impl FnOnce(Pin<&mut C>),
) -> Result<(), E> {
    tokio::select! {
        biased;
        result = &mut connection => return result,
        _ = end => shut_down(connection.as_mut()),
    }
    timeout(CLOSING_GRACE, connection).await.unwrap_or(Ok(()))
}
