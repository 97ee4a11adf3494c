//! Rules from an xDS server: one ADS stream, state of the world. Each response holds all the rules.
//!
//! A response is acknowledged only once its rules are in force. A lost stream changes nothing.

mod channel;
mod resources;
#[allow(clippy::all, dead_code, missing_docs, unreachable_pub)]
mod wire {
    include!(concat!(env!("OUT_DIR"), "/xds/xds.rs"));
}

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use prost_types::Struct;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tonic::metadata::MetadataMap;
use tonic::{Code, Extensions, Request};
use tower::BoxError;

use crate::config::XdsSettings;
use crate::net::Address;
use crate::rules::{Loaded, Options, Problems};
use channel::XdsEndpoint;
use wire::envoy::config::core::v3::Node;
use wire::envoy::service::discovery::v3::aggregated_discovery_service_client::AggregatedDiscoveryServiceClient;
use wire::envoy::service::discovery::v3::{DiscoveryRequest, DiscoveryResponse, discovery_request};

const TYPE_URL: &str = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig";
/// go-control-plane answers a NACK by sending the same version again at once.
const REPEATED_NACK_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct XdsClient {
    endpoint: XdsEndpoint,
    settings: XdsSettings,
    headers: MetadataMap,
    options: Options,
    on_change: Arc<dyn Fn(Result<Loaded, Problems>) + Send + Sync>,
}

impl XdsClient {
    /// `on_change` is called on a thread where it may block.
    pub(crate) fn new(
        address: &Address,
        settings: &XdsSettings,
        options: Options,
        on_change: impl Fn(Result<Loaded, Problems>) + Send + Sync + 'static,
    ) -> Result<Self, BoxError> {
        let headers = settings.headers.iter().map(|header| {
            let (name, value) = header.0.split_once(':')?;
            Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
        });
        let headers: Option<http::HeaderMap> = headers.collect();
        let headers = MetadataMap::from_headers(
            headers.ok_or("a header for the xDS server is not NAME:VALUE")?,
        );
        let endpoint = XdsEndpoint::new(address, settings)?;
        Ok(Self {
            endpoint,
            settings: settings.clone(),
            headers,
            options,
            on_change: Arc::new(on_change),
        })
    }

    /// Never ends.
    pub(crate) async fn run(self) {
        let first = self.settings.backoff;
        let (mut backoff, mut reported) = (first, None);
        loop {
            let mut heard = false;
            let error = self
                .subscribe(&mut heard)
                .await
                .err()
                .map_or("the server ended the stream".into(), causes);
            if heard {
                (backoff, reported) = (first, None);
            }
            if reported.as_ref() != Some(&error) {
                let server = &self.endpoint.address;
                tracing::warn!(%server, error, "no stream from the xDS server; any rules stay in force");
                reported = Some(error);
            }
            // Replicas that lost the server together should not come back together.
            sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            backoff = (backoff * 2).min(self.settings.max_backoff.max(first));
        }
    }

    async fn subscribe(&self, heard: &mut bool) -> Result<(), BoxError> {
        let client = AggregatedDiscoveryServiceClient::new(self.endpoint.connect().await?);
        let mut client = client.max_decoding_message_size(self.settings.max_message_bytes);
        // No version is named, because a server that has restarted may use an old one for new rules.
        let mut request = DiscoveryRequest {
            node: Some(self.node()),
            type_url: TYPE_URL.into(),
            ..Default::default()
        };
        let (requests, mut queue) = mpsc::channel(1);
        requests.send(request.clone()).await?;
        let outgoing = futures_util::stream::poll_fn(move |context| queue.poll_recv(context));
        let call = Request::from_parts(self.headers.clone(), Extensions::new(), outgoing);
        let mut responses = client.stream_aggregated_resources(call).await?.into_inner();

        let (hasher, mut previous) = (RandomState::new(), None);
        while let Some(response) = responses.message().await? {
            if response.type_url != TYPE_URL {
                continue;
            }
            *heard = true;
            request.response_nonce.clone_from(&response.nonce);
            let (version, digest) = (
                response.version_info.clone(),
                Some(hasher.hash_one(&response.resources)),
            );
            if request.error_detail.is_some() && previous == digest {
                sleep(REPEATED_NACK_PAUSE).await;
            } else {
                request.error_detail = self.load(response).await?;
            }
            if request.error_detail.is_none() {
                request.version_info = version;
            }
            previous = digest;
            // If the stream has ended, reading it gives the reason.
            _ = requests.send(request.clone()).await;
        }
        Ok(())
    }

    /// Returns why the rules are refused, if they are.
    async fn load(
        &self,
        response: DiscoveryResponse,
    ) -> Result<Option<discovery_request::Error>, BoxError> {
        let (options, on_change) = (self.options.clone(), self.on_change.clone());
        let message = tokio::task::spawn_blocking(move || {
            let change = resources::load(response.resources, &options);
            let message = change.as_ref().err().map(Problems::to_string);
            on_change(change);
            message
        });
        Ok(message.await?.map(|message| discovery_request::Error {
            code: Code::InvalidArgument.into(),
            message,
        }))
    }

    fn node(&self) -> Node {
        let fields = self
            .settings
            .node_metadata
            .iter()
            .map(|(key, value)| (key.clone(), value.clone().into()));
        let metadata = Some(Struct {
            fields: fields.collect(),
        });
        Node {
            id: self.settings.node_id.clone(),
            metadata,
            ..Node::default()
        }
    }
}

/// tonic's own message is only "transport error".
fn causes(error: BoxError) -> String {
    let chain = std::iter::successors(Some(&*error as &dyn std::error::Error), |&error| {
        error.source()
    });
    let mut causes: Vec<_> = chain.map(ToString::to_string).collect();
    causes.dedup();
    causes.join(": ")
}
