//! The tower layer, under axum and under a tonic server.

use std::net::SocketAddr;
use std::sync::mpsc::{Receiver, channel};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::ConnectInfo;
use http::request::Builder;
use http::{HeaderName, Request, Response};
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceExt;
use weir::{ErrorKind, Limit, Limiter, RateLimitLayer, Store};

use super::{HOUR, failing_store, open};
use crate::support::http::Reply;

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

fn hourly(count: u64) -> Limiter {
    on(&open("memory://"), count)
}

fn on(store: &Store, count: u64) -> Limiter {
    store
        .limiter("api", Limit::sliding_log(count, HOUR))
        .unwrap()
}

fn behind(layer: RateLimitLayer) -> Router {
    Router::new().fallback(async || "hello").layer(layer)
}

fn with_errors(layer: RateLimitLayer) -> (Router, Receiver<ErrorKind>) {
    let (sender, errors) = channel();
    (
        behind(layer.on_error(move |error| sender.send(error.kind()).unwrap())),
        errors,
    )
}

fn with_key(key: &[u8]) -> Builder {
    Request::get("/").header(API_KEY, key)
}

async fn send(app: &Router, request: Builder) -> Reply {
    let (head, body) = app
        .clone()
        .oneshot(request.body(Body::empty()).unwrap())
        .await
        .unwrap()
        .into_parts();
    let body = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
    Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        body,
    }
}

#[tokio::test]
async fn a_header_is_counted_and_the_reply_says_where_it_stands() {
    let app = behind(RateLimitLayer::by_header(hourly(2), API_KEY));
    let first = send(&app, with_key(b"alice")).await;
    assert_eq!(
        (
            first.status,
            first.body.as_str(),
            first.header("retry-after")
        ),
        (200, "hello", None)
    );
    let headers = ["limit", "remaining", "reset", "algorithm"]
        .map(|name| first.header(&format!("x-ratelimit-{name}")));
    assert_eq!(headers, ["2", "1", "3600", "sliding_log"].map(Some));

    assert_eq!(send(&app, with_key(b"alice")).await.status, 200);
    let denied = send(&app, with_key(b"alice")).await;
    assert_eq!(
        (denied.status, denied.body.as_str()),
        (429, "rate limit exceeded\n")
    );
    assert_eq!(denied.header("x-ratelimit-remaining"), Some("0"));
    assert!((3500..=3600).contains(&denied.header("retry-after").unwrap().parse().unwrap()));
    assert_eq!(
        send(&app, with_key(b"\xff"))
            .await
            .header("x-ratelimit-remaining"),
        Some("1")
    );

    for request in [Request::get("/"), with_key(b"")] {
        let reply = send(&app, request).await;
        assert_eq!(
            (reply.status, reply.body.as_str()),
            (400, "the header x-api-key is required\n")
        );
    }
}

#[tokio::test]
async fn peers_are_counted_by_ipv4_address_and_by_ipv6_network() {
    let app = behind(RateLimitLayer::by_peer(hourly(1)));
    for (peer, status) in [
        ("192.0.2.1:1", 200),
        ("192.0.2.1:2", 429),
        ("[::ffff:192.0.2.1]:1", 429),
        ("[::ffff:192.0.2.2]:1", 200),
        ("[2001:db8:0:1::1]:1", 200),
        ("[2001:db8:0:1:ffff::2]:1", 429),
        ("[2001:db8:0:0::1]:1", 200),
    ] {
        let request = Request::get("/").extension(ConnectInfo(peer.parse::<SocketAddr>().unwrap()));
        assert_eq!(send(&app, request).await.status, status, "{peer}");
    }
    let [proxy, client] =
        ["192.0.2.1:1", "192.0.2.9:1"].map(|peer| peer.parse::<SocketAddr>().unwrap());
    assert_eq!(
        send(
            &app,
            Request::get("/")
                .extension(ConnectInfo(proxy))
                .extension(client)
        )
        .await
        .status,
        200
    );
}

#[tokio::test]
async fn a_server_that_gives_no_peer_is_an_error_even_when_failing_open() {
    let (app, errors) = with_errors(RateLimitLayer::by_peer(hourly(1)).fail_open());
    assert_eq!(send(&app, Request::get("/")).await.status, 500);
    assert_eq!(errors.try_recv(), Ok(ErrorKind::Configuration));
}

