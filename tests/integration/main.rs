//! Black-box tests: the real binary, real servers and a real Envoy, all on loopback. `tests/run` installs them.
//!
//! They form one binary so that the dependencies link once.

#[path = "../servers/mod.rs"]
mod servers;
mod support;

mod cas;
mod compat;
mod console;
mod deploy;
mod envoy;
mod http_api;
mod library;
mod redis;
mod rules;
