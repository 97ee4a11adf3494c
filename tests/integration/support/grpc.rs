//! A blocking gRPC client on exactly one HTTP/2 connection.
//!
//! It never reconnects or retries, and does not enforce `grpc-timeout`, so a test sees what the
//! server really did.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tonic::{Code, Status};

use super::wait::TEST_TIMEOUT;
use super::wire::{Descriptor, Request, Response, request};

pub(crate) const SHOULD_RATE_LIMIT: &str =
    "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

/// Runs every client's connection, and the servers that tests play themselves.
pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Clones share the connection.
#[derive(Clone)]
pub(crate) struct Client {
    sender: SendRequest<Bytes>,
    connection: Arc<JoinHandle<Result<(), h2::Error>>>,
    headers: Vec<(&'static str, String)>,
}

/// A call that has been sent and not yet answered.
pub(crate) struct Call {
    stream: SendStream<Bytes>,
    response: ResponseFuture,
}

impl Client {
    /// `address` is `host:port` or `unix:PATH`.
    #[track_caller]
    pub(crate) fn connect(address: &str) -> Self {
        Self::try_connect(address).unwrap()
    }

    pub(crate) fn try_connect(address: &str) -> Result<Self, Status> {
        block_on(async {
            match address.strip_prefix("unix:") {
                Some(path) => Self::handshake(UnixStream::connect(path).await?).await,
                None => Self::handshake(tcp(address).await?).await,
            }
        })
    }

    /// Expects a certificate for `localhost`. In TLS 1.3 a refused client learns so only at its
    /// first call.
    pub(crate) fn connect_tls(
        address: &str,
        mut config: rustls::ClientConfig,
    ) -> Result<Self, Status> {
        config.alpn_protocols = vec![b"h2".to_vec()];
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        block_on(async {
            Self::handshake(
                connector
                    .connect("localhost".try_into().unwrap(), tcp(address).await?)
                    .await?,
            )
            .await
        })
    }

