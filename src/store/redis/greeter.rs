//! Makes a new connection ready for calls: login, the database, and a PING that must be answered.
//!
//! Nothing is sent unless it is needed, because twemproxy hangs up on a command that it does not know, SELECT and
//! CLIENT among them.

use std::path::PathBuf;
use std::time::Duration;

use redis::{Cmd, Value, cmd};

use super::link::RedisLink;
use super::refusal::{describe, means_unready};
use crate::net::{Address, Dialer, Dialled, patience};
use crate::store::StoreSettings;
use crate::store::access::{self, ConnectError, Password};
use crate::store::url::{RedisServers, RedisUrl, Secret};

pub(super) struct Greeter {
    /// What messages call its servers.
    pub kind: &'static str,
    pub dialer: Dialer,
    /// How long a server may leave a question unanswered before it counts as down.
    pub patience: Duration,
    user: Option<String>,
    password: Password,
    database: u32,
}

impl Greeter {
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
        let dialer = access::dialer(settings, url.tls, "rediss", hosts)?;
        let user = url.user.clone().map(|user| user.0);
        let password = password(&user, &url.password, &settings.store_password_file)?;
        Ok(Self {
            kind: "Redis",
            dialer,
            patience: patience(settings.timeout),
            user,
            password,
            database: url.database,
        })
    }

    /// Sentinels have logins of their own, and no databases.
    pub(super) fn for_sentinels(&self, settings: &StoreSettings) -> Result<Self, ConnectError> {
        let user = settings.store_sentinel_user.clone();
        let password = password(
            &user,
            &settings.store_sentinel_password,
            &settings.store_sentinel_password_file,
        )?;
        Ok(Self {
            kind: "Sentinel",
            dialer: self.dialer.clone(),
            patience: self.patience,
            user,
            password,
            database: 0,
        })
    }

    /// An error is the cause, in words for an operator.
    pub(super) async fn dial(&self, address: &Address) -> Result<RedisLink, String> {
        self.dialer
            .dial(address, |dialled| self.greet(dialled))
            .await
    }

    pub(super) async fn greet(&self, dialled: Dialled) -> Result<RedisLink, String> {
        let link = RedisLink::new(dialled);
        self.log_in(&link).await?;
        if self.database != 0 {
            step(&link, "SELECT", cmd("SELECT").arg(self.database)).await?;
        }
        step(&link, "PING", &cmd("PING")).await?;
        Ok(link)
    }

    /// As the password file has it now.
    pub(super) fn password(&self) -> Option<String> {
        self.password
            .current()
            .filter(|password| self.user.is_some() || !password.is_empty())
    }

    pub(super) async fn log_in(&self, link: &RedisLink) -> Result<(), String> {
        let Some(password) = self.password() else {
            return Ok(());
        };
        step(link, "AUTH", cmd("AUTH").arg(&self.user).arg(&password)).await?;
        *link.password.lock() = Some(password);
        Ok(())
    }
}

pub(super) async fn step(link: &RedisLink, name: &str, command: &Cmd) -> Result<(), String> {
    match link
        .ask(|out| command.write_packed_command(out), false, None)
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

fn password(
    user: &Option<String>,
    given: &Option<Secret>,
    file: &Option<PathBuf>,
) -> Result<Password, ConnectError> {
    let refusal = match (user, given, file) {
        (_, Some(given), Some(_)) if !given.0.is_empty() => {
            "a password for Redis is given both directly and in a file"
        }
        (Some(_), None, None) => {
            "a Redis user has no password: write redis://user:password@host or redis://:password@host, \
             or give a password file"
        }
        _ => {
            return Ok(access::password(
                file.clone(),
                given.clone().map(|given| given.0),
            )?);
        }
    };
    Err(refusal.into())
}
