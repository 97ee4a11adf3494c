//! Blocking HTTP/1.1 calls, each on its own connection, with the whole reply read.

use std::sync::LazyLock;

use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::HeaderMap;

use super::wait::TEST_TIMEOUT;

static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    crate::servers::cryptography();
    let builder = Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none());
    builder
        .pool_max_idle_per_host(0)
        .timeout(TEST_TIMEOUT)
        .build()
        .unwrap()
});

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

#[track_caller]
pub(crate) fn get(url: &str) -> Reply {
    send(build("GET", url))
}

/// Starts a request, for `send`.
pub(crate) fn build(method: &str, url: &str) -> RequestBuilder {
    CLIENT.request(method.parse().unwrap(), url)
}

#[track_caller]
pub(crate) fn send(request: RequestBuilder) -> Reply {
    try_send(request).unwrap()
}

pub(crate) fn try_send(request: RequestBuilder) -> reqwest::Result<Reply> {
    let response = request.send()?;
    Ok(Reply {
        status: response.status().as_u16(),
        headers: response.headers().clone(),
        body: response.text()?,
    })
}
