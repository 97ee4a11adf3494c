//! Reaching other servers. It knows no protocol, and uses no other part of weir.
//!
//! A [`Dialer`] opens a connection, a [`Pipe`] carries commands over it, and a [`Breaker`] keeps one open and decides
//! when its server is down. Nothing here sends a command twice.

mod address;
mod breaker;
mod dial;
mod outage;
mod patience;
mod pipe;
mod pulse;
pub(crate) mod tls;

pub(crate) use address::{Address, HostPort};
#[cfg(test)]
pub(crate) use breaker::MAX_WAITING;
pub(crate) use breaker::{Breaker, NodeHealth, Server};
pub(crate) use dial::{Dialer, Dialled};
pub(crate) use outage::Outage;
pub(crate) use patience::{patience, patiently};
pub(crate) use pipe::{Pipe, Unanswered};
pub(crate) use pulse::Pulse;
