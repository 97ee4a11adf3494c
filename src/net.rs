//! Reaching other servers. It knows no protocol, and uses no other part of weir.

mod address;
pub(crate) mod tls;

pub(crate) use address::{Address, HostPort};
