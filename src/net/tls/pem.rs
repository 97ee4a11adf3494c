//! What PEM files hold. An error names the file and never quotes it, since it may hold a private key.

use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::reloading::FileSnapshot;
use super::{FileError, TlsError, provider};

pub(super) fn certificates(file: &FileSnapshot) -> Result<Vec<CertificateDer<'static>>, FileError> {
    match CertificateDer::pem_slice_iter(file.bytes()?).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if certificates.is_empty() => Err(file.error("holds no PEM certificate")),
        Ok(certificates) => Ok(certificates),
        Err(_) => Err(file.error("is cut short or is not valid PEM")),
    }
}

pub(super) fn roots(file: &FileSnapshot) -> Result<RootCertStore, FileError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(file)?);
    if roots.is_empty() {
        Err(file.error("holds no valid CA certificate"))
    } else {
        Ok(roots)
    }
}

/// A certificate chain and its key, if either is given.
pub(super) fn identity(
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
    let chain = certificates(cert)?;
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
