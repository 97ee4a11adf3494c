//! Items in Memcached: `gets`, then `add` or `cas`, on one pipelined connection to each server.
//!
//! A key has one server, whichever are up. Moving it during an outage would give it a second count.

mod link;
mod protocol;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use siphasher::sip::SipHasher13;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use self::link::Link;
use self::protocol::{Command, Reply};
use super::breaker::{Breaker, Fault, Server, Turn};
use super::{Backend, Change, Found, Swap, Write};
use crate::net::tls::{ClientTls, ServerNames};
use crate::store::redis::ConnectError;
use crate::store::url::{HostPort, MemcachedUrl};
use crate::store::{Clock, NodeHealth, StoreError, StoreSettings};

/// The server's default item size, less room for the key and its own header.
const MAX_VALUE: usize = (1 << 20) - 1024;
const CONNECT_LIMIT: Duration = Duration::from_secs(1);

pub(crate) struct Memcached {
    /// Each server, after the function that scores keys for it.
    servers: Vec<(SipHasher13, Breaker<Host>)>,
}

impl Memcached {
    /// Returns at once, and connects in the background on the current runtime until it is dropped.
    pub(crate) fn connect(url: &MemcachedUrl, settings: &StoreSettings) -> Result<Self, ConnectError> {
        let StoreSettings { store_tls_ca: ca, store_tls_cert: cert, store_tls_key: key, .. } = settings.clone();
        if settings.store_password_file.is_some() {
            return Err(ConnectError::Settings("weir does not log in to Memcached; use a TLS client certificate"));
        } else if !url.tls && (ca.is_some() || cert.is_some()) {
            return Err(ConnectError::Settings(
                "TLS files are given for the store, but its URL is not memcached+tls://",
            ));
        }
        let names =
            if settings.store_tls_skip_hostname { ServerNames::Any } else { ServerNames::DialledOr(Vec::new()) };
        let tls = url.tls.then(|| ClientTls::new(ca, cert, key, names)).transpose()?.map(Arc::new);
        let mut hosts = url.servers.clone();
        hosts.iter_mut().for_each(|host| host.host.make_ascii_lowercase());
        hosts.sort_by_key(HostPort::to_string);
        hosts.dedup();
        let start = |host| (scorer(&host), Breaker::start(Host { host, tls: tls.clone() }, settings.timeout));
        Ok(Self { servers: hosts.into_iter().map(start).collect() })
    }
}

/// Rendezvous hashing: a key is on the server that scores it highest. The order of the servers does not matter,
/// and adding or removing one moves only its own keys. Replicas of different versions must agree on this.
fn scorer(host: &HostPort) -> SipHasher13 {
    SipHasher13::new_with_keys(SipHasher13::new().hash(host.to_string().as_bytes()), 0)
}

fn place<'a, T>(servers: &'a [(SipHasher13, T)], key: &str) -> Option<&'a T> {
    match servers {
        [(_, only)] => Some(only),
        _ => servers.iter().max_by_key(|(scorer, _)| scorer.hash(key.as_bytes())).map(|(_, server)| server),
    }
}

impl Backend for Memcached {
    fn swap<'a>(
        &'a self,
        key: &'a str,
        change: Change<'a>,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Swap, StoreError>> {
        Box::pin(async move {
            let server = place(&self.servers, key).filter(|_| protocol::is_key(key));
            let server = server.ok_or_else(|| StoreError::Key("Memcached cannot hold such a key".into()))?;
            server.call(deadline, async |turn| swap(turn, key, change).await).await
        })
    }

    fn kind(&self) -> &'static str {
        Host::KIND
    }

    fn max_value(&self) -> usize {
        MAX_VALUE
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { _ = join_all(self.servers.iter().map(|(_, server)| server.link())).await })
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        self.servers.iter().map(|(_, server)| server.health()).collect()
    }
}

