//! A rate limit service for Envoy.

mod algorithm;
mod cli;
mod model;
mod rules;
mod source;
mod store;
mod tls;
