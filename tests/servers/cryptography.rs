//! The TLS provider of the clients that talk to test servers.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// Also makes it the process's default, without which reqwest builds no client.
#[allow(deprecated, reason = "it is the provider that weir uses")]
pub(crate) fn cryptography() -> Arc<CryptoProvider> {
    _ = rustls::crypto::ring::default_provider().install_default();
    CryptoProvider::get_default().unwrap().clone()
}
