//! The life of client connections: each goes to the worker that has fewest, and ends without failing a call.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::StartError;
use super::handshake::Tls;
use super::listener::{Accepted, Listener};
use crate::metrics::Metrics;
use crate::net::Address;
use crate::net::tls::ServerTls;
use crate::server::api::grpc::Services;
use crate::server::settings::ListenerSettings;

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
    builder: http2::Builder<TokioExecutor>,
    tls: Option<Arc<Tls>>,
    max_age: Duration,
}

impl GrpcOptions {
    pub(super) fn new(settings: &ListenerSettings, metrics: &Arc<Metrics>) -> Result<Self, StartError> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
            .max_local_error_reset_streams(None)
            .keep_alive_interval(Some(settings.keepalive).filter(|interval| !interval.is_zero()))
            .keep_alive_timeout(settings.keepalive);
        let tls = match (settings.grpc_tls_cert.clone(), settings.grpc_tls_key.clone()) {
            (Some(_), _) if matches!(settings.grpc_addr, Address::Unix(_)) => {
                return Err("gRPC TLS needs a TCP address, not a unix socket".into());
            }
            (Some(cert), Some(key)) => {
                let (client_ca, sans) = (settings.grpc_tls_client_ca.clone(), settings.grpc_tls_client_san.clone());
                Some(Arc::new(Tls::new(ServerTls::new(cert, key, client_ca, sans)?, metrics.clone())))
            }
            _ => None,
        };
        Ok(Self { builder, tls, max_age: settings.max_connection_age })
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
    Grpc(Services, Box<GrpcOptions>),
    Http(Router),
}

pub(super) struct Destination {
    runtime: Handle,
    /// Each connection holds a reference, so the count of those is its load.
    protocol: Arc<Protocol>,
}

impl Destination {
    pub(super) fn new(runtime: Handle, protocol: Protocol) -> Self {
        Self { runtime, protocol: Arc::new(protocol) }
    }

    /// HTTP on the calling thread, away from the workers.
    pub(super) fn here(routes: Router) -> Self {
        Self::new(Handle::current(), Protocol::Http(routes))
    }
}

#[derive(Clone, Default)]
pub(super) struct Connections {
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Connections {
    pub(super) fn accept(&self, listener: Listener, destinations: Vec<Destination>) {
        let Self { closing, tasks } = self.clone();
        self.tasks.spawn(async move {
            let mut failing = false;
            while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
                let was_failing = std::mem::replace(&mut failing, accepted.is_err());
                match (accepted, destinations.iter().min_by_key(|each| Arc::strong_count(&each.protocol))) {
                    (Ok(stream), Some(Destination { runtime, protocol })) => {
                        tasks.spawn_on(run(stream, protocol.clone(), closing.child_token()), runtime);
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
        _ = timeout(longest_call.min(CLOSING_GRACE) + EXIT_GRACE, self.tasks.wait()).await;
    }
}

async fn run(stream: Accepted, protocol: Arc<Protocol>, closing: CancellationToken) {
    if let Err(error) = open(stream, &protocol, &closing).await {
        tracing::debug!(%error, "a connection ended badly");
    }
}

async fn open(stream: Accepted, protocol: &Protocol, closing: &CancellationToken) -> Result<(), StartError> {
    let stream = match stream {
        Accepted::Unix(stream) => return Ok(serve(UnixStream::from_std(stream)?, protocol, closing).await?),
        Accepted::Tcp(stream) => TcpStream::from_std(stream)?,
    };
    stream.set_nodelay(true)?;
    if let Protocol::Grpc(_, options) = protocol
        && let Some(tls) = &options.tls
    {
        return Ok(serve(tls.accept(stream).await?, protocol, closing).await?);
    }
    Ok(serve(stream, protocol, closing).await?)
}

async fn serve<S>(stream: S, protocol: &Protocol, closing: &CancellationToken) -> hyper::Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let stream = TokioIo::new(stream);
    match protocol {
        Protocol::Grpc(services, options) => {
            let connection = pin!(options.builder.serve_connection(stream, services.clone()));
            until(closing.run_until_cancelled(options.too_old()), connection, http2::Connection::graceful_shutdown)
                .await
        }
        Protocol::Http(routes) => {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(HTTP_IDLE_TIMEOUT).writev(false);
            let connection = pin!(builder.serve_connection(stream, TowerToHyperService::new(routes.clone())));
            until(closing.cancelled(), connection, http1::Connection::graceful_shutdown).await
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
