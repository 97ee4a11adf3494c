//! Which store to use, and how to reach it.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::url::{Secret, StoreUrl};

/// The `--store` flags of the same names say what each field means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoreSettings {
    pub url: StoreUrl,
    pub timeout: Duration,
    pub max_keys: usize,
    pub store_password_file: Option<PathBuf>,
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
