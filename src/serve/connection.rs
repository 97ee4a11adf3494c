//! The life of client connections: each goes to the worker that has fewest, and ends without failing a call.

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use futures_util::FutureExt;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::Service;

use super::StartError;
use crate::config::ListenerSettings;
use crate::listen::handshake::Tls;
use crate::listen::listener::{Accepted, Listener};
use crate::listen::{ArrivingBody, Peer, Seat, Seats, WatchedSocket};
use crate::metrics::Metrics;
use crate::net::Address;
use crate::net::tls::ServerTls;
use crate::rls::Services;

/// Longer than the idle timeouts of common clients and proxies, so that they close first.
const HTTP_IDLE_TIMEOUT: Duration = Duration::from_secs(3900);
/// How long a connection that was asked to close may take, while the process lives on, and at exit.
const CLOSING_GRACE: Duration = Duration::from_secs(60);
const EXIT_GRACE: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Envoy overfills new connections when it meets this limit, so it is well above its own 1,024 calls.
const MAX_STREAMS: u32 = 16_384;
/// After a stall, the socket holds every call that Envoy gave up on, each followed by its reset. h2 takes
/// more than 20 of those for an attack and closes the connection, which would fail the calls still alive.
const MAX_PENDING_RESETS: usize = 131_072;

#[derive(Clone)]
pub(super) struct GrpcOptions {
    keepalive: Duration,
    tls: Option<Arc<Tls>>,
    max_age: Duration,
}

impl GrpcOptions {
    pub(super) fn new(
        settings: &ListenerSettings,
        metrics: &Arc<Metrics>,
    ) -> Result<Self, StartError> {
        let tls = match (
            settings.grpc_tls_cert.clone(),
            settings.grpc_tls_key.clone(),
        ) {
            (Some(_), _) if matches!(settings.grpc_addr, Address::Unix(_)) => {
                return Err("gRPC TLS needs a TCP address, not a unix socket".into());
            }
            (Some(cert), Some(key)) => {
                let (client_ca, sans) = (
                    settings.grpc_tls_client_ca.clone(),
                    settings.grpc_tls_client_san.clone(),
                );
                Some(Arc::new(Tls::new(
                    ServerTls::new(cert, key, client_ca, sans)?,
                    metrics.clone(),
                )))
            }
            _ => None,
        };
        Ok(Self {
            keepalive: settings.keepalive,
            tls,
            max_age: settings.max_connection_age,
        })
    }

    fn builder(&self) -> http2::Builder<TokioExecutor> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
            .max_local_error_reset_streams(None)
            .keep_alive_interval(Some(self.keepalive).filter(|interval| !interval.is_zero()))
            .keep_alive_timeout(self.keepalive);
        builder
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
    Grpc(Arc<Services>, Box<GrpcOptions>),
    Http(Router),
    /// As `Http`, and each request over TCP is told its caller's address.
    Admin(Router),
}

pub(super) struct Destination {
    runtime: Handle,
    /// Each connection holds a reference, so the count of those is its load.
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
}

