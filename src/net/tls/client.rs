//! TLS for the connections that weir opens. The server's chain is always verified.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::reloading::FileSnapshot;
use super::{Reloading, TlsError, pem, provider};

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// Whom a server's certificate may be for.
#[derive(Clone, Debug)]
pub(crate) enum ServerNames {
    /// The host that was dialled, or one of these.
    DialledOr(Vec<String>),
    Any,
}

pub(crate) struct ClientTls(Reloading<Arc<ClientConfig>, TlsError, 3>);

impl ClientTls {
    /// Without `ca`, the system's roots are trusted. `cert` and `key` make a client certificate.
    pub(crate) fn new(
        ca: Option<PathBuf>,
        cert: Option<PathBuf>,
        key: Option<PathBuf>,
        names: ServerNames,
    ) -> Result<Self, TlsError> {
        Reloading::new([ca, cert, key], move |files| config(files, names.clone())).map(Self)
    }

    /// `alpn` lists the protocols to offer, such as `h2`.
    pub(crate) async fn connect(
        &self,
        host: &str,
        alpn: &[&str],
        stream: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let alpn = alpn
            .iter()
            .map(|protocol| protocol.as_bytes().to_vec())
            .collect();
        TlsConnector::from(self.0.current())
            .with_alpn(alpn)
            .connect(name, stream)
            .await
    }
}

fn config(
    [ca, cert, key]: &[Option<FileSnapshot>; 3],
    names: ServerNames,
) -> Result<Arc<ClientConfig>, TlsError> {
    let roots = match ca {
        Some(file) => Arc::new(pem::roots(file)?),
        None if SYSTEM_ROOTS.is_empty() => {
            return Err(TlsError::Settings(
                "this system has no root certificates, so TLS needs a CA file",
            ));
        }
        None => SYSTEM_ROOTS.clone(),
    };
    let pinned = ca
        .as_ref()
        .map(pem::certificates)
        .transpose()?
        .unwrap_or_default();
    let verifier = Verifier {
        roots,
        pinned,
        names,
        algorithms: provider().signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(Arc::new(
        match pem::identity(cert.as_ref(), key.as_ref())? {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        },
    ))
}

/// The usual checks of rustls, with a choice of names.
#[derive(Debug)]
struct Verifier {
    roots: Arc<RootCertStore>,
    /// The CA file's certificates. `openssl req -x509` marks a server's own as a CA, which webpki refuses in a leaf.
    pinned: Vec<CertificateDer<'static>>,
    names: ServerNames,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        dialled: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let pinned = self.pinned.contains(leaf);
        let leaf = ParsedCertificate::try_from(leaf)?;
        match verify_server_cert_signed_by_trust_anchor(
            &leaf,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // webpki has checked its dates by then.
            Err(Error::InvalidCertificate(CertificateError::Other(OtherError(cause))))
                if pinned
                    && matches!(cause.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) => {}
            chain => chain?,
        }
        if let ServerNames::DialledOr(others) = &self.names {
            let mut others = others
                .iter()
                .filter_map(|name| ServerName::try_from(name.as_str()).ok());
            if !others.any(|name| verify_server_name(&leaf, &name).is_ok()) {
                verify_server_name(&leaf, dialled)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
