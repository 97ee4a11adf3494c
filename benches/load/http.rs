//! Load over HTTP/1.1 keep-alive, from one thread, with a connection for each call in flight.

use std::io;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::workload::{DOMAIN, Results, Workload};

/// The header of a [`page`] request that holds the value to count by.
pub(crate) const VALUE_HEADER: &str = "x-client";

/// Writes the request for an entry's key and value.
pub(crate) type RequestWriter = fn(&str, &str) -> String;

pub(crate) fn check(key: &str, value: &str) -> String {
    let body =
        format!(r#"{{"domain":"{DOMAIN}","entries":[{{"key":"{key}","value":"{value}"}}]}}"#);
    format!(
        "POST /check HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// For a proxy in front of an application.
pub(crate) fn page(_key: &str, value: &str) -> String {
    format!("GET / HTTP/1.1\r\nhost: localhost\r\n{VALUE_HEADER}: {value}\r\n\r\n")
}

pub(crate) fn run(
    port: u16,
    workload: &Workload,
    duration: Duration,
    write_request: RequestWriter,
) -> Results {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()
        .unwrap();
    let end = Instant::now() + duration;
    let connections = (0..workload.connections * workload.in_flight as u64)
        .map(|_| drive(port, workload, end, write_request));
    Results::sum(
        runtime
            .block_on(try_join_all(connections))
            .expect("a connection failed"),
    )
}

async fn drive(
    port: u16,
    workload: &Workload,
    end: Instant,
    write_request: RequestWriter,
) -> io::Result<Results> {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).await?;
    socket.set_nodelay(true)?;
    let mut results = Results::default();
    let mut value = String::new();
    let mut reply = Vec::with_capacity(4096);
    let key = workload.entry_keys[0];
    for number in workload.numbers(0) {
        value.clear();
        (workload.write_value)(number, &mut value);
        let request = write_request(key, &value);
        let sent = Instant::now();
        socket.write_all(request.as_bytes()).await?;
        reply.clear();
        while reply_length(&reply).is_none_or(|length| reply.len() < length) {
            if socket.read_buf(&mut reply).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let allowed = match &reply[.."HTTP/1.1 200".len()] {
            b"HTTP/1.1 200" => Some(true),
            b"HTTP/1.1 429" => Some(false),
            _ => None,
        };
        results.record(allowed, sent.elapsed());
        if sent >= end {
            break;
        }
    }
    Ok(results)
}

/// Head and body together, once the head has arrived.
fn reply_length(reply: &[u8]) -> Option<usize> {
    let head = str::from_utf8(&reply[..memmem::find(reply, b"\r\n\r\n")? + 4]).unwrap();
    let body = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "))
        .expect("a content-length");
    Some(head.len() + body.parse::<usize>().unwrap())
}
