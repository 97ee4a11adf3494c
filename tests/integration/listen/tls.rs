//! TLS on the listeners.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use serde_json::json;

use crate::support::certificates::{Authority, Identity};
use crate::support::envoy::Envoy;
use crate::support::grpc::Client;
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::{descriptor, request};

const RULES: &str = "
domain: demo
descriptors:
  - { key: api_key, rate_limit: { unit: year, requests_per_unit: 2 } }
";

fn with_tls(authority: &Authority) -> Launch {
    let Identity { certificate, key } = authority.issue(&["localhost"]);
    let launch = Weir::serve(RULES)
        .file("tls.crt", certificate)
        .file("tls.key", key);
    launch
        .flag("--grpc-tls-cert", "tls.crt")
        .flag("--grpc-tls-key", "tls.key")
}

fn with_mutual_tls(authority: &Authority) -> Launch {
    with_tls(authority)
        .file("ca.crt", authority.pem())
        .flag("--grpc-tls-client-ca", "ca.crt")
}

fn answers(client: Result<Client, tonic::Status>) -> bool {
    client
        .and_then(|client| client.call(&request("demo", [descriptor("no rule", "a")])))
        .is_ok()
}

fn admits(weir: &Weir, trusted: &Authority, identity: Option<&Identity>) -> bool {
    answers(Client::connect_tls(
        &weir.grpc,
        trusted.client_config(identity),
    ))
}

#[test]
fn a_tls_listener_refuses_plain_text_and_is_not_held_up_by_a_silent_client() {
    let authority = Authority::new("ours");
    let weir = with_tls(&authority).flag("--workers", "1").start();
    let _silent = TcpStream::connect(&weir.grpc).unwrap();
    assert!(!answers(Client::try_connect(&weir.grpc)));
    assert!(admits(&weir, &authority, None));
}

#[test]
fn mutual_tls_admits_only_clients_of_its_authority() {
    let ours = Authority::new("ours");
    let theirs = Authority::new("theirs");
    let weir = with_mutual_tls(&ours).start();
    assert!(!admits(&weir, &ours, None));
    assert!(!admits(&weir, &ours, Some(&theirs.issue(&["envoy"]))));
    assert!(admits(&weir, &ours, Some(&ours.issue(&["envoy"]))));
}

#[test]
fn refused_handshakes_are_all_counted_and_seldom_logged() {
    let authority = Authority::new("ours");
    let weir = with_mutual_tls(&authority).start();
    drop(TcpStream::connect(&weir.grpc).unwrap());
    assert!((0..3).all(|_| !admits(&weir, &authority, None)));
    eventually("they are counted", || {
        weir.get("/metrics")
            .body
            .contains("weir_tls_handshake_failures_total 3\n")
    });
    assert_eq!(
        weir.logs().matches("a TLS handshake was refused").count(),
        1
    );
}

#[test]
fn the_san_check_admits_only_the_named_clients() {
    let ours = Authority::new("ours");
    let theirs = Authority::new("theirs");
    let spiffe = "spiffe://example.test/ns/edge/sa/envoy";
    let launch = with_mutual_tls(&ours).flag("--grpc-tls-client-san", "envoy.example.test");
    let weir = launch.flag("--grpc-tls-client-san", spiffe).start();
    let admitted = |names: &[&str]| admits(&weir, &ours, Some(&ours.issue(names)));
    assert!(admitted(&["other.example.test", "envoy.example.test"]));
    assert!(admitted(&[spiffe]));
    for name in [
        "other.example.test",
        "envoy.example.test.evil.test",
        &format!("{spiffe}2"),
    ] {
        assert!(!admitted(&[name]), "{name}");
    }
    assert!(!admits(
        &weir,
        &ours,
        Some(&theirs.issue(&["envoy.example.test"]))
    ));
}

