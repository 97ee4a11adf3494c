//! Black-box tests: the real binary, real servers and a real Envoy, all on loopback. `tests/run` installs them.
//!
//! They form one binary so that the dependencies link once.

#[path = "../servers/mod.rs"]
mod servers;
mod support;

mod accuracy;
mod cas;
mod compat;
mod connections;
mod console;
mod counting;
mod deploy;
mod envoy;
mod failures;
mod holds;
mod http_api;
mod keys;
mod layers;
mod library;
mod lifecycle;
mod limits;
mod logs;
mod metrics;
mod outage;
mod prefetch;
mod redis;
mod replies;
mod rlqs;
mod rules;
mod tls;
mod traces;
