//! What every shared store takes from its settings: TLS files and a password.

use std::path::PathBuf;

use super::settings::StoreSettings;
use crate::net::tls::{ClientTls, FileError, Reloading, ServerNames};
use crate::net::{Dialer, HostPort, patience};

/// Why a store could never be reached with these settings, in words for an operator.
pub(crate) type ConnectError = Box<dyn std::error::Error + Send + Sync>;

/// `tls_scheme` is how a URL asks for TLS. A certificate may be for the host that is dialled, or for one of `hosts`.
pub(super) fn dialer(
    settings: &StoreSettings,
    tls: bool,
    tls_scheme: &'static str,
    hosts: &[HostPort],
) -> Result<Dialer, ConnectError> {
    let StoreSettings {
        store_tls_ca: ca,
        store_tls_cert: cert,
        store_tls_key: key,
        ..
    } = settings.clone();
    if !tls && (ca.is_some() || cert.is_some()) {
        return Err(format!(
            "TLS files are given for the store, but its URL does not start with {tls_scheme}"
        )
        .into());
    }
    let names = ServerNames::DialledOr(hosts.iter().map(|host| host.host.clone()).collect());
    let names = if settings.store_tls_skip_hostname {
        ServerNames::Any
    } else {
        names
    };
    Ok(Dialer::new(
        tls.then(|| ClientTls::new(ca, cert, key, names))
            .transpose()?,
        patience(settings.timeout),
    ))
}

pub(super) type Password = Reloading<Option<String>, FileError, 1>;

/// What `file` holds each time that it is asked for, or without a file `fixed`.
pub(super) fn password(
    file: Option<PathBuf>,
    fixed: Option<String>,
) -> Result<Password, FileError> {
    Reloading::new([file], move |[file]| {
        file.as_ref()
            .map_or(Ok(fixed.clone()), |file| Ok(Some(file.password()?.into())))
    })
}
