//! [`RateLimitLayer`]: a limiter in front of a tower service, such as axum's or tonic's.
//!
//! It finds each request's key, asks the limiter, and then calls the service or answers by itself.
//! A request reaches the service only if it is allowed, is exempt, or meets a failed store in a
//! layer that fails open.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::extract::ConnectInfo;
use http::request::Parts;
use http::{Extensions, HeaderName, Request, Response};
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};
use tower::{Layer, Service};

use super::hold::OpenHold;
use super::response::{DeniedHook, RateLimitBody, Rejection, set_headers_if_tighter};
use super::{Decision, Error, Limiter, Usage};
use crate::decide::ietf_headers;
use crate::model::Intent;

type Exemption = Arc<dyn Fn(&Parts) -> bool + Send + Sync>;
type ErrorHook = Arc<dyn Fn(&Error) + Send + Sync>;

/// Charges each request 1, for axum, tonic or any other tower service over `http`.
///
/// With a [concurrent](super::Limit::concurrent) limit, each request takes a slot, and keeps it
/// until its response's body ends or is dropped.
///
/// | Case | HTTP | gRPC |
/// | --- | --- | --- |
/// | Denied | 429 | `RESOURCE_EXHAUSTED` |
/// | The store failed | 503, unless [`fail_open`](Self::fail_open) | `UNAVAILABLE` |
/// | The header is missing or empty, or the function gives no key | 400 | `INVALID_ARGUMENT` |
/// | The server gives no peer address | 500 | `INTERNAL` |
///
/// Counted requests get `X-RateLimit-Limit`, `-Remaining`, `-Reset` (seconds from now) and
/// `-Algorithm`, and denied ones also `Retry-After`. Where layers are nested, the one with the
/// least left sets them.
///
/// ```
/// use std::time::Duration;
/// use axum::{Router, routing::get};
/// use http::HeaderName;
/// use weir::{Limit, RateLimitLayer, Store};
///
/// let limit = Limit::token_bucket(10, Duration::from_secs(1), 20);
/// let limiter = Store::open("memory://")?.limiter("api", limit)?;
/// let layer = RateLimitLayer::by_header(limiter, HeaderName::from_static("x-api-key"))
///     .fail_open()
///     .on_error(|error| eprintln!("not limiting: {error}"));
///
/// let for_axum: Router = Router::new().route("/", get(async || "hello")).layer(layer.clone());
/// let for_tonic = tonic::transport::Server::builder().layer(layer);
/// # Ok::<(), weir::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer {
    limiter: Limiter,
    has_slots: bool,
    key: KeySource,
    skip_if: Option<Exemption>,
    fail_open: bool,
    ietf_headers: bool,
    on_denied: Option<DeniedHook>,
    on_error: Option<ErrorHook>,
}

impl RateLimitLayer {
    /// Counts by the address of the connection's other end, and IPv6 addresses by their /64.
    ///
    /// tonic 0.14 provides the address, and so does axum 0.8 under
    /// `into_make_service_with_connect_info::<SocketAddr>()`. Elsewhere, put a
    /// [`SocketAddr`](std::net::SocketAddr) in the request's extensions; it wins over the other
    /// two. Behind a proxy, the peer is the proxy.
    pub fn by_peer(limiter: Limiter) -> Self {
        Self::new(limiter, KeySource::Peer)
    }

    /// Counts by a header's first value. A client can send any value, so authenticate it as well.
    pub fn by_header(limiter: Limiter, name: HeaderName) -> Self {
        Self::new(limiter, KeySource::Header(name))
    }

    /// Counts by what a function returns. `None` refuses the request with 400, so that no client
    /// escapes the limit by leaving something out.
    ///
    /// ```
    /// # use weir::{Limit, RateLimitLayer, Store};
    /// # let limit = Limit::fixed_window(9, std::time::Duration::from_secs(1));
    /// # let limiter = Store::open("memory://")?.limiter("api", limit)?;
    /// let writes_by_path =
    ///     RateLimitLayer::by_function(limiter, |request| Some(request.uri.path().to_owned()))
    ///         .skip_if(|request| request.method.is_safe());
    /// # Ok::<(), weir::Error>(())
    /// ```
    pub fn by_function<F, K>(limiter: Limiter, key: F) -> Self
    where
        F: Fn(&Parts) -> Option<K> + Send + Sync + 'static,
        K: Into<Vec<u8>>,
    {
        Self::new(
            limiter,
            KeySource::Function(Arc::new(move |request| key(request).map(Into::into))),
        )
    }

    /// Lets the requests that `exempt` picks through, uncounted. They need no key.
    pub fn skip_if(mut self, exempt: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.skip_if = Some(Arc::new(exempt));
        self
    }

    /// Lets requests through, uncounted, while the store fails.
    pub fn fail_open(mut self) -> Self {
        self.fail_open = true;
        self
    }

    /// Also adds `RateLimit-Policy` and `RateLimit` of draft-ietf-httpapi-ratelimit-headers, with
    /// an item for each limit of the key. Nested layers each add theirs.
    pub fn ietf_headers(mut self) -> Self {
        self.ietf_headers = true;
        self
    }

    /// Makes the response to a denied HTTP request. gRPC calls still get `RESOURCE_EXHAUSTED`.
    ///
    /// The layer adds its headers, and turns the status 200, which a new response has, into 429.
    pub fn on_denied(
        mut self,
        respond: impl Fn(&Decision) -> Response<String> + Send + Sync + 'static,
    ) -> Self {
        self.on_denied = Some(Arc::new(respond));
        self
    }

    /// Calls `hook` for each request that could not be checked, whether the layer fails open or
    /// closed.
    pub fn on_error(mut self, hook: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.on_error = Some(Arc::new(hook));
        self
    }

