//! A TCP relay that makes a server seem far away: it passes all bytes on, each way, after a delay.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

pub(crate) struct Distant {
    /// `host:port`
    pub address: String,
    round_trip_ms: Arc<AtomicU64>,
}

impl Distant {
    /// It starts with no delay.
    pub(crate) fn of(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let distant = Self {
            address: listener.local_addr().unwrap().to_string(),
            round_trip_ms: Arc::default(),
        };
        let round_trip_ms = distant.round_trip_ms.clone();
        thread::spawn(move || -> io::Result<()> {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(("127.0.0.1", port))?;
                forward(
                    client.try_clone()?,
                    server.try_clone()?,
                    round_trip_ms.clone(),
                );
                forward(server, client, round_trip_ms.clone());
            }
            Ok(())
        });
        distant
    }

    pub(crate) fn set_round_trip(&self, time: Duration) {
        self.round_trip_ms.store(time.as_millis() as u64, SeqCst);
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, round_trip_ms: Arc<AtomicU64>) {
    let (sender, receiver) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut buffer = [0; 65_536];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let due = Instant::now() + Duration::from_millis(round_trip_ms.load(SeqCst)) / 2;
            _ = sender.send((due, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        to.set_nodelay(true)?;
        for (due, bytes) in receiver {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Both)
    });
}