#[tokio::test]
async fn a_function_chooses_the_key_and_another_exempts_requests() {
    let key = |request: &http::request::Parts| request.uri.query().map(str::to_owned);
    let app = behind(
        RateLimitLayer::by_function(hourly(1), key).skip_if(|request| request.method.is_safe()),
    );
    for (method, path, status) in [
        ("POST", "/?a", 200),
        ("POST", "/?a", 429),
        ("POST", "/?b", 200),
        ("POST", "/", 400),
        ("GET", "/?a", 200),
        ("GET", "/", 200),
    ] {
        assert_eq!(
            send(&app, Request::builder().method(method).uri(path))
                .await
                .status,
            status,
            "{method} {path}"
        );
    }
}

#[tokio::test]
async fn a_custom_denial_keeps_its_body_and_gains_the_headers() {
    for (given, sent) in [(200, 429), (403, 403)] {
        let app = behind(RateLimitLayer::by_header(hourly(0), API_KEY).on_denied(
            move |decision| {
                let body = format!("{{\"wait\":{}}}", decision.retry_after().unwrap().as_secs());
                Response::builder()
                    .status(given)
                    .header("content-type", "application/json")
                    .body(body)
                    .unwrap()
            },
        ));
        let reply = send(&app, with_key(b"alice")).await;
        assert_eq!(
            (reply.status, reply.body.as_str()),
            (sent, r#"{"wait":3600}"#)
        );
        assert_eq!(
            ["content-type", "retry-after"].map(|name| reply.header(name)),
            ["application/json", "3600"].map(Some)
        );
    }
}

#[tokio::test]
async fn a_failed_store_closes_the_layer_unless_it_fails_open() {
    let (_redis, store) = failing_store();
    let closed = RateLimitLayer::by_header(on(&store, 1), API_KEY);
    for (layer, status, body) in [
        (closed.clone(), 503, "the rate limit cannot be checked\n"),
        (closed.fail_open(), 200, "hello"),
    ] {
        let (app, errors) = with_errors(layer);
        let reply = send(&app, with_key(b"alice")).await;
        assert_eq!(
            (
                reply.status,
                reply.body.as_str(),
                reply.header("x-ratelimit-limit")
            ),
            (status, body, None)
        );
        assert_eq!(errors.try_iter().collect::<Vec<_>>(), [ErrorKind::Store]);
    }
}

#[tokio::test]
async fn the_limit_header_of_a_bucket_is_its_burst() {
    let bucket = open("memory://").limiter("bucket", Limit::token_bucket(2, HOUR, 10));
    let app = behind(RateLimitLayer::by_header(bucket.unwrap(), API_KEY));
    let reply = send(&app, with_key(b"alice")).await;
    assert_eq!(reply.header("x-ratelimit-limit"), Some("10"));
    assert_eq!(reply.header("x-ratelimit-remaining"), Some("9"));
}

#[tokio::test]
async fn of_nested_layers_the_tighter_sets_the_headers() {
    for (inner, outer) in [(1, 9), (9, 1)] {
        let [inner, outer] =
            [inner, outer].map(|count| RateLimitLayer::by_header(hourly(count), API_KEY));
        let app = behind(inner).layer(outer);
        for status in [200, 429] {
            let reply = send(&app, with_key(b"alice")).await;
            assert_eq!(
                (reply.status, reply.header("x-ratelimit-limit")),
                (status, Some("1"))
            );
        }
    }
}

/// A client of a tonic server that has the health service behind the layer.
async fn grpc_behind(layer: RateLimitLayer) -> HealthClient<Channel> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let (_, health) = tonic_health::server::health_reporter();
    tokio::spawn(
        Server::builder()
            .layer(layer)
            .add_service(health)
            .serve_with_incoming(incoming),
    );
    HealthClient::new(Channel::from_shared(url).unwrap().connect().await.unwrap())
}

