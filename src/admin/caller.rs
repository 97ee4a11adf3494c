//! Who asks for a change and why, for the audit log.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::extract::{ConnectInfo, FromRequestParts};
use http::request::Parts;

use crate::http_api::subject::ApiError;

/// Every replica keeps every override's reason in memory.
const MAX_REASON_BYTES: usize = 1024;

/// The peer's address. A header such as `X-Forwarded-For` is not read, since the caller could write anything in it.
pub(super) struct Peer(pub String);

impl<S: Sync> FromRequestParts<S> for Peer {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let peer = parts.extensions.get::<ConnectInfo<SocketAddr>>();
        Ok(Self(peer.map_or_else(
            || "unix socket".into(),
            |peer| peer.to_string(),
        )))
    }
}

pub(super) fn checked_reason(reason: Option<String>) -> Result<Option<String>, ApiError> {
    match reason {
        Some(text) if text.len() > MAX_REASON_BYTES => Err(ApiError::field(
            "reason",
            format!("is at most {MAX_REASON_BYTES} bytes"),
        )),
        reason => Ok(reason.filter(|text| !text.trim().is_empty())),
    }
}
