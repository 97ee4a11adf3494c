//! Ports for servers that cannot be given port 0, or that must come back on the same port.
//!
//! They lie below the ephemeral range, so no outgoing connection takes one. A test run owns a block of ports
//! by listening on the block's first port until it exits, and hands out each of the others once.

use std::net::TcpListener;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

const PORTS: Range<u16> = 20_000..32_000;
const BLOCK: u16 = 50;

struct Owned {
    claims: Vec<TcpListener>,
    unused: Range<u16>,
}

static OWNED: Mutex<Owned> = Mutex::new(Owned {
    claims: Vec::new(),
    unused: 0..0,
});

/// A loopback port that nothing listens on, and that no other test is given.
pub(crate) fn free_port() -> u16 {
    let listen = |port| TcpListener::bind(("127.0.0.1", port)).ok();
    let mut owned = OWNED.lock().unwrap_or_else(PoisonError::into_inner);
    loop {
        // A listener could leak into a child that another thread is starting, and hold the port a moment longer.
        // The server that gets the port takes longer than that to start.
        if let Some(port) = owned.unused.find(|&port| listen(port).is_some()) {
            return port;
        }
        let (first, claim) = PORTS
            .step_by(BLOCK.into())
            .find_map(|first| Some((first, listen(first)?)))
            .expect("a free block of ports");
        owned.claims.push(claim);
        owned.unused = first + 1..first + BLOCK;
    }
}
