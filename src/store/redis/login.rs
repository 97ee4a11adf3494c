//! The user and password for a server. A password in a file is read again for each connection.

use std::path::PathBuf;

use redis::{Cmd, cmd};

use super::ConnectError;
use crate::net::tls::{FileError, Reloading};
use crate::store::url::Secret;

pub(super) struct Login {
    user: Option<String>,
    password: Reloading<Option<Vec<u8>>, FileError, 1>,
}

impl Login {
    pub(super) fn new(
        user: Option<String>,
        password: Option<Secret>,
        file: Option<PathBuf>,
    ) -> Result<Self, ConnectError> {
        let password = password.map(|password| password.0.into_bytes());
        match (&user, &password, &file) {
            (_, Some(password), Some(_)) if !password.is_empty() => {
                return Err(ConnectError::Settings("a password for Redis is given both directly and in a file"));
            }
            (Some(_), None, None) => {
                return Err(ConnectError::Settings(
                    "a Redis user has no password: write redis://user:password@host or redis://:password@host, \
                     or give a password file",
                ));
            }
            _ => {}
        }
        let password = Reloading::new([file], move |[file]| {
            let Some(file) = file else { return Ok(password.clone()) };
            Ok(Some(file.password()?.into()))
        })?;
        Ok(Self { user, password })
    }

    pub(super) fn command(&self) -> Option<Cmd> {
        let password = self.password.current().filter(|password| self.user.is_some() || !password.is_empty())?;
        Some(cmd("AUTH").arg(&self.user).arg(password).take())
    }
}
