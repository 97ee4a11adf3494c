//! Opens one connection: name lookup, TCP or a unix socket, TLS, login, and a PING that must be answered.
//!
//! Names, certificates and the password file are read afresh each time. Nothing else is sent unless it is
//! needed, because twemproxy hangs up on a command that it does not know, SELECT and CLIENT among them.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::{Cmd, Value, cmd};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::link::Link;
use super::login::Login;
use super::refusal::{describe, means_unready};
pub(super) use crate::net::Address;
use crate::net::tls::{ClientTls, FileError, ServerNames, TlsError};
use crate::store::StoreSettings;
use crate::store::url::{HostPort, RedisServers, RedisUrl};

const DIAL_LIMIT: Duration = Duration::from_secs(1);
/// Long enough for a resolver to resend a lost query, which it does after 5 s.
const LOOKUP_LIMIT: Duration = Duration::from_secs(6);
const MIN_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    PasswordFile(#[from] FileError),
    #[error("{0}")]
    Settings(&'static str),
}

/// Where to find a node that the one at `source` names. A node that has no name for another means its own host.
pub(super) fn neighbour(source: &Address, mut named: HostPort) -> Address {
    if let ("" | "?", Address::Tcp(own)) = (named.host.as_str(), source) {
        named.host.clone_from(&own.host);
    }
    Address::Tcp(named)
}

pub(super) type Resolver = Arc<dyn Fn(HostPort) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> + Send + Sync>;

pub(super) fn system_resolver() -> Resolver {
    Arc::new(|HostPort { host, port }| {
        Box::pin(async move { Ok(tokio::net::lookup_host((host, port)).await?.collect()) })
    })
}

pub(super) struct Dialer {
    /// What messages call its servers.
    pub kind: &'static str,
    resolver: Resolver,
    tls: Option<Arc<ClientTls>>,
    login: Login,
    database: u32,
    /// How long a server may leave a question of ours unanswered before it counts as down.
    pub patience: Duration,
}

impl Dialer {
    pub(super) fn new(url: &RedisUrl, settings: &StoreSettings, resolver: Resolver) -> Result<Self, ConnectError> {
        let user = url.user.clone().map(|user| user.0);
        Ok(Self {
            kind: "Redis",
            resolver,
            tls: tls(url, settings)?,
            login: Login::new(user, url.password.clone(), settings.store_password_file.clone())?,
            database: url.database,
            patience: settings.timeout.max(MIN_PATIENCE),
        })
    }

    /// Sentinels have logins of their own, and no databases.
    pub(super) fn for_sentinels(&self, settings: &StoreSettings) -> Result<Self, ConnectError> {
        let login = Login::new(
            settings.store_sentinel_user.clone(),
            settings.store_sentinel_password.clone(),
            settings.store_sentinel_password_file.clone(),
        )?;
        Ok(Self {
            kind: "Sentinel",
            resolver: self.resolver.clone(),
            tls: self.tls.clone(),
            login,
            database: 0,
            patience: self.patience,
        })
    }

    pub(super) async fn resolve(&self, host: &HostPort) -> Result<Vec<SocketAddr>, String> {
        match timeout(LOOKUP_LIMIT, (self.resolver)(host.clone())).await {
            Ok(found) => found.map_err(|error| format!("its name does not resolve: {error}")),
            Err(_) => Err("the lookup of its name timed out".into()),
        }
    }

    /// An error is the cause, in words for an operator.
    pub(super) async fn dial(&self, address: &Address) -> Result<Link, String> {
        self.dial_in_order(address, |_| {}).await
    }

    /// A name may lead to a master and its replicas, so repeated dials must not all end at its first address.
    pub(super) async fn dial_at_random(&self, address: &Address) -> Result<Link, String> {
        self.dial_in_order(address, fastrand::shuffle).await
    }

    async fn dial_in_order(&self, address: &Address, arrange: fn(&mut [SocketAddr])) -> Result<Link, String> {
        let host = match address {
            Address::Tcp(host) => host,
            Address::Unix(path) => {
                return self.greet(async { Link::new(UnixStream::connect(path).await?, None).await }).await;
            }
        };
        let mut outcome = Err("its name has no address".into());
        let mut peers = self.resolve(host).await?;
        arrange(&mut peers);
        for peer in peers {
            outcome = self.greet(self.open(&host.host, peer)).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn open(&self, host: &str, peer: SocketAddr) -> io::Result<Link> {
        let stream = TcpStream::connect(peer).await?;
        stream.set_nodelay(true)?;
        match &self.tls {
            Some(tls) => Link::new(tls.connect(host, &[], stream).await?, Some(peer)).await,
            None => Link::new(stream, Some(peer)).await,
        }
    }

    async fn greet(&self, opening: impl Future<Output = io::Result<Link>>) -> Result<Link, String> {
        let greeting = async {
            let link = opening.await.map_err(|error| format!("cannot connect: {error}"))?;
            if let Some(auth) = self.login.command() {
                step(&link, "AUTH", &auth).await?;
            }
            if self.database != 0 {
                step(&link, "SELECT", cmd("SELECT").arg(self.database)).await?;
            }
            step(&link, "PING", &cmd("PING")).await?;
            Ok(link)
        };
        let silence =
            if self.tls.is_some() { "it does not answer, or does not speak TLS" } else { "it does not answer" };
        timeout(DIAL_LIMIT.max(self.patience), greeting).await.unwrap_or_else(|_| Err(silence.into()))
    }
}

async fn step(link: &Link, name: &str, command: &Cmd) -> Result<(), String> {
    match link.ask(command).await {
        // A user who may not PING has still been answered.
        Ok(Value::ServerError(error)) if name == "PING" && !means_unready(&error) => Ok(()),
        Ok(Value::ServerError(error)) => Err(format!("it refused {name}: {}", describe(&error))),
        Ok(_) => Ok(()),
        Err(_) if name == "SELECT" => Err("it hung up at SELECT; a proxy may have database 0 only".into()),
        Err(error) => Err(format!("it hung up at {name} ({error}); it may want TLS or a client certificate")),
    }
}

fn tls(url: &RedisUrl, settings: &StoreSettings) -> Result<Option<Arc<ClientTls>>, ConnectError> {
    let StoreSettings { store_tls_ca: ca, store_tls_cert: cert, store_tls_key: key, .. } = settings.clone();
    if !url.tls {
        return match ca.or(cert).or(key) {
            Some(_) => {
                Err(ConnectError::Settings("TLS files are given for the store, but its URL does not start with rediss"))
            }
            None => Ok(None),
        };
    }
    let hosts = match &url.servers {
        RedisServers::Single(host) => std::slice::from_ref(host),
        RedisServers::Cluster(hosts) | RedisServers::Sentinel { sentinels: hosts, .. } => hosts,
        RedisServers::Unix(_) => &[],
    };
    // Nodes often announce addresses, and share a certificate for the name in the URL.
    let names = ServerNames::DialledOr(hosts.iter().map(|host| host.host.clone()).collect());
    let names = if settings.store_tls_skip_hostname { ServerNames::Any } else { names };
    Ok(Some(Arc::new(ClientTls::new(ca, cert, key, names)?)))
}
