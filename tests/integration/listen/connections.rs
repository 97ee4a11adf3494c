//! The gRPC listener: its transports, its discovery services, and how long a connection lasts.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::servers::{Redis, program};
use crate::support::grpc::{Call, Client};
use crate::support::wait::{TEST_TIMEOUT, eventually};
use crate::support::weir::Weir;
use crate::support::wire::{descriptor, request};

const RULES: &str =
    "domain: test\ndescriptors: [{ key: user, rate_limit: { unit: year, requests_per_unit: 2 } }]";

fn send_hits(client: &Client, users: std::ops::Range<u32>) -> Vec<Call> {
    users
        .map(|user| {
            client
                .send(&request("test", [descriptor("user", user.to_string())]))
                .unwrap()
        })
        .collect()
}

/// Needs no store. Streams are read in order, so its answer shows that the earlier calls have
/// arrived.
fn round_trip(client: &Client) {
    assert!(client.hit("test", descriptor("no rule", "a")).allowed());
}

#[test]
fn a_unix_socket_serves_calls_and_health_and_is_reused_after_a_crash() {
    let folder = tempfile::tempdir().unwrap();
    let address = format!("unix:{}/weir.sock", folder.path().display());
    for _ in 0..2 {
        let weir = Weir::serve(RULES).flag("--grpc-addr", &address).start();
        assert_eq!(weir.grpc, address);
        assert!(weir.client().serving("").unwrap());
        assert_eq!(
            weir.client().hit("test", descriptor("user", "a")).verdict(),
            (true, 1)
        );
    }
}

#[test]
fn an_address_in_use_is_named_and_left_to_its_owner() {
    let folder = tempfile::tempdir().unwrap();
    for address in [
        "127.0.0.1:0".to_owned(),
        format!("unix:{}/weir.sock", folder.path().display()),
    ] {
        let owner = Weir::serve(RULES).flag("--grpc-addr", &address).start();
        let log = Weir::serve(RULES)
            .flag("--grpc-addr", &owner.grpc)
            .refused();
        assert!(
            log.contains(owner.grpc.trim_start_matches("unix:")),
            "{log}"
        );
        round_trip(&owner.client());
    }
}

#[test]
fn grpcurl_needs_no_proto_file() {
    let weir = Weir::serve(RULES).start();
    let grpcurl = |data: Value, words: &str| {
        let mut command = Command::new(program("grpcurl"));
        let output = command
            .args(["-plaintext", "-d", &data.to_string(), &weir.grpc, words])
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    };
    let service = "envoy.service.ratelimit.v3.RateLimitService";
    assert!(grpcurl(json!({}), "list").contains(service));
    assert!(grpcurl(json!({}), "grpc.health.v1.Health/Check").contains(r#""SERVING""#));

    // Written as for the Go service: plain text, although the values travel as bytes.
    let call = json!({
        "domain": "test",
        "descriptors": [{ "entries": [{ "key": "user", "value": "alice" }] }],
    });
    let reply: Value =
        serde_json::from_str(&grpcurl(call, &format!("{service}/ShouldRateLimit"))).unwrap();
    assert_eq!(reply["overallCode"], "OK");
    assert_eq!(
        reply["statuses"][0]["currentLimit"],
        json!({ "requestsPerUnit": 2, "unit": "YEAR" })
    );
    assert_eq!(
        weir.client()
            .hit("test", descriptor("user", "alice"))
            .verdict(),
        (true, 0)
    );
}

#[test]
fn one_connection_carries_1024_calls_at_once() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES)
        .store(&redis.url())
        .flag("--on-store-failure", "error")
        .start();
    let client = weir.client();
    round_trip(&client);
    assert!(client.max_streams() >= 1024);
    redis.process.freeze();
    let waiting = send_hits(&client, 0..1023);
    round_trip(&client);
    redis.process.thaw();
    for call in waiting {
        assert_eq!(call.answer().unwrap().verdict(), (true, 1));
    }
}

#[test]
fn a_storm_of_reset_streams_after_a_stall_keeps_the_connection() {
    let weir = Weir::serve(RULES).start();
    let client = weir.client();
    round_trip(&client);
    weir.process.freeze();
    for _ in 0..10 {
        let calls = send_hits(&client, 0..500);
        // As Envoy's timeout does, this lets the calls reach the socket before their resets.
        sleep(Duration::from_millis(50));
        for call in calls {
            call.reset();
        }
    }
    weir.process.thaw();
    assert_eq!(
        client.hit("test", descriptor("user", "after")).verdict(),
        (true, 1)
    );
    assert!(!client.is_closed());
}

#[test]
fn an_idle_connection_is_pinged_and_kept_only_if_it_answers() {
    const PING: u8 = 6;
    let weir = Weir::serve(RULES).flag("--keepalive", "3s").start();
    let answering = weir.client();
    round_trip(&answering);

    let mut socket = TcpStream::connect(&weir.grpc).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT / 2)).unwrap();
    // The preface, then an empty SETTINGS frame.
    socket
        .write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")
        .unwrap();
    let mut head = [0; 9];
    while head[3] != PING {
        socket.read_exact(&mut head).expect("a ping");
        socket
            .read_exact(&mut vec![0; u16::from_be_bytes([head[1], head[2]]).into()])
            .unwrap();
    }
    socket
        .read_to_end(&mut Vec::new())
        .expect("weir closes the connection");
    round_trip(&answering);
}

#[test]
fn an_old_connection_finishes_its_calls_and_closes() {
    let redis = Redis::start();
    let launch = Weir::serve(RULES)
        .store(&redis.url())
        .flag("--on-store-failure", "error");
    let weir = launch.flag("--max-connection-age", "3s").start();
    redis.process.freeze();
    let client = weir.client();
    let waiting = send_hits(&client, 0..1).remove(0);
    eventually("the connection takes no new call", || {
        client.serving("").is_err()
    });
    redis.process.thaw();
    assert_eq!(waiting.answer().unwrap().verdict(), (true, 1));
    eventually("the connection closes", || client.is_closed());
    round_trip(&weir.client());
}
