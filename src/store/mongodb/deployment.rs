//! Opens a client for a server, a replica set or a sharded cluster. The driver finds the primary.
//!
//! The driver's errors can quote the URL or a key, so only those that cannot are passed on in its words.

use std::sync::Arc;
use std::time::Duration;

use mongodb::bson::{Document, doc};
use mongodb::error::{Error, ErrorKind, WriteFailure};
use mongodb::options::{
    Acknowledgment, ClientOptions, ConnectionString, HostInfo, IndexOptions, ReadPreference,
};
use mongodb::{Client, Collection, Database, IndexModel};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::clock::ServerClock;
use crate::model::Millis;
use crate::net::{Server, patience, patiently};
use crate::store::StoreSettings;
use crate::store::access::{self, ConnectError, Password};
use crate::store::url::Secret;

/// The collection, and the database if the URL names none.
const NAME: &str = "weir";
/// Calls in flight from one worker, unless the URL has `maxPoolSize`. Each needs a connection.
const SEATS: u32 = 32;
const WARM_SEATS: u32 = 8;
const SELECTION_LIMIT: Duration = Duration::from_secs(2);
const DIAL_LIMIT: Duration = Duration::from_secs(10);
/// An index on `expires` exists, with other options.
const INDEX_OPTIONS_CONFLICT: i32 = 85;

pub(super) struct Deployment {
    url: ConnectionString,
    password: Password,
    dial_limit: Duration,
}

pub(super) struct MongoLink {
    database: Database,
    pub items: Collection<Document>,
    pub clock: ServerClock,
    /// A call needs a seat, and there is one fewer than the pool has connections. So a ping always finds a connection,
    /// and no command waits inside the driver, from where it could be sent long after its deadline.
    pub seats: Arc<Semaphore>,
    pub given_up: CancellationToken,
    _give_up: DropGuard,
}

impl Deployment {
    pub(super) fn new(url: &Secret, settings: &StoreSettings) -> Result<Self, ConnectError> {
        let url = ConnectionString::parse(&url.0).or(Err(
            "the MongoDB URL is not valid: check its hosts and ports, see docs/stores.md for the options that work, \
             and percent-encode its password",
        ))?;
        let login = url
            .credential
            .as_ref()
            .filter(|login| login.username.is_some());
        let refusal = if settings.store_tls_ca.is_some() || settings.store_tls_cert.is_some() {
            Some(
                "MongoDB takes its TLS files in the URL: tls=true&tlsCAFile=FILE&tlsCertificateKeyFile=FILE",
            )
        } else if settings.store_tls_skip_hostname {
            Some("the name in a MongoDB server's certificate is always checked")
        } else if settings.store_password_file.is_some()
            && login.is_none_or(|login| login.password.is_some())
        {
            Some(
                "with a password file, the MongoDB URL needs a user and no password: mongodb://user@host/database",
            )
        } else if url
            .write_concern
            .as_ref()
            .is_some_and(|concern| concern.w == Some(Acknowledgment::Nodes(0)))
        {
            Some("with w=0, MongoDB would not say whether a write met a conflict")
        } else {
            None
        };
        refusal.map_or(Ok(()), Err)?;
        let password = access::password(settings.store_password_file.clone(), None)?;
        Ok(Self {
            url,
            password,
            dial_limit: DIAL_LIMIT.max(patience(settings.timeout)),
        })
    }

    pub(super) fn address(&self) -> String {
        match &self.url.host_info {
            HostInfo::HostIdentifiers(hosts) => hosts
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(","),
            HostInfo::DnsRecord(name) => name.clone(),
            _ => NAME.into(),
        }
    }

    async fn open(&self) -> Result<MongoLink, Error> {
        let mut options = ClientOptions::parse(self.url.clone()).await?;
        if let (Some(login), Some(password)) = (&mut options.credential, self.password.current()) {
            login.password = Some(password);
        }
        let seats = options
            .max_pool_size
            .filter(|&size| size > 0)
            .unwrap_or(SEATS);
        options.max_pool_size = Some(seats.saturating_add(1));
        // A burst that had to open its connections, two at a time, would outlast the store timeout.
        options.min_pool_size.get_or_insert(seats.min(WARM_SEATS));
        options.max_connecting.get_or_insert(WARM_SEATS);
        options.retry_writes = Some(false);
        options.retry_reads = Some(false);
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options
            .server_selection_timeout
            .get_or_insert(SELECTION_LIMIT);
        options.app_name.get_or_insert_with(|| NAME.into());
        let database = Client::with_options(options)?
            .database(self.url.default_database.as_deref().unwrap_or(NAME));
        let items = database.collection(NAME);

        let sweep = IndexOptions::builder().expire_after(Duration::ZERO).build();
        match items
            .create_index(
                IndexModel::builder()
                    .keys(doc! { "expires": 1 })
                    .options(sweep)
                    .build(),
            )
            .await
        {
            Err(error) if !matches!(&*error.kind, ErrorKind::Command(error) if error.code == INDEX_OPTIONS_CONFLICT) =>
            {
                return Err(error);
            }
            _ => {}
        }
        let clock = ServerClock::new(server_time(&database).await?);
        let (seats, given_up) = (
            Arc::new(Semaphore::new(seats as usize)),
            CancellationToken::new(),
        );
        Ok(MongoLink {
            database,
            items,
            clock,
            seats,
            _give_up: given_up.clone().drop_guard(),
            given_up,
        })
    }
}

async fn server_time(database: &Database) -> Result<Millis, Error> {
    let hello = database.run_command(doc! { "hello": 1 }).await?;
    let time = hello
        .get_datetime("localTime")
        .ok()
        .and_then(|time| time.timestamp_millis().try_into().ok());
    time.ok_or_else(|| std::io::Error::other("its reply to hello has no time").into())
}

impl Server for Deployment {
    const REDIAL_PERIOD: Duration = Duration::from_millis(500);
    type Link = MongoLink;

    async fn dial(&self) -> Result<MongoLink, String> {
        let opened = patiently(self.dial_limit, self.open())
            .await
            .ok_or("it does not answer")?;
        opened.map_err(|error| describe(&error))
    }

    async fn ping(&self, link: &MongoLink) -> Result<(), String> {
        let asked = Instant::now();
        link.clock.correct(
            asked,
            server_time(&link.database)
                .await
                .map_err(|error| describe(&error))?,
        );
        Ok(())
    }
}

pub(super) fn describe(error: &Error) -> String {
    match &*error.kind {
        ErrorKind::Command(error) => {
            format!("it refused a command: {} ({})", error.code_name, error.code)
        }
        ErrorKind::Write(WriteFailure::WriteError(error)) => {
            format!("it refused a write, with error {}", error.code)
        }
        ErrorKind::Write(_) => "it could not meet the write concern".into(),
        ErrorKind::Authentication { .. } => {
            "the login failed; check the user, the password and authSource".into()
        }
        kind @ (ErrorKind::Io(_)
        | ErrorKind::ServerSelection { .. }
        | ErrorKind::ConnectionPoolCleared { .. }
        | ErrorKind::DnsResolve { .. }
        | ErrorKind::InvalidTlsConfig { .. }
        | ErrorKind::IncompatibleServer { .. }) => kind.to_string(),
        ErrorKind::InvalidArgument { .. } => "the driver does not accept the URL's options".into(),
        _ => "the driver failed".into(),
    }
}