/// Both commands go over one connection, because a restarted server gives out the same versions again.
async fn swap(turn: &mut Turn<Link>, key: &str, change: Change<'_>) -> Result<Swap, Fault> {
    let (value, version) = match turn.link.ask(Command::Gets(key)).await? {
        Reply::Item { version: 0, .. } => {
            return Err(Fault::Refused("it runs with -C, which turns compare-and-swap off".into()));
        }
        Reply::Item { value, version } => (Some(value), Some(version)),
        Reply::Miss => (None, None),
        reply => return Err(reply.into_fault()),
    };
    let (value, expiry) = match change(Found { value: value.as_deref(), now: None }) {
        Write::Nothing => return Ok(Swap::Done),
        // `delete` takes no version.
        Write::Delete => (Vec::new(), protocol::EXPIRED),
        Write::Put { value, lifetime } => (value, protocol::expiry(lifetime, || Clock::default().now() / 1000)),
    };
    turn.writing = true;
    match turn.link.ask(Command::Store { key, value: &value, expiry, version }).await? {
        Reply::Stored => Ok(Swap::Done),
        Reply::Conflict => Ok(Swap::Conflict),
        reply => Err(reply.into_fault()),
    }
}

struct Host {
    host: HostPort,
    tls: Option<Arc<ClientTls>>,
}

impl Host {
    async fn open(&self, peer: std::net::SocketAddr) -> Result<Link, String> {
        let link = async {
            let stream = TcpStream::connect(peer).await?;
            stream.set_nodelay(true)?;
            std::io::Result::Ok(match &self.tls {
                Some(tls) => Link::new(tls.connect(&self.host.host, &[], stream).await?),
                None => Link::new(stream),
            })
        };
        let link = link.await.map_err(|error| format!("cannot connect: {error}"))?;
        Self::ping(&link)
            .await
            .map_err(|cause| format!("{cause}; it may want TLS, a client certificate or a login"))?;
        Ok(link)
    }
}

impl Server for Host {
    const KIND: &'static str = "Memcached";
    const REDIAL_PERIOD: Duration = Duration::from_millis(100);
    type Link = Link;

    fn address(&self) -> String {
        self.host.to_string()
    }

    async fn dial(&self, patience: Duration) -> Result<Link, String> {
        let peers = tokio::net::lookup_host((self.host.host.as_str(), self.host.port)).await;
        let silence = if self.tls.is_some() { "it does not answer, or has no TLS" } else { "it does not answer" };
        let mut cause = "its name has no address".to_owned();
        for peer in peers.map_err(|error| format!("its name does not resolve: {error}"))? {
            match timeout(CONNECT_LIMIT.max(patience), self.open(peer)).await {
                Ok(Ok(link)) => return Ok(link),
                Ok(Err(failure)) => cause = failure,
                Err(_) => cause = silence.into(),
            }
        }
        Err(cause)
    }

    async fn ping(link: &Link) -> Result<(), String> {
        match link.ask(Command::Version).await.and_then(Reply::into_version) {
            Err(Fault::Refused(cause) | Fault::Lost(cause)) => Err(cause),
            _ => Ok(()),
        }
    }

    async fn hung_up(link: &Link) {
        link.closed().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(ports: &[u16]) -> Vec<u16> {
        let server = |&port| (scorer(&HostPort { host: "cache".into(), port }), port);
        let servers: Vec<_> = ports.iter().map(server).collect();
        (0..3000).map(|user| *place(&servers, &format!("weir:1:fw:60:shop|user={user}")).unwrap()).collect()
    }

    #[test]
    fn keys_spread_evenly_in_any_order_and_only_a_removed_servers_keys_move() {
        let three = placement(&[1, 2, 3]);
        assert_eq!(three, placement(&[3, 1, 2]));
        for port in 1..=3 {
            let share = three.iter().filter(|&&placed| placed == port).count();
            assert!((900..1100).contains(&share), "{share}");
        }
        assert!(three.iter().zip(placement(&[1, 3])).all(|(&before, after)| before == 2 || before == after));
    }

    #[test]
    fn placement_is_the_same_in_every_release() {
        assert_eq!(placement(&[1, 2, 3])[..12], [3, 3, 1, 2, 1, 3, 1, 3, 1, 1, 3, 1]);
    }
}
