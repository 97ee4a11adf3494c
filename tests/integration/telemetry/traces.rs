//! OpenTelemetry traces, received over OTLP by a collector that the test plays.

use std::sync::Arc;

use axum::routing::post;
use bytes::Bytes;
use nix::sys::signal::Signal::SIGTERM;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, Span};
use parking_lot::Mutex;
use prost::Message;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};

use crate::servers::{Redis, cryptography, free_port};
use crate::support::certificates::{Authority, Identity};
use crate::support::envoy::Envoy;
use crate::support::grpc::RUNTIME;
use crate::support::wait::eventually_some;
use crate::support::weir::{Launch, Weir};
use crate::support::wire::descriptor;

const RULES: &str = "
domain: demo
descriptors:
  - { key: api_key, rate_limit: { unit: year, requests_per_unit: 99 } }
";
const PARENT: u64 = 0x00f0_67aa_0ba9_02b7;

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<ResourceSpans>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.0.lock().extend(request.into_inner().resource_spans);
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

impl Collector {
    /// Gives its address.
    fn listen(&self, protocol: &str) -> String {
        let listener = RUNTIME
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let collector = self.clone();
        if protocol == "grpc" {
            let server = Server::builder().add_service(TraceServiceServer::new(collector));
            RUNTIME.spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
        } else {
            let export = async move |body: Bytes| {
                collector.0.lock().extend(
                    ExportTraceServiceRequest::decode(body)
                        .unwrap()
                        .resource_spans,
                );
            };
            RUNTIME.spawn(
                axum::serve(
                    listener,
                    axum::Router::new().route("/v1/traces", post(export)),
                )
                .into_future(),
            );
        }
        address
    }

    /// A weir that exports to this collector.
    fn weir(&self, protocol: &str) -> Launch {
        let endpoint = format!("http://{}", self.listen(protocol));
        Weir::serve(RULES)
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    }

    fn server_span(&self, trace: u128) -> Option<Span> {
        let received = self.0.lock();
        let mut spans = received
            .iter()
            .flat_map(|resource| &resource.scope_spans)
            .flat_map(|scope| &scope.spans);
        spans
            .find(|span| span.trace_id == trace.to_be_bytes() && span.kind() == SpanKind::Server)
            .cloned()
    }
}

fn traceparent(trace: u128, sampled: bool) -> String {
    format!("00-{trace:032x}-{PARENT:016x}-0{}", u8::from(sampled))
}

fn hit(weir: &Weir, traceparent: &str) {
    let client = weir
        .client()
        .with_header("traceparent", traceparent)
        .with_header("tracestate", "");
    assert!(
        client
            .hit("demo", descriptor("api_key", "private-value"))
            .allowed()
    );
}

#[test]
fn a_call_continues_its_callers_trace_over_either_protocol() {
    for protocol in ["grpc", "http/protobuf"] {
        let collector = Collector::default();
        let launch = collector
            .weir(protocol)
            .env("OTEL_BSP_SCHEDULE_DELAY", "50");
        let weir = launch.env("OTEL_SERVICE_NAME", "edge-limiter").start();
        hit(&weir, "not a traceparent");
        hit(&weir, &traceparent(1, false));
        hit(&weir, &traceparent(2, true));
        let span = eventually_some("the span arrives", || collector.server_span(2));
        assert_eq!(span.parent_span_id, PARENT.to_be_bytes(), "{protocol}");
        assert!(
            span.name.contains("ShouldRateLimit")
                && span.end_time_unix_nano > span.start_time_unix_nano
        );
        assert_eq!(
            collector.server_span(1),
            None,
            "the caller did not sample it"
        );
        let received = format!("{:?}", collector.0.lock());
        assert!(
            received.contains("edge-limiter") && !received.contains("private-value"),
            "{received}"
        );
    }
}

#[test]
fn the_go_services_variables_turn_tracing_on() {
    let collector = Collector::default();
    let redis = Redis::start();
    let launch = crate::go_compat::shop_on(&redis)
        .env("TRACING_ENABLED", "true")
        .env("TRACING_SERVICE_NAME", "edge");
    let launch = launch.env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("http://{}", collector.listen("grpc")),
    );
    let weir = launch
        .env("TRACING_EXPORTER_PROTOCOL", "grpc")
        .env("OTEL_BSP_SCHEDULE_DELAY", "50")
        .start();
    hit(&weir, &traceparent(6, true));
    eventually_some("the span arrives", || collector.server_span(6));
    assert!(format!("{:?}", collector.0.lock()).contains("\"edge\""));
}

