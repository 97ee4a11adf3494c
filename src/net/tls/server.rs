//! TLS for the gRPC listener, and the check of who may connect.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::reloading::FileSnapshot;
use super::{Reloading, TlsError, pem, provider};

pub(crate) type TlsStream = tokio_rustls::server::TlsStream<TcpStream>;

pub(crate) struct ServerTls {
    config: Reloading<Arc<ServerConfig>, TlsError, 3>,
    client_sans: Vec<String>,
}

impl ServerTls {
    /// With `client_ca`, a client needs a certificate from it. With `client_sans`, that certificate must also
    /// be for one of these DNS names, addresses or URIs.
    pub(crate) fn new(
        cert: PathBuf,
        key: PathBuf,
        client_ca: Option<PathBuf>,
        client_sans: Vec<String>,
    ) -> Result<Self, TlsError> {
        if client_ca.is_none() && !client_sans.is_empty() {
            return Err(TlsError::Settings(
                "a client's SAN can be checked only if a client CA is given",
            ));
        }
        Ok(Self {
            config: Reloading::new([Some(cert), Some(key), client_ca], config)?,
            client_sans,
        })
    }

    /// It waits for as long as the client does, so the caller sets a time limit.
    pub(crate) async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream> {
        let stream = TlsAcceptor::from(self.config.current())
            .accept(stream)
            .await?;
        let leaf = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        if self.client_sans.is_empty()
            || leaf.is_some_and(|leaf| self.client_sans.iter().any(|san| is_for(leaf, san)))
        {
            Ok(stream)
        } else {
            Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the client's certificate has none of the allowed SANs",
            ))
        }
    }
}

fn config(
    [cert, key, client_ca]: &[Option<FileSnapshot>; 3],
) -> Result<Arc<ServerConfig>, TlsError> {
    let identity = pem::identity(cert.as_ref(), key.as_ref())?;
    let identity = identity.ok_or(TlsError::Settings("a TLS server needs a certificate"))?;
    let verifier = match client_ca {
        Some(file) => {
            WebPkiClientVerifier::builder_with_provider(pem::roots(file)?.into(), provider())
                .build()
                .map_err(|cause| file.error(cause))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(identity);
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}

fn is_for(certificate: &CertificateDer, san: &str) -> bool {
    webpki::EndEntityCert::try_from(certificate).is_ok_and(|certificate| {
        certificate.valid_uri_names().any(|uri| uri == san)
            || ServerName::try_from(san)
                .is_ok_and(|name| certificate.verify_is_valid_for_subject_name(&name).is_ok())
    })
}
