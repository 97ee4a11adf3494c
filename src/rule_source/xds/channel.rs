//! Connections to the xDS server. Each looks its name up again, and uses the certificates of that moment.

use std::time::Duration;

use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint};
use tower::BoxError;

use super::XdsSettings;
use crate::net::tls::{ClientTls, ServerNames};
use crate::net::{Address, Dialer};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Finds a server that has vanished. By default gRPC servers drop a client that pings within five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(310);

pub(super) struct XdsEndpoint {
    pub address: Address,
    endpoint: Endpoint,
    dialer: Dialer,
}

impl XdsEndpoint {
    pub(super) fn new(address: &Address, settings: &XdsSettings) -> Result<Self, BoxError> {
        let authority = match address {
            Address::Tcp(authority) => authority.to_string(),
            Address::Unix(_) if settings.uses_tls() => {
                return Err("xDS over TLS needs a TCP address".into());
            }
            Address::Unix(_) => "localhost".into(),
        };
        let mut endpoint = Endpoint::from_shared(format!("http://{authority}"))
            .map_err(|_| format!("{authority:?} is not the address of an xDS server"))?
            .http2_keep_alive_interval(PING_INTERVAL);
        let mut tls = None;
        if settings.uses_tls() {
            let XdsSettings {
                tls_ca: ca,
                tls_cert: cert,
                tls_key: key,
                ..
            } = settings.clone();
            tls = Some(ClientTls::new(
                ca,
                cert,
                key,
                ServerNames::DialledOr(Vec::new()),
            )?);
            // The endpoint's own scheme stays `http`, or tonic would add a second layer of TLS.
            endpoint = endpoint.origin(format!("https://{authority}").parse()?);
        }
        let mut dialer = Dialer::new(tls, CONNECT_TIMEOUT);
        (dialer.tls_name, dialer.alpn) = (settings.tls_name.clone(), &["h2"]);
        Ok(Self {
            address: address.clone(),
            endpoint,
            dialer,
        })
    }

    pub(super) async fn connect(&self) -> Result<Channel, BoxError> {
        let (dialer, address) = (self.dialer.clone(), self.address.clone());
        let connector = tower::service_fn(move |_| {
            let (dialer, address) = (dialer.clone(), address.clone());
            async move {
                dialer
                    .dial(&address, |dialled| async {
                        Ok(TokioIo::new(dialled.stream))
                    })
                    .await
            }
        });
        Ok(self.endpoint.connect_with_connector(connector).await?)
    }
}
