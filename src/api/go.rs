//! The Go service's HTTP routes.

use axum::Router;

use super::Context;
use super::grpc::ReplySettings;

/// For the HTTP listener.
pub(crate) fn http_router(_context: &Context, _replies: &ReplySettings) -> Router {
    Router::new()
}

/// For the admin listener.
pub(crate) fn debug_router(_context: &Context) -> Router {
    Router::new()
}
