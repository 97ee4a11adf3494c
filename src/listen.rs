//! Listening sockets, and the limits on what their clients may take: file descriptors, memory and
//! time.
//!
//! No client can take so much of these that another client, a health probe or the store goes
//! without. A connection passes through the parts in this order:
//!
//! 1. A [`Listener`] accepts it.
//! 2. The [`ConnectionLimit`] gives it a [`Permit`], and closes idle connections if none is free.
//! 3. A [`TimedSocket`] reads it in turns, and notes when its bytes arrive.
//! 4. A [`ClientSocket`] fails if a request's headers stall.
//! 5. On the gRPC listener, an [`Http2Connection`] runs its calls.
//! 6. A [`RequestBody`] limits the pauses and the memory of each request's body.
//!
//! Nothing here knows what a request means. `serve::connections` joins these parts to the routes.

mod arrival;
mod body;
mod http2;
mod listener;
mod peer;
mod socket;
mod unfinished;

pub(crate) use arrival::TimedSocket;
pub(crate) use body::{GRPC_PREFIX_BYTES, RequestBody};
pub(crate) use http2::{Http2Connection, Responder, refuse, send_response, unless_reset};
pub(crate) use listener::{Accepted, Listener};
pub(crate) use peer::{ConnectionLimit, Peer, Permit};
pub(crate) use socket::ClientSocket;
pub(crate) use unfinished::ReadError;
