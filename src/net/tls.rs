//! TLS for the connections that weir opens ([`ClientTls`]) and accepts ([`ServerTls`]).
//!
//! Certificates and keys come from PEM files that may be replaced while the process runs. Each
//! handshake uses what the files hold at that moment. While they do not fit together, as halfway
//! through a swap, it uses the last set that did.
//!
//! A server's chain is always verified. An error names a file and never quotes it, since it may
//! hold a private key.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, OtherError, RootCertStore,
    ServerConfig, SignatureScheme,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::reloading::{FileError, FileSnapshot, Reloading};

#[derive(Debug, thiserror::Error)]
pub(crate) enum TlsError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{} does not go with {}: {cause}", key.display(), cert.display())]
    Pair {
        cert: PathBuf,
        key: PathBuf,
        cause: rustls::Error,
    },
    #[error("{0}")]
    Settings(&'static str),
    #[error(transparent)]
    Rustls(#[from] rustls::Error),
}

/// The cryptography for rustls. It is passed at each use, because a program that embeds weir may
/// have another default, or none.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but unlike aws-lc it builds with cargo and \
        cc alone"
)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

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
        Reloading::new([ca, cert, key], move |files| {
            client_config(files, names.clone())
        })
        .map(Self)
    }

    /// `alpn` lists the protocols to offer, such as `h2`.
    pub(crate) async fn connect(
        &self,
        host: &str,
        alpn: &[&str],
        stream: TcpStream,
    ) -> io::Result<tokio_rustls::client::TlsStream<TcpStream>> {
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

fn client_config(
    [ca, cert, key]: &[Option<FileSnapshot>; 3],
    names: ServerNames,
) -> Result<Arc<ClientConfig>, TlsError> {
    let roots = match ca {
        Some(file) => Arc::new(read_roots(file)?),
        None if SYSTEM_ROOTS.is_empty() => {
            return Err(TlsError::Settings(
                "this system has no root certificates, so TLS needs a CA file",
            ));
        }
        None => SYSTEM_ROOTS.clone(),
    };
    let pinned = ca
        .as_ref()
        .map(read_certificates)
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
        match read_identity(cert.as_ref(), key.as_ref())? {
            Some(identity) => builder.with_client_cert_resolver(identity),
            None => builder.with_no_client_auth(),
        },
    ))
}

/// The usual checks of rustls, with a choice of names.
#[derive(Debug)]
struct Verifier {
    roots: Arc<RootCertStore>,
    /// The CA file's certificates. `openssl req -x509` marks a server's own as a CA, which webpki
    /// refuses in a leaf.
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

pub(crate) type TlsStream<S> = tokio_rustls::server::TlsStream<S>;

pub(crate) struct ServerTls {
    config: Reloading<Arc<ServerConfig>, TlsError, 3>,
    client_sans: Vec<String>,
}

impl ServerTls {
    /// With `client_ca`, a client needs a certificate from it. With `client_sans`, that certificate
    /// must also be for one of these DNS names, addresses or URIs.
    pub(crate) fn new(
        cert: PathBuf,
        key: PathBuf,
        client_ca: Option<PathBuf>,
        client_sans: Vec<String>,
        alpn_protocol: &'static str,
    ) -> Result<Self, TlsError> {
        if client_ca.is_none() && !client_sans.is_empty() {
            return Err(TlsError::Settings(
                "a client's SAN can be checked only if a client CA is given",
            ));
        }
        Ok(Self {
            config: Reloading::new([Some(cert), Some(key), client_ca], move |files| {
                server_config(files, alpn_protocol)
            })?,
            client_sans,
        })
    }

    /// It waits for as long as the client does, so the caller sets a time limit.
    pub(crate) async fn accept<S>(&self, stream: S) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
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

fn server_config(
    [cert, key, client_ca]: &[Option<FileSnapshot>; 3],
    alpn_protocol: &str,
) -> Result<Arc<ServerConfig>, TlsError> {
    let identity = read_identity(cert.as_ref(), key.as_ref())?;
    let identity = identity.ok_or(TlsError::Settings("a TLS server needs a certificate"))?;
    let verifier = match client_ca {
        Some(file) => {
            WebPkiClientVerifier::builder_with_provider(read_roots(file)?.into(), provider())
                .build()
                .map_err(|cause| file.error(cause))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(identity);
    config.alpn_protocols = vec![alpn_protocol.into()];
    Ok(Arc::new(config))
}

/// Whether a certificate has this subject alternative name.
fn is_for(certificate: &CertificateDer, san: &str) -> bool {
    webpki::EndEntityCert::try_from(certificate).is_ok_and(|certificate| {
        certificate.valid_uri_names().any(|uri| uri == san)
            || ServerName::try_from(san)
                .is_ok_and(|name| certificate.verify_is_valid_for_subject_name(&name).is_ok())
    })
}

fn read_certificates(file: &FileSnapshot) -> Result<Vec<CertificateDer<'static>>, FileError> {
    match CertificateDer::pem_slice_iter(file.bytes()?).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if certificates.is_empty() => Err(file.error("holds no PEM certificate")),
        Ok(certificates) => Ok(certificates),
        Err(_) => Err(file.error("is cut short or is not valid PEM")),
    }
}

fn read_roots(file: &FileSnapshot) -> Result<RootCertStore, FileError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(read_certificates(file)?);
    if roots.is_empty() {
        Err(file.error("holds no valid CA certificate"))
    } else {
        Ok(roots)
    }
}

/// A certificate chain and its key, if either is given.
fn read_identity(
    cert: Option<&FileSnapshot>,
    key: Option<&FileSnapshot>,
) -> Result<Option<Arc<SingleCertAndKey>>, TlsError> {
    let (cert, key) = match (cert, key) {
        (Some(cert), Some(key)) => (cert, key),
        (None, None) => return Ok(None),
        _ => {
            return Err(TlsError::Settings(
                "a TLS certificate and its key must be given together",
            ));
        }
    };
    let chain = read_certificates(cert)?;
    let secret = PrivateKeyDer::from_pem_slice(key.bytes()?)
        .map_err(|_| key.error("holds no unencrypted PEM private key"))?;
    match CertifiedKey::from_der(chain, secret, &provider()) {
        Ok(identity) => Ok(Some(Arc::new(identity.into()))),
        Err(rustls::Error::InvalidCertificate(cause)) => Err(cert
            .error(format!(
                "is not a usable X.509 version 3 certificate: {cause}"
            ))
            .into()),
        Err(cause) => Err(TlsError::Pair {
            cert: cert.path.clone(),
            key: key.path.clone(),
            cause,
        }),
    }
}
