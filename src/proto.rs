//! The types that `build.rs` generates from `proto/`.

#[allow(clippy::all, dead_code, missing_docs, unreachable_pub)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/rls.rs"));
}

pub(crate) use generated::envoy::config::core::v3::*;
pub(crate) use generated::envoy::extensions::common::ratelimit::v3::*;
pub(crate) use generated::envoy::service::rate_limit_quota::v3 as quota;
pub(crate) use generated::envoy::service::ratelimit::v3::*;

/// For reflection.
pub(crate) const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rls.descriptors"));
