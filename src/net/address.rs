//! The address of a server or a listener: a TCP host and port, or the path of a unix socket.
//!
//! A host name is kept as text, and `dial` resolves it again for each connection.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

/// Written as `HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Tcp(HostPort),
    Unix(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HostPort {
    /// A name or an address; IPv6 has no brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    /// What health and metrics call a store's server: `HOST:PORT`, or a socket's bare path.
    pub(crate) fn label(&self) -> String {
        match self {
            Self::Tcp(host) => host.to_string(),
            Self::Unix(path) => path.display().to_string(),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self::Tcp(HostPort {
            host: socket.ip().to_string(),
            port: socket.port(),
        })
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            return if path.is_empty() {
                Err("give a path after `unix:`")
            } else {
                Ok(Self::Unix(path.into()))
            };
        }
        match text
            .rsplit_once(':')
            .map(|(host, port)| (host.trim_matches(['[', ']']), port.parse()))
        {
            Some((host, Ok(port))) if !host.is_empty() && !host.contains('/') => {
                Ok(Self::Tcp(HostPort {
                    host: host.into(),
                    port,
                }))
            }
            _ => Err("expected HOST:PORT, such as 0.0.0.0:8081 or [::1]:8081, or unix:PATH"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(host) => host.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}
