//! An xDS server that a test plays by hand. Its messages are written apart from `proto/`.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use prost::Message;
use prost_types::{Any, Struct};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use crate::support::certificates::Authority;
use crate::support::grpc::RUNTIME;
use crate::support::wait::TEST_TIMEOUT;

pub(super) const TYPE_URL: &str =
    "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig";

#[derive(Clone, PartialEq, Message)]
pub(super) struct DiscoveryRequest {
    #[prost(string, tag = "1")]
    pub(super) version: String,
    #[prost(message, optional, tag = "2")]
    pub(super) node: Option<Node>,
    #[prost(string, tag = "4")]
    pub(super) type_url: String,
    #[prost(string, tag = "5")]
    pub(super) nonce: String,
    #[prost(message, optional, tag = "6")]
    pub(super) error: Option<Error>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Node {
    #[prost(string, tag = "1")]
    pub(super) id: String,
    #[prost(message, optional, tag = "3")]
    pub(super) metadata: Option<Struct>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Error {
    #[prost(string, tag = "2")]
    pub(super) message: String,
}

#[derive(Clone, PartialEq, Message)]
struct DiscoveryResponse {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(message, repeated, tag = "2")]
    resources: Vec<Any>,
    #[prost(string, tag = "4")]
    type_url: String,
    #[prost(string, tag = "5")]
    nonce: String,
}

#[derive(Clone, PartialEq, Message)]
struct Config {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    domain: String,
    #[prost(message, repeated, tag = "3")]
    descriptors: Vec<Rule>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Rule {
    #[prost(string, tag = "1")]
    pub(super) key: String,
    #[prost(string, tag = "2")]
    pub(super) value: String,
    #[prost(message, optional, tag = "3")]
    pub(super) policy: Option<Policy>,
    #[prost(message, repeated, tag = "4")]
    pub(super) below: Vec<Rule>,
    #[prost(bool, tag = "5")]
    pub(super) shadow_mode: bool,
    #[prost(bool, tag = "6")]
    pub(super) detailed_metric: bool,
    #[prost(bool, tag = "7")]
    pub(super) quota_mode: bool,
    #[prost(message, optional, tag = "8")]
    pub(super) metadata: Option<Struct>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Policy {
    #[prost(int32, tag = "1")]
    pub(super) unit: i32,
    #[prost(uint32, tag = "2")]
    pub(super) requests_per_unit: u32,
    #[prost(bool, tag = "3")]
    pub(super) unlimited: bool,
    #[prost(string, tag = "4")]
    pub(super) name: String,
    /// Each has the shape of protobuf's wrapper of a string.
    #[prost(message, repeated, tag = "5")]
    pub(super) replaces: Vec<String>,
}

pub(super) fn rule(key: &str, requests_per_unit: u32, unit: i32) -> Rule {
    Rule {
        key: key.into(),
        policy: Some(Policy {
            unit,
            requests_per_unit,
            ..Policy::default()
        }),
        ..Rule::default()
    }
}

pub(super) fn resource(domain: &str, descriptors: Vec<Rule>) -> Any {
    let config = Config {
        name: domain.into(),
        domain: domain.into(),
        descriptors,
    };
    Any {
        type_url: TYPE_URL.into(),
        value: config.encode_to_vec(),
    }
}

pub(super) struct ControlPlane {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
}

/// One ADS stream. Dropping it cuts the connection.
pub(super) struct Stream {
    pub(super) headers: http::HeaderMap,
    incoming: RecvStream,
    buffer: BytesMut,
    outgoing: SendStream<Bytes>,
    connection: JoinHandle<()>,
    responses: u32,
}

impl ControlPlane {
    pub(super) fn start() -> Self {
        Self {
            listener: within_test_timeout(TcpListener::bind("127.0.0.1:0")).unwrap(),
            tls: None,
        }
    }

    /// It has a certificate for `name`, and requires of clients one from the same authority.
    pub(super) fn start_tls(authority: &Authority, name: &str) -> Self {
        let identity = authority.issue(&[name]);
        let provider = authority.client_config(None).crypto_provider().clone();
        let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(certificate(&authority.pem())).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .build()
            .unwrap();
        let builder = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions();
        let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap();
        let builder = builder.unwrap().with_client_cert_verifier(verifier);
        let mut config = builder
            .with_single_cert(vec![certificate(&identity.certificate)], key)
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec()];
        Self {
            tls: Some(Arc::new(config).into()),
            ..Self::start()
        }
    }

    pub(super) fn address(&self) -> String {
        self.listener.local_addr().unwrap().to_string()
    }

    /// Fails if the TLS handshake does.
    pub(super) fn accept(&self) -> std::io::Result<Stream> {
        within_test_timeout(async {
            let socket = self.listener.accept().await?.0;
            let Some(tls) = &self.tls else {
                return Ok(Stream::open(socket).await);
            };
            let socket = tls.accept(socket).await?;
            assert_eq!(
                socket.get_ref().1.alpn_protocol(),
                Some(&b"h2"[..]),
                "Go's gRPC requires ALPN"
            );
            Ok(Stream::open(socket).await)
        })
    }
}

impl Stream {
    async fn open(socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        let mut connection = h2::server::handshake(socket).await.unwrap();
        let (request, mut reply) = connection.accept().await.unwrap().unwrap();
        let (head, incoming) = request.into_parts();
        assert_eq!(
            head.uri.path(),
            "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources"
        );
        let response = http::Response::builder()
            .header("content-type", "application/grpc")
            .body(())
            .unwrap();
        let outgoing = reply.send_response(response, false).unwrap();
        let connection =
            tokio::spawn(async move { while let Some(Ok(_)) = connection.accept().await {} });
        Self {
            headers: head.headers,
            incoming,
            buffer: BytesMut::new(),
            outgoing,
            connection,
            responses: 0,
        }
    }

    pub(super) fn request(&mut self) -> DiscoveryRequest {
        while self.buffer.len() < 5
            || self.buffer.len() < 5 + (&self.buffer[1..]).get_u32() as usize
        {
            let chunk = within_test_timeout(self.incoming.data()).unwrap().unwrap();
            self.incoming
                .flow_control()
                .release_capacity(chunk.len())
                .unwrap();
            self.buffer.put(chunk);
        }
        self.buffer.advance(1);
        let length = self.buffer.get_u32() as usize;
        DiscoveryRequest::decode(self.buffer.split_to(length)).unwrap()
    }

    /// Sends a version of the rules, and gives the ACK or NACK.
    pub(super) fn push(&mut self, version: &str, resources: Vec<Any>) -> DiscoveryRequest {
        self.responses += 1;
        let version = version.into();
        let nonce = self.responses.to_string();
        let response = DiscoveryResponse {
            version,
            resources,
            type_url: TYPE_URL.into(),
            nonce,
        };
        let frame = [
            &[0][..],
            &(response.encoded_len() as u32).to_be_bytes(),
            &response.encode_to_vec(),
        ]
        .concat();
        self.outgoing.send_data(frame.into(), false).unwrap();
        let answer = self.request();
        assert_eq!(
            (&answer.nonce, answer.type_url.as_str()),
            (&response.nonce, TYPE_URL)
        );
        answer
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

fn within_test_timeout<T>(future: impl Future<Output = T>) -> T {
    RUNTIME
        .block_on(async { tokio::time::timeout(TEST_TIMEOUT, future).await })
        .expect("weir never spoke")
}