/// Gives the address of a TLS front for a plain server.
fn behind_tls(server: String, identity: &Identity, alpn: &str) -> String {
    let chain = vec![CertificateDer::from_pem_slice(identity.certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap();
    let builder = ServerConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()
        .unwrap();
    let mut config = builder
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    config.alpn_protocols = vec![alpn.into()];
    let listener = RUNTIME
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let address = listener.local_addr().unwrap().to_string();
    RUNTIME.spawn(async move {
        let mut client = TlsAcceptor::from(Arc::new(config))
            .accept(listener.accept().await?.0)
            .await?;
        tokio::io::copy_bidirectional(
            &mut client,
            &mut tokio::net::TcpStream::connect(server).await?,
        )
        .await
    });
    address
}

#[test]
fn spans_reach_an_https_collector_that_the_system_trusts() {
    let authority = Authority::new("collector");
    let roots = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&roots, authority.pem()).unwrap();
    for (protocol, alpn) in [("grpc", "h2"), ("http/protobuf", "http/1.1")] {
        let collector = Collector::default();
        let address = behind_tls(
            collector.listen(protocol),
            &authority.issue(&["127.0.0.1"]),
            alpn,
        );
        let launch =
            Weir::serve(RULES).env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("https://{address}"));
        let launch = launch
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_BSP_SCHEDULE_DELAY", "50");
        let weir = launch
            .env("SSL_CERT_FILE", roots.path().display().to_string())
            .start();
        hit(&weir, &traceparent(5, true));
        eventually_some("the span arrives", || collector.server_span(5));
    }
}

#[test]
fn a_trace_runs_from_a_client_through_envoy_and_is_flushed_at_exit() {
    let collector = Collector::default();
    let mut weir = collector
        .weir("grpc")
        .env("OTEL_BSP_SCHEDULE_DELAY", "600000")
        .flag("--drain", "0s")
        .start();
    let tracing = "
tracing:
  provider:
    name: envoy.tracers.opentelemetry
    typed_config:
      '@type': type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig
      grpc_service: { envoy_grpc: { cluster_name: collector } }
";
    // Envoy's own spans go elsewhere, so that they cannot be taken for weir's.
    let elsewhere = Collector::default().listen("grpc");
    let envoy = Envoy::in_front_of(&[&weir.grpc])
        .manager(tracing)
        .grpc_cluster("collector", &elsewhere)
        .start();
    assert_eq!(
        envoy
            .get(
                "/",
                &[
                    ("x-api-key", "alice"),
                    ("traceparent", &traceparent(3, true))
                ]
            )
            .status,
        200
    );
    weir.signal(SIGTERM);
    assert!(weir.wait().success());
    assert!(
        !collector
            .server_span(3)
            .expect("a span")
            .parent_span_id
            .is_empty()
    );
}

#[test]
fn the_standard_variables_turn_tracing_off() {
    for (name, value) in [
        ("OTEL_SDK_DISABLED", "true"),
        ("OTEL_TRACES_EXPORTER", "none"),
    ] {
        let collector = Collector::default();
        let mut weir = collector
            .weir("grpc")
            .env(name, value)
            .flag("--drain", "0s")
            .start();
        hit(&weir, &traceparent(4, true));
        weir.signal(SIGTERM);
        assert!(weir.wait().success());
        assert_eq!(collector.server_span(4), None, "{name}");
    }
}

#[test]
fn an_absent_collector_harms_neither_calls_nor_the_exit() {
    let launch = Weir::serve(RULES).env(
        "OTEL_EXPORTER_OTLP_ENDPOINT",
        format!("http://127.0.0.1:{}", free_port()),
    );
    let mut weir = launch
        .env("OTEL_BSP_SCHEDULE_DELAY", "1")
        .flag("--drain", "0s")
        .start();
    for trace in 1..20 {
        hit(&weir, &traceparent(trace, true));
    }
    weir.signal(SIGTERM);
    assert!(weir.wait().success());
}
