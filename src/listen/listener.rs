//! A listening socket, TCP or unix, and the TLS handshake of its connections.
//!
//! The main thread accepts connections and hands them to workers, so they come out as `std`
//! sockets, which belong to no runtime. The worker does the handshake.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::time::timeout;

use super::TimedSocket;
use crate::metrics::{Metrics, Throttle};
use crate::net::tls::{ServerTls, TlsStream};
use crate::net::{Address, HostPort};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Listener {
    socket: Socket,
    /// With the port that was really bound.
    address: Address,
    tls: Option<Arc<Tls>>,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A connection that belongs to no runtime yet.
pub(crate) enum Accepted {
    Tcp(std::net::TcpStream),
    /// Its handshake is still to come.
    Tls(std::net::TcpStream, Arc<Tls>),
    Unix(std::os::unix::net::UnixStream),
}

impl Listener {
    /// An error names `flag`, which is where the address came from.
    pub(crate) async fn bind(address: &Address, flag: &str) -> Result<Self, String> {
        let bound = match address {
            Address::Tcp(host_port) => Self::bind_tcp(host_port).await,
            Address::Unix(path) => Self::bind_unix(path),
        };
        bound.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrInUse => "stop the program that uses it, or choose another",
                _ => "choose another address",
            };
            format!("cannot listen on {address} ({flag}): {error}; {advice}")
        })
    }

    async fn bind_tcp(address: &HostPort) -> io::Result<Self> {
        let socket = TcpListener::bind((address.host.as_str(), address.port)).await?;
        Ok(Self {
            address: socket.local_addr()?.into(),
            socket: Socket::Tcp(socket),
            tls: None,
        })
    }

    fn bind_unix(path: &Path) -> io::Result<Self> {
        if is_stale_socket(path) {
            fs::remove_file(path)?;
        }
        let socket = UnixListener::bind(path)?;
        // Envoy runs as another user. The folder's permissions decide who gets this far.
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(Self {
            address: Address::Unix(path.into()),
            socket: Socket::Unix(socket),
            tls: None,
        })
    }

    /// Has every connection use TLS, if `server` is given.
    pub(crate) fn with_tls(
        mut self,
        server: Option<ServerTls>,
        metrics: &Arc<Metrics>,
    ) -> Result<Self, String> {
        if server.is_some() && matches!(self.socket, Socket::Unix(_)) {
            let address = &self.address;
            return Err(format!(
                "TLS needs a TCP address, not a unix socket such as {address}"
            ));
        }
        self.tls = server.map(|server| Arc::new(Tls::new(server, metrics.clone())));
        Ok(self)
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether only this machine can connect.
    pub(crate) fn is_local(&self) -> bool {
        match &self.socket {
            Socket::Tcp(socket) => socket
                .local_addr()
                .is_ok_and(|address| address.ip().to_canonical().is_loopback()),
            Socket::Unix(_) => true,
        }
    }

    pub(crate) async fn accept(&self) -> io::Result<Accepted> {
        match &self.socket {
            Socket::Tcp(socket) => {
                let stream = socket.accept().await?.0.into_std()?;
                Ok(match &self.tls {
                    Some(tls) => Accepted::Tls(stream, tls.clone()),
                    None => Accepted::Tcp(stream),
                })
            }
            Socket::Unix(socket) => socket.accept().await?.0.into_std().map(Accepted::Unix),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            _ = fs::remove_file(path);
        }
    }
}

/// Whether `path` is a socket that nobody listens on, as a killed process leaves behind.
fn is_stale_socket(path: &Path) -> bool {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    is_socket
        && std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// The TLS of one listener. A refused handshake is counted and logged, because an Envoy that
/// cannot connect lets every request through.
pub(crate) struct Tls {
    server: ServerTls,
    metrics: Arc<Metrics>,
    logs: Throttle,
}

impl Tls {
    fn new(server: ServerTls, metrics: Arc<Metrics>) -> Self {
        Self {
            server,
            metrics,
            logs: Throttle::default(),
        }
    }

    pub(crate) async fn accept(
        &self,
        stream: TimedSocket<TcpStream>,
    ) -> io::Result<TlsStream<TimedSocket<TcpStream>>> {
        let peer = stream.get_ref().peer_addr()?;
        let result = timeout(HANDSHAKE_TIMEOUT, self.server.accept(stream)).await?;
        if let Err(error) = &result
            && !is_port_probe(error)
        {
            self.metrics.refused_handshakes.add(1);
            if self.logs.admits(LOG_INTERVAL) {
                tracing::warn!(
                    %peer,
                    %error,
                    "a TLS handshake was refused; check the client's TLS settings and certificate"
                );
            }
        }
        result
    }
}

/// A TCP health check only connects and leaves.
fn is_port_probe(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
    )
}