#[derive(Clone)]
pub(super) struct Connections {
    seats: Arc<Seats>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Connections {
    pub(super) fn new(metrics: &Arc<Metrics>) -> Result<Self, StartError> {
        Ok(Self {
            seats: Seats::new(metrics.clone())?,
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    pub(super) fn accept(&self, listener: Listener, destinations: Vec<Destination>) {
        let Self {
            seats,
            closing,
            tasks,
        } = self.clone();
        self.tasks.spawn(async move {
            let mut failing = false;
            while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
                let was_failing = std::mem::replace(&mut failing, accepted.is_err());
                match (accepted, destinations.iter().min_by_key(|each| Arc::strong_count(&each.protocol))) {
                    (Ok(stream), Some(Destination { runtime, protocol })) => {
                        tasks.spawn_on(
                            run(stream, seats.take().await, protocol.clone(), closing.child_token()),
                            runtime,
                        );
                    }
                    (Err(error), _) if !was_failing => {
                        tracing::warn!(%error, address = %listener.address(), "cannot accept connections");
                    }
                    _ => sleep(ACCEPT_RETRY).await,
                }
            }
        });
    }

    /// Stops accepting, asks clients to leave, and waits for their calls, each of which takes `longest_call`.
    pub(super) async fn close(self, longest_call: Duration) {
        self.closing.cancel();
        self.tasks.close();
        _ = timeout(
            longest_call.min(CLOSING_GRACE) + EXIT_GRACE,
            self.tasks.wait(),
        )
        .await;
    }
}

async fn run(stream: Accepted, seat: Seat, protocol: Arc<Protocol>, closing: CancellationToken) {
    let connection = ClientConnection {
        peer: &seat.peer,
        protocol: &protocol,
        closing: &closing,
    };
    tokio::select! {
        biased;
        result = connection.open(stream) => if let Err(error) = result {
            tracing::debug!(%error, "a connection ended badly");
        },
        () = seat.peer.evicted() => {}
    }
}

struct ClientConnection<'a> {
    peer: &'a Arc<Peer>,
    protocol: &'a Protocol,
    closing: &'a CancellationToken,
}

impl ClientConnection<'_> {
    async fn open(&self, stream: Accepted) -> Result<(), StartError> {
        let stream = match stream {
            Accepted::Unix(stream) => {
                return Ok(self.serve(UnixStream::from_std(stream)?, None).await?);
            }
            Accepted::Tcp(stream) => TcpStream::from_std(stream)?,
        };
        stream.set_nodelay(true)?;
        let caller = match self.protocol {
            Protocol::Grpc(_, options) if let Some(tls) = &options.tls => {
                return Ok(self.serve(tls.accept(stream).await?, None).await?);
            }
            Protocol::Admin(_) => Some(stream.peer_addr()?),
            _ => None,
        };
        Ok(self.serve(stream, caller).await?)
    }

    async fn serve<S>(&self, stream: S, caller: Option<SocketAddr>) -> hyper::Result<()>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let Self {
            peer,
            protocol,
            closing,
        } = *self;
        let stream = TokioIo::new(WatchedSocket::new(
            stream,
            peer,
            matches!(protocol, Protocol::Grpc(..)),
        ));
        match protocol {
            Protocol::Grpc(services, options) => {
                let service = service_fn(|call| services.call(call, peer));
                let connection = pin!(options.builder().serve_connection(stream, service));
                let end = closing.run_until_cancelled(options.too_old());
                until(end, connection, http2::Connection::graceful_shutdown).await
            }
            Protocol::Http(routes) | Protocol::Admin(routes) => {
                let service = service_fn(|request| {
                    peer.has_asked();
                    let mut request = ArrivingBody::wrap(request, peer);
                    if let Some(caller) = caller {
                        request.extensions_mut().insert(ConnectInfo(caller));
                    }
                    // A router is always ready.
                    routes
                        .clone()
                        .call(request)
                        .inspect(|_| peer.was_answered())
                });
                let mut builder = http1::Builder::new();
                builder
                    .timer(TokioTimer::new())
                    .header_read_timeout(HTTP_IDLE_TIMEOUT)
                    .writev(false);
                let connection = pin!(builder.serve_connection(stream, service));
                until(
                    closing.cancelled(),
                    connection,
                    http1::Connection::graceful_shutdown,
                )
                .await
            }
        }
    }
}

/// Drives a connection; after `end`, it may only finish the calls that it has.
async fn until<C: Future<Output = hyper::Result<()>>>(
    end: impl Future,
    mut connection: Pin<&mut C>,
    shut_down: impl FnOnce(Pin<&mut C>),
) -> hyper::Result<()> {
    tokio::select! {
        biased;
        result = &mut connection => return result,
        _ = end => shut_down(connection.as_mut()),
    }
    timeout(CLOSING_GRACE, connection).await.unwrap_or(Ok(()))
}
