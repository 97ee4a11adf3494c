//! Envoy's rate limit service, called directly and through a real Envoy.

mod envoy;
mod replies;
