//! Each kind of store, on real servers.

mod cas;
mod keys;
mod memcached;
#[cfg(feature = "mongodb")]
mod on_mongodb;
mod redis;
mod transactions;
