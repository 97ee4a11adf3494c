//! A listening socket, TCP or unix.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use tokio::net::{TcpListener, UnixListener};

use crate::net::{Address, HostPort};

pub(crate) struct Listener {
    socket: Socket,
    /// With the port that was really bound.
    address: Address,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A connection that belongs to no runtime yet.
pub(crate) enum Accepted {
    Tcp(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
}

impl Listener {
    pub(crate) async fn bind(address: &Address, flag: &str) -> Result<Self, String> {
        let bound = match address {
            Address::Tcp(HostPort { host, port }) => TcpListener::bind((host.as_str(), *port))
                .await
                .and_then(|socket| {
                    Ok(Self {
                        address: socket.local_addr()?.into(),
                        socket: Socket::Tcp(socket),
                    })
                }),
            Address::Unix(path) => bind_unix(path).map(|socket| Self {
                address: address.clone(),
                socket: Socket::Unix(socket),
            }),
        };
        bound.map_err(|error| format!("cannot listen on {address} ({flag}): {error}"))
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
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
            Socket::Tcp(socket) => socket.accept().await?.0.into_std().map(Accepted::Tcp),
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

fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(refused) {
        // Left behind by a process that was killed.
        fs::remove_file(path)?;
    }
    let socket = UnixListener::bind(path)?;
    // Envoy runs as another user. The folder's permissions decide who gets this far.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(socket)
}
