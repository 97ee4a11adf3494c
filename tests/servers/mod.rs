//! Real servers on loopback, each stopped when its value is dropped.
//!
//! The integration tests, the unit tests and the benchmark all include this module, so it uses
//! nothing of theirs.

// Each crate that includes this module uses a different part.
#![allow(dead_code, unused_imports)]

mod cluster;
mod memcached;
mod mongodb;
mod process;
mod redis;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::crypto::CryptoProvider;

pub(crate) use self::cluster::Cluster;
pub(crate) use self::memcached::Memcached;
pub(crate) use self::mongodb::Mongodb;
pub(crate) use self::process::{Process, find_program, free_port, program};
pub(crate) use self::redis::{Nutcracker, Redis, Sentinels};

/// Polls until `condition` holds. The limit is generous, because tests share busy machines.
#[track_caller]
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The TLS provider of the tests' clients. It is also made the process's default, without which
/// reqwest builds no client.
#[allow(deprecated, reason = "it is the provider that weir uses")]
pub(crate) fn cryptography() -> Arc<CryptoProvider> {
    _ = rustls::crypto::ring::default_provider().install_default();
    CryptoProvider::get_default().unwrap().clone()
}
