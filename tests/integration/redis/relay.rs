//! A TCP load balancer with one server behind it, which can be changed, and which can lose a reply.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::SeqCst};
use std::thread;

use crate::servers::Redis;

pub(super) struct Relay {
    pub url: String,
    port: Arc<AtomicU16>,
    lose: Arc<AtomicBool>,
}

impl Relay {
    pub(super) fn to(redis: &Redis) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let relay = Self { url, port: Arc::new(redis.port.into()), lose: Arc::default() };
        let (port, lose) = (relay.port.clone(), relay.lose.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (port, lose) = (port.load(SeqCst), lose.clone());
                thread::spawn(move || carry(&client, port, &lose));
            }
        });
        relay
    }

    /// Open connections stay where they are.
    pub(super) fn point_at(&self, redis: &Redis) {
        self.port.store(redis.port, SeqCst);
    }

    /// Hangs up in place of passing on a script's next reply.
    pub(super) fn lose_next_reply(&self) {
        self.lose.store(true, SeqCst);
    }
}

fn carry(mut client: &TcpStream, port: u16, lose: &AtomicBool) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port))?;
    let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
    let mut buffer = [0; 4096];
    loop {
        let length = server.read(&mut buffer).unwrap_or(0);
        let reply = &buffer[..length];
        if reply.is_empty() || (reply.contains(&b'$') && lose.swap(false, SeqCst)) {
            return client.shutdown(Shutdown::Both);
        }
        client.write_all(reply)?;
    }
}