    async fn handshake(
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, Status> {
        let mut builder = h2::client::Builder::new();
        // Replies to streams that a test has reset must be ignored, however many there are and
        // however late.
        builder
            .max_concurrent_reset_streams(usize::MAX)
            .reset_stream_duration(TEST_TIMEOUT);
        // h2 otherwise takes a hundred small replies that a test has yet to read for an attack.
        builder.data_frame_budget(1 << 30);
        // Nor may those fill the window, and keep out the reply that the test is waiting for.
        builder.initial_connection_window_size(1 << 30);
        let (sender, connection) = builder.handshake(socket).await.map_err(broken)?;
        Ok(Self {
            sender,
            connection: Arc::new(tokio::spawn(connection)),
            headers: Vec::new(),
        })
    }

    pub(crate) fn with_header(&self, name: &'static str, value: impl Into<String>) -> Self {
        let mut client = self.clone();
        client.headers.push((name, value.into()));
        client
    }

    pub(crate) fn with_timeout(&self, timeout: Duration) -> Self {
        self.with_header("grpc-timeout", format!("{}m", timeout.as_millis()))
    }

    /// Asks about one descriptor, and fails the test on a gRPC error.
    #[track_caller]
    pub(crate) fn hit(&self, domain: &str, descriptor: Descriptor) -> Response {
        self.ask(domain, [descriptor])
    }

    /// Asks about several descriptors, and fails the test on a gRPC error.
    #[track_caller]
    pub(crate) fn ask(
        &self,
        domain: &str,
        descriptors: impl IntoIterator<Item = Descriptor>,
    ) -> Response {
        self.call(&request(domain, descriptors)).unwrap()
    }

    pub(crate) fn call(&self, request: &Request) -> Result<Response, Status> {
        self.send(request)?.answer()
    }

    /// Starts a call, so that one thread can have many in flight.
    pub(crate) fn send(&self, request: &Request) -> Result<Call, Status> {
        self.send_to(SHOULD_RATE_LIMIT, request)
    }

    /// Whether `grpc.health.v1.Health/Check` says SERVING. Its messages have the shape of
    /// protobuf's wrappers.
    pub(crate) fn serving(&self, service: &str) -> Result<bool, Status> {
        let status: u32 = self
            .send_to("/grpc.health.v1.Health/Check", &service.to_owned())?
            .decode()?;
        Ok(status == 1)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.connection.is_finished()
    }

    /// How many calls the server lets this connection have in flight. Known after the first answer.
    pub(crate) fn max_streams(&self) -> usize {
        self.sender.current_max_send_streams()
    }

    pub(crate) fn send_to(&self, path: &str, message: &impl Message) -> Result<Call, Status> {
        let mut call = self.open(path)?;
        call.write(framed(message), true);
        Ok(call)
    }

    /// Sends only the headers of a call.
    pub(crate) fn open(&self, path: &str) -> Result<Call, Status> {
        let mut head = http::Request::post(format!("http://localhost{path}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        for (name, value) in &self.headers {
            head = head.header(*name, value);
        }
        let (response, stream) = self
            .sender
            .clone()
            .send_request(head.body(()).unwrap(), false)
            .map_err(broken)?;
        Ok(Call { stream, response })
    }
}

/// A message as it goes on the wire.
pub(crate) fn framed(message: &impl Message) -> Bytes {
    let mut body = vec![0];
    body.put_u32(message.encoded_len() as u32);
    message.encode(&mut body).unwrap();
    body.into()
}

/// A call that streams both ways.
pub(crate) struct Replies {
    stream: SendStream<Bytes>,
    body: h2::RecvStream,
    unread: Vec<u8>,
}

impl Replies {
    pub(crate) fn write(&mut self, bytes: Bytes) {
        self.stream.send_data(bytes, false).unwrap();
    }

    /// The next message, or the status that ended the stream.
    pub(crate) fn next<T: Message + Default>(&mut self) -> Result<T, Code> {
        loop {
            if let Some((&[_, length @ ..], rest)) = self.unread.split_first_chunk::<5>()
                && let Some(message) = rest.get(..u32::from_be_bytes(length) as usize)
            {
                let decoded = T::decode(message).unwrap();
                let end = 5 + message.len();
                self.unread.drain(..end);
                return Ok(decoded);
            }
            let Some(chunk) = block_on(self.body.data()).transpose().unwrap() else {
                let trailers = block_on(self.body.trailers()).unwrap().expect("trailers");
                return Err(Status::from_header_map(&trailers)
                    .expect("a grpc-status")
                    .code());
            };
            self.body
                .flow_control()
                .release_capacity(chunk.len())
                .unwrap();
            self.unread.extend(chunk);
        }
    }
}

impl Call {
    pub(crate) fn replies(self) -> Replies {
        Replies {
            stream: self.stream,
            body: block_on(self.response).unwrap().into_body(),
            unread: Vec::new(),
        }
    }

    pub(crate) fn write(&mut self, bytes: Bytes, is_last: bool) {
        // A server may answer before it has read the body. The answer then says why.
        let _ = self.stream.send_data(bytes, is_last);
    }

    pub(crate) fn answer(self) -> Result<Response, Status> {
        self.decode()
    }

    /// Gives up as Envoy does on a timeout.
    pub(crate) fn reset(mut self) {
        self.stream.send_reset(h2::Reason::INTERNAL_ERROR);
    }

    fn decode<T: Message + Default>(self) -> Result<T, Status> {
        block_on(async {
            let (head, mut body) = self.response.await.map_err(broken)?.into_parts();
            if let Some(status) = Status::from_header_map(&head.headers) {
                return Err(status);
            }
            let mut bytes = Vec::new();
            while let Some(chunk) = body.data().await.transpose().map_err(broken)? {
                body.flow_control()
                    .release_capacity(chunk.len())
                    .map_err(broken)?;
                bytes.extend(chunk);
            }
            let trailers = body.trailers().await.map_err(broken)?.expect("trailers");
            let status = Status::from_header_map(&trailers).expect("a grpc-status");
            if status.code() != Code::Ok {
                return Err(status);
            }
            let (prefix, message) = bytes.split_at(5);
            assert_eq!(
                prefix,
                [&[0][..], &(message.len() as u32).to_be_bytes()].concat()
            );
            Ok(T::decode(message).expect("a reply that Envoy can decode"))
        })
    }
}

async fn tcp(address: &str) -> std::io::Result<TcpStream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME
        .block_on(async { tokio::time::timeout(TEST_TIMEOUT, future).await })
        .expect("weir never answered")
}

/// weir never answers UNKNOWN, so that code marks a failure of the connection or the stream.
fn broken(error: h2::Error) -> Status {
    Status::unknown(format!("HTTP/2: {error}"))
}
