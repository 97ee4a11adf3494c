//! The listeners: their connections, TLS, and the limits on what a client may take.

mod connections;
mod limits;
mod tls;
