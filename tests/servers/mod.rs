//! Real servers on loopback, each stopped when its value is dropped.
//!
//! Both the integration tests and the library's own tests include this module, so it names neither crate.

// Each of the two uses a different part.
#![allow(dead_code, unused_imports)]

mod cluster;
mod cryptography;
mod memcached;
mod mongodb;
mod nutcracker;
mod port;
mod process;
mod redis;
mod sentinel;

use std::time::{Duration, Instant};

pub(crate) use self::cluster::Cluster;
pub(crate) use self::cryptography::cryptography;
pub(crate) use self::memcached::Memcached;
pub(crate) use self::mongodb::Mongodb;
pub(crate) use self::nutcracker::Nutcracker;
pub(crate) use self::port::free_port;
pub(crate) use self::process::{Process, find_program, program};
pub(crate) use self::redis::Redis;
pub(crate) use self::sentinel::Sentinels;

/// Polls until `condition` holds. The limit is generous, because tests share busy machines.
#[track_caller]
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
