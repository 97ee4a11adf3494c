//! Reaching other servers.

pub(crate) mod tls;
