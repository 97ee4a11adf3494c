//! The console.

use axum::Router;

use crate::api::Context;

/// Static pages, which need no token.
pub(super) fn pages() -> Router {
    Router::new()
}

/// Data routes, which are guarded as reads.
pub(super) fn router(_context: &Context) -> Router {
    Router::new()
}
