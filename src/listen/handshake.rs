//! TLS handshakes on the gRPC listener. One that fails must show, because Envoy then lets requests through.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::metrics::{Metrics, Throttle};
use crate::net::tls::{ServerTls, TlsStream};

const TIME_LIMIT: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Tls {
    server: ServerTls,
    metrics: Arc<Metrics>,
    logs: Throttle,
}

impl Tls {
    pub(crate) fn new(server: ServerTls, metrics: Arc<Metrics>) -> Self {
        Self {
            server,
            metrics,
            logs: Throttle::default(),
        }
    }

    pub(crate) async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream> {
        let peer = stream.peer_addr()?;
        timeout(TIME_LIMIT, self.server.accept(stream))
            .await?
            .inspect_err(|error| {
                // A probe of the port only connects and leaves.
                if matches!(
                    error.kind(),
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
                ) {
                    return;
                }
                self.metrics.refused_handshakes.add(1);
                if self.logs.admits(LOG_INTERVAL) {
                    tracing::warn!(%peer, %error, "a TLS handshake was refused");
                }
            })
    }
}
