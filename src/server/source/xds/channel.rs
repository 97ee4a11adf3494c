//! Connections to the xDS server. Each looks its name up again, and uses the certificates of that moment.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::{Channel, Endpoint};
use tower::BoxError;

use super::XdsSettings;
use crate::net::Address;
use crate::net::tls::{ClientTls, ServerNames};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Finds a server that has vanished. By default gRPC servers drop a client that pings within five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(310);

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone)]
pub(super) struct Dialer {
    address: Address,
    endpoint: Endpoint,
    /// With the name that the server's certificate must be for.
    tls: Option<Arc<(ClientTls, String)>>,
}

impl Dialer {
    pub(super) fn new(address: &Address, settings: &XdsSettings) -> Result<Self, BoxError> {
        let authority = match address {
            Address::Tcp(authority) => authority.to_string(),
            Address::Unix(_) if settings.uses_tls() => return Err("xDS over TLS needs a TCP address".into()),
            Address::Unix(_) => "localhost".into(),
        };
        let mut endpoint = Endpoint::from_shared(format!("http://{authority}"))
            .map_err(|_| format!("{authority:?} is not the address of an xDS server"))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL);
        let mut tls = None;
        if settings.uses_tls() {
            let XdsSettings { xds_tls_ca: ca, xds_tls_cert: cert, xds_tls_key: key, xds_tls_name: name, .. } =
                settings.clone();
            let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
            let client = ClientTls::new(ca, cert, key, ServerNames::DialledOr(Vec::new()))?;
            tls = Some(Arc::new((client, name.unwrap_or(host))));
            // The endpoint's own scheme stays `http`, or tonic would add a second layer of TLS.
            endpoint = endpoint.origin(format!("https://{authority}").parse()?);
        }
        Ok(Self { address: address.clone(), endpoint, tls })
    }

    pub(super) fn address(&self) -> &Address {
        &self.address
    }

    pub(super) async fn connect(&self) -> Result<Channel, BoxError> {
        let dialer = self.clone();
        Ok(self.endpoint.connect_with_connector(tower::service_fn(move |_| dialer.clone().dial())).await?)
    }

    async fn dial(self) -> io::Result<TokioIo<Box<dyn Stream>>> {
        let stream: Box<dyn Stream> = match (&self.address, self.tls.as_deref()) {
            (Address::Unix(path), _) => Box::new(UnixStream::connect(path).await?),
            (Address::Tcp(address), None) => Box::new(TcpStream::connect(address.to_string()).await?),
            (Address::Tcp(address), Some((tls, name))) => {
                Box::new(tls.connect(name, &["h2"], TcpStream::connect(address.to_string()).await?).await?)
            }
        };
        Ok(TokioIo::new(stream))
    }
}
