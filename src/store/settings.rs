//! The settings of a store: its URL, its timeout, and the files that hold its certificates and
//! password.
//!
//! Each shared store gets its [`Dialer`] from here. The files are read again for each connection,
//! so secrets can be rotated without a restart.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::url::{Secret, StoreUrl};
use crate::net::tls::{ClientTls, ServerNames};
use crate::net::{Dialer, HostPort, ping_timeout};

/// The `--store` flags of the same names say what each field means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoreSettings {
    pub url: StoreUrl,
    pub timeout: Duration,
    pub max_keys: usize,
    pub store_password_file: Option<PathBuf>,
    /// For Redis, a file that holds `password` or `user:password`, in place of any other login. It
    /// has no flag: it is the Go service's `REDIS_AUTH_FILE`.
    pub login_file: Option<PathBuf>,
    pub store_tls_ca: Option<PathBuf>,
    pub store_tls_cert: Option<PathBuf>,
    pub store_tls_key: Option<PathBuf>,
    pub store_tls_skip_hostname: bool,
    pub store_sentinel_user: Option<String>,
    pub store_sentinel_password: Option<Secret>,
    pub store_sentinel_password_file: Option<PathBuf>,
}

impl StoreSettings {
    pub(crate) const TIMEOUTS: RangeInclusive<Duration> =
        Duration::from_millis(1)..=Duration::from_secs(3600);
}

impl Default for StoreSettings {
    fn default() -> Self {
        Self {
            url: StoreUrl::Memory,
            timeout: Duration::from_millis(100),
            max_keys: 1_000_000,
            store_password_file: None,
            login_file: None,
            store_tls_ca: None,
            store_tls_cert: None,
            store_tls_key: None,
            store_tls_skip_hostname: false,
            store_sentinel_user: None,
            store_sentinel_password: None,
            store_sentinel_password_file: None,
        }
    }
}

/// Why a store could never be reached with these settings, in words for an operator.
pub(crate) type ConnectError = Box<dyn std::error::Error + Send + Sync>;

/// The dialer for a store. `tls_scheme` is how its URL would ask for TLS. A server's certificate
/// may be for the host that is dialled, or for one of `hosts`.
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
    let names = if settings.store_tls_skip_hostname {
        ServerNames::Any
    } else {
        ServerNames::DialledOr(hosts.iter().map(|host| host.host.clone()).collect())
    };
    Ok(Dialer::new(
        tls.then(|| ClientTls::new(ca, cert, key, names))
            .transpose()?,
        ping_timeout(settings.timeout),
    ))
}