#[test]
fn replaced_files_serve_new_connections_and_leave_old_ones_open() {
    let old = Authority::new("old");
    let new = Authority::new("new");
    let old_client = old.issue(&["envoy"]);
    let new_client = new.issue(&["envoy"]);
    let weir = with_mutual_tls(&old).start();
    let established = Client::connect_tls(&weir.grpc, old.client_config(Some(&old_client)));
    assert!(answers(established.clone()));

    let server = new.issue(&["localhost"]);
    weir.write("tls.crt", server.certificate);
    assert!(
        admits(&weir, &old, Some(&old_client)),
        "a certificate without its key must not be used"
    );
    weir.write("tls.key", server.key);
    weir.write("ca.crt", new.pem());
    eventually("the new files are in use", || {
        admits(&weir, &new, Some(&new_client))
    });
    assert!(!admits(&weir, &new, Some(&old_client)));
    assert!(answers(established));
}

#[test]
fn tls_settings_that_cannot_work_stop_the_start() {
    let authority = Authority::new("ours");
    let refusals = [
        (
            with_tls(&authority).file("tls.key", authority.issue(&["localhost"]).key),
            "tls.key",
        ),
        (with_tls(&authority).file("tls.crt", "not PEM"), "tls.crt"),
        (with_mutual_tls(&authority).file("ca.crt", ""), "ca.crt"),
        (
            with_tls(&authority).flag("--grpc-tls-client-san", "envoy"),
            "--grpc-tls-client-ca",
        ),
        (
            Weir::serve(RULES)
                .file("ca.crt", authority.pem())
                .flag("--grpc-tls-client-ca", "ca.crt"),
            "--grpc-tls-cert",
        ),
    ];
    for (launch, cause) in refusals {
        let log = launch.refused();
        assert!(log.contains(cause), "{cause} is not named in: {log}");
    }
}

#[test]
fn envoy_connects_with_mutual_tls() {
    let authority = Authority::new("ours");
    let weir = with_mutual_tls(&authority)
        .flag("--grpc-tls-client-san", "envoy")
        .start();
    let Identity { certificate, key } = authority.issue(&["envoy"]);
    let context = json!({
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
        "common_tls_context": {
            "tls_certificates": [
                {
                    "certificate_chain": { "inline_string": certificate },
                    "private_key": { "inline_string": key },
                },
            ],
            "validation_context": { "trusted_ca": { "inline_string": authority.pem() } },
        },
    });
    let cluster = json!({ "transport_socket": { "name": "tls", "typed_config": context } });
    let envoy = Envoy::in_front_of(&[&weir.grpc])
        .cluster(&cluster.to_string())
        .start();
    assert_eq!(
        [(); 3].map(|()| envoy.get("/", &[("x-api-key", "alice")]).status),
        [200, 200, 429]
    );
}

/// Sends one request over TLS, offering both versions of HTTP as a browser does.
fn https(address: &str, trusted: &Authority, request_line: &str, body: &str) -> String {
    let mut config = trusted.client_config(None);
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    let name = "localhost".try_into().unwrap();
    let connection = rustls::ClientConnection::new(Arc::new(config), name).unwrap();
    let mut stream = rustls::StreamOwned::new(connection, TcpStream::connect(address).unwrap());
    let length = body.len();
    let headers = format!("host: localhost\r\nconnection: close\r\ncontent-length: {length}");
    write!(stream, "{request_line} HTTP/1.1\r\n{headers}\r\n\r\n{body}").unwrap();
    assert_eq!(stream.conn.alpn_protocol(), Some(&b"http/1.1"[..]));
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn the_http_and_admin_listeners_serve_tls_and_nothing_else() {
    let authority = Authority::new("ours");
    let weir = with_tls(&authority)
        .flag("--http-tls-cert", "tls.crt")
        .flag("--http-tls-key", "tls.key")
        .flag("--admin-tls-cert", "tls.crt")
        .flag("--admin-tls-key", "tls.key")
        .start();
    let subject = r#"{"domain": "demo", "entries": [{"key": "api_key", "value": "a"}]}"#;
    let checked = https(&weir.http, &authority, "POST /check", subject);
    assert!(checked.contains("x-ratelimit-remaining: 1"), "{checked}");
    let reset = https(&weir.admin, &authority, "POST /reset", subject);
    assert!(reset.contains(r#""cleared":true"#), "{reset}");
    weir.wait_for_log("caller=\"127.0.0.1:");
    for url in [weir.http_url("/healthcheck"), weir.admin_url("/config")] {
        assert!(http::try_send(http::build("GET", &url)).is_err(), "{url}");
    }
}
