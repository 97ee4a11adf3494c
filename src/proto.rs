//! The protobuf messages of Envoy's rate limit and quota services.
//!
//! `build.rs` generates them from `proto/`. Keys and values are `bytes` here where Envoy has
//! `string`, so that one which is not UTF-8 does not fail its call.

pub(crate) mod codec;
pub(crate) mod size;

#[allow(clippy::all, dead_code, missing_docs, unreachable_pub)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/rls.rs"));
}

pub(crate) use generated::envoy::config::core::v3::*;
pub(crate) use generated::envoy::extensions::common::ratelimit::v3::*;
pub(crate) use generated::envoy::service::rate_limit_quota::v3 as quota;
pub(crate) use generated::envoy::service::ratelimit::v3::*;

/// The same messages and services, described for gRPC reflection.
pub(crate) const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rls.descriptors"));
