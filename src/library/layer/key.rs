//! What a request is counted by. The text of a key is stored data.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use axum::extract::ConnectInfo;
use http::request::Parts;
use http::{Extensions, HeaderName};
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};

use super::reply::Rejection;

pub(super) const NO_PEER: &str = "the request has no peer address: with axum, serve \
    `into_make_service_with_connect_info::<SocketAddr>()`; elsewhere, put a `SocketAddr` in its extensions";

type KeyFunction = dyn Fn(&Parts) -> Option<Vec<u8>> + Send + Sync;

#[derive(Clone)]
pub(super) enum KeySource {
    Peer,
    Header(HeaderName),
    Function(Arc<KeyFunction>),
}

impl KeySource {
    pub(super) fn of(&self, request: &Parts) -> Result<Vec<u8>, Rejection> {
        match self {
            Self::Peer => peer(&request.extensions)
                .map(|peer| client(peer).to_string().into())
                .ok_or(Rejection::NoPeer),
            Self::Header(name) => {
                let value = request.headers.get(name).filter(|value| !value.is_empty());
                value
                    .map(|value| value.as_bytes().into())
                    .ok_or_else(|| Rejection::MissingHeader(name.clone()))
            }
            Self::Function(key) => key(request).ok_or(Rejection::NoKey),
        }
    }
}

fn peer(extensions: &Extensions) -> Option<SocketAddr> {
    let given = extensions.get::<SocketAddr>().copied();
    given
        .or_else(|| {
            extensions
                .get::<ConnectInfo<SocketAddr>>()
                .map(|info| info.0)
        })
        .or_else(|| extensions.get::<TcpConnectInfo>()?.remote_addr())
        .or_else(|| {
            extensions
                .get::<TlsConnectInfo<TcpConnectInfo>>()?
                .get_ref()
                .remote_addr()
        })
}

/// An IPv6 client can pick any address of its /64. The result is still an address, so `cidr` rules match it.
fn client(peer: SocketAddr) -> IpAddr {
    // A dual-stack listener sees IPv4 clients as mapped addresses, which all lie in one /64.
    match peer.ip().to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}