    fn new(limiter: Limiter, key: KeySource) -> Self {
        Self {
            has_slots: limiter.has_slots(),
            limiter,
            key,
            skip_if: None,
            fail_open: false,
            ietf_headers: false,
            on_denied: None,
            on_error: None,
        }
    }

    /// Decides whether a request may go on. `ietf` gets the IETF headers, which go on either
    /// response.
    async fn admit(
        &self,
        request: &Parts,
        ietf: &mut Vec<(&'static str, String)>,
    ) -> Result<Admission, Rejection> {
        if self.skip_if.as_ref().is_some_and(|exempt| exempt(request)) {
            return Ok(Admission::default());
        }
        let key = self.key.of(request);
        if matches!(key, Err(Rejection::NoPeer)) {
            // Even when failing open: the limit would never apply, and nothing would show it.
            self.report(&Error::configuration(NO_PEER));
        }
        let key = key?;
        let outcome = if self.has_slots {
            OpenHold::take(&self.limiter, key, 1).await
        } else {
            let outcome = self.limiter.outcome(key, Intent::Charge, 1).await;
            outcome.map(|outcome| (outcome, None))
        };
        let (outcome, slot) = match outcome {
            Ok(answer) => answer,
            Err(error) => {
                self.report(&error);
                return if self.fail_open {
                    Ok(Admission::default())
                } else {
                    Err(Rejection::StoreFailed)
                };
            }
        };
        if self.ietf_headers {
            ietf.extend(ietf_headers(outcome.readings()).into_iter().flatten());
        }
        let decision = Decision::new(&outcome);
        if !decision.is_allowed() {
            return Err(Rejection::Denied(decision));
        }
        Ok(Admission {
            usage: decision.usage().cloned(),
            slot,
        })
    }

    fn report(&self, error: &Error) {
        if let Some(hook) = &self.on_error {
            hook(error);
        }
    }
}

/// A request that may go on. Both fields are `None` if it was not counted.
#[derive(Default)]
struct Admission {
    usage: Option<Usage>,
    slot: Option<OpenHold>,
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut layer = f.debug_struct("RateLimitLayer");
        layer
            .field("limiter", &self.limiter)
            .field("fail_open", &self.fail_open)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimitService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimitService {
            inner,
            layer: Arc::new(self.clone()),
        }
    }
}

/// A service behind a [`RateLimitLayer`].
#[derive(Clone, Debug)]
pub struct RateLimitService<S> {
    inner: S,
    layer: Arc<RateLimitLayer>,
}

impl<S, RequestBody, ResponseBody> Service<Request<RequestBody>> for RateLimitService<S>
where
    S: Service<Request<RequestBody>, Response = Response<ResponseBody>> + Clone + Send + 'static,
    S::Future: Send,
    RequestBody: Send + 'static,
{
    type Response = Response<RateLimitBody<ResponseBody>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        // The service that was polled is ready; its clone may not be.
        let clone = self.inner.clone();
        let mut ready = std::mem::replace(&mut self.inner, clone);
        let layer = self.layer.clone();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let mut ietf = Vec::new();
            let mut response = match layer.admit(&head, &mut ietf).await {
                Ok(Admission { usage, slot }) => {
                    let mut response = ready.call(Request::from_parts(head, body)).await?;
                    if let Some(usage) = &usage {
                        set_headers_if_tighter(response.headers_mut(), usage);
                    }
                    response.map(|body| RateLimitBody::inner(body, slot))
                }
                Err(rejection) => rejection
                    .response(&head, layer.on_denied.as_ref())
                    .map(RateLimitBody::text),
            };
            for (name, value) in ietf {
                if let Ok(value) = value.try_into() {
                    response.headers_mut().append(name, value);
                }
            }
            Ok(response)
        })
    }
}

const NO_PEER: &str = "the request has no peer address: with axum, serve \
    `into_make_service_with_connect_info::<SocketAddr>()`; elsewhere, put a `SocketAddr` in its \
    extensions";

type KeyFunction = dyn Fn(&Parts) -> Option<Vec<u8>> + Send + Sync;

/// What a request is counted by. The text of a key is part of stored data, so it must not change.
#[derive(Clone)]
enum KeySource {
    Peer,
    Header(HeaderName),
    Function(Arc<KeyFunction>),
}

impl KeySource {
    fn of(&self, request: &Parts) -> Result<Vec<u8>, Rejection> {
        match self {
            Self::Peer => peer(&request.extensions)
                .map(|peer| client(peer).to_string().into())
                .ok_or(Rejection::NoPeer),
            Self::Header(name) => {
                let value = request.headers.get(name).filter(|value| !value.is_empty());
                value
                    .map(|value| value.as_bytes().into())
                    .ok_or_else(|| Rejection::MissingHeader(name.clone()))
            }
            Self::Function(key) => key(request).ok_or(Rejection::NoKey),
        }
    }
}

fn peer(extensions: &Extensions) -> Option<SocketAddr> {
    let given = extensions.get::<SocketAddr>().copied();
    given
        .or_else(|| {
            extensions
                .get::<ConnectInfo<SocketAddr>>()
                .map(|info| info.0)
        })
        .or_else(|| extensions.get::<TcpConnectInfo>()?.remote_addr())
        .or_else(|| {
            extensions
                .get::<TlsConnectInfo<TcpConnectInfo>>()?
                .get_ref()
                .remote_addr()
        })
}

/// An IPv6 client can pick any address of its /64. The result is still an address, so `cidr` rules
/// match it.
fn client(peer: SocketAddr) -> IpAddr {
    // A dual-stack listener sees IPv4 clients as mapped addresses, which all lie in one /64.
    match peer.ip().to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}
