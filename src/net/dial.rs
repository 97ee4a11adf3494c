//! Opens connections: the name lookup, TCP or a unix socket, and TLS.
//!
//! Names and certificates are read afresh for each connection. An error is its cause, in words for
//! an operator.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::address::{Address, HostPort};
use super::timeout::lag_aware_timeout;
use super::tls::ClientTls;

const MIN_DIAL_TIMEOUT: Duration = Duration::from_secs(1);
/// Long enough for a resolver to resend a lost query, which it does after 5 s.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(6);

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// An open connection, on which nothing has been said yet.
pub(crate) struct Socket {
    pub stream: Box<dyn Stream>,
    /// `None` for a unix socket.
    pub peer: Option<SocketAddr>,
}

/// Looks up a host's addresses. Tests replace it.
pub(crate) type Resolver =
    Arc<dyn Fn(HostPort) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> + Send + Sync>;

/// The settings with which connections are opened.
#[derive(Clone)]
pub(crate) struct Dialer {
    pub resolver: Resolver,
    pub tls: Option<Arc<ClientTls>>,
    /// The name that the server's certificate must be for, if not the host that is dialled.
    pub tls_name: Option<String>,
    /// The protocols to offer under TLS, such as `h2`.
    pub alpn: &'static [&'static str],
    /// Whether to try a name's addresses in a random order.
    pub shuffle: bool,
    dial_timeout: Duration,
}

impl Dialer {
    /// Each of a name's addresses gets `dial_timeout`, or a second if that is longer.
    pub(crate) fn new(tls: Option<ClientTls>, dial_timeout: Duration) -> Self {
        let resolver: Resolver = Arc::new(|HostPort { host, port }| {
            Box::pin(async move { Ok(tokio::net::lookup_host((host, port)).await?.collect()) })
        });
        let dial_timeout = dial_timeout.max(MIN_DIAL_TIMEOUT);
        Self {
            resolver,
            tls: tls.map(Arc::new),
            tls_name: None,
            alpn: &[],
            shuffle: false,
            dial_timeout,
        }
    }

    pub(crate) async fn resolve(&self, host: &HostPort) -> Result<Vec<SocketAddr>, String> {
        let found = timeout(LOOKUP_TIMEOUT, (self.resolver)(host.clone())).await;
        found
            .map_err(|_| "the lookup of its name timed out")?
            .map_err(|error| format!("its name does not resolve: {error}"))
    }

    /// Tries each of the name's addresses until `handshake` succeeds on one, and returns its
    /// result.
    pub(crate) async fn dial<T, F>(
        &self,
        address: &Address,
        handshake: impl Fn(Socket) -> F,
    ) -> Result<T, String>
    where
        F: Future<Output = Result<T, String>>,
    {
        let mut peers = match address {
            Address::Tcp(host) => self.resolve(host).await?.into_iter().map(Some).collect(),
            Address::Unix(_) => vec![None],
        };
        if self.shuffle {
            fastrand::shuffle(&mut peers);
        }
        let mut cause = "its name has no address".into();
        for peer in peers {
            let attempt = async {
                let stream = self
                    .open(address, peer)
                    .await
                    .map_err(|error| format!("cannot connect: {error}"))?;
                handshake(Socket { stream, peer }).await
            };
            cause = match lag_aware_timeout(self.dial_timeout, attempt).await {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(cause)) => cause,
                None if self.tls.is_some() => "it does not answer, or does not speak TLS".into(),
                None => "it does not answer".into(),
            };
        }
        Err(cause)
    }

    async fn open(
        &self,
        address: &Address,
        peer: Option<SocketAddr>,
    ) -> io::Result<Box<dyn Stream>> {
        let (host, stream) = match address {
            Address::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
            Address::Tcp(HostPort { host, .. }) => {
                (host, TcpStream::connect(peer.as_slice()).await?)
            }
        };
        stream.set_nodelay(true)?;
        Ok(match &self.tls {
            Some(tls) => Box::new(
                tls.connect(self.tls_name.as_ref().unwrap_or(host), self.alpn, stream)
                    .await?,
            ),
            None => Box::new(stream),
        })
    }
}
