//! TLS from PEM files that may be replaced while the process runs.
//!
//! Each handshake uses what the files hold at that moment. While they do not make a usable whole, as halfway
//! through a swap, it uses the last set that did.

mod client;
mod pem;
mod reloading;
mod server;

use std::path::PathBuf;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;

pub(crate) use client::{ClientTls, ServerNames};
pub(crate) use reloading::{FileError, Reloading};
pub(crate) use server::{ServerTls, TlsStream};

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

/// Named at each use, because a program that embeds weir may have another default, or none.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but unlike aws-lc it builds with cargo and cc alone"
)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
