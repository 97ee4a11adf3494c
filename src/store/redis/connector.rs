//! Opens a connection to Redis, and makes the handshake: AUTH, SELECT, and a PING that must be
//! answered.
//!
//! A command is sent only if it is needed, because twemproxy hangs up on any that it does not know,
//! SELECT and CLIENT among them.

use std::path::PathBuf;
use std::time::Duration;

use redis::{Cmd, Value, cmd};

use super::connection::{Login, RedisConnection};
use super::errors::{describe, means_unready};
use crate::net::{Address, Dialer, FileError, Reloading, Socket, ping_timeout};
use crate::store::StoreSettings;
use crate::store::settings::{self, ConnectError};
use crate::store::url::{RedisServers, RedisUrl, Secret};

/// A login that follows its file, if it has one. `None` if the server needs none.
type LoginSource = Reloading<Option<Login>, FileError, 1>;

/// What is the same for every server: TLS, the login and the database.
pub(super) struct Connector {
    /// What messages call its servers.
    pub kind: &'static str,
    pub dialer: Dialer,
    /// How long a server may take to answer a ping or a topology query.
    pub ping_timeout: Duration,
    login: LoginSource,
    database: u32,
}

impl Connector {
    pub(super) fn new(url: &RedisUrl, settings: &StoreSettings) -> Result<Self, ConnectError> {
        // Nodes often announce addresses, and share a certificate for the name in the URL.
        let hosts = match &url.servers {
            RedisServers::Single(host) => std::slice::from_ref(host),
            RedisServers::Cluster(hosts)
            | RedisServers::Sentinel {
                sentinels: hosts, ..
            } => hosts,
            RedisServers::Unix(_) => &[],
        };
        let dialer = settings::dialer(settings, url.tls, "rediss", hosts)?;
        let user = url.user.clone().map(|user| user.0);
        let login = match &settings.login_file {
            Some(file) => login_from_file(file.clone())?,
            None => login(user, &url.password, &settings.store_password_file)?,
        };
        Ok(Self {
            kind: "Redis",
            dialer,
            ping_timeout: ping_timeout(settings.timeout),
            login,
            database: url.database,
        })
    }

    /// A connector for Sentinels, which have logins of their own and no databases.
    pub(super) fn for_sentinels(&self, settings: &StoreSettings) -> Result<Self, ConnectError> {
        let user = settings.store_sentinel_user.clone();
        let login = login(
            user,
            &settings.store_sentinel_password,
            &settings.store_sentinel_password_file,
        )?;
        Ok(Self {
            kind: "Sentinel",
            dialer: self.dialer.clone(),
            ping_timeout: self.ping_timeout,
            login,
            database: 0,
        })
    }

    /// An error is the cause, in words for an operator.
    pub(super) async fn dial(&self, address: &Address) -> Result<RedisConnection, String> {
        self.dialer
            .dial(address, |socket| self.handshake(socket))
            .await
    }

    pub(super) async fn handshake(&self, socket: Socket) -> Result<RedisConnection, String> {
        let connection = RedisConnection::new(socket);
        self.log_in(&connection).await?;
        if self.database != 0 {
            expect_ok(&connection, "SELECT", cmd("SELECT").arg(self.database)).await?;
        }
        expect_ok(&connection, "PING", &cmd("PING")).await?;
        Ok(connection)
    }

    /// The login as its file has it now.
    pub(super) fn login(&self) -> Option<Login> {
        self.login.current()
    }

    pub(super) async fn log_in(&self, connection: &RedisConnection) -> Result<(), String> {
        let Some(login) = self.login() else {
            return Ok(());
        };
        expect_ok(
            connection,
            "AUTH",
            cmd("AUTH").arg(&login.user).arg(&login.password),
        )
        .await?;
        *connection.login.lock() = Some(login);
        Ok(())
    }
}

/// Sends one command of the handshake. The error says why the server did not accept it.
pub(super) async fn expect_ok(
    connection: &RedisConnection,
    name: &str,
    command: &Cmd,
) -> Result<(), String> {
    match connection
        .request(|out| command.write_packed_command(out), false, None)
        .await
    {
        // A user who may not PING has still been answered.
        Ok(Value::ServerError(error)) if name == "PING" && !means_unready(&error) => Ok(()),
        Ok(Value::ServerError(error)) => Err(format!("it refused {name}: {}", describe(&error))),
        Ok(_) => Ok(()),
        Err(_) if name == "SELECT" => {
            Err("it hung up at SELECT; a proxy may have database 0 only".into())
        }
        Err(_) => Err(format!(
            "it hung up at {name}; it may want TLS or a client certificate"
        )),
    }
}

/// A fixed user, with a password that is given or follows a file.
fn login(
    user: Option<String>,
    given: &Option<Secret>,
    file: &Option<PathBuf>,
) -> Result<LoginSource, ConnectError> {
    if user.is_some() && given.is_none() && file.is_none() {
        return Err(
            "a Redis user has no password: write redis://user:password@host or \
                    redis://:password@host, or give a password file"
                .into(),
        );
    }
    let given = given.clone().map(|given| given.0).unwrap_or_default();
    if !given.is_empty() && file.is_some() {
        return Err("a password for Redis is given both directly and in a file".into());
    }
    Ok(Reloading::new([file.clone()], move |[file]| {
        let password = match file {
            Some(file) => file.password()?,
            None => &given,
        };
        // A user with `nopass` logs in with an empty password.
        let is_needed = user.is_some() || !password.is_empty();
        Ok(is_needed.then(|| Login {
            user: user.clone(),
            password: password.into(),
        }))
    })?)
}

/// A login that follows a file with `password` or `user:password`, so the user can change too.
fn login_from_file(path: PathBuf) -> Result<LoginSource, FileError> {
    Reloading::new([Some(path)], |[file]| {
        let Some(file) = file else {
            return Ok(None);
        };
        let text = file.password()?.trim();
        if text.is_empty() {
            return Err(file.error("holds no password"));
        }
        let (user, password) = text.split_once(':').unwrap_or(("", text));
        Ok(Some(Login {
            user: (!user.is_empty()).then(|| user.into()),
            password: password.into(),
        }))
    })
}