#[tokio::test]
async fn a_grpc_client_sees_grpc_statuses() {
    let layer =
        RateLimitLayer::by_peer(hourly(2)).on_denied(|_| Response::new("not for gRPC".into()));
    let mut client = grpc_behind(layer).await;
    let first = client.check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(first.metadata().get("x-ratelimit-remaining").unwrap(), "1");
    let mut stream = client
        .watch(HealthCheckRequest::default())
        .await
        .unwrap()
        .into_inner();
    assert_eq!(stream.message().await.unwrap(), Some(first.into_inner()));

    let denied = client
        .check(HealthCheckRequest::default())
        .await
        .unwrap_err();
    assert_eq!(
        (denied.code(), denied.message()),
        (Code::ResourceExhausted, "rate limit exceeded")
    );
    let number = |name| {
        denied
            .metadata()
            .get(name)
            .unwrap()
            .to_str()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    assert_eq!(
        number("retry-after"),
        number("grpc-retry-pushback-ms").div_ceil(1000)
    );

    let (_redis, store) = failing_store();
    for (layer, code) in [
        (
            RateLimitLayer::by_header(hourly(1), API_KEY),
            Code::InvalidArgument,
        ),
        (RateLimitLayer::by_peer(on(&store, 1)), Code::Unavailable),
    ] {
        assert_eq!(
            grpc_behind(layer)
                .await
                .check(HealthCheckRequest::default())
                .await
                .unwrap_err()
                .code(),
            code
        );
    }
}

#[tokio::test]
async fn ietf_headers_are_an_option() {
    let layer = || RateLimitLayer::by_header(hourly(1), API_KEY);
    assert_eq!(
        send(&behind(layer()), with_key(b"alice"))
            .await
            .header("ratelimit"),
        None
    );
    let app = behind(layer().ietf_headers());
    for status in [200, 429] {
        let reply = send(&app, with_key(b"alice")).await;
        assert_eq!(
            (reply.status, reply.header("ratelimit-policy")),
            (status, Some(r#""1-per-3600s";q=1;w=3600"#))
        );
        assert!(
            reply
                .header("ratelimit")
                .unwrap()
                .starts_with(r#""1-per-3600s";r=0;t=3"#),
            "{reply:?}"
        );
    }
}

#[tokio::test]
async fn a_slot_is_kept_until_the_body_ends_or_is_dropped() {
    let redis = crate::servers::Redis::start();
    for store in [open("memory://"), open(&redis.url())] {
        let limiter = store.limiter("api", Limit::concurrent(2, HOUR)).unwrap();
        let app = behind(RateLimitLayer::by_header(limiter.clone(), API_KEY));
        let start = async || {
            app.clone()
                .oneshot(with_key(b"alice").body(Body::empty()).unwrap())
                .await
                .unwrap()
        };
        let in_flight = async || limiter.usage("alice").await.unwrap().unwrap().used;

        let read = start().await;
        let dropped = start().await;
        let denied = send(&app, with_key(b"alice")).await;
        assert_eq!(
            (
                denied.status,
                denied.header("retry-after"),
                in_flight().await
            ),
            (429, Some("1"), 2)
        );
        drop(dropped);
        assert_eq!(in_flight().await, 1);
        let mut body = read.into_body().into_data_stream();
        while futures_util::StreamExt::next(&mut body).await.is_some() {}
        assert_eq!(in_flight().await, 0);

        // A client that leaves before there is a response.
        let stuck = Router::new()
            .fallback(std::future::pending::<()>)
            .layer(RateLimitLayer::by_header(limiter.clone(), API_KEY));
        let call = tokio::spawn(stuck.oneshot(with_key(b"alice").body(Body::empty()).unwrap()));
        while in_flight().await == 0 {
            tokio::task::yield_now().await;
        }
        call.abort();
        assert!(call.await.is_err() && in_flight().await == 0);
    }
}

#[tokio::test]
async fn a_grpc_stream_keeps_its_slot() {
    let limiter = open("memory://")
        .limiter("api", Limit::concurrent(1, HOUR))
        .unwrap();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let (_reporter, health) = tonic_health::server::health_reporter();
    let mut server = Server::builder().layer(RateLimitLayer::by_peer(limiter));
    tokio::spawn(server.add_service(health).serve_with_incoming(incoming));
    let mut client = HealthClient::new(Channel::from_shared(url).unwrap().connect().await.unwrap());

    let stream = client.watch(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(
        client
            .check(HealthCheckRequest::default())
            .await
            .unwrap_err()
            .code(),
        Code::ResourceExhausted
    );
    drop(stream);
    let freed = async { while client.check(HealthCheckRequest::default()).await.is_err() {} };
    tokio::time::timeout(crate::support::wait::TEST_TIMEOUT, freed)
        .await
        .unwrap();
}
