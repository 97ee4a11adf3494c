//! Connects to a MongoDB server, replica set or sharded cluster. The driver finds the primary, and
//! pools the sockets.
//!
//! Each ping also reads the server's time, which a [`ServerClock`] carries forward with this
//! machine's monotonic clock. Replicas then agree on the time to within a round trip.
//!
//! The driver's errors can quote the URL or a key, so only those that cannot are passed on in its
//! words.

use std::sync::Arc;
use std::time::Duration;

use mongodb::bson::{Document, doc};
use mongodb::error::{Error, ErrorKind, WriteFailure};
use mongodb::options::{
    Acknowledgment, ClientOptions, ConnectionString, HostInfo, IndexOptions, ReadPreference,
};
use mongodb::{Client, Collection, Database, IndexModel};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::model::Millis;
use crate::net::{FileError, Reloading, Server, lag_aware_timeout, ping_timeout};
use crate::store::StoreSettings;
use crate::store::settings::ConnectError;
use crate::store::url::Secret;

/// The collection, and the database if the URL names none.
const NAME: &str = "weir";
/// Calls in flight from one worker, unless the URL has `maxPoolSize`. Each needs a connection.
const DEFAULT_POOL_SIZE: u32 = 32;
/// How many connections are opened before they are needed.
const WARM_CONNECTIONS: u32 = 8;
const SELECTION_TIMEOUT: Duration = Duration::from_secs(2);
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// An index on `expires` exists, with other options.
const INDEX_OPTIONS_CONFLICT: i32 = 85;

/// The servers that a MongoDB URL names.
pub(super) struct Deployment {
    url: ConnectionString,
    password: Reloading<Option<String>, FileError, 1>,
    dial_timeout: Duration,
}

/// A client of the driver, with its pool of sockets.
pub(super) struct MongoConnection {
    database: Database,
    pub items: Collection<Document>,
    pub clock: ServerClock,
    /// A call needs a permit, and there is one fewer than the pool has connections. So a ping
    /// always finds a connection, and no command waits inside the driver, from where it could be
    /// sent long after its deadline.
    pub permits: Arc<Semaphore>,
    /// Cancelled when this is dropped, which ends the commands that are still running.
    pub closed: CancellationToken,
    _close_on_drop: DropGuard,
}

impl Deployment {
    pub(super) fn new(url: &Secret, settings: &StoreSettings) -> Result<Self, ConnectError> {
        let url = ConnectionString::parse(&url.0).or(Err(
            "the MongoDB URL is not valid: check its hosts and ports, see docs/stores.md for the \
             options that work, \
             and percent-encode its password",
        ))?;
        let login = url
            .credential
            .as_ref()
            .filter(|login| login.username.is_some());
        let refusal = if settings.store_tls_ca.is_some() || settings.store_tls_cert.is_some() {
            Some(
                "MongoDB takes its TLS files in the URL: \
                 tls=true&tlsCAFile=FILE&tlsCertificateKeyFile=FILE",
            )
        } else if settings.store_tls_skip_hostname {
            Some("the name in a MongoDB server's certificate is always checked")
        } else if settings.store_password_file.is_some()
            && login.is_none_or(|login| login.password.is_some())
        {
            Some(
                "with a password file, the MongoDB URL needs a user and no password: \
                 mongodb://user@host/database",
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
        if let Some(refusal) = refusal {
            return Err(refusal.into());
        }
        let password = Reloading::new([settings.store_password_file.clone()], |[file]| {
            let password = file.as_ref().map(|file| file.password().map(String::from));
            password.transpose()
        })?;
        Ok(Self {
            url,
            password,
            dial_timeout: DIAL_TIMEOUT.max(ping_timeout(settings.timeout)),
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

    async fn open(&self) -> Result<MongoConnection, Error> {
        let mut options = ClientOptions::parse(self.url.clone()).await?;
        if let (Some(login), Some(password)) = (&mut options.credential, self.password.current()) {
            login.password = Some(password);
        }
        let permits = options
            .max_pool_size
            .filter(|&size| size > 0)
            .unwrap_or(DEFAULT_POOL_SIZE);
        options.max_pool_size = Some(permits.saturating_add(1));
        // A burst that had to open its connections, two at a time, would outlast the store timeout.
        options
            .min_pool_size
            .get_or_insert(permits.min(WARM_CONNECTIONS));
        options.max_connecting.get_or_insert(WARM_CONNECTIONS);
        options.retry_writes = Some(false);
        options.retry_reads = Some(false);
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options
            .server_selection_timeout
            .get_or_insert(SELECTION_TIMEOUT);
        options.app_name.get_or_insert_with(|| NAME.into());
        let database = Client::with_options(options)?
            .database(self.url.default_database.as_deref().unwrap_or(NAME));
        let items = database.collection(NAME);

        let sweep = IndexOptions::builder().expire_after(Duration::ZERO).build();
        let index = IndexModel::builder()
            .keys(doc! { "expires": 1 })
            .options(sweep)
            .build();
        if let Err(error) = items.create_index(index).await
            && !is_index_conflict(&error)
        {
            return Err(error);
        }
        let clock = ServerClock::new(server_time(&database).await?);
        let permits = Arc::new(Semaphore::new(permits as usize));
        let closed = CancellationToken::new();
        Ok(MongoConnection {
            database,
            items,
            clock,
            permits,
            _close_on_drop: closed.clone().drop_guard(),
            closed,
        })
    }
}

fn is_index_conflict(error: &Error) -> bool {
    matches!(&*error.kind, ErrorKind::Command(error) if error.code == INDEX_OPTIONS_CONFLICT)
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
    type Connection = MongoConnection;

    async fn dial(&self) -> Result<MongoConnection, String> {
        let opened = lag_aware_timeout(self.dial_timeout, self.open())
            .await
            .ok_or("it does not answer")?;
        opened.map_err(|error| describe(&error))
    }

    async fn ping(&self, connection: &MongoConnection) -> Result<(), String> {
        let asked = Instant::now();
        connection.clock.correct(
            asked,
            server_time(&connection.database)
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

/// What the server's clock showed at an instant.
pub(super) struct ServerClock(Mutex<(Instant, Millis)>);

impl ServerClock {
    /// `reported` has just been received.
    pub(super) fn new(reported: Millis) -> Self {
        Self(Mutex::new((Instant::now(), reported)))
    }

    pub(super) fn now(&self) -> Millis {
        let (at, time) = *self.0.lock();
        time + at.elapsed().as_millis() as Millis
    }

    /// The server read its clock at some time since `asked`. An estimate that fits with that is
    /// kept, so that a slow reply does not set the clock back.
    pub(super) fn correct(&self, asked: Instant, reported: Millis) {
        let estimate = self.now();
        let latest = reported + asked.elapsed().as_millis() as Millis + 1;
        if !(reported..=latest).contains(&estimate) {
            *self.0.lock() = (Instant::now(), estimate.clamp(reported, latest));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_follows_the_server_both_ways_but_not_a_slow_reply() {
        let clock = ServerClock::new(5000);
        let asked = Instant::now();
        tokio::time::advance(Duration::from_millis(200)).await;
        clock.correct(asked, 5001);
        assert_eq!(clock.now(), 5200);
        clock.correct(Instant::now(), 9000);
        assert_eq!(clock.now(), 9000);
        clock.correct(Instant::now(), 3000);
        assert_eq!(clock.now(), 3001);
    }
}
